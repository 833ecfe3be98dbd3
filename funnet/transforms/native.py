"""`native`: a network whose operations run on the C++ kernels, where neighbours may be fused into one.

A fused chain has the parts, paths, weights and keys of `connect`.

A batch norm's output is cheap to make again from its cache, so the layer after it need not keep it.

Its backward pass goes by the cache, and not by the parts. So a copy whose parts are wrapped, as when an
error is being located, can still go back from a fused forward pass.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import jax
import jax.numpy as jnp

from funnet.core import Backward, Cache, Forward, Layer, LayerError, Mode, Part, PartKey, Tree, Weights, chain
from funnet.core.building import as_made_by, wrap
from funnet.core.chain import chained_decode, chained_init
from funnet.core.combinator import Parts
from funnet.core.layer import Opened, Wrapping, require_layer, rewrite_as, set_fields
from funnet.core.part import PartCache, output_like
from funnet.core.state import Static, Wrapped, record
from funnet.layers import activations
from funnet.layers.batch_norm import bare_batch_norm, batch_norm
from funnet.layers.channel_norm import Activation, NormCache
from funnet.layers.convolution import conv1d, conv2d
from funnet.layers.group_norm import bare_group_norm, group_norm
from funnet.layers.pooling import max_pool1d, max_pool2d
from funnet.ops.backend import barrier
from funnet.ops.convolution import Convolution
from funnet.ops.native import choice, suit_the_kernels, using_kernels, with_kernels
from funnet.ops.products import convolution_products, is_showing, showing
from funnet.ops.window import Sizes
from funnet.utils.gradients import ShapeTree
from funnet.utils.origins import cast
from funnet.utils.trees import by_place, join, with_leaves
from funnet.validation.guarded import cast_floats, casting, checked_dy
from funnet.validation.inputs import is_array
from funnet.validation.windows import sliding


def native(net: Layer) -> Layer:
    """Return a version of `net` that runs on funnet's own C++ kernels, to be faster on a CPU.

    It has the same weights, paths, state, dropout masks and errors, and its results agree up to rounding.
    `train`, `predict` and the scores such as `accuracy` call `native` for you.

    The built-in layers get the kernels wherever they are called, also inside your own layers and combinators.
    The kernels work on float32 and bfloat16, on one device. Anything else is left to XLA, JAX's compiler. If
    the kernels are not installed, or the environment variable `FUNNET_NATIVE` is 0, the result is `net`
    itself.

    Examples:
        >>> import funnet as fn
        >>> fn.native(fn.conv2d(8, 3) >> fn.relu() >> fn.max_pool2d(2))
        connect(conv2d, relu, max_pool2d)
    """
    require_layer(net, "the network")
    return net if choice().instruction_set is None else rewrite_as(_opened, net, _on_kernels_or_fused)


def _opened(layer: Layer) -> Layer | Opened:
    if (wrapping := layer.wrapping) is not None and wrapping.by != "automatic":
        return Opened({"": wrapping.layer}, lambda parts: _wrapped_again(wrapping, parts[""]))
    if layer.made_by is not None:
        return layer
    # A user's combinator runs as it was made, so that no result depends on its `rebuild` being right.
    return Opened(layer.parts, lambda parts: dataclasses.replace(on_kernels(layer), parts=parts))


def _on_kernels_or_fused(path: str, layer: Layer) -> Layer:
    if layer.parts or (layer.wrapping is not None and layer.wrapping.by != "automatic"):
        return fused(layer)
    return set_fields(on_kernels(layer), made_by=layer.made_by, wrapping=layer.wrapping)


def _wrapped_again(wrapping: Wrapping, layer: Layer) -> Layer:
    """`layer` under its rule or tap, whose own code is on the kernels too."""
    again = wrapping._replace(layer=layer, again=functools.partial(_wrapped_again, wrapping))
    return set_fields(on_kernels(wrapping.again(layer)), wrapping=again)


_LARGEST_POOL = 11
_AFTER_A_NORM: dict[object, Activation] = {
    activations.relu: Activation.RELU,
    activations.silu: Activation.SILU,
}


@record
class _Fused(Wrapped):
    """The cache of a fused run, at its first part."""

    layer: Static[Layer]


@record
class _Absorbed:
    """The cache of the run's other parts."""

    y: ShapeTree


def on_kernels(layer: Layer) -> Layer:
    """`layer`, whose operations run on the kernels whenever its weights and its `x` or `dy` suit them."""
    plain = layer.plain if layer.parts else layer.plain or layer
    return wrap(layer, _forward_on_kernels, _backward_on_kernels, plain=plain)


def _forward_on_kernels(forward: Forward, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
    return with_kernels(lambda: forward(weights, x, mode), weights, x)


def _backward_on_kernels(
    backward: Backward, weights: Weights, cache: Cache, dy: Tree
) -> tuple[Tree, Weights]:
    return with_kernels(lambda: backward(weights, cache, dy), weights, dy)


def is_native(net: Layer) -> bool:
    """Whether `native` made all of `net`, so that the code around its layers may use the kernels too."""
    is_wrapped = getattr(net.forward, "func", None) is _forward_on_kernels
    return is_wrapped or (bool(net.parts) and all(map(is_native, net.parts.values())))


def fused(layer: Layer) -> Layer:
    """`layer` or, if it is a chain with neighbours that can run as one kernel, a chain in which they do."""
    ordered = list(layer.parts.values())
    if layer.made_by is not chain.connect or not any(
        _fusion_of(ordered[at : at + 3]) for at in range(len(ordered))
    ):
        return layer
    named = {key: part for key, part in layer.parts.items() if isinstance(key, str)}
    new = connect(**named) if named else connect(*ordered)
    is_as_made = (layer.name, layer.exact) == (new.name, new.exact)
    return new if is_as_made else new.replace(name=layer.name, exact=layer.exact)


def connect(*layers: Layer, **named: Layer) -> Layer:
    """`fn.connect`, with fusion, and with batch norms' outputs left out of the cache."""
    parts = Parts(connect, layers, named, conform=False)
    keys, ordered = list(parts), list(parts.layers.values())
    fusions = {at: _fusion_of(ordered[number : number + 3]) for number, at in enumerate(keys)}

    def run_from(number: int, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, dict[PartKey, PartCache]]:
        """Run this part, and any that are fused with it."""
        first = keys[number]
        if (fusion := fusions[first]) is None or not (is_array(x) and suit_the_kernels(weights[first], x)):
            y, cache = parts[first].forward(weights[first], x, mode)
            return y, {first: cache}
        run, like = keys[number : number + fusion.length], x
        for at in run:  # Each part refuses here what it would refuse alone.
            like = output_like(parts[at].layer, weights[at], like, mode)
        y, cache = Part(fusion.layer).forward(weights[first], x, mode)
        caches = dict.fromkeys(run, replace(cache, inner=_Absorbed(ShapeTree.of(y))))
        return y, caches | {first: replace(cache, inner=_Fused(cache.inner, Static(fusion.layer)))}

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        modes, cache, of_a_norm = mode.split(len(keys)), dict[PartKey, PartCache](), None
        while (number := len(cache)) < len(keys):
            at, (y, caches) = keys[number], run_from(number, weights, x, modes[number])
            cache |= caches
            if of_a_norm is not None:
                cache[at] = replace(cache[at], inner=_without_input(cache[at].inner, x, of_a_norm.inner))
            is_a_norm = ordered[number].made_by is batch_norm and suit_the_kernels(weights[at], x)
            x, of_a_norm = y, caches[at] if is_a_norm else None
        return x, cache

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        grads = {}
        for at in reversed(keys):
            own = _with_input(cache[at].inner, dy)
            if isinstance(own, _Absorbed):
                dy, grads[at] = _checked(dy, own.y.tree, parts[at]), ()
            elif isinstance(own, _Fused):
                dx, grads[at] = own.layer.value.backward(weights[at], own.inner, dy)
                dy = cache[at].x.gradient([dx])
            else:
                dy, grads[at] = parts[at].backward(weights[at], replace(cache[at], inner=own), dy)
        return dy, grads

    return as_made_by(
        connect, parts.combine(chained_init(parts), forward, backward, decode=chained_decode(parts)), {}
    )


def _checked(dy: Tree, y: jax.ShapeDtypeStruct, part: Part) -> Tree:
    try:
        return checked_dy(dy, y)
    except LayerError as error:
        raise LayerError(error.reason, join(part.key), part.layer.name) from None


class _Fusion(NamedTuple):
    """A layer with the weights of the first of `length` neighbours, and the output of the last."""

    layer: Layer
    length: int


def _fusion_of(layers: Sequence[Layer]) -> _Fusion | None:
    """The longest run at the start of `layers` that has a kernel. Only the first of a run has weights."""
    first, kinds = layers[0], [layer.made_by for layer in layers]
    if first.name == "compress" and first.made_by is not None:
        alike = takewhile(lambda each: (each.name, each.settings) == (first.name, first.settings), layers)
        return _compressed_fusion(first, [each[""] for each in alike])
    if kinds[0] in (batch_norm, group_norm) and kinds[1:] and (activation := _AFTER_A_NORM.get(kinds[1])):
        epsilon = float(first.settings["epsilon"])
        if kinds[0] is batch_norm:
            norm = bare_batch_norm(float(first.settings["momentum"]), epsilon, [], activation)
        else:
            norm = bare_group_norm(int(first.settings["groups"]), epsilon, [], activation)
        return _as_a_fusion(casting(norm, "wide"), first, 2)
    if kinds[0] not in (conv1d, conv2d) or first.settings["groups"] != 1:
        return None
    # ReLU keeps the order of values, so it gives the same before a max pool as after it.
    pool, relu, count = None, False, 1
    for layer, kind in zip(layers[1:], kinds[1:], strict=True):
        if kind is activations.relu and not relu:
            relu = True
        elif kind is (max_pool1d if kinds[0] is conv1d else max_pool2d) and not pool and _tile(layer):
            pool = _tile(layer)
        else:
            break
        count += 1
    if count == 1:
        return None
    return _as_a_fusion(casting(_fused_convolution(first, pool, relu), "fastest"), first, count)


def _compressed_fusion(first: Layer, layers: Sequence[Layer]) -> _Fusion | None:
    """A ReLU that ends a pair stays apart. Its output shows exactly which units were on, and is shared."""
    fusion = _fusion_of(layers)
    if fusion is None or first.rebuild is None or (fusion.length, layers[1].made_by) == (2, activations.relu):
        return None
    return fusion._replace(layer=first.rebuild({"": fusion.layer}))


def _as_a_fusion(formula: Layer, first: Layer, length: int) -> _Fusion:
    layer = on_kernels(formula)
    return _Fusion((is_showing(first) and showing(layer)) or layer, length)


def _tile(pool: Layer) -> Sizes | None:
    """The size of a pool's windows, if they lie side by side with no padding."""
    size, stride, padding = (pool.settings[name] for name in ("window", "stride", "padding"))
    rank = 1 if pool.made_by is max_pool1d else 2
    place = sliding(pool.name, rank, size, size if stride is None else stride, padding)
    is_unpadded = place.pads is not None and not any(map(any, place.pads))
    fits = is_unpadded and place.size == place.stride and 1 < max(place.size) <= _LARGEST_POOL
    return place.size if fits else None


def _fused_convolution(convolution: Layer, pool: Sizes | None, relu: bool) -> Layer:
    """The bare formula. Its cache is its input and its winners."""
    arguments = [convolution.settings[name] for name in ("window", "stride", "padding", "dilation")]

    def placed(x: jax.Array) -> Convolution:
        return Convolution(sliding(convolution.name, x.ndim - 2, *arguments)(x.shape), 1, pool, relu)

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, Cache]:
        y, winners = placed(x).output(weights, x)
        return y, (x, winners)

    def backward(weights: Weights, cache: Cache, dy: jax.Array) -> tuple[jax.Array, Weights]:
        x, winners = cache
        return placed(x).input_gradient(weights, dy, winners), placed(x).weight_gradients(x, dy, winners)

    def products(weights: Weights, cache: Cache, dy: jax.Array) -> tuple[jax.Array, Tree]:
        x, winners = cache
        return placed(x).input_gradient(weights, dy, winners), convolution_products(placed(x), x, dy, winners)

    return Layer(convolution.init, forward, backward, name=convolution.name, products=products)


@record
class _WithoutInput(Wrapped):
    norm: NormCache
    places: Static[tuple[str, ...]]


def _without_input(cache: Cache, x: jax.Array, of_a_norm: Cache) -> Cache:
    """`cache`, with `None` wherever it holds the very array `x`, which a norm's cache can make again."""
    if not (places := tuple(at for at, leaf in by_place(cache).items() if leaf is x)):
        return cache
    while isinstance(of_a_norm, Wrapped):
        of_a_norm = of_a_norm.inner
    if of_a_norm.rest.activation.value == Activation.SILU:  # Its exponentials are too slow to make twice.
        return cache
    return _WithoutInput(with_leaves(cache, dict.fromkeys(places)), of_a_norm.rest, Static(places))


def _with_input(cache: Cache, dy: Tree) -> Cache:
    """Undo `_without_input`.

    The input is made once `dy` exists. Otherwise XLA would see the same work twice, and keep the first.
    """
    if not isinstance(cache, _WithoutInput):
        return cache
    with using_kernels():
        given, dy = cast_floats((cache.norm.given, dy), jnp.float32)
        norm = cache.norm._replace(given=given._replace(scale=barrier(given.scale, dy)))
        x = cast(norm.output(), cache.norm.given.x.dtype)
    return with_leaves(cache.inner, dict.fromkeys(cache.places.value, x))
