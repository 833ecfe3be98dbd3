"""An embedding whose table is also the output layer."""

from functools import partial
from typing import Any

import jax

from funnet.combinators.wire import wire
from funnet.core import (
    INFERENCE,
    Cache,
    Cursor,
    Layer,
    LayerError,
    Mode,
    Part,
    Tree,
    Weights,
    builtin,
    describe,
    formula,
)
from funnet.core.chain import connect
from funnet.core.channels import Message, message, of_kind, opened, sent
from funnet.core.combinator import ONLY_ROUTES, Rebuild, combinator
from funnet.core.decoding import needed
from funnet.core.layer import require_layer
from funnet.core.state import Wrapped, find_next_values, record
from funnet.layers.dense import dense
from funnet.ops.dense import times_transposed
from funnet.ops.products import Outer, showing
from funnet.utils.arguments import require_flag
from funnet.utils.origins import Transposed, as_constants, noted
from funnet.utils.padded import values_of
from funnet.validation.inputs import floats, is_pair

_TABLE = "embedding/table"


@record
class _TiedCache(Wrapped):
    scores: Cache


@builtin
@formula("h = body(table[x]); y = h @ table.T", "dtable = dy.T @ h; dtable[x] += body.backward(dy @ table)")
def tied(embedding: Layer, body: Layer, *, context: bool = False) -> Layer:
    """A language model with tied weights, whose embedding table is also its output layer.

    It computes `logits = body(embedding(ids)) @ tableᵀ`. The weights are a dict of `embedding`, which holds
    the `table`, and `body`.

    The last step is a `dense` layer whose kernel is `tableᵀ`. So the table is used twice, and its gradient is
    the sum of the gradients from both uses. A frozen embedding gets neither. If you swap the embedding's
    backward for a rule, the rule applies only to the lookup, and not to the last step.

    Args:
        embedding: An `embedding` layer.
        body: The layers in between. Their output must be as wide as a row of the table.
        context: If true, the input is the pair `(context, ids)`, as for an encoder with a decoder. Both are
            looked up in the one table, and the body gets the pair of their vectors.
    """
    require_layer(embedding, "tied's embedding")
    require_layer(body, "tied's body")
    require_flag(context, "tied's context")
    chain = (partial(wire, _embedding_both) if context else connect)(embedding=embedding, body=body)

    def init(key: jax.Array, x: Tree) -> Weights:
        weights = chain.init(key, x)
        jax.eval_shape(forward, weights, x, INFERENCE)
        return weights

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        hidden, cache = chain.forward(weights, x, mode)
        _require_fit(weights["embedding"], hidden)
        table, _ = _table(weights, cache)
        logits, scores = dense(len(table), bias=False).forward(_as_weights(table), hidden, mode)
        return logits, _TiedCache(cache, scores)

    def backward(weights: Weights, cache: _TiedCache, dy: Tree) -> tuple[Tree, Weights]:
        table, is_frozen = _table(weights, cache)
        scores, given = dense(len(table), bias=False), (_as_weights(table), cache.scores, dy)
        dhidden, by_scores = scores.backward(*given)
        dx, grads = chain.backward(weights, cache.inner, dhidden)
        grads, messages = opened(grads)
        if not is_frozen:
            grads["embedding"]["table"] += by_scores["kernel"].T
            if any(each.path == _TABLE for each in of_kind("product", messages)):
                messages.append(_table_product(scores, *given))
        return dx, sent(grads, messages)

    def decode(weights: Weights, x: Tree, state: Tree, at: Cursor) -> tuple[jax.Array, Tree]:
        hidden, state = Part(chain).decode(weights, x, state, at, is_last=True)
        table = weights["embedding"]["table"].astype(hidden.dtype)
        return times_transposed(needed(hidden, at), table).astype(hidden.dtype), state

    fields: dict[str, Any] = ONLY_ROUTES | {
        "parts": chain.parts,
        "rebuild": Rebuild(partial(tied, context=context), by_name=True),
        "routing": chain.routing,
        "decode": decode,
    }
    return combinator(Layer(init, forward, backward, name="tied", **fields))


def _embedding_both(x: Tree, embedding: Any, body: Any) -> Tree:
    if not is_pair(x):
        raise LayerError("with context=True, the input must be the pair (context, ids)")
    return body(embedding(x[0]), embedding(x[1]))


def _table_product(scores: Layer, *arguments: Tree) -> Message:
    """The terms of the table's gradient from the scores, which are those of their kernel, transposed."""
    shown = showing(scores)
    assert shown is not None
    _, [of_kernel] = opened(shown.backward(*arguments)[1])
    hidden, dlogits, real = of_kernel.value.left, of_kernel.value.right, of_kernel.value.real
    return message("product", _TABLE, Outer(dlogits, hidden, real, dlogits.shape[-1]))


def _as_weights(table: jax.Array) -> Weights:
    return {"kernel": noted(table.T, Transposed(table))}


def _table(weights: Weights, cache: Cache) -> tuple[jax.Array, bool]:
    """The table, and whether it is a constant, as one with a next value is."""
    table = weights["embedding"]["table"]
    is_frozen = find_next_values(weights, cache)["embedding"]["table"] is not None
    return as_constants(table) if is_frozen else table, is_frozen


def _require_fit(own: Weights, hidden: Tree) -> None:
    if not (isinstance(own, dict) and getattr(own.get("table"), "ndim", 0) == 2):
        raise LayerError(
            f"its first part must be an embedding, with the weight table, but has {describe(own)}; "
            "put every other layer in the body"
        )
    floats("batch", "...", "features")(hidden)
    if (given := values_of(hidden).shape[-1]) != (width := own["table"].shape[1]):
        raise LayerError(
            f"the body gives {given} features, but the table's rows have {width}; "
            f"end the body with dense({width})"
        )
