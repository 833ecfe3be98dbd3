"""Parsers for the values of options."""

import argparse
from collections.abc import Callable


def whole(least: int) -> Callable[[str], int]:
    """Parses a whole number, `least` or more."""
    most = 2**32 - 1

    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} to {most}, not {text!r}")
        return int(text)

    return parse


def shape(text: str) -> tuple[int, ...]:
    """Parses `8,28,28,1`, also with brackets, spaces or `x`."""
    sizes = text.strip("()[] ,").replace("x", ",").replace("×", ",").split(",")
    if not all(size.strip().isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"must be sizes, the batch first, such as 8,28,28,1, not {text!r}")
    return tuple(map(int, sizes))
