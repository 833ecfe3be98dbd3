"""Between pytrees of any dtypes and the engine's arrays, which are named, real and float64."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import Tree, describe
from funnet.gradcheck.engine.arrays import Arrays, is_input, is_output
from funnet.gradcheck.report import Finding
from funnet.utils.gradients import is_float
from funnet.utils.trees import by_path, join


class Floats:
    """A pytree whose float leaves can be given other values."""

    def __init__(self, tree: Tree) -> None:
        self._leaves, self._structure = by_path(tree), jax.tree.structure(tree)
        floats = [(name, leaf) for name, leaf in self._leaves.items() if is_float(leaf)]
        self._dtypes = {at: np.dtype(getattr(a, "dtype", float)) for at, a in floats}

    def point(self) -> Arrays:
        """Its own values."""
        return {name: _real(self._leaves[name]) for name in self._dtypes if np.size(self._leaves[name])}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those that the engine sees."""
        return {at: np.shape(self._leaves[at]) + (2,) * (t.kind == "c") for at, t in self._dtypes.items()}

    def tree(self, point: Arrays, wide: bool) -> Tree:
        """The pytree at `point`, in float64 if `wide`. Its integer arrays are copies."""
        leaves = {at: np.array(a) if isinstance(a, np.ndarray) else a for at, a in self._leaves.items()}
        leaves |= {name: self._leaf(name, point.get(name, leaves[name]), wide) for name in self._dtypes}
        return jax.tree.unflatten(self._structure, leaves.values())

    def gradient(self, dy: Arrays, wide: bool) -> Tree:
        """`dy`, nested like this output, with `None` for an integer."""
        leaves = {name: self._leaf(name, dy[name], wide).conj() for name in self._dtypes}
        return jax.tree.unflatten(self._structure, map(leaves.get, self._leaves))

    def rounded(self, point: Arrays) -> Arrays:
        """The nearest point that its dtypes can hold."""
        return {name: _real(self._leaf(name, array, wide=False)) for name, array in point.items()}

    def longer(self, count: int) -> Tree:
        """The pytree, with a copy of the first example at the end of each input that has `count` of them."""
        grown = [name for name, a in self._leaves.items() if is_input(name) and np.shape(a)[:1] == (count,)]
        leaves = (np.concatenate([a, a[:1]]) if name in grown else a for name, a in self._leaves.items())
        return jax.tree.unflatten(self._structure, leaves)

    def _leaf(self, name: str, array: np.ndarray, wide: bool) -> np.ndarray:
        is_complex = self._dtypes[name].kind == "c"
        array = array[..., 0] + 1j * array[..., 1] if is_complex and not np.iscomplexobj(array) else array
        return np.asarray(array, (complex if is_complex else float) if wide else self._dtypes[name])


def flat(results: Tree) -> Arrays:
    """Outputs and gradients by name. A complex gradient is read as JAX's is, which is conjugated."""
    leaves = by_path(results).items()
    return {at: _real(np.conj(a) if np.iscomplexobj(a) and not is_output(at) else a) for at, a in leaves}


def epsilon_of(dtypes: Iterable[Any]) -> float:
    """The spacing at 1 of the coarsest floats among these."""
    floats = (dtype for dtype in {*dtypes, np.dtype(float)} if jnp.issubdtype(dtype, jnp.inexact))
    return max(float(jnp.finfo(dtype).eps) for dtype in floats)  # type: ignore[no-untyped-call]


def _real(leaf: Any) -> np.ndarray:
    """A complex array gets a last axis for its two parts."""
    return np.asarray(np.stack([np.real(leaf), np.imag(leaf)], -1) if np.iscomplexobj(leaf) else leaf, float)


def mismatches(name: str, found: Tree, needed: Tree, dtypes: bool = True) -> Iterator[Finding]:
    """Where the result `name` differs from `needed` in structure, in shape or, with `dtypes`, in those."""
    if len({jax.tree.structure(found), jax.tree.structure(needed)}) > 1:
        missing = [path for path in by_path(needed) if path not in by_path(found)]
        hint = "; an integer or boolean has None" if name == "dx" and not missing else ""
        where = join(name, missing[0]) if len(missing) == 1 else name
        cause = f"wrong structure: {name} is {describe(found)}, and must be {describe(needed)}{hint}"
        yield Finding(where, "structure", cause)
        return
    for (path, leaf), like in zip(by_path(found).items(), jax.tree.leaves(needed), strict=True):
        where = join(name, path)
        if not (hasattr(leaf, "shape") or (isinstance(leaf, int | float) and not dtypes)):
            yield Finding(where, "structure", f"it is {leaf!r}, and must be an array like {describe(like)}")
        elif (shape := np.shape(leaf)) != np.shape(like):
            kind, cause = _wrong_shape(shape, np.shape(like))
            yield Finding(where, kind, f"{cause}: it has shape {shape}, and must have {np.shape(like)}")
        elif dtypes and leaf.dtype != like.dtype:
            hint = "" if name == "y" or is_float(leaf) else "; was it multiplied by dy?"
            yield Finding(where, "dtype", f"wrong dtype: it is {leaf.dtype}, and must be {like.dtype}{hint}")


def _wrong_shape(found: tuple[int, ...], needed: tuple[int, ...]) -> tuple[str, str]:
    if sorted(found) == sorted(needed):
        return "transposed", "transposed"
    extra = len(found) - len(needed)
    fits = extra >= 0 and all(n in (1, m) for n, m in zip(needed, found[extra:], strict=True))
    if fits and [n for n in found if n != 1] != [n for n in needed if n != 1]:
        is_square = extra > 0 and len(found) > 1 and found[-1] == found[-2]
        return "sum", "a sum is missing" + ", or a column was broadcast against a row" * is_square
    return "shape", "wrong shape"
