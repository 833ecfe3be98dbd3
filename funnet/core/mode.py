"""Whether a pass is training or inferring, and where its randomness comes from."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from funnet.core.errors import LayerError, describe
from funnet.core.exporting import serializable
from funnet.core.tracers import is_key


@serializable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mode:
    """A pytree with a static `training` flag and a random `key`, which may be `None`."""

    training: bool = field(metadata={"static": True})
    key: jax.Array | None = None

    def split(self, n: int) -> tuple["Mode", ...]:
        """Give each of `n` parts this mode with an independent key."""
        if self.key is None:
            return (self,) * n
        return tuple(Mode(self.training, key) for key in jax.random.split(self.key, n))


def stacked(mode: Mode, n: int) -> Mode:
    """`mode.split(n)` as one pytree, for `scan` or `vmap` to take apart."""
    return mode if mode.key is None else Mode(mode.training, jax.random.split(mode.key, n))


INFERENCE = Mode(training=False)
"""The mode in which dropout is off and state stays as it is."""


def training(key: jax.Array) -> Mode:
    """The mode of one training step. Give each step its own key."""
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
    """Refuse anything but a `Mode`. The usual slip is a key or a bool."""
    if not isinstance(mode, Mode):
        raise LayerError(f"the mode must be fn.INFERENCE or fn.training(key), not {describe(mode)}")
