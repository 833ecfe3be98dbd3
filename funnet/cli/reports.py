"""The commands that report on a network: `check`, `compare` and `summary`."""

import argparse
import dataclasses
import json
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import funnet as fn
from funnet.cli.options import find, is_built_in, shape, whole
from funnet.core import Tree
from funnet.gradcheck.report import Report
from funnet.utils.errors import quote

_DTYPES = ("float32", "float64", "bfloat16", "int32")


class Command(NamedTuple):
    help: str
    batch_size: int
    """How many digits a built-in model is given."""
    report: Callable[[fn.Layer, Tree, jax.Array], Any]


COMMANDS = {
    "check": Command(
        "Check each layer's backward against autodiff, and exit with 1 if one is wrong or not verified.",
        8,
        lambda net, x, key: fn.check(net, x, key=key),
    ),
    "compare": Command(
        "Set hand-written beside automatic backpropagation: gradients, time and memory.",
        128,
        lambda net, x, key: fn.compare(net, x, key=key),
    ),
    "summary": Command(
        "List the layers, with their output shapes and numbers of weights.",
        128,
        lambda net, x, key: fn.summary(net, x),
    ),
}


def configure(parser: argparse.ArgumentParser, command: Command) -> None:
    """Add the options that these commands share."""
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="cnn, paper-mlp or paper-cnn; or your own, as module:attribute or file.py:attribute",
    )
    add(
        "--input-shape",
        type=shape,
        metavar="SHAPE",
        help="that of a random input, the batch first, such as 8,28,28,1 "
        f"(default for a built-in model: {command.batch_size} real digits)",
    )
    add("--dtype", choices=_DTYPES, default="float32", help="the input's (default: float32)")
    add("--seed", type=whole(0), default=0, metavar="N", help="for weights and random values (default: 0)")
    add("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=partial(run, command))


def run(command: Command, options: argparse.Namespace) -> int:
    """Print the report, and nothing else, on standard output."""
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # The user's code may print.
        if options.dtype == "float64":
            stack.enter_context(jax.enable_x64(True))
        net = find(options.model)
        if options.input_shape:
            x: Tree = jax.ShapeDtypeStruct(options.input_shape, jnp.dtype(options.dtype))
        elif is_built_in(options.model):
            x = fn.datasets.mnist_sample()[0][0][: command.batch_size].astype(options.dtype)
        else:
            raise ValueError(f"{options.model} needs --input-shape, the batch first, such as 8,28,28,1")
        try:
            report = command.report(net, x, jax.random.key(options.seed))
        except ValueError:
            raise
        except Exception as error:  # Python would exit with 1, which here means a wrong gradient.
            raise ValueError(f"{options.model} could not be run: {quote(error)}") from error
    verdict = {"ok": report.ok, "verdict": report.verdict} if isinstance(report, Report) else {}
    print(json.dumps(verdict | _as_json(report), indent=2) if options.json else report, flush=True)
    return 0 if verdict.get("ok", True) else 1


def _as_json(value: Any) -> Any:
    """Records become objects. JSON has no NaN or infinity, so those become `"nan"`, `"inf"` and `"-inf"`."""
    if isinstance(value, jax.ShapeDtypeStruct):
        return {"shape": value.shape, "dtype": str(value.dtype)}
    if dataclasses.is_dataclass(value):
        return {field.name: _as_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    return _as_json(jax.tree.leaves(value))  # A container of the user's own.
