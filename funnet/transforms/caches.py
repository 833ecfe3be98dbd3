"""Layers that keep something else in place of their caches: `swap_cache`, and `compress`, a use of it."""

import itertools
import math
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from funnet.combinators.wrappers import wrapper
from funnet.core import Cache, Layer, LayerError, Mode, Part, Tree, Weights, describe
from funnet.core.building import as_made_by
from funnet.core.channels import Note, map_notes, notes_in, with_notes
from funnet.core.combinator import ONLY_ROUTES, memo_of_the_pass
from funnet.core.layer import rewrite_as, under_rules
from funnet.core.part import call, locating
from funnet.core.state import Exact, Kept, State, find_next_values, record
from funnet.ops.backend import only_after
from funnet.ops.hashing import hashed
from funnet.ops.native import using_kernels
from funnet.ops.quantize import Quantized, quantized
from funnet.transforms.native import is_native
from funnet.transforms.rules import Names, Paths, edited
from funnet.utils.arguments import require_flag
from funnet.utils.gradients import ShapeTree, is_float
from funnet.utils.jit import is_key
from funnet.utils.origins import cast


def swap_cache(
    net: Layer,
    pack: Callable[..., Tree],
    unpack: Callable[[Tree], Cache],
    *,
    path: Paths = None,
    name: Names = None,
    exact: bool = False,
    with_key: bool = False,
) -> Layer:
    """Return a copy of `net` in which the chosen layers keep `pack(cache)`, and go back on `unpack` of that.

    The weights, the outputs and the running statistics do not change.

    Each chosen layer packs its own cache, so an array that two of them keep is packed twice.

    Args:
        pack: A function from a layer's cache, which is a pytree, to any pytree of arrays.
        unpack: A function from that to a cache with the first one's structure and shapes. Each array gets
            its old dtype back, so `pack` may simply cast.
        path: One or several paths of layers, as for `swap_backward`.
        name: One or several kinds of layer, such as `"dense"`.
        exact: Pass `True` if nothing is lost, and `check` will test that the gradient is still true.
        with_key: If true, `pack` takes `(cache, key)`, with a random key of its own for each call.
    """
    if not (callable(pack) and callable(unpack)):
        raise TypeError("swap_cache takes the network and then two functions, pack and unpack")
    require_flag(with_key, "with_key")

    def packed(cache: Cache, weights: Weights, ends: Tree, mode: Mode) -> Tree:
        key = jax.random.key(0) if mode.key is None else mode.key  # The layer itself gets it unfolded.
        return pack(cache, jax.random.fold_in(key, 2**31 - 3)) if with_key else pack(cache)

    def unpacked(kept: Tree, dy: Tree) -> Cache:
        return unpack(only_after(kept, dy))

    swap = partial(_swapped, swap_cache, {"exact": exact}, packed, unpacked)
    return edited(net, path, name, lambda at, layer: swap(layer))


def compress(net: Layer, bits: int = 8, *, path: Paths = None, name: Names = None) -> Layer:
    """Return a copy of `net` whose layers keep their activations in 8, 4 or 2 bits, to train in less memory.

    The weights and outputs do not change. The rounding is stochastic and unbiased, so the gradients get
    noise. An array that several layers keep is kept once. Small arrays such as a norm's statistics stay as
    they are, and so do weights, integers, what `lift` keeps, and whatever is wrapped in `Exact`.

    An array counts as small with fewer than 32 values an example, or fewer than half as many as both the
    layer's input and its output. What a combinator keeps itself stays too. Booleans take one bit. If two
    calls choose one layer, the later counts.

    Args:
        path: One or several paths, as for `swap_backward`. A combinator stands for all the layers in it.
        name: One or several kinds of layer. With neither of these two, every layer is chosen.

    Examples:
        >>> import funnet as fn
        >>> net = compress(fn.repeat(fn.residual(fn.dense(64) >> fn.relu()), 12), bits=4)
    """
    if type(bits) is not int or bits not in (8, 4, 2):
        raise ValueError(f"bits must be 8, 4 or 2, not {bits!r}")
    swap = partial(_swapped, compress, {"bits": bits}, partial(_rounded, bits), _restored)

    def each_leaf(at: str, chosen: Layer) -> Layer:
        return rewrite_as(
            under_rules, chosen, lambda at, part: part if under_rules(part).parts else swap(part)
        )

    return each_leaf("", net) if path is None and name is None else edited(net, path, name, each_leaf)


@record
class _Gap(Note):
    """Stands for a note while a cache is packed. The note itself stays where `backprop` can answer it."""


def _swapped(maker: Any, settings: dict[str, Any], pack: Any, unpack: Any, layer: Layer) -> Layer:
    """`pack` takes `(cache, weights, (x, y), mode)`. `unpack` takes `(packed, dy)`, and must wait for `dy`.

    Otherwise XLA would unpack every cache at the start of the backward pass, and save nothing.
    """
    kernels: Any = using_kernels if is_native(layer) else nullcontext

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        y, cache = call(layer, "forward", weights, x, mode)
        bare = map_notes(cache, Note, lambda note: _Gap())
        with kernels(x):
            packed = pack(bare, weights, (x, y), mode)
        return y, Kept(find_next_values(weights, cache), (Exact(packed), ShapeTree.of(bare), notes_in(cache)))

    def backward(weights: Weights, kept: Kept, dy: Tree) -> tuple[Tree, Weights]:
        packed, like, notes = kept.rest
        with kernels(dy):
            cache = _conformed(unpack(packed.value, dy), like.tree)
        return call(layer, "backward", weights, with_notes(cache, notes), dy)

    again, exact = partial(_swapped, maker, settings, pack, unpack), settings.get("exact", False)
    fields = ONLY_ROUTES | {"decode": partial(Part(layer).decode, is_last=True), "exact": exact}
    bare = wrapper(maker.__name__, layer, again, layer.init, forward, backward, **fields)
    return as_made_by(maker, locating(bare), settings)


def _conformed(cache: Cache, like: Cache) -> Cache:
    (new, structure), (old, old_structure) = jax.tree.flatten(cache), jax.tree.flatten(like)
    if (structure, *map(jnp.shape, new)) != (old_structure, *map(jnp.shape, old)):
        raise LayerError(
            f"unpack must give back the cache's structure and shapes, with the arrays {describe(old)}, "
            f"but its result has {describe(new)}; jax.tree.map keeps the structure"
        )
    return jax.tree.map(lambda leaf, old: leaf if is_key(leaf) else cast(leaf, old.dtype), cache, like)


def _rounded(bits: int, cache: Cache, weights: Weights, ends: Tree, mode: Mode) -> Tree:
    """An activation is at least half as large as the layer's input or output, and a statistic is not."""
    least = max(min(max(map(_per_example, jax.tree.leaves(end)), default=0) for end in ends) / 2, 32)
    done, trace, numbers = memo_of_the_pass(), get_opaque_trace_state(), itertools.count()
    of_weights = set(map(id, jax.tree.leaves(weights)))
    # The key's own bits serve as the seed. Drawing from it takes so many steps that XLA would round later.
    seed = jnp.uint32(len(done)) if mode.key is None else jax.random.key_data(mode.key).sum(dtype=jnp.uint32)

    def one(leaf: Any) -> Any:
        can_shrink = isinstance(leaf, jax.Array) and (is_float(leaf) or leaf.dtype == bool)
        if not can_shrink or id(leaf) in of_weights or _per_example(leaf) < least:
            return leaf
        # The reference is weak, so that outside `jit` the array goes once the pass has finished with it.
        if id(leaf) not in done or done[id(leaf)][0]() is not leaf or done[id(leaf)][1] != trace:
            own_seed = hashed(seed, jnp.uint32(next(numbers)))
            done[id(leaf)] = weakref.ref(leaf), trace, quantized(leaf, own_seed, bits)
        return done[id(leaf)][2]

    return jax.tree.map(one, cache, is_leaf=lambda node: isinstance(node, Exact | State))


def _per_example(array: Any) -> int:
    return math.prod(jnp.shape(array)[1:])


def _restored(packed: Tree, dy: Tree) -> Cache:
    leaves, structure = jax.tree.flatten(packed, is_leaf=lambda node: isinstance(node, Quantized | Exact))
    return jax.tree.unflatten(structure, [a.restored(dy) if isinstance(a, Quantized) else a for a in leaves])
