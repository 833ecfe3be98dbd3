"""A dense head and its cross-entropy, a block of rows at a time, so that the logits never exist whole.

The head and the loss are traced as usual. But the logits' origin tells what they are the product of, and
from that the losses and the head's gradients are found here. Its backward then finds those as the origin of
its `dy`. Unless something else reads the logits or their gradient, XLA computes neither.
"""

import math

import jax
import jax.numpy as jnp

from funnet.core import INFERENCE, Layer, Tree
from funnet.layers.losses import softmax_cross_entropy
from funnet.ops.dense import Affine, Answered, add_weight_gradients, affine, times_transposed
from funnet.ops.native import on_one_device, products_in
from funnet.utils.gradients import is_float, wide
from funnet.utils.origins import Masked, noted, origin_of, original
from funnet.utils.padded import common_mask, expand, mask_of, values_of

_LOGITS_A_BLOCK = 2**23  # On the CPU. A GPU takes eight times as many, since each block is a few launches.
_LEAST_ROWS = 256  # Each block reads the whole kernel, and adds to the whole of its gradient.


def losses_in_blocks(loss: Layer, output: Tree, target: Tree, doutput: Tree) -> jax.Array | None:
    """Each example's loss, if blocks can find it and are worth it. `doutput` is their mean's gradient."""
    if loss.made_by is not softmax_cross_entropy:  # Another loss need not be a sum over the rows.
        return None
    logits, labels = values_of(output), values_of(target)
    head = origin_of(original(logits))
    if isinstance(head, Masked) and head.mask is mask_of(output):
        head = origin_of(original(head.source))
    if not isinstance(head, Affine) or is_float(labels) or not on_one_device((logits, labels)):
        return None
    *places, classes = logits.shape
    most = _LOGITS_A_BLOCK * (1 if jax.default_backend() == "cpu" else 8)
    rows = math.prod(places)
    if not isinstance(rows, int) or (blocks := -(-rows // max(most // classes, _LEAST_ROWS))) < 2:
        return None
    size = -(-rows // blocks)

    def cut(array: jax.Array, *features: int) -> jax.Array:
        """Rows that are not real fill the last block."""
        filled = jnp.pad(
            array.reshape(rows, *features), [(0, blocks * size - rows)] + [(0, 0)] * len(features)
        )
        return filled.reshape(blocks, size, *features)

    def block(grads: Tree, given: Tree) -> tuple[Tree, Tree]:
        x, labels, is_real = given
        losses, cache = loss.forward((), (affine(x, head.matrix, head.bias), labels), INFERENCE)
        (dy, _), _ = loss.backward((), cache, is_real.astype(losses.dtype) / places[0])
        dx = times_transposed(dy, head.matrix)
        dkernel, dbias = add_weight_gradients(grads[0], x, dy)
        return (dkernel, grads[1] + dbias), (jnp.where(is_real, losses, 0), dx)

    mask = common_mask([mask_of(output), mask_of(target)])
    is_real = jnp.broadcast_to(True if mask is None else expand(mask, len(places)), places)
    given = cut(head.x, len(head.matrix)), cut(jnp.where(is_real, labels.reshape(places), 0)), cut(is_real)
    zeros: Tree = tuple(jnp.zeros(weight.shape, wide(weight.dtype)) for weight in (head.matrix, head.bias))
    with products_in(logits.dtype), jax.numpy_rank_promotion("allow"):
        grads, (losses, dx) = jax.lax.scan(block, zeros, given)
    dx = dx.reshape(blocks * size, -1)[:rows].reshape(head.x.shape)
    noted(original(jax.tree.leaves(doutput)[0]), Answered(head, mask_of(output), dx, grads))
    return losses.ravel()[:rows].reshape(places[0], -1).sum(axis=1)
