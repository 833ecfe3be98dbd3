"""What a cell holds: a number as people and spreadsheets write it, a missing value, or a word."""

import functools
import math
import re
import statistics
import unicodedata
from collections.abc import Iterable

MISSING = {"", "?", "-", ".", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"}
_TRUTHS = {"true": 1.0, "false": 0.0}
_PATTERNS = {
    mark: re.compile(
        rf"(?P<open>\()?(?P<sign>[-+]?) ?[$€£]? ?(?P<late>-?)(?=[{mark}]?\d)"
        rf"(?P<whole>[1-9]\d{{0,2}}(?:[{other} '\u2019]\d{{3}})+|\d+)?(?:[{mark}](?P<part>\d*))?"
        rf"(?P<power>[eE][-+]?\d+)? ?(?P<unit>[%$€£]?)(?(open)\))(?<!,)",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}


def tidy(text: str) -> str:
    """`text` with single spaces, none around it, and each accent coded in one way."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def number(text: str, mark: str) -> float:
    """The value of `text` with this decimal mark, or NaN. `5%` is 0.05, `(5)` is −5, and `TRUE` is 1."""
    found = _PATTERNS[mark].fullmatch(text.replace("−", "-").replace("\N{EN DASH}", "-"))
    if not found:
        return _TRUTHS.get(text.casefold(), math.nan)
    digits = "".join(filter(str.isdigit, found["whole"] or "0"))
    value = float(f"{digits}.{found['part'] or 0}{found['power'] or ''}")
    negative = found["open"] or found["late"] or found["sign"] == "-"
    return (-value if negative else value) / (100 if found["unit"] == "%" else 1)


@functools.lru_cache(1024)
def marks_of(text: str) -> str:
    """The decimal marks with which `text` is a number."""
    return "".join(mark for mark in ".," if not math.isnan(number(text, mark)))


def decimal_mark(texts: Iterable[str]) -> str:
    """The mark of most of the numbers that only one mark can read. It is empty if there are none."""
    return statistics.mode([marks for marks in map(marks_of, texts) if len(marks) == 1] or [""])


def is_number(text: str) -> bool:
    """Whether `text` is a number with either mark."""
    return bool(marks_of(text))


def is_word(text: str) -> bool:
    """Whether `text` is neither a number nor a missing value."""
    return not (text.casefold() in MISSING or is_number(text))


def is_missing(text: str) -> bool:
    """Whether there is no value in a column of text, in which `none` and `-` are values."""
    return text.casefold() in MISSING and text.casefold() not in ("none", "-")
