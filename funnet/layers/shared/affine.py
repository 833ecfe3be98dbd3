"""A kernel and an optional bias: the weights that `dense` and the convolutions have in common."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from funnet.core.arguments import require_flag
from funnet.core.gradients import in_dtypes_of
from funnet.core.types import Weights
from funnet.kernels.precision import wide
from funnet.layers.shared.checks import require_weights

GLOROT_UNIFORM = jax.nn.initializers.glorot_uniform()
ZEROS = jax.nn.initializers.zeros


def init(
    key: jax.Array,
    shape: tuple[int, ...],
    dtype: Any,
    kernel_init: Initializer,
    bias_init: Initializer | None,
) -> Weights:
    """Draw a kernel of this shape and, given a `bias_init`, a bias for its last axis."""
    kernel_key, bias_key = jax.random.split(key)
    weights = {"kernel": draw(kernel_init, kernel_key, shape, dtype)}
    if bias_init is not None:
        weights["bias"] = draw(bias_init, bias_key, shape[-1:], dtype)
    return weights


def draw(initialiser: Initializer, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """One weight. It is drawn in float32 or wider, since some initialisers take nothing narrower."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return jnp.asarray(initialiser(key, shape, wide(dtype)), dtype)


def kernel_for(x: jax.Array, weights: Weights, shape: tuple[int, ...], bias: bool) -> jax.Array:
    """The kernel in the dtype of `x`, once the weights are known to fit."""
    require_weights(weights, {"kernel": shape, "bias": shape[-1:]} if bias else {"kernel": shape}, x)
    return jnp.asarray(weights["kernel"], x.dtype)


def add_bias(y: jax.Array, weights: Weights) -> jax.Array:
    """Add the bias, if there is one, along the last axis."""
    return y + jnp.broadcast_to(jnp.asarray(weights["bias"], y.dtype), y.shape) if "bias" in weights else y


def grads(weights: Weights, dkernel: jax.Array, dy: jax.Array) -> Weights:
    """Gradients in the weights' dtypes. A bias is added at every position, so its gradient sums `dy`."""
    sums = {"kernel": dkernel}
    if "bias" in weights:
        sums["bias"] = jnp.sum(dy, axis=range(dy.ndim - 1), dtype=wide(dy.dtype))
    return in_dtypes_of(weights, sums)


def require_options(layer: str, bias: object = True, **initialisers: object) -> None:
    """Refuse options that would otherwise be misread, or fail far from where they were written."""
    require_flag(bias, f"{layer}'s bias")
    for option, value in initialisers.items():
        if not callable(value):
            raise ValueError(f"{layer}'s {option} must be a function of (key, shape, dtype), not {value!r}")
        name = getattr(value, "__name__", "")
        if name not in ("zeros", "ones") and getattr(jax.nn.initializers, name, None) is value:
            raise ValueError(f"{layer}'s {option} must be an initialiser; did you mean {name}()?")
