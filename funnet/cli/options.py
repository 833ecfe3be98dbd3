"""What the commands share: parsers for options, networks by name, and the form of a complaint."""

import argparse
import importlib
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import funnet as fn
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


def is_built_in(name: str) -> bool:
    """Whether `name` is meant as a built-in model's, and not as `module:attribute`."""
    return ":" not in name


def find(name: str) -> fn.Layer:
    """A built-in model, or the layer that `module:attribute` or `file.py:attribute` is or returns."""
    if is_built_in(name):
        try:
            return fn.models.build(name)
        except ValueError as error:
            raise ValueError(f"{error}; name a network of your own as module:attribute") from None
    source, _, attribute = name.rpartition(":")
    if not (source and attribute):
        raise ValueError(f"{name!r} must be module:attribute, such as my_model:net")
    names = _attempt(f"importing {source}", lambda: _names_in(source))
    if attribute not in names:
        layers = [key for key, value in names.items() if isinstance(value, fn.Layer)]
        hint = f"; its layers are {', '.join(layers)}" if layers else ""
        raise ValueError(f"{source} has no {attribute!r}{hint}")
    value = names[attribute]
    if callable(value) and not isinstance(value, fn.Layer):
        value = _attempt(f"calling {attribute}()", value)
    if not isinstance(value, fn.Layer):
        raise ValueError(
            f"{name} must be a Layer, or a function that returns one, but gave a {type(value).__name__}"
        )
    return value


def _names_in(source: str) -> dict[str, Any]:
    """As with `python file.py` and `python -m`, a file's folder or the current one is searched first."""
    is_file = source.endswith(".py")
    sys.path.insert(0, str(Path(source).resolve().parent) if is_file else os.getcwd())
    return runpy.run_path(source) if is_file else vars(importlib.import_module(source))


def _attempt(doing: str, action: Any) -> Any:
    try:
        return action()
    except (Exception, SystemExit) as error:  # The user's code may raise anything, and may even exit.
        raise ValueError(f"{doing} failed: {type(error).__name__}: {error}") from error
