"""Whether a traced program works across the steps or the examples, whatever the values are.

The program is traced with two large primes as the batch and the length. An axis then runs along time exactly
if the length divides its size, however the code has moved or merged the axes, and likewise for the batch.
"""

from typing import Any

from funnet.core.programs import programs_in

BATCH, LENGTH = 1013, 1009

_ALONG_ONE_AXIS = {"iota": "dimension", "sort": "dimension", "concatenate": "dimension", "rev": "dimensions"}
_ALONG_ONE_AXIS |= dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis")
_WINDOWS = "conv_general_dilated", "reduce_window", "fft"


def crossing(program: Any) -> str | None:
    """The first operation in a jaxpr that mixes or counts the steps or the examples, in words."""
    for operation in program.eqns:
        for size, what in (LENGTH, "steps"), (BATCH, "examples"):
            if _crosses(operation, size):
                return f"its operation {operation.primitive.name} works across the {what}"
        for inner in programs_in(operation.params.values()):
            if found := crossing(inner):
                return found
    return None


def _crosses(operation: Any, size: int) -> bool:
    def marked_axes(variable: Any) -> list[int]:
        return [axis for axis, n in enumerate(getattr(variable.aval, "shape", ())) if n and n % size == 0]

    name, settings = operation.primitive.name, operation.params
    outputs, is_given = list(map(marked_axes, operation.outvars)), any(map(marked_axes, operation.invars))
    if name == "scan":
        return bool(settings["length"] % size == 0)
    if any(programs_in(settings.values())) and not name.startswith(("reduce", "scatter")):
        return False  # It only calls other programs, which are read in their turn.
    if name in _ALONG_ONE_AXIS:
        along = settings[_ALONG_ONE_AXIS[name]]
        if not set(outputs[0]).isdisjoint(along if isinstance(along, tuple) else [along]):
            return True
    if name.startswith(_WINDOWS) and size == LENGTH:
        return is_given
    # A sum or a slice loses the axis or changes its size, and a table of pairs of steps has it twice.
    return any(len(axes) > 1 or (is_given and not axes) for axes in outputs)
