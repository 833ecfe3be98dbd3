"""An embedding whose table is also the output layer."""

import jax

from funnet.core.calls import input_like
from funnet.core.chain import connect
from funnet.core.errors import LayerError, describe
from funnet.core.layer import Layer, require_layer
from funnet.core.locate import locating
from funnet.core.mode import INFERENCE, Mode
from funnet.core.state import Kept, offered
from funnet.core.types import PartKey, Tree, Weights
from funnet.layers.dense import dense
from funnet.layers.shared.masks import float_values_of


def tied(embedding: Layer, body: Layer) -> Layer:
    """`logits = body(embedding(ids)) @ tableᵀ`: each token is scored by its own embedding.

    Weights: `embedding`, which holds the `table`, and `body`.

    The last step is a `dense` layer whose kernel is `tableᵀ`. So the table is used twice, and its
    gradient is the embedding's plus that kernel's, transposed. A frozen embedding gets neither.
    """
    require_layer(embedding, "tied's embedding")
    require_layer(body, "tied's body")
    chain = connect(embedding=embedding, body=body)

    def init(key: jax.Array, x: Tree) -> Weights:
        weights = chain.init(key, x)
        jax.eval_shape(forward, weights, input_like(x), INFERENCE)
        return weights

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        hidden, cache = chain.forward(weights, x, mode)
        table = _table(weights, offers := offered(weights, cache))
        if (width := float_values_of(hidden, ("batch", "...", "features")).shape[-1]) != table.shape[1]:
            raise LayerError(
                f"the body gives {width} features, but the table's rows have {table.shape[1]}; "
                f"end the body with dense({table.shape[1]})"
            )
        logits, scored = dense(len(table), bias=False).forward({"kernel": table.T}, hidden, mode)
        return logits, Kept(offers, (cache, scored))

    def backward(weights: Weights, kept: Kept, dy: Tree) -> tuple[Tree, Weights]:
        (cache, scored), table = kept.rest, _table(weights, kept.next)
        dhidden, by_scores = dense(len(table), bias=False).backward({"kernel": table.T}, scored, dy)
        dx, grads = chain.backward(weights, cache, dhidden)
        if kept.next["embedding"]["table"] is None:
            grads["embedding"]["table"] += by_scores["kernel"].T
        return dx, grads

    def rebuild(parts: dict[PartKey, Layer]) -> Layer:
        return tied(parts["embedding"], parts["body"])

    return locating(Layer(init, forward, backward, name="tied", parts=chain.parts, rebuild=rebuild))


def _table(weights: Weights, offers: Tree) -> jax.Array:
    """The table, which is a constant if it is offered a next value, as a frozen one is."""
    own = weights["embedding"]
    if not (isinstance(own, dict) and getattr(own.get("table"), "ndim", 0) == 2):
        raise LayerError(
            f"its first part must be an embedding, with the weight table, but has {describe(own)}; "
            "put every other layer in the body"
        )
    return own["table"] if offers["embedding"]["table"] is None else jax.lax.stop_gradient(own["table"])
