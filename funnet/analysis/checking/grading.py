"""In grading, a forward that cannot run is a fault. One line helps a student more than a long traceback."""

import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from funnet.analysis.checking.report import Finding, is_the_users, raised
from funnet.core.errors import LayerError
from funnet.core.layer import Layer, rewrite


def failed_forward(net: Layer, run: Callable[[Layer], object]) -> Finding | None:
    """Why `run(net)` fails, or `None` if no layer is to blame, as when an argument of `check` is wrong."""
    try:
        run(rewrite(net, _with_layer_errors))
    except LayerError as error:
        if error.path is None:
            return None
        original = error.__cause__ or error
        in_users_code = any(map(is_the_users, traceback.extract_tb(original.__traceback__)))
        fault = raised(original, "forward") if in_users_code else Finding("forward", "error", error.reason)
        return replace(fault, path=error.path, name=error.name or net.name)
    return None


def _with_layer_errors(path: str, layer: Layer) -> Layer:
    """`layer`, raising any error of its forward as a `LayerError`, since only those are given a path."""

    def forward(*args: Any) -> Any:
        try:
            return layer.forward(*args)
        except LayerError:
            raise
        except Exception as error:
            raise LayerError(str(error)) from error

    return layer if layer.parts else layer.replace(forward=forward)
