"""A function of PyTorch's tensors, as a subject. This module is loaded only when there are tensors."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from funnet.core import Tree
from funnet.gradcheck.engine.subject import Maker, Subject
from funnet.gradcheck.subjects.calls import FunctionCall, as_array
from funnet.gradcheck.subjects.eager import converted, eager_subject
from funnet.gradcheck.subjects.trees import epsilon_of


class _Widening(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    """Runs each operation in float64, and notes the `epsilon` of the coarsest floats that were asked for."""

    epsilon = 0.0
    _should_skip_dynamo = classmethod(lambda cls: False)  # Importing the compiler would take seconds.

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = {name: self._wide(value) for name, value in (kwargs or {}).items()}
        return self._wide(operation(*self._wide(args), **named))

    def _wide(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._wide, value))
        if (dtype := getattr(value, "dtype", value)) not in (torch.float32, torch.float16, torch.bfloat16):
            return value
        self.epsilon = max(self.epsilon, torch.finfo(dtype).eps)
        return torch.float64 if value is dtype else value.double()


def torch_subjects(call: FunctionCall, stack: ExitStack) -> Maker:
    """In float64, the code's casts and a module's weights are widened too, if there are any narrower."""
    stack.enter_context(torch.random.fork_rng(devices=[] if call.device.type == "cpu" else [call.device]))
    mode, make = _Widening(), partial(eager_subject, definition=None, given=call.given, seed=0)
    plain = partial(_pullback, call, nullcontext())

    def subject_in(wide: bool) -> Subject:
        if not wide:
            epsilon = max(mode.epsilon, epsilon_of(array.dtype for array in call.given.values()))
            return replace(make(plain, wide=False), epsilon=epsilon)
        with suppress(Exception):  # A compiled kernel may insist on its dtype.
            widened = make(partial(_pullback, call, mode))
            widened.backward(widened.point, widened.random_dy(np.random.default_rng(0)))
            return replace(widened if mode.epsilon else make(plain), most_epsilon=1e-5)
        return make(plain)

    return subject_in


def _pullback(call: FunctionCall, mode: Any, arrays: Tree) -> tuple[Tree, Callable[[Tree], Tree]]:
    """Every run gets the same random draws. PyTorch's complex gradients are the conjugates of JAX's."""

    def as_tensor(array: Any) -> Any:
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.astype(np.float32)).to(call.device, torch.bfloat16)
        return torch.from_numpy(np.asarray(array)).to(call.device)  # It shares memory, so a write shows.

    def by_autograd(dy: Tree) -> Tree:
        outputs = jax.tree.leaves(live)
        dys = [d.to(own.dtype) for own, d in zip(outputs, jax.tree.leaves(dy), strict=False)]
        inputs = [given[name] for name in names]
        found = torch.autograd.grad(outputs, inputs, dys, retain_graph=True, materialize_grads=True)
        return dict(zip(names, found, strict=True))

    def pull_arrays(dy: Tree) -> Tree:
        tensors = jax.tree.map(torch.conj, converted(as_tensor, dy))
        with mode:
            return {name: np.conj(as_array(gradient)) for name, gradient in pull(tensors).items()}

    (torch.default_generator if call.device.type == "cpu" else torch).manual_seed(0)
    given, names = converted(as_tensor, arrays), call.gradients
    with mode, torch.enable_grad():
        if call.backward:
            y, pull = call.pullback(given)
        else:  # A function may write into a copy, but not into a leaf.
            copies = {name: given[name].requires_grad_().clone() for name in names}
            y, pull = call.forward(given | copies), by_autograd
    live = jax.tree.map(lambda leaf: leaf if getattr(leaf, "requires_grad", False) else None, y)
    y = live if jax.tree.leaves(live) else y  # An output without a gradient, beside one with, is meant so.
    return jax.tree.map(as_array, y), pull_arrays
