"""The error that a layer raises, and the wording that errors share."""

import os
import sys
import textwrap
import traceback
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from funnet.utils.trees import Tree

# What JAX and Python raise for a wrong shape, dtype or structure. Other errors pass untouched.
MISMATCHES = (ValueError, TypeError, LookupError)


class LayerError(ValueError):
    """The `ValueError` that is raised when a layer is given an input or weights that it cannot use.

    The path is added by the built-in combinators, `summary`, `backprop`, `train` and the scores.

    Attributes:
        reason: What is wrong, and how to fix it.
        path: The layer's path in the network, or `None` if the layer was called on its own.
        name: The kind of layer, or `None` if it was called on its own.
    """

    reason: str
    path: str | None
    name: str | None

    def __init__(self, reason: str, path: str | None = None, name: str | None = None) -> None:
        where = f"layer {path} ({name}): " if path else f"{name}: " if name else ""
        super().__init__(where + reason)
        self.reason, self.path, self.name = reason, path, name


class Found(Exception):
    """Carries a located error past the layers around the one at fault."""


class MissingArgument(TypeError):
    """A layer was called without its weights or without its input."""


class Verbatim(str):
    """Text that a `repr` shows without quotes."""

    def __repr__(self) -> str:
        return self


def shapes(tree: Tree) -> str:
    """Show a pytree with each array as its dtype and shape: `{'bias': float32(10,)}`."""

    def show(leaf: Any) -> Any:
        if hasattr(leaf, "columns") and hasattr(leaf, "shape"):  # A data frame has no one dtype.
            return Verbatim(f"{type(leaf).__name__}{tuple(leaf.shape)}")
        is_array = hasattr(leaf, "shape") and hasattr(leaf, "dtype")
        return Verbatim(f"{leaf.dtype}{tuple(leaf.shape)}") if is_array else leaf

    return repr(jax.tree.map(show, tree))


def describe(tree: Tree) -> str:
    """`shapes`, cut to fit in an error message."""
    return textwrap.shorten(shapes(tree), 160, placeholder=" ...")


def outline(tree: Tree) -> str:
    """The top level of a pytree, in words."""
    if isinstance(tree, Mapping):
        return f"a dict with the keys {list(tree)}"
    return f"a {type(tree).__name__} of {len(tree)}" if isinstance(tree, tuple | list) else describe(tree)


def quote(error: BaseException) -> str:
    """The first line of an error, and the last line of the user's code that it passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_the_users(frame)]
    message = f"{type(error).__name__}: {first_line(error)}"
    return f"{message.removesuffix('.')}, at {_line(frames[-1])}" if frames else message


def first_line(error: BaseException) -> str:
    """JAX's messages go on for paragraphs."""
    return str(error).strip().partition("\n")[0]


def is_the_users(frame: traceback.FrameSummary) -> bool:
    """Whether a line of a traceback is in the user's code, and not in a library's."""
    modules = jax, np, os, sys.modules["funnet"], sys.modules.get("torch", os)
    return not frame.filename.startswith(tuple(os.path.dirname(m.__file__ or "") + os.sep for m in modules))


def _line(frame: traceback.FrameSummary) -> str:
    """A notebook's cell has a made-up file name, which would tell the reader nothing."""
    file = os.path.basename(frame.filename)
    if file.removesuffix(".py").isdigit() or "ipython-input-" in file:
        return f"line {frame.lineno} of the cell that defines {frame.name}"
    return f"{file}:{frame.lineno}"
