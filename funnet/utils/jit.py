"""Living with `jit`: whether arrays have values yet, and compiled code that goes when it is no longer needed.

Outside `jit`, `lax.scan` compiles its body anew on each call, and JAX keeps thousands of those programs. So
about a thousand plain calls of an LSTM would use up the memory maps that Linux allows a process. The code of
a jitted function goes when the function does, so there each call gets a jitted function of its own.

`jax.jit` keeps every static argument that it has seen, with the code compiled for it. A search that makes new
layers for each trial would fill the memory, and crash when Linux allows the process no more memory maps. But
JAX does drop a function's code when the function itself goes. So each set of layers gets a jitted function of
its own here, which holds them only during a call, and which is forgotten as soon as one of them is gone.
"""

import dataclasses
import inspect
import itertools
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from types import MethodType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.utils.trees import Tree


def known(array: Any) -> np.ndarray | None:
    """The values of `array`, or `None` under `jit`, where there are none yet."""
    try:  # A tracer is not asked, since JAX searches the whole program to word its refusal.
        return None if isinstance(array, jax.core.Tracer) else np.asarray(array)
    except jax.errors.TracerArrayConversionError:
        return None


def is_traced(tree: Tree) -> bool:
    """Whether any leaf is a tracer or, as under `jit`, whatever is computed here would be one."""
    return any(known(unwrap_key(leaf)) is None for leaf in (jnp.negative(0), *jax.tree.leaves(tree)))


def unwrap_key(leaf: Any) -> Any:
    """`leaf` as something that NumPy can hold, which a typed random key is not."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def is_key(leaf: Any) -> bool:
    """Whether `leaf` is a typed random key."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def jit_quickly(function: Callable[..., Any]) -> Any:
    """`jax.jit` without the machine code's optimisation, which would not pay for a few small runs."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def _leaving_no_code(control: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **named: Any) -> Any:
        is_under_jit = is_traced(())
        if is_under_jit or jax.config.jax_disable_jit:  # type: ignore[attr-defined, unused-ignore]
            return control(*args, **named)
        program, like = jax.make_jaxpr(lambda: control(*args, **named), return_shape=True)()
        # The arrays that it reads go in as arguments. Otherwise they would be compiled into the code.
        results = jax.jit(partial(jax.core.eval_jaxpr, program.jaxpr))(program.consts)
        return jax.tree.unflatten(jax.tree.structure(like), results)

    return run


scan = _leaving_no_code(jax.lax.scan)
map_in_turn = _leaving_no_code(jax.lax.map)
cond = _leaving_no_code(jax.lax.cond)


# A search may keep all its networks. So a function forgets the least recently used of more than this many.
MOST_PROGRAMS = 64

_CLOCK = itertools.count()


def compiled(fixed: int, **options: Any) -> Callable[[Callable[..., Any]], "Compiled"]:
    """A decorator like `jax.jit(static_argnums=range(fixed), **options)`.

    The first `fixed` arguments go by position. They may be layers, optimisers, plain values, or tuples of
    these. `options` must refer to the other arguments by name, as `static_argnames` and `donate_argnames` do.
    """
    return lambda function: Compiled(function, fixed, options)


class Compiled:
    """A function that is jitted once for each set of fixed arguments."""

    def __init__(self, function: Callable[..., Any], fixed: int, options: dict[str, Any]) -> None:
        self._function, self._fixed, self._options = function, fixed, options
        self._programs: dict[Hashable, _Program] = {}

    def __call__(self, *args: Any, **named: Any) -> Any:
        return self._use("__call__", args, named)

    def trace(self, *args: Any, **named: Any) -> Any:
        """As a jitted function's `trace`. What it lowers and compiles takes no fixed arguments."""
        return self._use("trace", args, named)

    def lower(self, *args: Any, **named: Any) -> Any:
        """As a jitted function's `lower`."""
        return self._use("lower", args, named)

    def eval_shape(self, *args: Any, **named: Any) -> Any:
        """As a jitted function's `eval_shape`."""
        return self._use("eval_shape", args, named)

    def of_layer(self, layer: object) -> Any:
        """The jitted function of the other arguments, if the only fixed one is `layer`. Keep `layer` alive.

        This saves the few microseconds that `predict` on one example would notice.
        """
        program = self._programs.get((id(layer),)) or self._program_for((layer,))
        program.last_used = next(_CLOCK)
        return program.jitted

    def _use(self, method: str, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        fixed, others = args[: self._fixed], args[self._fixed :]
        program = self._program_for(fixed)
        program.last_used = next(_CLOCK)
        program.lent.append(fixed)
        try:
            return getattr(program.jitted, method)(*others, **named)
        finally:
            program.lent.pop()

    def _program_for(self, fixed: tuple[Any, ...]) -> "_Program":
        programs, objects = self._programs, list[Any]()
        key = tuple(_key(each, objects) for each in fixed)
        if (program := programs.get(key)) is not None:
            return program
        while len(programs) >= MOST_PROGRAMS:
            last_used = {old: program.last_used for old, program in programs.copy().items()}
            programs.pop(min(last_used, key=last_used.__getitem__), None)
        # A callback in Python could swallow a Ctrl-C. This one gets the dead reference as pop's default.
        watches = [_watch(each, partial(programs.pop, key)) for each in objects]
        return programs.setdefault(key, _Program(self._function, self._fixed, self._options, watches))


class _Program:
    """The jitted function for one set of fixed arguments.

    Attributes:
        lent: The fixed arguments of the calls under way. They are all equal, and a trace reads the last.
        watches: What `_watch` returned for each object in them.
    """

    def __init__(
        self, function: Callable[..., Any], fixed: int, options: dict[str, Any], watches: list[Any]
    ) -> None:
        lent: list[tuple[Any, ...]] = []

        def of_the_rest(*args: Any, **named: Any) -> Any:
            given = lent[-1] if lent else (watches[0](),)  # `of_layer` lends nothing.
            return function(*given, *args, **named)

        # JAX finds arguments by their names in the signature, and calls the program by the function's name.
        rest = list(inspect.signature(function).parameters.values())[fixed:]
        of_the_rest.__signature__ = inspect.Signature(rest)  # type: ignore[attr-defined]
        of_the_rest.__name__ = function.__name__
        self.jitted = jax.jit(of_the_rest, **options)
        self.lent, self.watches, self.last_used = lent, watches, next(_CLOCK)


def _key(value: Any, objects: list[Any]) -> Hashable:
    """A key that is the same for equal values, and keeps no layer or function alive.

    Those are equal only to themselves, so the key has their ids. They are added to `objects`.
    """
    kind: Any = type(value)
    if kind.__eq__ is object.__eq__ or kind.__hash__ is None:
        objects.append(value)
        return id(value)
    if isinstance(value, tuple):
        parts = value
    elif kind is MethodType:
        parts = value.__self__, value.__func__
    elif dataclasses.is_dataclass(value):
        parts = tuple(getattr(value, field.name) for field in dataclasses.fields(value) if field.compare)
    else:
        return kind, value
    return kind, *[_key(part, objects) for part in parts]


def _watch(value: Any, when_gone: Callable[[Any], object]) -> Any:
    """A weak reference to `value`. If Python allows none, `value` itself, so that no other gets its id."""
    try:
        return weakref.ref(value, when_gone)
    except TypeError:
        return value
