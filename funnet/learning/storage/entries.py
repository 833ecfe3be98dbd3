"""How an array of any dtype stands in a safetensors file, and the checksum of such a file."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import describe
from funnet.core.tracers import is_key, unwrap_key
from funnet.learning.transfers import bytes_of, is_on_devices, on_host, placed_like

# safetensors has a code for these. Any other array is stored as its bytes, on a new last axis.
CODES = {"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64"}
CODES |= {f"float{bits}": f"F{bits}" for bits in (16, 32, 64)}
CODES |= {f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}

DTYPES = "funnet.dtypes"  # The header's record of each `Entry.original`.
_KEY = "key:"


class Entry(NamedTuple):
    """A tensor's dtype and shape in a file, and the dtype of its `original` array if that is another."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    original: str | None = None

    @property
    def nbytes(self) -> int:
        """The tensor's size."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def key_impl(self) -> str | None:
        """The generator, if the array holds random keys."""
        return self.original.removeprefix(_KEY) if self.original and self.original.startswith(_KEY) else None

    @property
    def array_dtype(self) -> Any:
        """The dtype of the array that the tensor stands for."""
        return (
            jax.random.key_dtype(self.key_impl) if self.key_impl else jnp.dtype(self.original or self.dtype)
        )

    def encoded(self, array: Any) -> np.ndarray:
        """The tensor that stands for `array`, or for another with the same bits."""
        return bytes_of(on_host(array)).view(self.dtype).reshape(self.shape)

    def decoded(self, tensor: np.ndarray) -> Any:
        """The array that `tensor` stands for. It is NumPy's, unless it holds random keys."""
        if self.key_impl:
            return self.placed(tensor, None)
        return tensor.view(self.array_dtype)[..., 0] if self.original else tensor

    def placed(self, tensor: np.ndarray, like: Any) -> jax.Array:
        """The same as a JAX array, which is sharded as `like` is."""
        if self.key_impl:
            return jax.random.wrap_key_data(placed_like(tensor, like), impl=self.key_impl)
        return placed_like(self.decoded(tensor), like)


def entry_for(name: str, leaf: Any) -> Entry:
    """How `leaf` will be stored. Nothing is fetched from a device."""
    if is_key(leaf):
        data = unwrap_key(leaf)
        return Entry(data.dtype, data.shape, f"{_KEY}{jax.random.key_impl(leaf)}")
    array = leaf if is_on_devices(leaf) else np.asarray(leaf)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"weights must be arrays, but {name or 'the one given'} is {describe(leaf)}")
    if array.dtype.name in CODES:
        return Entry(jnp.dtype(array.dtype.name), array.shape)
    return Entry(np.dtype(np.uint8), (*array.shape, array.dtype.itemsize), array.dtype.name)


class Checksum:
    """The SHA-256 of a header, less its own `field`, and then of the tensors in the order of their names."""

    def __init__(self, header: Mapping[str, str], field: str) -> None:
        rest = sorted(item for item in header.items() if item[0] != field)
        self._digest = hashlib.sha256(json.dumps(rest).encode())

    def add(self, name: str, tensor: np.ndarray) -> None:
        """Take in the next tensor."""
        self._digest.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
        self._digest.update(bytes_of(tensor).data)

    def __str__(self) -> str:
        return self._digest.hexdigest()
