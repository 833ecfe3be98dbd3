"""Softmax cross-entropy against labels, in the memory of the logits alone."""

import jax
import jax.numpy as jnp

from funnet.ops.native import as_rows, kernel

MANY_CLASSES = 1024  # With fewer, the logits are small, and the plain formula is as fast.


def loss_and_softmax(z: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`−ln softmax(z)[label]`, with a last axis of size 1, and `softmax(z)`. A bad label gives NaN."""
    is_known = (labels.astype(int) >= 0) & (labels.astype(int) < z.shape[-1])
    softmax, loss = _softmax_and_loss(z, jnp.where(is_known, labels.astype("int32"), z.shape[-1])[..., None])
    return loss, softmax


@kernel("softmax_cross_entropy", as_rows, in_place=lambda: 1)
def _softmax_and_loss(z: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One gather reads both the top logit and the label's. Nothing needs `z` after the powers, so XLA writes
    them over it, and then the gradient over them. With `jnp.max` it would keep a second copy.
    With an axis for the steps it keeps one anyway, so there the quicker `max` is used.
    """
    if z.ndim == 2:
        indices = jnp.concatenate([jnp.argmax(z, axis=-1, keepdims=True), labels], axis=-1)
        top, chosen = jnp.split(jnp.take_along_axis(z, indices, axis=-1, mode="fill"), 2, axis=-1)
    else:
        top, chosen = z.max(axis=-1, keepdims=True), jnp.take_along_axis(z, labels, axis=-1, mode="fill")
    powers = jnp.exp(z - top)
    total = jnp.sum(powers, axis=-1, keepdims=True)
    return powers / total, jnp.log(total) - (chosen - top)
