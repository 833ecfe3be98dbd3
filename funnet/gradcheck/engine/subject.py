"""What the engine judges: a forward and a backward, as functions of named arrays."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from funnet.gradcheck.engine.arrays import Arrays, shrunk

Backward = Callable[[Arrays, Arrays], Arrays]
"""From a point and a `dy` for each float output, to the outputs and the gradients."""

Maker = Callable[[bool], "Subject"]
"""Makes a subject: in float64 if it is given `True`, and otherwise in the dtypes as given."""


@dataclass(frozen=True)
class Subject:
    """A function, the backward that is claimed for it, and the arguments that it was given."""

    point: Arrays  # The float inputs and weights.
    shapes: dict[str, tuple[int, ...]]  # Those of the float outputs.
    forward: Callable[[Arrays], Arrays]  # The outputs, by the definition that the backward is held to.
    backward: Backward
    epsilon: float  # How coarsely it rounds, as the spacing of its floats at 1.
    rounded: Callable[[Arrays], Arrays]  # The nearest point that its arguments' dtypes can hold.
    longer: Callable[[int], "Subject"]  # The same, with one more example in each input that has so many.
    autodiff: Backward | None = None  # That of `forward`, with no custom rule. It may raise an error.
    # For code that runs in Python, and so may remember things: the outputs, and a backward on that cache.
    pullback: Callable[[Arrays], tuple[Arrays, Callable[[Arrays], Arrays]]] | None = None
    constants: frozenset[str] = frozenset()  # Their gradient is zero by definition, as that of state is.
    held: frozenset[str] = frozenset()  # These stay as given, since the output jumps if they move.
    least_tolerance: float = 1e-5
    most_epsilon: float = 1  # The coarsest rounding that could hide in it.
    exact: bool = True  # Whether the backward claims to be the true gradient.
    has_parts: bool = False  # Whether it only combines layers that have been judged already.
    has_surrogate: bool = False  # Whether its definition may state a derivative that its values lack.
    is_layer: bool = False  # Whether its arrays have funnet's order of axes.

    @property
    def is_precise(self) -> bool:
        """Whether it computes in float64 throughout."""
        return self.epsilon < 1e-10

    @property
    def tolerance(self) -> float:
        """The relative error that any entry may have."""
        return max(self.least_tolerance, 2 * self.epsilon)

    def by_oracle(self, point: Arrays, dy: Arrays) -> Arrays:
        """What autodiff gives or, if there is none, the outputs alone."""
        return self.autodiff(point, dy) if self.autodiff else self.forward(point)

    def random_dy(self, rng: np.random.Generator) -> Arrays:
        """Normal values. All ones would give softmax no gradient."""
        return {name: np.asarray(rng.normal(size=shape)) for name, shape in self.shapes.items()}

    def varied(self, point: Arrays, share: float, rng: np.random.Generator) -> Arrays:
        """Another point in the same domain, which is up to this share away."""
        return {name: a if name in self.held else shrunk(a, share, rng) for name, a in point.items()}
