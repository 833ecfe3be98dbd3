"""Finds the compiled kernels that suit this processor, and registers them with JAX."""

import ctypes
import functools
import importlib.util
import os
from typing import NamedTuple

import jax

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
        return Choice(None, "they were not built; install a C++ compiler, and then funnet again")
    except (OSError, RuntimeError) as error:
        return Choice(None, f"they do not suit this machine or JAX {jax.__version__} ({error})")
    return Choice(best)


@functools.cache
def _register(instruction_set: str) -> None:
    # Once the back end has started, JAX refuses an unfit library here. Before, it would break that start.
    jax.devices("cpu")
    handler = jax.ffi.pycapsule(_library(instruction_set).funnet_handler)
    jax.ffi.register_ffi_target(target(instruction_set), handler, platform="cpu")


def _library(instruction_set: str) -> ctypes.CDLL:
    found = importlib.util.find_spec(f"funnet.cpu.kernels_{instruction_set}")
    if found is None:
        raise FileNotFoundError(instruction_set)
    return ctypes.CDLL(found.origin)
