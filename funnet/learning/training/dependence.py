"""What an optimiser's update of each weight depends on, as its traced program shows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from funnet.core import Tree, Weights
from funnet.core.paths import by_path
from funnet.core.programs import follow, operations_in, programs_in

Update = Callable[[Weights, Tree, Weights, jax.Array], tuple[Weights, Tree]]
"""`(grads, state, weights, loss) -> (new weights, new state)`."""

_ELEMENTWISE = """
    abs add add_any and clamp convert_element_type copy div eq erf exp expm1 ge gt integer_pow is_finite le
    log log1p logistic lt max min mul ne neg not or pow rsqrt select_n sign sqrt square stop_gradient sub tanh
"""


class Origin(NamedTuple):
    """The weights that a value comes from, by way of their values or their gradients.

    It `is_local` if each of its elements comes from their elements at the same place, and otherwise only
    from numbers that are the same everywhere and known before the step.
    """

    weights: frozenset[str] = frozenset()
    is_local: bool = True


def local_weights(update: Update, weights: Weights, state: Tree) -> dict[str, list[int]]:
    """The weights that can be updated a slice at a time, each with the numbers of its leaves in the state.

    Raises:
        ValueError: If the optimiser does not treat each weight alone.
    """
    program = jax.make_jaxpr(update)(weights, state, weights, 0.0).jaxpr
    shapes = {path: weight.shape for path, weight in by_path(weights).items()}
    state_shapes = [np.shape(leaf) for leaf in jax.tree.leaves(state)]
    own = [Origin(frozenset([path])) for path in shapes]
    of_state, before = [Origin()] * len(state_shapes), None
    while of_state != before:  # What goes into the state in one step comes out of it in the next.
        results = _follow(program, [*own, *of_state, *own, Origin(is_local=False)])
        new = zip(of_state, results[len(own) :], state_shapes, strict=True)
        before, of_state = (
            of_state,
            [_mixed([old, now], bool(now.weights) or not shape) for old, now, shape in new],
        )

    for origin in *(_mixed(pair) for pair in zip(own, results, strict=False)), *of_state:
        if len(origin.weights) > 1:
            first, second, *_ = sorted(origin.weights)
            raise ValueError(
                f"update_in_backward needs an optimizer that treats each weight alone, but this one combines "
                f"{first} with {second}, as clipping by the global norm does. It needs all the gradients at "
                "once, so leave update_in_backward off"
            )
    found = {}
    for (path, shape), origin in zip(shapes.items(), results, strict=False):
        leaves = [at for at, each in enumerate(of_state) if path in each.weights]
        if origin.is_local and all(of_state[at].is_local and state_shapes[at] == shape for at in leaves):
            found[path] = leaves
    return found


def is_same_on_slices(update: Update, whole: tuple[Weights, Tree], sliced: tuple[Weights, Tree]) -> bool:
    """Whether it does the same to slices of the weights and state. It does not if it goes by their sizes."""

    def traced(weights: Weights, state: Tree) -> Any:
        program = jax.make_jaxpr(update)(weights, state, weights, 0.0)
        steps = list(operations_in(program.jaxpr))
        numbers = [
            np.asarray(each.val).tobytes() for step in steps for each in step.invars if hasattr(each, "val")
        ]
        return [step.primitive.name for step in steps], numbers, list(map(str, program.consts))

    return bool(traced(*whole) == traced(*sliced))


def _follow(program: Any, given: Sequence[Origin]) -> list[Origin]:
    """The origins of a program's results, from those of its arguments."""
    return follow(program, given, _results, lambda constant: Origin(is_local=not constant.aval.shape))


def _results(step: Any, operands: list[Origin]) -> list[Origin]:
    name, bodies = step.primitive.name, list(programs_in(step.params.values()))
    if name == "cond":
        branches = [_follow(body, operands[1:]) for body in bodies]
        return [_mixed([operands[0], *results]) for results in zip(*branches, strict=True)]
    if name in ("jit", "custom_jvp_call", "custom_vjp_call"):
        return _follow(bodies[0], operands)
    is_uniform = not _mixed(operands).weights
    keeps_it_so = name == "broadcast_in_dim" or not any(result.aval.shape for result in step.outvars)
    return [_mixed(operands, name in _ELEMENTWISE.split() or (is_uniform and keeps_it_so))] * len(
        step.outvars
    )


def _mixed(origins: Sequence[Origin], is_local: bool = True) -> Origin:
    weights = frozenset[str]().union(*(origin.weights for origin in origins))
    return Origin(weights, is_local and all(origin.is_local for origin in origins))
