"""What `check` finds, and how it reads."""

import traceback
import warnings
from dataclasses import dataclass

import jax

from funnet.utils.display import Printed, counted, label, printable
from funnet.utils.errors import first_line, is_the_users, quote

_JNP_HINT = "write jnp in place of np or math, jnp.where in place of if, and a = a.at[i].set(b) for a[i] = b"
NUMPY_HINT = (
    f"it cannot run under jit, as training needs: {_JNP_HINT}; "
    "only if it is meant to be plain NumPy and never trained, pass numpy=True to check"
)
# What Python's `if` and `math` raise when they are given a whole array.
_FOR_ONE_NUMBER = "truth value of an array", "Only scalar arrays can be converted"

_TRACER_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@dataclass(frozen=True)
class Finding:
    """One thing about one layer. A field is `None` where it does not apply.

    Attributes:
        where: The result concerned, such as `y`, `dx`, `dx/0`, `grads/kernel` or `cache`.
        kind: One word for the likely cause.
        cause: The same in a sentence.
        index: The worst entry.
        found: The layer's value there.
        expected: The plain definition's, by autodiff if it is a gradient.
        numeric: That of central differences, if the function is smooth there.
        modes: Which of `"training"` and `"inference"` show it.
        path: Where the layer is.
        name: Its kind.
        relative_error: The norm of the array's error, over the larger norm of the array and the right one.
        region: Where the wrong entries lie, if they have a pattern: "only where x < 0".
    """

    where: str
    kind: str
    cause: str
    index: tuple[int, ...] | None = None
    found: float | None = None
    expected: float | None = None
    numeric: float | None = None
    modes: tuple[str, ...] = ()
    path: str = ""
    name: str = ""
    relative_error: float | None = None
    region: str | None = None

    def __str__(self) -> str:
        only = f", in {self.modes[0]} only" if len(self.modes) == 1 else ""
        layer = label(self.path, self.name) if self.path else printable(self.name)
        lines = [f"{layer}{only}: {printable(self.where)}: {printable(self.cause)}"]
        if self.index is not None:
            oracle = "the plain definition" if self.where.partition("/")[0] == "y" else "autodiff"
            others = [(oracle, self.expected), ("central differences", self.numeric)]
            given = "".join(f", by {who} {value or 0:.7g}" for who, value in others if value is not None)
            entry = str(list(self.index)) if self.index else ""
            lines.append(f"{printable(self.where)}{entry} is {self.found or 0:.7g}{given}")
        facts = [] if self.relative_error is None else [f"relative error {self.relative_error:.2g}"]
        if self.region:
            facts.append(f"it differs {printable(self.region)}")
        if facts:
            lines.append("; ".join(facts))
        return "\n    ".join(lines)


@dataclass(frozen=True, repr=False)
class Report(Printed):
    """The result of `check`. It is true if it is `ok`.

    Attributes:
        faults: Where a layer breaks the contract.
        inexact: How far each rule that declares `exact=False` is from the true gradient.
        notes: What was let pass, or could not be checked, and why.
        layers: How many layers there are, combinators included.
    """

    faults: tuple[Finding, ...]
    inexact: tuple[Finding, ...]
    notes: tuple[Finding, ...]
    layers: int

    @property
    def ok(self) -> bool:
        """Whether there is no fault."""
        return not self.faults

    def assert_ok(self) -> None:
        """Raise an `AssertionError` with the whole report if there is a fault.

        Otherwise, warn if some layer could not be checked.
        """
        __tracebackhide__ = True  # pytest shows the caller's line instead.
        if not self.ok:
            raise AssertionError(repr(self))
        if any(note.kind == "unchecked" for note in self.notes):
            warnings.warn(repr(self), stacklevel=2)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        groups = {"FAULT": self.faults, "inexact": self.inexact, "note": self.notes}
        lines = [f"{title} in {finding}" for title, findings in groups.items() for finding in findings]
        verdict = "No fault" if self.ok else counted(len(self.faults), "fault")
        unchecked = {(note.path, note.name) for note in self.notes if note.kind == "unchecked"}
        rest = f"; {len(unchecked)} not fully checked" if unchecked else ""
        return "\n".join([*lines, f"{verdict} in {counted(self.layers, 'layer')}{rest}."])


def raised(error: BaseException, where: str = "backward") -> Finding:
    """The fault of a function that raised `error`."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    if isinstance(error, NotImplementedError) and is_the_users(last):
        message = f" ({first_line(error)})" if first_line(error) else ""
        return Finding(where, "unwritten", f"it is not written yet{message}")
    hint = ""
    if any(words in str(error) for words in _FOR_ONE_NUMBER):
        hint = f"; {_JNP_HINT}"
    elif needs_values(error):
        hint = f"; {NUMPY_HINT}"
    return Finding(where, "error", f"it raised {quote(error)}{hint}")


def needs_values(error: BaseException | None) -> bool:
    """Whether `error` comes from doing to a traced array what only a NumPy array allows."""
    while error is not None:
        if isinstance(error, _TRACER_ERRORS) or "JAX arrays are immutable" in str(error):
            return True
        error = error.__cause__ or error.__context__
    return False
