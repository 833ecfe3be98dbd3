"""The one traversal of a network."""

from collections.abc import Callable

from funnet.core.errors import LayerError
from funnet.core.layer import Layer, require_layer
from funnet.core.paths import join


def rewrite(net: Layer, f: Callable[[str, Layer], Layer]) -> Layer:
    """Replace every layer of `net`, combinators too, by `f(path, layer)`.

    Parts come first, so `f` sees a combinator already rebuilt from its new parts. One whose parts
    all came back unchanged is not rebuilt.

    Examples:
        >>> import funnet as fn
        >>> net = fn.dense(8) >> fn.relu() >> fn.dense(2)
        >>> fn.rewrite(net, lambda path, layer: fn.tanh() if layer.name == "relu" else layer)
        connect(dense, tanh, dense)
    """

    def visit(path: str, layer: Layer) -> Layer:
        parts = {key: visit(join(path, key), part) for key, part in layer.parts.items()}
        if layer.rebuild is not None and parts != layer.parts:
            old, layer = layer, layer.rebuild(parts)
            require_layer(layer, f"what rebuild returns at {path!r}")
            if layer.parts == old.parts:
                raise LayerError(
                    "its rebuild must use the parts that it is given, not the old ones", path, old.name
                )
            if any(new in parts.values() and new is not parts.get(key) for key, new in layer.parts.items()):
                raise LayerError("its rebuild must leave each part under its own key", path, old.name)
        layer = f(path, layer)
        require_layer(layer, f"what rewrite's function returns at {path!r}")
        return layer

    require_layer(net, "the network")
    return visit("", net)
