"""A call of a user's function: which of its arguments have gradients, and what those are called."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import jax
import numpy as np

from funnet.core import LayerError, Tree, describe
from funnet.gradcheck.report import Finding, raised
from funnet.gradcheck.subjects.eager import converted, on_numpy_or_jax
from funnet.gradcheck.subjects.trees import mismatches
from funnet.utils.gradients import is_float
from funnet.utils.jit import is_key
from funnet.utils.trees import by_path

_BY_KEYWORD = "an argument that has no gradient is passed by keyword"


class FunctionCall:
    """`f(*args, **constants)`. `given` has the arguments' arrays in NumPy, under their gradients' names."""

    def __init__(self, f: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        self._forward, self.backward = cast(Any, (f, None) if callable(f) else f)
        owner = getattr(self._forward, "__self__", self._forward)  # That of `apply` is the `Function`.
        self.name = getattr(owner, "__name__", type(owner).__name__)
        self._args, self._constants = dict(zip(_names(owner, len(args)), args, strict=True)), constants
        self._leaves = _in_order(self._args)
        tensors = {name: leaf for name, leaf in self._leaves.items() if is_tensor(leaf)}
        self.device: Any = next((tensor.device for tensor in tensors.values()), None)
        arrays = tensors or {at: a for at, a in self._leaves.items() if _is_array(a) and not is_key(a)}
        arrays = {at: a for at, a in tensors.items() if a.requires_grad} or arrays
        self.given = {name: np.array(as_array(array)) for name, array in arrays.items()}
        self.given |= {} if self.gradients or tensors else self._numbers()
        if not self.gradients:
            raise TypeError(f"check_gradient needs a float array as an argument, but has {describe(args)}")
        if lost := [name[1:] for name in self.gradients if np.isnan(self.given[name]).any()]:
            raise ValueError(f"{lost[0]} holds NaN, on which no gradient can be judged")

    @property
    def gradients(self) -> tuple[str, ...]:
        """The names of those that are checked."""
        return tuple(name for name, array in self.given.items() if is_float(array) and array.size)

    def forward(self, given: Tree) -> Any:
        """Call the function on these arrays, and on copies of its other arguments."""
        leaves = [given[name] if name in given else _fresh(leaf) for name, leaf in self._leaves.items()]
        args = jax.tree.unflatten(jax.tree.structure([*self._args.values()]), leaves)
        return on_numpy_or_jax(partial(self._forward, **jax.tree.map(_fresh, self._constants)), *args)

    def pullback(self, given: Tree) -> tuple[Tree, Callable[[Tree], Tree]]:
        """That of a pair."""
        y, cache = self.forward(given)
        return y, lambda dy: {at: a for at, a in self._returned(dy, cache)[1].items() if at in self.gradients}

    def first_run(self) -> list[Finding]:
        """What is wrong with the form of the results. Those of a pair show which arguments have gradients."""
        role, library = "forward", np if self.backward else jax.numpy
        try:
            y = self.forward({} if self.device else converted(library.array, self._leaves | self.given))
            if self.backward and not (isinstance(y, tuple | list) and len(y) == 2):
                raise LayerError(f"it must return (y, cache), but returns {describe(y)}")
            if not any(map(_has_gradient, jax.tree.leaves(y[0] if self.backward else y))):
                raise LayerError(f"its output has no floats: it returns {describe(y)}")
            if not self.backward and isinstance(y, np.ndarray | float):
                raise LayerError(
                    "it gives no JAX array or tensor; for NumPy, pass the pair (forward, backward)"
                )
            if not self.backward:
                return []
            role, ones = "backward", jax.tree.map(lambda a: a * 0 + 1 if _has_gradient(a) else None, y[0])
            owners, found = self._returned(ones, y[1])
        except LayerError as error:
            return [Finding(role, "structure", str(error))]
        except Exception as error:  # Whatever a user's code raises is a finding.
            return [raised(error, role)]
        self.given = {at: a for at, a in self.given.items() if at.split("/")[0] in owners or not is_float(a)}
        self.given |= {name: number for name, number in self._numbers().items() if name in found}
        if missing := [name for name in self.gradients if name not in found]:
            return [Finding(name, "structure", f"it is missing, or None; {_BY_KEYWORD}") for name in missing]
        return [fault for at in self.gradients for fault in mismatches(at, found[at], self.given[at], False)]

    def _returned(self, dy: Tree, cache: Any) -> tuple[list[str], dict[str, Any]]:
        """The arguments that have gradients, which their number shows, and those gradients by name."""
        returned = on_numpy_or_jax(self.backward, dy, cache)
        floats = {at: [*filter(_has_gradient, jax.tree.leaves(arg))] for at, arg in self._args.items()}
        with_arrays = [name for name, leaves in floats.items() if any(map(_is_array, leaves))]
        bare = [name for name in with_arrays if _is_array(self._args[name])]
        results = returned if isinstance(returned, tuple | list) else [returned]
        for owners in bare, with_arrays, [name for name in floats if floats[name]], list(floats):
            if len(owners) == len(results):
                return owners, _in_order(dict(zip(owners, results, strict=True)))
        if len(with_arrays) == 1 and not bare:
            return with_arrays, by_path({with_arrays[0]: returned})
        raise LayerError(f"it must return {', '.join(with_arrays)}, not {describe(returned)}; {_BY_KEYWORD}")

    def _numbers(self) -> dict[str, np.ndarray]:
        return {name: np.array(leaf) for name, leaf in self._leaves.items() if isinstance(leaf, float)}


def is_tensor(leaf: Any) -> bool:
    """Whether it is PyTorch's, which it cannot be unless that has been imported."""
    return "torch" in sys.modules and sys.modules["torch"].is_tensor(leaf)


def as_array(leaf: Any) -> Any:
    """A tensor's values and dtype in NumPy, and anything else as it is."""
    if not is_tensor(leaf):
        return leaf
    tensor, is_bfloat16 = leaf.detach().to_dense(), "bfloat16" in str(leaf.dtype)
    array = (tensor.float() if is_bfloat16 else tensor).numpy(force=True)
    return array.astype(jax.numpy.bfloat16) if is_bfloat16 else array


def _names(owner: Any, count: int) -> list[str]:
    """`dx` for a parameter called `x`. Reports need `y` and `dy` for the output, so those go by position."""
    names: list[str] = []
    with suppress(TypeError, ValueError):  # A built-in function has no signature.
        parameters = inspect.signature(getattr(owner, "forward", owner)).parameters.values()
        names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL and p.name not in ("ctx", "self")]
    names = [*names, *["y"] * count][:count]
    return [f"darg{at}" if name in ("y", "dy") else f"d{name}" for at, name in enumerate(names)]


def _in_order(trees: dict[str, Tree]) -> dict[str, Any]:
    return {path: leaf for name, tree in trees.items() for path, leaf in by_path({name: tree}).items()}


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic | jax.Array) or is_tensor(leaf)


def _has_gradient(leaf: Any) -> bool:
    return isinstance(leaf, float) or (_is_array(leaf) and is_float(as_array(leaf)))


def _fresh(leaf: Any) -> Any:
    return leaf.detach().clone() if is_tensor(leaf) else leaf.copy() if isinstance(leaf, np.ndarray) else leaf
