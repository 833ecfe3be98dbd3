"""`native`: a network whose operations run on the C++ kernels."""

import dataclasses
import functools

from funnet.core import Layer
from funnet.core.builtin import marked, unedited
from funnet.core.layer import Inside, require_layer, with_inside
from funnet.cpu import library
from funnet.transforms.fusion import fused, on_kernels


def native(net: Layer) -> Layer:
    """Return a version of `net` that runs on funnet's own C++ kernels, to be faster on a CPU.

    It has the same weights, paths, state, dropout masks and errors, and its results agree up to rounding.
    `train`, `predict` and the scores such as `accuracy` call `native` for you.

    The built-in layers get the kernels wherever they are called, also inside your own layers and combinators.
    The kernels work only on float32 and on one device. Anything else is left to XLA, JAX's compiler. If the
    kernels are not installed, or the environment variable `FUNNET_NATIVE` is 0, the result is `net` itself.

    Examples:
        >>> import funnet as fn
        >>> fn.native(fn.conv2d(8, 3) >> fn.relu() >> fn.max_pool2d(2))
        connect(conv2d, relu, max_pool2d)
    """
    require_layer(net, "the network")
    return net if library.choice().instruction_set is None else _rewritten(net)


def _rewritten(layer: Layer) -> Layer:
    if (inside := layer._inside) is not None:
        return _wrapped_again(inside, _rewritten(inside.layer))
    kind, rebuild = unedited(layer), layer.rebuild
    parts = {key: _rewritten(part) for key, part in layer.parts.items()}
    if kind and rebuild:
        return fused(rebuild(parts))
    # A user's combinator runs as it was made, so that no result depends on its `rebuild` being right.
    changed = dataclasses.replace(on_kernels(layer), parts=parts)
    return marked(changed, kind, layer.settings) if kind else changed


def _wrapped_again(inside: Inside, layer: Layer) -> Layer:
    """`layer` under its rule or tap, whose own code is on the kernels too."""
    again = functools.partial(_wrapped_again, inside)
    return with_inside(on_kernels(inside.again(layer)), Inside(layer, again, inside.by))
