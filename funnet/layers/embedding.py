"""Learned vectors for tokens and for positions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from funnet.core import Cursor, Layer, LayerError, Mode, Tree, Weights, builtin, formula
from funnet.layers.initializers import draw, require_options
from funnet.ops.dense import summed_rows
from funnet.ops.products import Each, Outer
from funnet.ops.rows import add_to_rows, take_rows
from funnet.utils.arguments import whole_number
from funnet.validation.guarded import Shapes, guarded
from funnet.validation.inputs import floats, ids
from funnet.validation.padding import from_the_first_step, with_a_step_in_front

# Normal, with rows of length near 1.
_UNIT_ROWS = jax.nn.initializers.variance_scaling(1.0, "fan_out", "normal")


@builtin
@formula("y = table[x]", "dtable[x] += dy  # A row that is used twice gets both.")
def embedding(
    vocabulary: int, features: int, dtype: Any = jnp.float32, *, table_init: Initializer = _UNIT_ROWS
) -> Layer:
    """Look up a learned vector for each integer id: `y = table[ids]`.

    It maps `(batch, ...)` to `(batch, ..., features)`. Its weight is `table (vocabulary, features)`. An id
    that is out of range raises an error or, under `jit`, gives NaN.

    Each output is a copy of one row, so that row gets its `dy`, and a row that is used several times gets the
    sum. Integers have no gradient, so `dx` is `None`.

    Args:
        vocabulary: The number of different ids. They run from 0 to `vocabulary - 1`.
        features: The length of each vector.
        dtype: The float dtype of the table.
    """
    shape = whole_number(vocabulary, "embedding's vocabulary"), whole_number(features, "embedding's features")
    if not (isinstance(dtype, str | type | jnp.dtype) and jnp.issubdtype(dtype, jnp.floating)):
        raise ValueError(f"embedding's dtype must be a float type, such as jnp.float32, not {dtype!r}")
    require_options("embedding", table_init=table_init)

    def init(key: jax.Array, ids: jax.Array) -> Weights:
        return {"table": draw(table_init, key, shape, dtype)}

    def forward(weights: Weights, ids: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        return take_rows(weights["table"], ids), ids

    def backward(weights: Weights, ids: jax.Array, dy: jax.Array) -> tuple[None, Weights]:
        return None, {"table": add_to_rows(shape, ids, dy)}

    def products(weights: Weights, ids: jax.Array, dy: jax.Array) -> tuple[None, Tree]:
        return None, {"table": Outer.of(ids, dy, rows=shape[0])}

    bare = Layer(init, forward, backward, name="embedding", products=products)
    return guarded(
        bare,
        takes=ids(vocabulary),
        shapes=lambda ids: {"table": shape},
        precision="given",
        independent="steps",
    )


@builtin
@formula("y = x + table[:steps]", "dx = dy; dtable[:steps] = sum(dy, axis=0)")
def position_embedding(length: int, *, table_init: Initializer = _UNIT_ROWS) -> Layer:
    """Add a learned vector for each position in a sequence: `y[n, t] = x[n, t] + table[t]`.

    The input is `(batch, time, features)`, and the weight is `table (length, features)`. In a `Padded`
    sequence, t counts only the real steps.

    A sum passes its gradient to both terms, so `dx = dy` and `dtable[t] = Σₙ dy[n, t]`.

    Args:
        length: The greatest number of steps that an input may have.
    """
    length = whole_number(length, "position_embedding's length")
    require_options("position_embedding", table_init=table_init)

    def shapes(x: jax.Array) -> Shapes:
        if x.shape[1] > length:
            raise LayerError(
                f"an input of shape {x.shape} has {x.shape[1]} steps, but there are only {length} "
                "positions; cut the sequences, or raise the length"
            )
        return {"table": (length, x.shape[-1])}

    def init(key: jax.Array, x: jax.Array) -> Weights:
        return {"table": draw(table_init, key, (length, x.shape[-1]), x.dtype)}

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, tuple[()]]:
        return x + weights["table"][: x.shape[1]], ()

    def backward(weights: Weights, cache: tuple[()], dy: jax.Array) -> tuple[jax.Array, Weights]:
        unused = length - dy.shape[1]
        return dy, {"table": jnp.pad(summed_rows(dy, kept_axes=2), ((0, unused), (0, 0)))}

    def products(weights: Weights, cache: tuple[()], dy: jax.Array) -> tuple[jax.Array, Tree]:
        return dy, {"table": Each(jnp.pad(dy, ((0, 0), (0, length - dy.shape[1]), (0, 0))))}

    def decode(weights: Weights, x: jax.Array, state: Tree, at: Cursor) -> tuple[jax.Array, tuple[()]]:
        return x + take_rows(weights["table"], jnp.maximum(at.positions, 0)), ()

    bare = Layer(init, forward, backward, name="position_embedding", products=products, decode=decode)
    takes = floats("batch", "time", "features")
    return guarded(
        bare,
        takes=takes,
        shapes=shapes,
        padding=from_the_first_step,
        precision="fastest",
        independent="examples",
    )


@builtin
@formula("y[:, :1], y[:, 1:] = token, x", "dx = dy[:, 1:]; dtoken = sum(dy[:, :1], axis=0)")
def class_token(*, token_init: Initializer = _UNIT_ROWS) -> Layer:
    """Put a learned token in front of each sequence, as BERT and the vision transformer do.

    It maps `(batch, time, features)` to `(batch, 1 + time, features)`, and its weight is
    `token (1, features)`. `first_step` reads what has become of it.

    Every sequence has a copy of the token, so `dtoken = Σₙ dy[n, 0]`. `dx` is the rest of `dy`.
    """
    require_options("class_token", token_init=token_init)

    def init(key: jax.Array, x: jax.Array) -> Weights:
        return {"token": draw(token_init, key, (1, x.shape[-1]), x.dtype)}

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, tuple[()]]:
        tokens = jnp.broadcast_to(weights["token"], (x.shape[0], 1, x.shape[2]))
        return jnp.concatenate([tokens, x], axis=1), ()

    def backward(weights: Weights, cache: tuple[()], dy: jax.Array) -> tuple[jax.Array, Weights]:
        return dy[:, 1:], {"token": summed_rows(dy[:, :1], kept_axes=2)}

    def products(weights: Weights, cache: tuple[()], dy: jax.Array) -> tuple[jax.Array, Tree]:
        return dy[:, 1:], {"token": Each(dy[:, :1])}

    bare = Layer(init, forward, backward, name="class_token", products=products)
    takes = floats("batch", "time", "features")
    return guarded(bare, takes=takes, padding=with_a_step_in_front, independent="examples")
