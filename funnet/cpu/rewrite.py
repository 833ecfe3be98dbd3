"""`native`: which layers of a network move onto the kernels."""

from funnet.core.builtin import unedited
from funnet.core.layer import Layer, require_layer, tap_around
from funnet.cpu import attention, barrier, chain, convolution, dense, gelu, library, norms, pooling, recurrent
from funnet.cpu.chain import fusion_of
from funnet.cpu.swapping import Formula, swapped


def native(net: Layer) -> Layer:
    """Return a version of `net` that runs on funnet's own C++ kernels, to be faster on a CPU.

    It has the same weights, paths, state, dropout masks and errors, and its results agree up to rounding.
    `train`, `predict` and the scores such as `accuracy` call `native` for you.

    The kernels work only on float32 and on one device. Anything else is left to XLA, JAX's compiler, and so
    are edited layers and your own layers and combinators. If the kernels are not installed, or the
    environment variable `FUNNET_NATIVE` is 0, the result is `net` itself.

    Examples:
        >>> import funnet as fn
        >>> fn.native(fn.conv2d(8, 3) >> fn.relu() >> fn.max_pool2d(2))
        connect(conv2d, relu, max_pool2d)
    """
    require_layer(net, "the network")
    return net if library.choice().instruction_set is None else _rewritten(net)


def _rewritten(layer: Layer) -> Layer:
    if (inside := tap_around(layer)) is not None:
        return inside.again(_rewritten(inside.layer))
    if unedited(layer) is None:
        return layer
    if layer.rebuild is None:
        formula = _formula_for(layer)
        return layer if formula is None else swapped(layer, formula)
    parts = {key: _rewritten(part) for key, part in layer.parts.items()}
    ordered = list(parts.values())
    if unedited(layer) == "connect" and any(fusion_of(ordered[at : at + 3]) for at in range(len(ordered))):
        named = {key: part for key, part in parts.items() if isinstance(key, str)}
        fused = chain.connect(**named) if named else chain.connect(*ordered)
        is_as_made = (layer.name, layer.exact) == (fused.name, fused.exact)
        return fused if is_as_made else fused.replace(name=layer.name, exact=layer.exact)
    return layer if parts == layer.parts else layer.rebuild(parts)


def _formula_for(layer: Layer) -> Formula | None:
    match unedited(layer):
        case "dense" if layer.settings["features"] > 1:  # One column would leave a vector nearly empty.
            return dense.formula
        case "conv1d" | "conv2d" if layer.settings["groups"] == 1:
            return convolution.formula
        case "max_pool1d" | "max_pool2d" if pooling.max_gains(layer):
            return pooling.max_formula
        case "avg_pool1d" | "avg_pool2d" if pooling.average_gains(layer):
            return pooling.average_formula
        case "relu":
            return barrier.relu_formula
        case "gelu" if layer.settings["approximate"]:
            return gelu.formula
        case "batch_norm":
            return norms.batch_formula
        case "layer_norm" | "rms_norm":
            return norms.layer_formula
        case "rnn" | "lstm" | "gru":
            return recurrent.formula
        case "attention":
            return attention.formula
    return None
