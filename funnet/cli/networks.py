"""From a name on the command line to a network."""

import importlib
import os
import runpy
import sys
from pathlib import Path
from typing import Any

import funnet as fn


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
