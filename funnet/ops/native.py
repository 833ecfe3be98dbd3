"""How a C++ kernel of `csrc/` is found, and how it stands in for a JAX function.

An operation is an ordinary JAX function. Inside `using_kernels`, one that is marked with `@kernel` calls C++
in its place. Anywhere else it is just that function, so it can be exported, sharded and differentiated.
"""

import ctypes
import functools
import importlib.util
import math
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import Tree
from funnet.utils.origins import Block, copied_out, in_its_stack, is_block

F = TypeVar("F", bound=Callable[..., Any])
Shape = tuple[int, ...]

# JAX keeps this value in its cache keys, so a program that was traced for one choice never serves another.
_INSTRUCTION_SET = jax.make_user_context(default_value=None)
_PRODUCTS_IN_BFLOAT16 = jax.make_user_context(default_value=False)


def using_kernels(*arrays: Tree) -> AbstractContextManager[Any]:
    """A context in which operations run on the kernels, if these arrays suit them."""
    if _INSTRUCTION_SET.value == "":
        return using_xla()
    return _INSTRUCTION_SET(choice().instruction_set if suit_the_kernels(*arrays) else None)


def with_kernels(run: Callable[[], Tree], *arrays: Tree) -> Tree:
    """`run()` inside `using_kernels` or, if it fails there, on XLA.

    A user's code may do something to an operation that JAX cannot do to a kernel, such as transposing it.
    """
    if _INSTRUCTION_SET.value != "":
        with suppress(Exception), using_kernels(*arrays):
            return run()
    with using_xla():
        return run()


def using_xla() -> AbstractContextManager[Any]:
    """A context in which no operation runs on a kernel, even inside `using_kernels`."""
    return _INSTRUCTION_SET("")


def products_in(dtype: Any) -> AbstractContextManager[Any]:
    """A context in which, if `dtype` is bfloat16, a kernel may round a product's factors to that."""
    return _PRODUCTS_IN_BFLOAT16(dtype == jnp.bfloat16 and runs_on_kernels())


def runs_on_kernels(*arrays: Tree) -> bool:
    """Whether an operation on these arrays may call its kernel here."""
    return bool(_INSTRUCTION_SET.value) and suit_the_kernels(*arrays, floats=["float32"])


def suit_the_kernels(*arrays: Tree, floats: Sequence[str] = ("float32", "bfloat16")) -> bool:
    """Whether all are arrays of known sizes on one device, and each float is one of `floats`.

    The kernels take only float32, so a layer widens any bfloat16 for them.
    """

    def suits(leaf: Any) -> bool:
        if not isinstance(getattr(leaf, "dtype", None), np.dtype):
            return False
        is_another_float = jnp.issubdtype(leaf.dtype, jnp.inexact) and jnp.result_type(leaf) not in floats
        return not is_another_float and all(isinstance(size, int) for size in leaf.shape)

    return all(map(suits, jax.tree.leaves(arrays))) and on_one_device(arrays)


def on_one_device(tree: Tree) -> bool:
    """Whether no mesh is in force, and no array of `tree` is on one. XLA cannot divide a kernel."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(array).sharding.mesh for array in arrays)
    return all(mesh.empty for mesh in meshes)


def as_vector(shape: Shape) -> Shape:
    """A kernel's view of any array as one long row."""
    return (math.prod(shape),)


def as_rows(shape: Shape) -> Shape:
    """A kernel's view of `(..., features)` as `(rows, features)`."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 2 else shape


def as_images(shape: Shape) -> Shape:
    """A kernel's view of sequences as images of width 1."""
    return (*shape[:2], 1, shape[2]) if len(shape) == 3 else shape


def kernel(
    name: str,
    view: Callable[[Shape], Shape] = lambda shape: shape,
    gains: Callable[..., bool] = lambda *arrays, **settings: True,
    in_place: Callable[..., int] = lambda **settings: 0,
) -> Callable[[F], F]:
    """Say that the C++ kernel with this name computes the same as the decorated function.

    Arrays go by position, and static settings by name. The function gives the shapes of the kernel's results,
    and is what JAX differentiates or maps with `vmap`. The kernel alone stays at hand as `.compiled`.
    It reads an array that a scan took from a stack where that lies, so XLA need not copy it out.

    Args:
        view: The shape in which the kernel sees a result, or an array that is an argument by itself.
        gains: Whether the kernel serves these arguments, and is faster than XLA on them.
        in_place: How many of its first results it writes over its first arrays, given the settings.
    """

    def viewed(argument: Tree) -> Tree:
        if is_block(argument):
            stack, number = argument
            return Block(stack.reshape(len(stack), *view(stack.shape[1:])), number)
        return argument.reshape(view(argument.shape)) if isinstance(argument, jax.Array) else argument

    def decorate(definition: F) -> F:
        @functools.partial(jax.jit, static_argnums=0, inline=True)
        def run(settings: tuple[tuple[str, Any], ...], *arrays: Tree) -> Tree:
            def on_xla(*arrays: Tree) -> Tree:
                with using_xla(), jax.numpy_rank_promotion("allow"):
                    return definition(*copied_out(arrays), **dict(settings))

            likes, structure = jax.tree.flatten(jax.eval_shape(on_xla, *arrays))
            call = jax.ffi.ffi_call(
                target(_INSTRUCTION_SET.value),
                [jax.ShapeDtypeStruct(view(like.shape), like.dtype) for like in likes],
                input_output_aliases={at: at for at in range(in_place(**dict(settings)))},
            )

            @jax.custom_batching.custom_vmap
            def in_cpp(*arrays: Tree) -> Tree:
                given, in_stacks = _as_inputs(list(map(viewed, arrays)))
                others = ("in_stacks", in_stacks), ("bfloat16", _PRODUCTS_IN_BFLOAT16.value)
                numbers = _as_numbers((*settings, *others))
                results = zip(call(*given, kernel=name, **numbers), likes, strict=True)
                return jax.tree.unflatten(structure, [result.reshape(like.shape) for result, like in results])

            @in_cpp.def_vmap
            def batched(size: int, are_batched: list[Tree], *arrays: Tree) -> tuple[Tree, Tree]:
                axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(are_batched))
                return jax.vmap(on_xla, axes)(*arrays), jax.tree.unflatten(structure, [True] * len(likes))

            differentiable = jax.custom_jvp(lambda *arrays: in_cpp(*arrays))
            differentiable.defjvp(functools.partial(jax.jvp, on_xla))
            return differentiable(*arrays)

        def compiled(*arrays: Tree, **settings: Any) -> Tree:
            (leaves, structure), written = jax.tree.flatten(arrays), in_place(**settings)
            leaves[written:] = map(in_its_stack, leaves[written:])
            return run(tuple(settings.items()), *jax.tree.unflatten(structure, leaves))

        @functools.wraps(definition)
        def operation(*arrays: Tree, **settings: Any) -> Tree:
            if runs_on_kernels(arrays) and gains(*arrays, **settings):
                return compiled(*arrays, **settings)
            with using_xla() if _INSTRUCTION_SET.value else nullcontext():
                return definition(*arrays, **settings)

        compiled.__name__ = name
        vars(operation)["compiled"] = compiled
        return cast(F, operation)

    return decorate


def _as_inputs(arrays: Tree) -> tuple[list[jax.Array], list[int]]:
    """A kernel's inputs, and for each that is a stack, the place of the one that has the block's number."""
    inputs, in_stacks = jax.tree.leaves(arrays, is_leaf=is_block), {}
    for at, each in enumerate(list(inputs)):
        if is_block(each):
            inputs[at], in_stacks[at] = each.stack, len(inputs)
            inputs.append(each.number.astype("int32"))
    return inputs, [in_stacks.get(at, 0) for at in range(len(inputs))]


def _as_numbers(settings: tuple[tuple[str, Any], ...]) -> dict[str, np.ndarray]:
    """A kernel reads each setting as a list of whole numbers. A record gives its own as `kernel_settings`."""
    numbers: dict[str, Any] = {}
    for name, value in settings:
        numbers |= getattr(value, "kernel_settings", {name: value})
    return {name: np.array(value, np.int64).ravel() for name, value in numbers.items()}


INSTRUCTION_SETS = ("portable", "avx2", "avx512")


class Choice(NamedTuple):
    """The instruction set of the kernels to use, or `None` with the reason that there are none."""

    instruction_set: str | None
    reason: str = ""


def choice() -> Choice:
    """The best kernels that the machine has and `FUNNET_NATIVE` allows."""
    return _choice(os.environ.get("FUNNET_NATIVE", ""))


def target(instruction_set: str) -> str:
    """The name by which XLA knows these kernels."""
    return f"funnet_{instruction_set}"


@functools.cache
def _choice(variable: str) -> Choice:
    allowed = variable.strip().lower() or "1"
    if allowed not in ("0", "1", *INSTRUCTION_SETS):
        raise ValueError(
            f"FUNNET_NATIVE must be 0, 1 or one of {', '.join(INSTRUCTION_SETS)}, not {variable!r}"
        )
    if allowed == "0":
        return Choice(None, "FUNNET_NATIVE is 0")
    if jax.default_backend() != "cpu":
        return Choice(None, f"they are for the CPU, and JAX runs on the {jax.default_backend().upper()}")
    try:
        supported = INSTRUCTION_SETS[: _library("portable").funnet_instruction_sets()]
        best = allowed if allowed in supported else supported[-1]
        _register(best)
    except FileNotFoundError:
        if sys.platform == "win32":
            return Choice(None, "they cannot be built on Windows, except under WSL")
        return Choice(None, f"they were not built; {_how_to_build()}")
    except (OSError, RuntimeError) as error:
        reason = f"they do not suit this machine or JAX {jax.__version__} ({error}); {_how_to_build()}"
        message = f"funnet runs on XLA, which is slower than its native kernels, since {reason}"
        warnings.warn(f"{message}. FUNNET_NATIVE=0 silences this.", RuntimeWarning, stacklevel=2)
        return Choice(None, reason)
    return Choice(best)


def _how_to_build() -> str:
    again = (
        "install funnet again from its source, with pip's options --force-reinstall --no-deps --no-cache-dir"
    )
    if sys.platform == "darwin":  # It has a `c++` even without a compiler.
        return f"make sure of a compiler with xcode-select --install, and {again}"
    return again if shutil.which("c++") else f"install GCC or Clang for C++, and then {again}"


@functools.cache
def _register(instruction_set: str) -> None:
    # Once the back end has started, JAX refuses an unfit library here. Before, it would break that start.
    jax.devices("cpu")
    handler = jax.ffi.pycapsule(_library(instruction_set).funnet_handler)
    jax.ffi.register_ffi_target(target(instruction_set), handler, platform="cpu")


def _library(instruction_set: str) -> ctypes.CDLL:
    found = importlib.util.find_spec(f"funnet.ops.kernels_{instruction_set}")
    if found is None:
        raise FileNotFoundError(instruction_set)
    return ctypes.CDLL(found.origin)
