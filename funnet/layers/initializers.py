"""How the layers draw their first weights."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from funnet.core import Weights
from funnet.utils.arguments import require_flag
from funnet.utils.gradients import wide
from funnet.utils.jit import compiled
from funnet.validation.guarded import Shapes

GLOROT_UNIFORM = jax.nn.initializers.glorot_uniform()
ZEROS = jax.nn.initializers.zeros


def kernel_and_bias(kernel: tuple[int, ...], bias: bool) -> Shapes:
    """The shapes of a kernel and, with `bias`, of a bias for its last axis."""
    return {"kernel": kernel, "bias": kernel[-1:]} if bias else {"kernel": kernel}


def draw_each(key: jax.Array, shapes: Shapes, dtype: Any, *initializers: Initializer) -> Weights:
    """Each weight by its own initializer and key. An optional last weight may be missing from `shapes`."""
    each = zip(shapes.items(), initializers, jax.random.split(key, len(initializers)), strict=False)
    return {name: draw(initializer, key, shape, dtype) for (name, shape), initializer, key in each}


def draw(initializer: Initializer, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """One weight. It is drawn in float32 or wider, since some initializers take nothing narrower."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    is_default = initializer is GLOROT_UNIFORM or initializer is ZEROS
    return (_compiled_draw if is_default else _draw)(initializer, shape, dtype, key)


def _draw(initializer: Initializer, shape: tuple[int, ...], dtype: Any, key: jax.Array) -> jax.Array:
    return jnp.asarray(initializer(key, shape, wide(dtype)), dtype)


# Outside `jit`, JAX keeps code for every shape that it has drawn, which a search over widths cannot afford.
# This keeps only the latest. Other initializers may not be pure, or may round differently once compiled.
_compiled_draw = compiled(fixed=3)(_draw)


def require_options(layer: str, bias: object = True, **initializers: object) -> None:
    """Refuse options that would otherwise be misread, or fail far from where they were written."""
    require_flag(bias, f"{layer}'s bias")
    for option, value in initializers.items():
        if not callable(value):
            raise ValueError(f"{layer}'s {option} must be a function of (key, shape, dtype), not {value!r}")
        name = getattr(value, "__name__", "")
        if name not in ("zeros", "ones") and getattr(jax.nn.initializers, name, None) is value:
            raise ValueError(f"{layer}'s {option} must be an initialiser; did you mean {name}()?")
