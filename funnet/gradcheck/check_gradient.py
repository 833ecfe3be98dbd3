"""Check the gradient of a function in JAX, PyTorch or NumPy, which need not be a layer."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import Layer, Tree
from funnet.gradcheck.engine.subject import Maker, Subject
from funnet.gradcheck.examination import examine
from funnet.gradcheck.report import Report, needs_values
from funnet.gradcheck.subjects.calls import FunctionCall
from funnet.gradcheck.subjects.eager import converted, eager_subject
from funnet.gradcheck.subjects.traced import Programs
from funnet.transforms.automatic import pullback_of
from funnet.utils.jit import jit_quickly


def check_gradient(f: Any, /, *args: Any, **constants: Any) -> Report:
    """Test a hand-written gradient of `f(*args)`, and report which array is wrong, where, and why.

    - A gradient is named after its parameter, as `dgamma` or `dp/table`, or else after its position, as
      `darg1`.
    - A Python float is a setting, unless there is no float array, or a pair's backward gives it a gradient.
    - The output may be a tuple, a list or a dict. A pair's `dy` has the same form, or the pair may be written
      as `(h, c, cache)` and `backward(dh, dc, cache)`.
    - Entries move freely. If `f` needs a symmetric matrix, make it one inside: `lambda a: f(a + a.T)`.
    - A gradient that is inexact on purpose, such as a straight-through estimator, is a fault here.
    - Only first derivatives in reverse mode are checked. A complex gradient follows PyTorch's convention for
      tensors, and JAX's otherwise.
    - A PyTorch `Function` gets a contiguous `dy` for every output, and one choice of `needs_input_grad`. It
      may not write into `dy`, or keep values outside `ctx`. Reentrant checkpointing cannot be checked.

    `f` gets copies of the arguments, and the same random draws in every run. It runs hundreds of times, so
    reset any state that it keeps. An error that it raises is reported as a fault.

    Args:
        f: One of three things. A JAX function, with a `custom_vjp` or a `custom_jvp` inside. A function of
            PyTorch's tensors, such as a `Function` or an `nn.Module`, whose trainable parameters are checked
            too. Or a pair `(forward, backward)`, where `forward(*args)` returns `(y, cache)`, and
            `backward(dy, cache)` a gradient for each float argument.
        args: Small arrays, or tuples, lists and dicts of them. The gradient of each float array is checked.
            If a tensor that is no `nn.Parameter` has `requires_grad`, only the tensors that have it are.
            Anything else is passed on as it is.
        constants: Keyword arguments of `f`, which get no gradient.

    Examples:
        >>> forward, backward = lambda x: (np.sin(x), x), lambda dy, x: -dy * np.cos(x)
        >>> check_gradient((forward, backward), np.array([0.5, 1, 2])).faults[0].cause
        'the sign is flipped'
    """
    f = f.apply if isinstance(f, type) and hasattr(f, "apply") else f
    is_pair = isinstance(f, tuple | list) and len(f) == 2 and all(map(callable, f))
    if isinstance(f, Layer) or not (is_pair or callable(f)):
        raise TypeError("check_gradient takes a function, or a pair (forward, backward); a layer needs check")
    call = FunctionCall(f, args, constants)
    with ExitStack() as stack, np.errstate(all="ignore"):
        stack.callback(np.random.set_state, np.random.get_state())  # The function may draw from it.
        if is_pair:
            stack.enter_context(jax.enable_x64(True))  # It may be written with `jnp`.
        make: Maker = partial(eager_subject, call.pullback, None, call.given, 0)
        if call.device:
            from funnet.gradcheck.subjects.pytorch import torch_subjects

            make = torch_subjects(call, stack)
        elif not is_pair:
            make = _in_jax(call, stack)
        rng = np.random.default_rng(0)
        findings = call.first_run() or examine(make, lambda wide: (), rng, not is_pair, not is_pair)
    return Report.of(
        [replace(each, name=call.name) for each in findings + call.notes], gradients=call.gradients
    )


def _in_jax(call: FunctionCall, stack: ExitStack) -> Maker:
    given = {name: np.asarray(jnp.asarray(array)) for name, array in call.given.items()}
    programs = Programs(lambda x, _: call.forward(x), None, jit_quickly)

    def pullback(x: Tree) -> Any:
        return pullback_of(call.forward, converted(jnp.asarray, x))

    def subject_in(wide: bool) -> Subject:
        try:
            return programs.subject(given, None, wide)
        except Exception as error:
            if not needs_values(error):  # It may branch on values, as `jax.grad` allows outside `jit`.
                raise
        stack.enter_context(jax.enable_x64(True))
        return eager_subject(pullback, lambda x: call.forward(converted(jnp.asarray, x)), given, 0, wide)

    return subject_in
