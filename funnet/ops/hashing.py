"""Random numbers that cost a few instructions each, and that the kernels of `csrc/` can make too."""

import jax
import jax.numpy as jnp
import numpy as np


def hashed(seed: jax.Array, counter: jax.Array) -> jax.Array:
    """24 random bits for each uint32 seed and counter. The steps are those with which MurmurHash3 ends."""
    h = seed + counter.astype(jnp.uint32) * np.uint32(0x9E3779B9)
    h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
    return (h ^ (h >> 16)) >> 8
