"""Whether a pass is training or inferring, and where its randomness comes from."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from funnet.utils.errors import LayerError, describe
from funnet.utils.jit import is_key
from funnet.utils.trees import serializable


@serializable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mode:
    """Tells a layer whether it is being trained, and gives it a random key.

    Use `fn.INFERENCE` or `fn.training(key)` to get one. A mode is a pytree, so you can pass it to a function
    under `jit`.

    Attributes:
        training: Whether this pass is for training. It stays a Python bool under `jit`, so `if` can test it.
        key: The random key for layers such as dropout. It is `None` in `fn.INFERENCE`.
    """

    training: bool = field(metadata={"static": True})
    key: jax.Array | None = None

    def split(self, n: int) -> tuple["Mode", ...]:
        """Return `n` copies of this mode with independent keys, one for each part of a combinator."""
        if self.key is None:
            return (self,) * n
        return tuple(Mode(self.training, key) for key in jax.random.split(self.key, n))


def stacked(mode: Mode, n: int) -> Mode:
    """`mode.split(n)` as one pytree, for `scan` or `vmap` to take apart."""
    return mode if mode.key is None else Mode(mode.training, jax.random.split(mode.key, n))


INFERENCE = Mode(training=False)
"""The mode in which dropout is off and state stays as it is."""


def training(key: jax.Array) -> Mode:
    """Return the mode for one training step. Give each step a new random key."""
    require_key(key)
    return Mode(training=True, key=key)


def require_key(key: object) -> None:
    """Refuse anything but one JAX random key, typed or raw."""
    if hasattr(key, "dtype") and hasattr(key, "ndim"):
        if is_key(key) and key.ndim == 0:
            return
        if key.dtype == jnp.uint32 and key.ndim == 1:
            return
    raise LayerError(f"the key must be one JAX random key, such as jax.random.key(0), not {describe(key)}")


def require_mode(mode: object) -> None:
    """Refuse anything but a `Mode`. The usual mistake is a key or a bool."""
    if not isinstance(mode, Mode):
        raise LayerError(f"the mode must be fn.INFERENCE or fn.training(key), not {describe(mode)}")
