"""Softmax cross-entropy against labels, in the memory of the logits alone."""

import jax
import jax.numpy as jnp

MANY_CLASSES = 1024  # With fewer, the logits are small, and the plain formula is as fast.


def loss_and_softmax(z: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`−ln softmax(z)[label]`, with a last axis of size 1, and `softmax(z)`. A label out of range gives NaN.

    One gather reads both the top logit and the label's. Nothing needs `z` after the powers, so XLA writes
    them over it, and then the gradient over them. With `jnp.max` it would keep a second copy.
    """
    labels = labels.astype(int)
    indices = jnp.stack([jnp.argmax(z, axis=-1), jnp.where(labels < 0, z.shape[-1], labels)], axis=-1)
    top, chosen = jnp.split(jnp.take_along_axis(z, indices, axis=-1, mode="fill"), 2, axis=-1)
    powers = jnp.exp(z - top)
    total = jnp.sum(powers, axis=-1, keepdims=True)
    return jnp.log(total) - (chosen - top), powers / total
