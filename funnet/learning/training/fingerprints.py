"""Short records of arrays and of traced programs, by which to know them again in another process.

Each has a digest, which any change alters, but so may other software or another machine. So each also has a
rough description, which survives those.
"""

import enum
import hashlib
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import Tree
from funnet.core.programs import follow
from funnet.learning.transfers import bytes_of, whole_on_host

_SAMPLE = np.arange(2**14)  # A sketch looks at no more of an array's floats than this.
_PHASES = np.exp(1j * _SAMPLE**2)  # They serve as random directions, and depend on no generator.
# The share of an array's norm by which two machines may differ, in float32 and in a narrower dtype.
_ROUNDING, _NARROW_ROUNDING = 1e-4, 4e-3
_FEW = 64  # The values of a constant array count among a program's numbers if it has no more than this.

Sketch = list[float]
"""A checksum of what cannot be rounded, the error that rounding may cause, and two weighted sums."""


def of_arrays(arrays: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The checksum of all these arrays, and a sketch of those of each name.

    If an array is scattered, every process must call this.
    """
    checksum, sketches = 0, dict[str, Sketch]()
    for name, array in arrays:
        values = whole_on_host(array)
        checksum = zlib.crc32(bytes_of(values).data, checksum)
        sketches[name] = _sketch(values, sketches.get(name, [0, 0, 0, 0]))
    return {"digest": checksum, "sketches": sketches}


def _sketch(values: np.ndarray, earlier: Sketch) -> Sketch:
    exact = zlib.crc32(repr(values.shape).encode(), int(earlier[0]))
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return [zlib.crc32(bytes_of(values).data, exact), *earlier[1:]]
    sample = values.flat[_SAMPLE[: values.size] * 2654435761 % values.size]  # A prime stride repeats none.
    # The logarithmic scale keeps a column of large values from hiding a change in the others.
    sample = np.arcsinh(np.nan_to_num(sample.astype(float), nan=-7.5, posinf=1e9, neginf=-1e9))
    error = np.linalg.norm(sample) * (_ROUNDING if values.itemsize >= 4 else _NARROW_ROUNDING)
    sums = complex(*earlier[2:]) * _PHASES[1] + sample @ _PHASES[: len(sample)]  # The turn makes order count.
    return [exact, math.hypot(earlier[1], error), float(sums.real), float(sums.imag)]


def are_alike(first: Sketch, second: Sketch) -> bool:
    """Whether two sketches are of arrays that are equal but for rounding."""
    return first[0] == second[0] and math.dist(first[2:], second[2:]) <= first[1]


def of_examples(batch: Tree) -> list[int]:
    """A checksum of each example in a batch."""
    rows = zip(*jax.tree.leaves(batch), strict=True)
    return [zlib.crc32(b"".join(part.tobytes() for part in example)) for example in rows]


def of_program(function: Callable[..., Any], *shapes: Any) -> dict[str, Any]:
    """The digest of what `function` computes from arrays of these shapes, and the sizes of its constants.

    The function is traced, and not run. So its closures and globals count, and its wording does not.
    """
    numbers = Counter[float]()
    digest = _digest_of(jax.make_jaxpr(function)(*shapes), numbers)
    # Adam's rate may equal its 1 − b2, so each use counts. How often 0, 1 or ½ is used depends on JAX.
    counts = [[number, count if 2 * number % 1 else 1] for number, count in sorted(numbers.items())]
    return {"digest": digest, "numbers": counts}


def _digest_of(program: Any, numbers: Counter[float]) -> str:
    """Each value's digest is made from its operation's and its operands'.

    So neither the order of the operations matters, nor one that leads to no result, such as a print.
    """
    constants, program = getattr(program, "consts", ()), getattr(program, "jaxpr", program)
    digests = {value: _hashed(at) for at, value in enumerate([*program.constvars, *program.invars])}
    for value, constant in zip(program.constvars, constants, strict=False):
        digests[value] = _constant(constant, numbers)

    def given(operand: Any) -> str:
        return _constant(operand.val, numbers) if hasattr(operand, "val") else digests[operand]

    def results(equation: Any, operands: list[str]) -> list[str]:
        options = {name: _plain(value, numbers) for name, value in equation.params.items() if name != "name"}
        operation = _hashed(equation.primitive.name, sorted(options.items()), *operands)
        return [_hashed(operation, at) for at in range(len(equation.outvars))]

    return _hashed(*follow(program, [], results, given))


def _plain(option: Any, numbers: Counter[float]) -> Any:
    """An operation's option in a form that is the same in every process, as a function's address is not."""
    if hasattr(option, "eqns"):
        return _digest_of(option, numbers)
    if isinstance(option, tuple | list):
        return [_plain(each, numbers) for each in option]
    return option if isinstance(option, int | float | str | np.generic | np.dtype | enum.Enum) else None


def _constant(constant: Any, numbers: Counter[float]) -> str:
    values = whole_on_host(constant)
    if values.size <= _FEW and values.dtype != jax.dtypes.float0:
        sizes = np.abs(values.astype(complex)).ravel()
        numbers.update(float(f"{size:.6g}") for size in sizes if np.isfinite(size))
    return _hashed(values.shape, values.dtype, zlib.crc32(values.tobytes()))


def _hashed(*values: object) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=12).hexdigest()
