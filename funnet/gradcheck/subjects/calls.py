"""A call of a user's function: which of its arguments have gradients, and what those are called."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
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


class FunctionCall:
    """`f(*args, **constants)`. `given` has the arguments' arrays in NumPy, under their gradients' names."""

    def __init__(self, f: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        self._forward, self.backward = cast(Any, (f, None) if callable(f) else f)
        owner = getattr(self._forward, "__self__", None)  # That of `apply` is the `Function`.
        owner = owner if isinstance(owner, type) else self._forward
        self.name = getattr(owner, "__name__", type(owner).__name__)
        self._args, self._constants = dict(zip(_names(owner, len(args)), args, strict=True)), constants
        if _is_torch_s(self._forward, "nn.Module"):
            self._args["dmodule"] = {at: p for at, p in self._forward.named_parameters() if p.requires_grad}
            self._forward = partial(_with_parameters, self._forward)
        self._leaves = _in_order(self._args)
        tensors = {name: leaf for name, leaf in self._leaves.items() if is_tensor(leaf)}
        self.device: Any = next((tensor.device for tensor in tensors.values()), None)
        arrays = tensors or {at: a for at, a in self._leaves.items() if _is_array(a) and not is_key(a)}
        if any(a.requires_grad and not _is_torch_s(a, "nn.Parameter") for a in tensors.values()):
            arrays = {at: a for at, a in tensors.items() if a.requires_grad}
        why = "it is not checked, since its tensor has no requires_grad and another has"
        self.notes = [
            Finding(at, "skipped", why) for at, a in tensors.items() if at not in arrays and _has_gradient(a)
        ]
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

    def pullback(self, given: Tree, is_first: bool = False) -> tuple[Tree, Callable[[Tree], Tree]]:
        """That of a pair. Several outputs may come before the cache, and their gradients then do so too."""
        if not (isinstance(result := self.forward(given), tuple | list) and len(result) > 1):
            raise LayerError(f"it must return (y, cache), but returns {describe(result)}")
        *ys, cache = result

        def pull(dy: Tree) -> Tree:
            found = self._by_name(on_numpy_or_jax(self.backward, *(dy if ys[1:] else [dy]), cache))
            return found if is_first else {name: found[name] for name in self.gradients}

        return ys if ys[1:] else ys[0], pull

    def first_run(self) -> list[Finding]:
        """What is wrong with the form of the results. Those of a pair show which arguments have gradients."""
        role, library = "forward", np if self.backward else jax.numpy
        given = {} if self.device else converted(library.array, self._leaves | self.given)
        try:
            y, pull = self.pullback(given, True) if self.backward else (self.forward(given), None)
            if not any(map(_has_gradient, jax.tree.leaves(y))):
                raise LayerError(f"its output has no floats: it is {describe(y)}")
            if not pull:
                return []
            role = "backward"
            found = pull(jax.tree.map(lambda a: a * 0 + 1 if _has_gradient(a) else None, y))
        except LayerError as error:
            return [Finding(role, "structure", str(error))]
        except Exception as error:  # Whatever a user's code raises is a finding.
            return [raised(error, role)]
        for name in [name for name in self.gradients if name.partition("/")[0] not in self._owners]:
            del self.given[name]
        self.given |= {name: number for name, number in self._numbers().items() if name in found}
        whole = [at for at in self.given if at not in self.gradients and np.any(as_array(found.get(at, 0)))]
        findings = [Finding(at, "unchecked", "its argument holds integers; make them floats") for at in whole]
        findings += [Finding(at, "structure", "it is None") for at in self.gradients if at not in found]
        shapes = (each for at in self.gradients for each in mismatches(at, found[at], self.given[at], False))
        return findings or list(shapes)

    def _by_name(self, returned: Any) -> dict[str, Any]:
        """A backward's results. Their number shows whether a Python float or a dict of settings has one."""
        floats = {at: [*filter(_has_gradient, jax.tree.leaves(arg))] for at, arg in self._args.items()}
        with_arrays = [name for name, leaves in floats.items() if any(map(_is_array, leaves))]
        bare = [name for name in with_arrays if _is_array(self._args[name])]
        is_several = isinstance(returned, tuple | list) and (bare or with_arrays[1:] or len(returned) == 1)
        results = returned if is_several else [returned]
        for owners in bare, with_arrays, [name for name in floats if floats[name]], list(floats):
            if len(owners) == len(results):
                self._owners = owners
                return _in_order(dict(zip(owners, results, strict=True)))
        advice = "; an argument that has no gradient is passed by keyword" * (returned is not None)
        raise LayerError(f"it must return {', '.join(with_arrays)}, not {describe(returned)}{advice}")

    def _numbers(self) -> dict[str, np.ndarray]:
        return {name: np.array(leaf) for name, leaf in self._leaves.items() if isinstance(leaf, float)}


def is_tensor(leaf: Any) -> bool:
    """Whether it is PyTorch's."""
    return _is_torch_s(leaf, "Tensor")


def _is_torch_s(value: Any, kind: str) -> bool:
    """Whether it is of PyTorch's class of this name, which it cannot be unless that has been imported."""
    return "torch" in sys.modules and isinstance(value, attrgetter(kind)(sys.modules["torch"]))


def _with_parameters(module: Any, /, *args: Any, **named: Any) -> Any:
    """Call a PyTorch module with the last argument as its parameters, and with copies of its buffers."""
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    return sys.modules["torch"].func.functional_call(module, (args[-1], buffers), args[:-1], named)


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
        names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL and p.name != "self"]
    has_context = isinstance(owner, type) and "setup_context" not in vars(owner)
    names = [*names[has_context:], *["y"] * count][:count]
    return [f"darg{at}" if name in ("y", "dy") else f"d{name}" for at, name in enumerate(names)]


def _in_order(trees: dict[str, Tree]) -> dict[str, Any]:
    return {path: leaf for name, tree in trees.items() for path, leaf in by_path({name: tree}).items()}


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic | jax.Array) or is_tensor(leaf)


def _has_gradient(leaf: Any) -> bool:
    return isinstance(leaf, float) or (_is_array(leaf) and is_float(as_array(leaf)))


def _fresh(leaf: Any) -> Any:
    return leaf.detach().clone() if is_tensor(leaf) else leaf.copy() if isinstance(leaf, np.ndarray) else leaf
