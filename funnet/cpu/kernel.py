"""How a C++ kernel becomes a JAX function."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import jax
import numpy as np

from funnet.core.types import Tree
from funnet.cpu import library
from funnet.kernels.window import Window
from funnet.layers.through_time import Cell

F = TypeVar("F", bound=Callable[..., Any])


def kernel(plain: F, in_place: bool = False) -> F:
    """The C++ kernel that has the name of `plain`, and computes the same.

    Arrays go by position, and static settings by name. The plain definition gives the results' shapes, and
    is what JAX differentiates if it is asked to. It stays at hand as `__wrapped__`. A kernel that works
    `in_place` writes its first result over its first array.
    """

    @functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
    def run(instruction_set: str, settings: tuple[tuple[str, Any], ...], *arrays: Tree) -> Tree:
        definition = functools.partial(plain, **dict(settings))
        shapes, structure = jax.tree.flatten(jax.eval_shape(definition, *arrays))
        call = jax.ffi.ffi_call(
            library.target(instruction_set),
            shapes,
            vmap_method="sequential",
            input_output_aliases={0: 0} if in_place else {},
        )

        @jax.custom_jvp
        def compiled(*arrays: Tree) -> Tree:
            results = call(*jax.tree.leaves(arrays), kernel=plain.__name__, **_as_numbers(dict(settings)))
            return jax.tree.unflatten(structure, results)

        compiled.defjvp(functools.partial(jax.jvp, definition))
        return compiled(*arrays)

    @functools.wraps(plain)
    def chosen(*arrays: Tree, **settings: Any) -> Tree:
        if (instruction_set := library.choice().instruction_set) is None:
            return plain(*arrays, **settings)
        return run(instruction_set, tuple(settings.items()), *arrays)

    return cast(F, chosen)


def _as_numbers(settings: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """A kernel reads each setting as a list of whole numbers."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Window):
            flat |= dataclasses.asdict(value)
        elif isinstance(value, Cell):
            flat["gates"] = value.gates
        else:
            flat[name] = value
    return {name: np.array(value, np.int64).ravel() for name, value in flat.items()}
