"""A layer whose kernel is `base + scale × down @ up`.

The layer itself is given that sum, and so needs to know nothing of adapters. It runs in float32 or wider,
since bfloat16 would round a small change out of the sum. With G for the sum's gradient,

    ddown = scale × G @ upᵀ        dup = scale × downᵀ @ G

G is as large as the base. But it is `inputᵀ @ doutput`, and the layer's `products` are those two factors. So
the narrow products are taken first, and G is never formed:

    ddown = inputᵀ @ (scale × doutput @ upᵀ)        dup = (scale × input @ down)ᵀ @ doutput
"""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import field, replace

import jax
import jax.numpy as jnp

from funnet.core import Layer, Mode, Tree, Weights
from funnet.core.channels import message, of_kind, opened, sent
from funnet.core.part import call, output_like
from funnet.core.state import Kept, find_next_values, record
from funnet.ops.products import Each, Product, showing
from funnet.ops.rows import take_rows
from funnet.utils.gradients import ShapeTree, as_gradient, is_float, require_dx, wide
from funnet.utils.origins import LowRank, noting
from funnet.utils.trees import by_path, join, keys_of, replaced


@record
class Adapted:
    """Stands among the weights for one kernel, so that every combinator carries its adapter with it.

    `down` has the shape of `base`, but for a last axis as long as the rank, and `up` is `(rank, outputs)`.
    Inside a `repeat`, all three have the blocks on a first axis.
    """

    base: jax.Array
    down: jax.Array
    up: jax.Array
    scale: float = field(metadata={"static": True})

    def merged(self) -> jax.Array:
        """The kernel, in float32 or wider."""
        base, down, up = self.parts()
        return base.astype(up.dtype) + (down @ up).reshape(base.shape)

    def parts(self) -> LowRank:
        """The kernel's parts, with the scale in `up`."""
        down, up = self._factors()
        return LowRank(self.base, down, self.scale * up)

    def from_gradient(self, dkernel: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The gradients of `down` and `up`, from the kernel's. It may have a first axis for the examples."""
        down, up = self._factors()
        return self.scale * dkernel @ up.mT, self.scale * down.mT @ dkernel

    def from_product(self, product: Product) -> tuple[Product, Product]:
        """The products of `down` and `up`, from the kernel's."""
        if isinstance(product, Each) or (outer := product.outer()).right.ndim > 3:  # It is in groups.
            each = product.each()
            ddown, dup = self.from_gradient(self.as_matrices(each, each.shape[:1]))
            return Each(ddown), Each(dup)
        down, up = self._factors()
        narrowed = take_rows(down, outer.left) if outer.is_lookup else outer.left @ down
        return (
            replace(outer, right=self.scale * outer.right @ up.T),
            replace(outer, left=self.scale * narrowed, inputs=up.shape[0]),
        )

    def as_matrices(self, like_base: jax.Array, examples: tuple[int, ...] = ()) -> jax.Array:
        """An array of the base's size, with one axis for all its inputs."""
        blocks = self.up.shape[:-2]
        inputs = math.prod(self.base.shape[len(blocks) : -1])
        return like_base.reshape(*examples, *blocks, inputs, like_base.shape[-1])

    def _factors(self) -> tuple[jax.Array, jax.Array]:
        dtype = wide(self.base.dtype)
        return self.as_matrices(self.down).astype(dtype), self.up.astype(dtype)


def adapted(layer: Layer, kernels: Collection[str], sends_products: bool) -> Layer:
    """`layer`, whose weights at these paths are `Adapted`, as are their gradients."""
    shown = showing(layer)

    @contextmanager
    def merging(weights: Weights) -> Iterator[Weights]:
        given = adapters_in(weights)
        sums = {path: given[path].merged() for path in kernels}
        with noting(
            (sums[path], given[path].parts()) for path in kernels if given[path].base.dtype == "float32"
        ):
            yield replaced(weights, sums)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        with merging(weights) as own:
            y, cache = call(layer, "forward", own, wide_x := _widened(x), mode)
        if ShapeTree.of(wide_x) != ShapeTree.of(x):  # The output gets the dtype that it has without adapters.
            bases = {path: adapters_in(weights)[path].base for path in kernels}
            like = output_like(layer, replaced(weights, bases), x, mode)
            y = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), y, like)
        return y, Kept(find_next_values(own, cache), (cache, ShapeTree.of(x)))

    def backward(weights: Weights, kept: Kept, dy: Tree) -> tuple[Tree, Weights]:
        cache, x = kept.rest
        with merging(weights) as own:
            dx, grads = call(shown or layer, "backward", own, cache, _widened(dy))
        require_dx(dx, x.tree, "", layer.name)
        grads, messages = opened(grads)
        products = {} if shown is None else {each.path: each.value for each in of_kind("product", messages)}
        messages = [each for each in messages if shown is None or each.kind != "product"]
        formed, given = by_path(grads), adapters_in(weights)

        def gradient(path: str) -> Adapted:
            own = given[path]
            with jax.numpy_rank_promotion("allow"):
                if shown is None:
                    ddown, dup = own.from_gradient(own.as_matrices(formed[path]))
                else:
                    of_down, of_up = own.from_product(products[path])
                    ddown, dup = of_down.total(), of_up.total()
            if sends_products:
                messages.append(message("product", join(path, "down"), of_down))
                messages.append(message("product", join(path, "up"), of_up))
            ddown = ddown.reshape(own.down.shape).astype(own.down.dtype)
            return Adapted(jnp.zeros_like(own.base), ddown, dup.astype(own.up.dtype), own.scale)

        grads = replaced(grads, {path: gradient(path) for path in kernels})
        return as_gradient(dx, x.tree), sent(grads, messages)

    return Layer(layer.init, forward, backward, name=layer.name, exact=layer.exact)


def adapters_in(tree: Tree) -> dict[str, Adapted]:
    """Each `Adapted` in `tree`, by path."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=_is_adapted)
    return {join(*keys_of(key_path)): leaf for key_path, leaf in leaves if _is_adapted(leaf)}


def _widened(tree: Tree) -> Tree:
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf, wide(jnp.result_type(leaf))) if is_float(leaf) else leaf, tree
    )


def _is_adapted(node: object) -> bool:
    return isinstance(node, Adapted)
