"""Any acyclic network, written as an ordinary function."""

from collections.abc import Callable
from functools import partial

import jax

from funnet.combinators.wiring import Maker, Wiring, propagate
from funnet.core import INFERENCE, Layer, LayerError, Mode, Tree, Weights
from funnet.core.builtin import builtin
from funnet.core.combinator import Parts, Rebuild, combinator
from funnet.core.errors import MissingArgument, outline
from funnet.core.state import Kept


@builtin
def wire(function: Callable[..., Tree], /, **layers: Layer) -> Layer:
    """The layer that computes `function(x, **layers)`. Its weights are a dict by name.

    `x` holds a graph node for each array or `Padded` of the input. Each layer is a function from
    nodes to nodes, and `funnet.graph`'s operators work between the calls.

    The backward pass is backward propagation on that graph. A node that is used twice gets the sum
    of two gradients. So do the weights of a layer that is called twice, which the calls share.

    Examples:
        >>> import jax.numpy as jnp
        >>> import funnet as fn
        >>> def gated(x, gate, value):
        ...     return x + fn.graph.sigmoid(gate(x)) * value(x)
        >>> net = wire(gated, gate=fn.dense(3), value=fn.dense(3))
        >>> sorted(net.init(jax.random.key(0), jnp.ones((2, 3))))
        ['gate', 'value']
    """
    if isinstance(function, Layer) or not callable(function):
        raise TypeError(
            f"wire takes a function of (x, **layers) and then the layers by name, not {function!r}"
        )
    parts, identity = Parts(wire, (), layers), object()

    def run(x: Tree, mode: Mode, find: Callable[[str, Maker], Weights]) -> tuple[Tree, Kept]:
        wiring = Wiring(x, mode, find, reserved=layers.keys())
        try:
            result = function(wiring.inputs, **{at: partial(wiring.call, parts[at]) for at in layers})
        except MissingArgument as error:
            raise LayerError("the function may call only the layers that wire is given by name") from error
        y, kept = wiring.finish(result, identity)
        if idle := [at for at in layers if at not in kept.next]:
            raise LayerError(f"the function never calls {idle[0]}; call it, or leave it out")
        return y, kept

    def init(key: jax.Array, x: Tree) -> Weights:
        makers: dict[str, Maker] = {}

        def find(name: str, maker: Maker) -> Weights:
            return makers.setdefault(name, maker)(key)

        jax.eval_shape(lambda x: run(x, INFERENCE, find)[0], x)
        keys = jax.random.split(key, len(makers))
        return {name: make(key) for (name, make), key in zip(makers.items(), keys, strict=True)} or ()

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        def refuse(fault: str) -> LayerError:
            return LayerError(f"{fault} {outline(weights)}; pass the weights that this network made")

        def find(name: str, maker: Maker) -> Weights:
            if not (isinstance(weights, dict) and name in weights):
                raise refuse(f"the weights must be a dict with an entry for {name}, not")
            return weights[name]

        y, kept = run(x, mode, find)
        if len(weights) > len(kept.next):
            raise refuse(f"the weights must have only the keys {list(kept.next)}, but are")
        return y, kept

    rebuild = Rebuild(partial(wire, function), by_name=True)
    return combinator(Layer(init, forward, propagate, name="wire", parts=parts.layers, rebuild=rebuild))
