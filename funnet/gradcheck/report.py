"""What the checker finds, and how it reads."""

import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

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

_NOTES = "surrogate constant differences precision autodiff kink oracle numpy writes outside skipped"
_FIELDS = "faults", "unverified", "inexact", "notes"
_GROUPS = {"unchecked": "unverified", "inexact": "inexact"} | dict.fromkeys(_NOTES.split(), "notes")


@dataclass(frozen=True)
class Finding:
    """One thing about one layer or function. A field is `None` where it does not apply.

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
        name: Its kind, or the function's name.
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
        facts += [f"it differs {printable(self.region)}"] if self.region else []
        return "\n    ".join([*lines, "; ".join(facts)] if facts else lines)


def has_fault(findings: Iterable[Finding]) -> bool:
    """Whether any of them is a fault."""
    return any(finding.kind not in _GROUPS for finding in findings)


@dataclass(frozen=True, repr=False)
class Report(Printed):
    """The result of `check` or `check_gradient`. It is true if it is `ok`.

    Attributes:
        faults: What is wrong.
        unverified: What no oracle could judge, and why.
        inexact: How far each rule that declares `exact=False` is from the true gradient.
        notes: What was let pass, and why.
        layers: How many layers `check` found, combinators included.
        gradients: The names of the gradients that `check_gradient` looked at.
    """

    faults: tuple[Finding, ...]
    unverified: tuple[Finding, ...]
    inexact: tuple[Finding, ...]
    notes: tuple[Finding, ...]
    layers: int = 0
    gradients: tuple[str, ...] = ()

    @classmethod
    def of(cls, findings: Iterable[Finding], also_faults: tuple[str, ...] = (), **whole: Any) -> "Report":
        """The findings, each in its field. Some more kinds may count as faults."""
        groups = [("faults" if f.kind in also_faults else _GROUPS.get(f.kind, "faults"), f) for f in findings]
        return cls(*(tuple(f for group, f in groups if group == field) for field in _FIELDS), **whole)  # type: ignore[arg-type]

    @property
    def verdict(self) -> str:
        """`"right"`, `"fault"` or `"not verified"`."""
        return "fault" if self.faults else "not verified" if self.unverified else "right"

    @property
    def ok(self) -> bool:
        """Whether the verdict is `"right"`: an independent oracle has agreed with every gradient."""
        return self.verdict == "right"

    def assert_ok(self) -> None:
        """Raise an `AssertionError` with the whole report, unless it is `ok`."""
        __tracebackhide__ = True  # pytest shows the caller's line instead.
        if not self.ok:
            raise AssertionError(repr(self))

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        groups = zip(["FAULT", "NOT VERIFIED", "inexact", "note"], map(vars(self).get, _FIELDS), strict=True)
        lines = [f"{title} in {finding}" for title, findings in groups for finding in findings or ()]
        verdict = counted(len(self.faults), "fault") if self.faults else "No fault"
        whole = printable(", ".join(self.gradients)) or counted(self.layers, "layer")
        verdict = "Not verified" if self.unverified and not self.faults else verdict
        link = "; checked" if self.faults and self.gradients else " in"  # Not all of those need be wrong.
        return "\n".join([*lines, f"{verdict}{link} {whole}."])


def raised(error: BaseException, where: str = "backward", under_jit: bool = False) -> Finding:
    """The fault of a function that raised `error`, with advice if it is one that must run `under_jit`."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    if isinstance(error, NotImplementedError) and is_the_users(last):
        message = f" ({first_line(error)})" if first_line(error) else ""
        return Finding(where, "unwritten", f"it is not written yet{message}")
    is_for_one = any(words in str(error) for words in _FOR_ONE_NUMBER)
    hint = f"; {_JNP_HINT}" if is_for_one else f"; {NUMPY_HINT}" if needs_values(error) else ""
    hint = hint if under_jit else "; for NumPy code, pass the pair (forward, backward)" * needs_values(error)
    if under_jit and "NoneType" in str(error) and "PRNG" in str(error):  # Only a layer has a mode.
        hint = "; at inference mode.key is None, so draw only if mode.training"
    return Finding(where, "error", f"it raised {quote(error)}{hint}")


def needs_values(error: BaseException | None) -> bool:
    """Whether `error` comes from doing to a traced array what only a NumPy array allows."""
    while error is not None:
        if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError) or "immutable" in str(error):
            return True
        error = error.__cause__ or error.__context__
    return False
