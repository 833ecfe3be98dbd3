"""Stochastic rounding of floats to 8, 4 or 2 bits, in groups of neighbouring values of one example.

A group's levels run evenly from its least value to its greatest. A value between two levels goes up with a
chance equal to its share of the way, so on average it is unchanged. If a group has zeros and no negative
value, as after a ReLU, the code 0 stands for exactly zero, and the levels start at its least positive value.
So the ReLU's backward still finds which units were on. A group with NaN or an infinity comes back as NaN.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from funnet.core import Tree
from funnet.core.state import Static, record
from funnet.ops.backend import only_after
from funnet.ops.hashing import hashed
from funnet.ops.native import kernel
from funnet.utils.gradients import wide
from funnet.utils.origins import Copy, Unpacked, noted

_LARGEST_GROUP, _UNIT = 256, 64


@record
class Quantized:
    """An array, in fewer bits. Booleans take one bit each, and have no scales.

    Attributes:
        codes: `(examples, groups, bytes)`. Byte i has the codes of the values i, i + bytes, and so on.
        scales: Each group's lowest level and its step. The step is negated if the code 0 stands for zero.
    """

    codes: jax.Array
    scales: jax.Array | None
    bits: Static[int]
    like: Static[jax.ShapeDtypeStruct]

    def restored(self, after: Tree) -> jax.Array:
        """The array, which is not computed until the arrays of `after` have been."""
        like = self.like.value
        count = math.prod(like.shape[1:])
        if self.scales is None:
            return (
                jnp.unpackbits(only_after(self.codes, after), axis=1, count=count)
                .astype(bool)
                .reshape(like.shape)
            )
        rows = _dequantize(self.codes, only_after(self.scales, after), bits=self.bits.value, count=count)
        return noted(rows.astype(like.dtype).reshape(like.shape), Unpacked(self.codes))


def quantized(x: jax.Array, seed: jax.Array, bits: int) -> Quantized:
    """`x`, whose first axis has the examples, rounded by the draws that follow from a uint32 seed."""
    rows, like = x.reshape(x.shape[0], math.prod(x.shape[1:])), Static(jax.ShapeDtypeStruct(x.shape, x.dtype))
    if x.dtype == bool:
        return Quantized(jnp.packbits(rows, axis=1), None, Static(1), like)
    codes, scales = _quantize(rows.astype(wide(x.dtype)), seed.view("int32"), bits=bits, count=rows.shape[1])
    return Quantized(noted(codes, Copy(x)), scales, Static(bits), like)


@kernel("quantize")
def _quantize(rows: jax.Array, seed: jax.Array, *, bits: int, count: int) -> tuple[jax.Array, jax.Array]:
    examples, groups = rows.shape[0], -(-count // _LARGEST_GROUP)
    size = -(-count // (groups * _UNIT)) * _UNIT
    x = jnp.pad(rows, ((0, 0), (0, groups * size - count)), "edge").reshape(examples, groups, size)
    low, high = jnp.where(x == 0, jnp.inf, x).min(axis=2, keepdims=True), x.max(axis=2, keepdims=True)
    spares_zero = (x == 0).any(axis=2, keepdims=True) & (low > 0)
    low = jnp.where(jnp.isfinite(x).all(axis=2, keepdims=True), jnp.minimum(low, high), jnp.nan)
    top = 2**bits - 1 - spares_zero.astype(x.dtype)
    step = (high - low) / top
    chances = hashed(seed.view("uint32"), jnp.arange(x.size, dtype="uint32").reshape(x.shape)) * 2.0**-24
    levels = (x - low) * jnp.where(step > 0, 1 / step, 0) + chances.astype(x.dtype)
    codes = jnp.where(levels < top, levels, top).astype("uint8")
    codes = jnp.where(spares_zero, jnp.where(x == 0, 0, codes + 1), codes)
    pieces = jnp.split(codes, 8 // bits, axis=2)
    packed: Any = sum(piece << (number * bits) for number, piece in enumerate(pieces))
    return packed.view("int8"), jnp.concatenate([low, jnp.where(spares_zero, -step, step)], axis=2)


def _dequantize(packed: jax.Array, scales: jax.Array, *, bits: int, count: int) -> jax.Array:
    """This needs no kernel, since XLA fuses it into what reads the values."""
    pieces = [(packed.view("uint8") >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    codes, low, step = jnp.concatenate(pieces, axis=2).astype(scales.dtype), scales[..., :1], scales[..., 1:]
    x = jnp.where(jnp.signbit(step), jnp.where(codes == 0, 0, low - (codes - 1) * step), low + codes * step)
    return jax.lax.collapse(x, 1)[:, :count]
