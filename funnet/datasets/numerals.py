"""Numbers as people and spreadsheets write them, with a point or a comma for the decimal mark."""

import functools
import math
import re

MISSING = {"", "?", "-", ".", "na", "n/a", "#n/a", "nan", "null", "none"}
_TRUTHS = {"true": 1.0, "false": 0.0}


def _pattern(mark: str, groups: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{groups} '’]\d{{3}})+|\d+"  # noqa: RUF001
    return re.compile(
        rf"(?P<open>\()?(?P<sign>[-+]?) ?[$€£]? ?(?P<late>-?)"
        rf"(?=[{mark}]?\d)(?P<whole>{whole})?(?:[{mark}](?P<part>\d*))?"
        rf"(?P<power>[eE][-+]?\d+)? ?(?P<unit>[%$€£]?)(?(open)\))",
        re.ASCII,
    )


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def number(text: str, mark: str) -> float:
    """The value of `text` with this decimal mark, or NaN. `5%` is 0.05, `(5)` is −5, and `TRUE` is 1."""
    found = _PATTERNS[mark].fullmatch(text.replace("−", "-").replace("\N{EN DASH}", "-"))
    if not found or (mark == "," and text.endswith(",")):
        return _TRUTHS.get(text.casefold(), math.nan)
    digits = "".join(filter(str.isdigit, found["whole"] or "0"))
    value = float(f"{digits}.{found['part'] or 0}{found['power'] or ''}")
    negative = found["open"] or found["late"] or found["sign"] == "-"
    return (-value if negative else value) / (100 if found["unit"] == "%" else 1)


@functools.lru_cache(1024)
def is_number(text: str) -> bool:
    """Whether `text` is a number with either mark."""
    text = " ".join(text.split())
    return any(not math.isnan(number(text, mark)) for mark in _PATTERNS)


def is_missing(text: str) -> bool:
    """Whether `text` is one of the usual ways to say that there is no value."""
    return text.strip().casefold() in MISSING


def is_word(text: str) -> bool:
    """Whether `text` is neither a number nor a gap."""
    return not (is_missing(text) or is_number(text))


def is_gap(text: str) -> bool:
    """As `is_missing`, for a column of text, in which `none` and `-` are values."""
    return is_missing(text) and text.casefold() not in ("none", "-")
