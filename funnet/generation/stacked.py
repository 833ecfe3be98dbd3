"""One block of a stacked array, left where it is.

A scan copies each block's weights out of their stack. With one token, that takes longer than the products do.
"""

import jax
import jax.numpy as jnp

from funnet.core.state import record
from funnet.core.types import Tree, Weights
from funnet.cpu import dense
from funnet.cpu.shapes import as_rows, bias_of, like_rows_of
from funnet.cpu.swapping import suit_the_kernels


@record
class Block:
    """Stands for `stack[number]`."""

    stack: jax.Array
    number: jax.Array

    @classmethod
    def of(cls, array: "jax.Array | Block") -> "Block":
        """An array is the only block of a stack."""
        return array if isinstance(array, Block) else cls(array[None], jnp.int32(0))

    @property
    def value(self) -> jax.Array:
        return self.stack[self.number]


def copied_out(tree: Tree) -> Tree:
    """`tree`, with an array for each `Block`."""
    return jax.tree.map(lambda leaf: leaf.value if _is_block(leaf) else leaf, tree, is_leaf=_is_block)


def projected(weights: Weights, x: jax.Array) -> jax.Array:
    """The output of a dense layer, whose kernel may be a `Block`."""
    kernel = Block.of(weights["kernel"])
    bias = bias_of(weights, kernel.stack.shape[-1])
    if suit_the_kernels((kernel.stack, bias), x):
        return like_rows_of(x, dense.dense_of_block(as_rows(x), kernel.stack, kernel.number, bias))
    return like_rows_of(x, as_rows(x) @ kernel.value.astype(x.dtype) + bias.astype(x.dtype)[None])


def _is_block(node: object) -> bool:
    return isinstance(node, Block)
