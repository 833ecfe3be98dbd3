"""An optimiser that sees the weights of a stack one block at a time."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from funnet.core import Layer, Tree, Weights
from funnet.core.layer import require_layer
from funnet.trainer.optimizers import require_optimizer
from funnet.transforms.lora import stacks_in
from funnet.utils.trees import is_under, join, keys_of, subtree


def by_block(net: Layer, optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Return `optimizer`, made to see each stacked weight of `net` as a list with an array for each block.

    `repeat` and `reversible` stack their blocks' weights, so a kernel has three axes and a bias has two. An
    optimiser that goes by shapes or norms, such as Muon, LAMB or a mask for weight decay, would mistake
    them. With this, it does what it would do to a chain of the blocks.

    Give it the network that you train, which for LoRA is the one with the adapters. Write masks as functions
    of the weights. The optimiser gets no extra arguments, such as `value`.

    Examples:
        >>> import funnet as fn
        >>> net = fn.repeat(fn.residual(fn.dense(8)), 4)
        >>> optimizer = by_block(net, optax.lamb(1e-3))
    """
    require_layer(net, "the network")
    require_optimizer(optimizer)
    stacks = stacks_in(net)

    def in_blocks(key_path: Any, weight: jax.Array) -> Any:
        return _blocks(weight, sum(is_under(join(*keys_of(key_path)), path) for path in stacks))

    apart = partial(jax.tree.map_with_path, in_blocks)

    def update(grads: Weights, state: Tree, weights: Weights = None) -> tuple[Weights, Tree]:
        updates, state = optimizer.update(apart(grads), state, apart(weights))
        return jax.tree.map(lambda grad, blocks: jnp.asarray(blocks), grads, updates), state

    def init(weights: Weights) -> Tree:
        for path in stacks:
            if (own := subtree(weights, path)) is None or any(not w.ndim for w in jax.tree.leaves(own)):
                raise ValueError(
                    f"the weights have no stack at {path!r}; give by_block the network that you train"
                )
        return optimizer.init(apart(weights))

    return optax.GradientTransformation(init, update)


def _blocks(stack: jax.Array, axes: int) -> Any:
    return [_blocks(block, axes - 1) for block in stack] if axes else stack
