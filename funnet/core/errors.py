"""The error that a layer raises, and the wording that errors share."""

import textwrap
from collections.abc import Mapping
from typing import Any

import jax

from funnet.core.types import Tree


class LayerError(ValueError):
    """The `ValueError` that is raised when a layer is given an input or weights that it cannot use.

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


class MissingArgument(TypeError):
    """A layer was called without its weights or without its input."""


class _Verbatim(str):
    def __repr__(self) -> str:
        return self


def shapes(tree: Tree) -> str:
    """Show a pytree with each array as its dtype and shape: `{'bias': float32(10,)}`."""

    def show(leaf: Any) -> Any:
        if hasattr(leaf, "columns") and hasattr(leaf, "shape"):  # A data frame has no one dtype.
            return _Verbatim(f"{type(leaf).__name__}{tuple(leaf.shape)}")
        is_array = hasattr(leaf, "shape") and hasattr(leaf, "dtype")
        return _Verbatim(f"{leaf.dtype}{tuple(leaf.shape)}") if is_array else leaf

    return repr(jax.tree.map(show, tree))


def describe(tree: Tree) -> str:
    """`shapes`, cut to fit in an error message."""
    return textwrap.shorten(shapes(tree), 160, placeholder=" ...")


def outline(tree: Tree) -> str:
    """The top level of a pytree, in words."""
    if isinstance(tree, Mapping):
        return f"a dict with the keys {list(tree)}"
    return f"a {type(tree).__name__} of {len(tree)}" if isinstance(tree, tuple | list) else describe(tree)
