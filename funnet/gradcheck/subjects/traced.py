"""JAX code that can be compiled, as a subject."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np

from funnet.core import Tree
from funnet.gradcheck.engine.arrays import Arrays
from funnet.gradcheck.engine.subject import Subject
from funnet.gradcheck.subjects.trees import Floats, epsilon_of, flat
from funnet.ops.native import using_xla
from funnet.transforms.automatic import pullback_of
from funnet.transforms.custom_rules import without_custom_rules
from funnet.utils.jaxprs import operations_in


class Programs:
    """The compiled passes, which calls with other values share.

    `definition(given, fixed)` is the output, where `given` has each argument under the name of its gradient.
    `round_trip(given, fixed, dy)` is a dict of `y` and the gradients. By default, JAX's own rules make it.
    """

    def __init__(self, definition: Callable[..., Tree], round_trip: Any, jit: Any) -> None:
        def by_jax(through: Any, given: Tree, fixed: Tree, dy: Tree) -> Tree:
            with using_xla() if round_trip else nullcontext():
                y, pull = pullback_of(through(lambda given: definition(given, fixed)), given)
            return {"y": y, **pull(dy)}

        self._forward = jit(lambda given, fixed: {"y": definition(given, fixed)})
        self._backward = jit(round_trip or partial(by_jax, lambda function: function))
        self._autodiff = jit(partial(by_jax, without_custom_rules))

    def subject(self, given: Tree, fixed: Tree, wide: bool) -> Subject:
        """In float64 if `wide`, and otherwise in the dtypes as given. It raises if it cannot be traced so."""
        floats = Floats(given)

        def run(function: Any, point: Arrays, *more: Tree) -> Any:
            with jax.enable_x64(True) if wide else nullcontext():
                return function(floats.tree(point, wide), fixed, *more)

        def back(function: Any, point: Arrays, dy: Arrays) -> Any:
            return run(function, point, outputs.gradient(dy, wide=False)["y"])

        shapes = (outputs := Floats(run(self._forward.eval_shape, point := floats.point()))).shapes()
        program = back(self._backward.trace, point, {name: np.zeros(n) for name, n in shapes.items()}).jaxpr
        made = (value.aval for operation in operations_in(program) for value in operation.outvars)
        return Subject(
            point,
            shapes,
            forward=lambda point: flat(run(self._forward, point)),
            backward=lambda point, dy: flat(back(self._backward, point, dy)),
            autodiff=lambda point, dy: flat(back(self._autodiff, point, dy)),
            epsilon=epsilon_of(each.dtype for each in (*made, *program.out_avals) if hasattr(each, "dtype")),
            rounded=floats.rounded,
            longer=lambda count: self.subject(floats.longer(count), fixed, wide),
        )
