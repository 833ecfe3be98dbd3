"""A network without what only training needs. It has the same paths, and the same outputs at inference."""

from funnet.adapters.lora import merged_bases, with_wide_tables
from funnet.analysis.rule_state import parted
from funnet.combinators.wrappers import wrapper
from funnet.core import Cache, Layer, Mode, Tree, Weights
from funnet.core.builtin import marked, unedited
from funnet.core.chain import connect
from funnet.core.paths import replaced
from funnet.layers.activations import identity


def simplified_weights(net: Layer, weights: Weights) -> Weights:
    """The weights of `simplified(net)`, in which any adapters are merged."""
    merged = {path: {"base": base} for path, base in merged_bases(net, weights).items()}
    return with_wide_tables(replaced(weights, merged)) if merged else weights


def simplified(layer: Layer) -> Layer:
    """`layer`, without its rules, taps, penalties and adapters."""
    if (inside := layer._inside) is not None:
        has_state = layer.init is not inside.layer.init  # Only a rule's state changes what `init` makes.
        return _past_rule_state(simplified(inside.layer)) if has_state else simplified(inside.layer)
    parts = {at: simplified(part) for at, part in layer.parts.items()}
    match unedited(layer):
        case "automatic":
            return simplified(layer.settings["net"])
        case "frozen" | "recompute":
            return parts[""]
        case "lora":
            return connect(base=parts["base"])
        case "penalty":
            return identity()
    return layer if layer.rebuild is None or parts == layer.parts else layer.rebuild(parts)


def _past_rule_state(layer: Layer) -> Layer:
    """`layer`, for weights that hold a rule's state too."""

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        return layer(parted(weights)[0], x, mode), ()

    return marked(
        wrapper(layer.name, layer, _past_rule_state, layer.init, forward, layer.backward), "rule", {}
    )
