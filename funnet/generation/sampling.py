"""From the logits to the next token."""

from dataclasses import field

import jax
import jax.numpy as jnp

from funnet.core.gradients import wide
from funnet.core.state import record


@record
class Sampler:
    """Without a key it is greedy. Otherwise it draws from `softmax(logits / temperature)`, cut as asked."""

    key: jax.Array | None
    temperature: float
    top_p: float | None
    top_k: int | None = field(metadata={"static": True})

    def __call__(self, logits: jax.Array, step: jax.Array | int) -> jax.Array:
        if self.key is None:
            return jnp.argmax(logits, axis=-1).astype(jnp.int32)
        key, logits = jax.random.fold_in(self.key, step), logits.astype(wide(logits.dtype))
        if self.top_k is None and self.top_p is None:
            return jax.random.categorical(key, self._tempered(logits)).astype(jnp.int32)
        vocabulary = logits.shape[-1]
        logits, tokens = jax.lax.top_k(logits, min(self.top_k or vocabulary, vocabulary))
        logits = self._tempered(logits)  # Only now, since a huge temperature would make them all equal.
        if self.top_p is not None:  # The likeliest tokens stay, up to the one with which they reach `top_p`.
            chances = jax.nn.softmax(logits)
            logits = jnp.where(jnp.cumsum(chances, axis=-1) - chances < self.top_p, logits, -jnp.inf)
        chosen = jax.random.categorical(key, logits)
        return jnp.take_along_axis(tokens, chosen[:, None], axis=-1)[:, 0].astype(jnp.int32)

    def _tempered(self, logits: jax.Array) -> jax.Array:
        """`(logits − the largest) / temperature`. Where that is ∞ − ∞, 0 / 0 or ∞ / ∞, it is the limit."""
        largest = logits.max(axis=-1, keepdims=True)
        gaps = jnp.where(logits == largest, 0, logits - largest)
        return jnp.where((gaps == 0) | jnp.isinf(gaps), gaps, gaps / self.temperature)


def has_no_choice(logits: jax.Array) -> jax.Array:
    """For each row, whether its chances are NaN: a logit is NaN, or all of them are −∞."""
    return jnp.isnan(logits).any(axis=-1) | jnp.isneginf(logits).all(axis=-1)
