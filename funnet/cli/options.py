"""What the commands share: parsers for the values of options, and the form of a complaint."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

from funnet.utils.display import printable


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


def add_table_format(parser: argparse.ArgumentParser) -> None:
    """Add the options that say how a table is written, for a file that leaves it open."""
    add = parser.add_argument
    add("--decimal", choices=(".", ","), metavar="MARK", help="a table's decimal mark, '.' or ','")
    add(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether a table's first row names its columns",
    )
    add("--separator", metavar="MARK", help="the character between a table's cells, or 'tab'")
    add("--encoding", metavar="NAME", help="a table's encoding, such as gbk or cp1251")


def table_format(options: argparse.Namespace) -> dict[str, Any]:
    """Those of the options that were given, as the table reader's arguments."""
    given = {name: getattr(options, name) for name in ("decimal", "header", "separator", "encoding")}
    return {name: value for name, value in given.items() if value is not None}


def complain(error: object, kind: str = "error") -> int:
    """Print one line on standard error, and return the exit status of bad input."""
    print(f"funnet: {kind}:", printable(" ".join(str(error).splitlines())), file=sys.stderr)
    return 2
