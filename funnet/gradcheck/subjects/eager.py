"""Code that runs in Python on real values, as a subject."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import Tree
from funnet.gradcheck.engine.arrays import Arrays, copied
from funnet.gradcheck.engine.subject import Subject
from funnet.gradcheck.subjects.trees import Floats, epsilon_of, flat
from funnet.utils.jit import is_key


def eager_subject(pullback: Any, definition: Any, given: Tree, seed: int, wide: bool = True) -> Subject:
    """`pullback` takes a dict of arguments, and gives the output and a function from `dy` to such a dict.

    With no `definition`, the forward is its own. Every run gets the same draws from `np.random`.
    """
    floats = Floats(given)

    def run(function: Callable[[Tree], Any], point: Arrays) -> Any:
        np.random.seed(seed)
        return function(floats.tree(point, wide))

    def apart(point: Arrays) -> tuple[Arrays, Callable[[Arrays], Arrays]]:
        y, pull = run(pullback, point)
        return copied(flat({"y": y})), lambda dy: flat(pull(outputs.gradient(dy, wide)["y"]))

    def forward(point: Arrays) -> Arrays:
        return copied(flat({"y": run(definition or (lambda given: pullback(given)[0]), copied(point))}))

    def backward(point: Arrays, dy: Arrays) -> Arrays:
        y, pull = apart(copied(point))
        return y | copied(pull(copied(dy)))

    def longer(count: int) -> Subject:
        return eager_subject(pullback, definition, floats.longer(count), seed, wide)

    outputs = Floats({"y": (y := run(pullback, copied(point := floats.point()))[0])})
    epsilon = epsilon_of(np.asarray(leaf).dtype for leaf in jax.tree.leaves(y))
    return Subject(point, outputs.shapes(), forward, backward, epsilon, floats.rounded, longer, None, apart)


def on_numpy_or_jax(function: Callable[..., Any], *args: Tree) -> Any:
    """Call `function` on NumPy's arrays as they are, or on JAX's if it needs `.at`."""
    try:
        return function(*args)
    except AttributeError as error:
        if error.name != "at":
            raise
        return function(*converted(jnp.asarray, args))


def converted(convert: Callable[[Any], Any], tree: Tree) -> Tree:
    """`tree`, with each of its arrays converted, except for random keys."""
    kinds = jax.Array, np.ndarray
    return jax.tree.map(lambda a: convert(a) if isinstance(a, kinds) and not is_key(a) else a, tree)
