"""Batches that a compiled step takes straight from the caller's array, so that the host copies none.

On the CPU that is the kernel of `native/gather.cc`. On a GPU it is its plain definition.
"""

import math
from dataclasses import field
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core.state import record
from funnet.cpu.kernel import kernel, using_kernels

ALIGNMENT = 64
"""JAX on the CPU uses an array without copying it, if it starts at a multiple of this many bytes."""


@kernel("gather_rows")
def gather_rows(numbers: jax.Array, head: jax.Array, body: jax.Array, *, width: int) -> jax.Array:
    return (jnp.concatenate([head, body]) if len(head) else body).reshape(-1, width)[numbers]


@record
class Rows:
    """Stands for `array[numbers]`, a stack of batches, with no copy of the array.

    NumPy's arrays are seldom aligned, so the `body` starts at the first value that is, after a short `head`.
    """

    numbers: jax.Array | np.ndarray
    head: jax.Array
    body: jax.Array
    example_shape: tuple[int, ...] = field(metadata={"static": True})

    @staticmethod
    def suits(array: np.ndarray) -> bool:
        return array.dtype == np.float32 and array.flags.c_contiguous and array.flags.aligned

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        """All of `array` on the device, with no batch chosen yet. A GPU gets a copy, so it needs no head."""
        skipped = -array.ctypes.data % ALIGNMENT // array.itemsize if jax.default_backend() == "cpu" else 0
        head, body = jax.device_put(np.split(array.reshape(-1), [skipped]))
        return cls(np.zeros((0, 0), np.int32), head, body, array.shape[1:])

    def __getitem__(self, step: jax.Array | int) -> jax.Array:
        with using_kernels():
            rows = gather_rows(self.numbers[step], self.head, self.body, width=math.prod(self.example_shape))
        return rows.reshape(len(rows), *self.example_shape)


def is_rows(node: object) -> bool:
    """For use as `is_leaf`."""
    return isinstance(node, Rows)
