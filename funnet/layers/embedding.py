"""Learned vectors for tokens and for positions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from funnet.core.arguments import whole_number
from funnet.core.errors import LayerError, describe
from funnet.core.gradients import in_dtypes_of
from funnet.core.layer import Layer
from funnet.core.mode import Mode, require_key
from funnet.core.state import Static
from funnet.core.types import Cache, Tree, Weights
from funnet.kernels.precision import wide
from funnet.layers.shared import affine
from funnet.layers.shared.checks import checked_dy, require_array, require_weights
from funnet.layers.shared.masks import (
    SEQUENCE,
    Mask,
    float_values_of,
    padded,
    padded_gradient,
    step_numbers,
    stepwise,
    unpadded,
    unpadded_gradient,
)
from funnet.layers.shared.targets import require_range

# Normal, with rows of length near 1.
_UNIT_ROWS = jax.nn.initializers.variance_scaling(1.0, "fan_out", "normal")


def embedding(
    vocabulary: int, features: int, dtype: Any = jnp.float32, *, table_init: Initializer = _UNIT_ROWS
) -> Layer:
    """`y = table[ids]`, from integers `(batch, ...)` to `(batch, ..., features)`.

    Weights: `table (vocabulary, features)`, of this `dtype`. An id out of range is refused or, under
    `jit`, gives NaN.

    Each output is a copy of one row, so that row gets its `dy`, and a row that is used several times
    gets the sum. Integers have no gradient, so `dx` is `None`.
    """
    shape = whole_number(vocabulary, "embedding's vocabulary"), whole_number(features, "embedding's features")
    if not (isinstance(dtype, str | type | jnp.dtype) and jnp.issubdtype(dtype, jnp.floating)):
        raise ValueError(f"embedding's dtype must be a float type, such as jnp.float32, not {dtype!r}")
    affine.require_options("embedding", table_init=table_init)

    def init(key: jax.Array, ids: jax.ShapeDtypeStruct) -> Weights:
        require_key(key)
        _require_ids(ids)
        return {"table": affine.draw(table_init, key, shape, dtype)}

    def forward(weights: Weights, ids: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        _require_ids(ids)
        require_weights(weights, {"table": shape}, ids)
        require_range(ids, vocabulary, "id", "rows in the table")
        ids = jnp.asarray(ids, int)
        ids = jnp.where(ids < 0, vocabulary, ids)  # A negative index would count from the end.
        return jnp.take(jnp.asarray(weights["table"]), ids, axis=0, mode="fill", fill_value=jnp.nan), ids

    def backward(weights: Weights, ids: jax.Array, dy: jax.Array) -> tuple[None, Weights]:
        return None, _added_to_rows(weights, ids, checked_dy(dy, (*ids.shape, features)))

    return stepwise(Layer(init, forward, backward, name="embedding"))


def position_embedding(length: int, *, table_init: Initializer = _UNIT_ROWS) -> Layer:
    """Add a learned vector for each position: `y[n, t] = x[n, t] + table[t]`, for up to `length` steps.

    Weights: `table (length, features)`. In a `Padded` sequence, t counts real steps only.

    A sum passes its gradient to both terms: `dx = dy`, and `dtable[t] = Σₙ dy[n, t]`.
    """
    length = whole_number(length, "position_embedding's length")
    affine.require_options("position_embedding", table_init=table_init)

    def table_shape(x: Any) -> tuple[int, int]:
        if x.shape[1] > length:
            raise LayerError(
                f"an input of shape {x.shape} has {x.shape[1]} steps, but there are only {length} "
                "positions; cut the sequences, or raise the length"
            )
        return length, x.shape[-1]

    def init(key: jax.Array, x: Tree) -> Weights:
        require_key(key)
        x = float_values_of(x, SEQUENCE)
        return {"table": affine.draw(table_init, key, table_shape(x), x.dtype)}

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        x, mask = unpadded(x, SEQUENCE)
        require_weights(weights, {"table": table_shape(x)}, x)
        rows = jnp.asarray(weights["table"], x.dtype)[_positions(x.shape[1], mask)]
        return padded(x + rows, mask), (mask, Static((x.shape, x.dtype)))

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        mask, like = cache
        dy = unpadded_gradient(dy, mask, *like.value)
        drows = dy.sum(0, wide(dy.dtype), keepdims=True) if mask is None else dy
        return padded_gradient(dy, mask), _added_to_rows(weights, _positions(dy.shape[1], mask), drows)

    return Layer(init, forward, backward, name="position_embedding")


def _positions(steps: int, mask: Mask) -> jax.Array:
    return jnp.arange(steps)[None] if mask is None else jnp.maximum(step_numbers(mask), 0)


def _added_to_rows(weights: Weights, rows: jax.Array, dy: jax.Array) -> Weights:
    zeros = jnp.zeros(weights["table"].shape, wide(jnp.result_type(weights["table"], dy)))
    return in_dtypes_of(weights, {"table": zeros.at[rows].add(dy.astype(zeros.dtype), mode="drop")})


def _require_ids(ids: Any) -> None:
    require_array(ids, ("batch", "..."))
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise LayerError(f"the input must be integer ids, but is {describe(ids)}; use astype('int32')")
