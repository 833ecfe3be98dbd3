"""What a release promises: every public name, signature, field and flag, as `fixtures/public.txt` has them.

A line there may gain optional arguments at its end, and new lines may come. Nothing else may change.
To see today's lines, run this file.
"""

import contextlib
import dataclasses
import inspect
import io
import re

import jax
import numpy as np
import pytest

import funnet as fn
from funnet.cli import main
from funnet.datasets.encoding import Encoding
from funnet.datasets.tables import Table
from funnet.gradcheck import report
from funnet.graph.graph import Gradient
from funnet.graph.paths import PathProduct, PathTable
from funnet.graph.steps import Step, Steps
from funnet.graph.tables import NodeTable
from funnet.inspect import compare, readings, summary
from funnet.inspect.stepper.step_through import StepThrough
from funnet.io.run import Epoch, Run
from funnet.io.weights import Unmatched
from funnet.trainer.backprop import Backprop, Statistics
from funnet.transforms import seen
from funnet.transforms.per_example.measures import Factors
from funnet.utils.display import Picture
from support import ROOT

PINNED = ROOT / "tests" / "fixtures" / "public.txt"
MODULES = fn, fn.graph, fn.datasets, fn.models

# Users read these, but never make or import them. So their members are public, and their homes are not.
RECORDS = (
    *(Backprop, Run, Epoch, report.Report, report.Finding, seen.Seen, Picture, Table, Gradient, NodeTable),
    *(compare.Comparison, compare.ComparisonRow, compare.Cost, summary.Summary, summary.SummaryRow),
    *(readings.Probe, readings.Reading, readings.Culprit, Statistics, Factors, Unmatched),
    *(Encoding, Steps, Step, PathTable, PathProduct, StepThrough),
)
RETURNED = {"as_function": fn.as_function(fn.relu()), "backprop": fn.backprop(fn.relu(), fn.sum_of_squares())}
RETURNED["statistics"] = fn.statistics(fn.relu(), fn.sum_of_squares())
OPERATORS = "__call__", "__getitem__", "__iter__", "__rshift__", "__bool__"


class Text(str):
    __repr__ = str.__str__


def signature(function):
    """Names, kinds and defaults. A default that is an object shows as its name, or as `...`."""

    def shown(default):
        if default is inspect.Parameter.empty or isinstance(default, str | int | float | None):
            return default
        return Text(default.__name__ if isinstance(default, type) else "...")

    parameters = [
        parameter.replace(annotation=parameter.empty, default=shown(parameter.default))
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def members(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    data = [*(field.name for field in fields), *inspect.get_annotations(kind)]
    for name in sorted({*data, *vars(kind)}):
        if not name.startswith("_") or name in OPERATORS:
            value = None if name in data else getattr(kind, name)
            yield name + (signature(value) if inspect.isfunction(value) else "")


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
    return " ".join(re.sub(r"\x1b\[.*?m", "", text.getvalue()).partition("\n\n")[0].split()[1:])


def surface():
    for module in MODULES:
        for name in sorted(module.__all__):
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            is_made = value in (fn.Diverged, fn.Interrupted, fn.graph.Node)  # By funnet alone.
            has_signature = inspect.isfunction(value) or (inspect.isclass(value) and not is_made)
            yield full + (signature(value) if has_signature else "")
            if inspect.isclass(value):
                yield from (f"{full}.{member}" for member in members(value))
    for name, made in RETURNED.items():
        yield f"funnet.{name}(...){signature(made)}"
    for record in sorted(RECORDS, key=lambda record: record.__name__):
        yield from (f"{record.__name__}.{member}" for member in members(record))
    yield from map(flags, ["", "train", "predict", "check", "compare", "summary"])


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == PINNED.read_text("utf-8").splitlines()


def test_no_function_or_class_is_exported_by_accident():
    for module in fn, fn.graph, fn.datasets:
        visible = {
            name for name, value in vars(module).items() if name[0] != "_" and not inspect.ismodule(value)
        }
        assert visible <= set(module.__all__)


@pytest.mark.slow
def test_a_key_gives_the_weights_and_masks_that_it_gave_in_the_first_release():
    net = fn.connect(
        *(fn.embedding(5, 4), fn.position_embedding(6), fn.repeat(fn.attention(2), 2), fn.conv1d(4, 2)),
        *(fn.bidirectional(fn.gru(2), fn.lstm(2)), fn.reversible(fn.dense(2), fn.rnn(2), 1)),
        fn.wire(lambda x, f: f(x), f=fn.dense(3)),
    )
    weights = jax.device_get(jax.jit(net.init)(jax.random.key(0), np.zeros((1, 3), np.int32)))
    last_entries = [
        *(0.180602, 0.406118, -0.540303, 0.087758, -0.299272, 0.053396, -0.099539, -0.096407),
        *(0.664923, -0.693302, -0.739413, -0.923916, -0.752897, -1.127092, -0.587321),
    ]
    assert [w.flat[-1] for w in jax.tree.leaves(weights) if w.any()] == pytest.approx(last_entries, abs=2e-6)
    dropped = (fn.relu() >> fn.dropout(0.5))(((), ()), np.ones((1, 16)), fn.training(jax.random.key(1)))
    assert np.flatnonzero(dropped).tolist() == [0, 2, 3, 6, 7, 8, 13]


if __name__ == "__main__":
    print(*surface(), sep="\n")
