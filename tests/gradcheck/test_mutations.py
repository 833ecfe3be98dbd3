"""`check` catches every planted bug, names its layer and no other, and gives its cause."""

import jax
import numpy as np
import pytest

import funnet as fn
from mutants import MUTANTS, SOUND
from support import KEY, fan, stack

ONLY_IN = {
    "dropout: not scaled": ("training",),
    "dropout: mask drawn again": ("training",),
    "dropout: scaled at inference": ("inference",),
}


def halves(shape):
    """Multiples of a half, most of them negative, so that there are zeros and ties."""
    return (np.random.default_rng(0).integers(-4, 3, shape) / 2).astype(np.float32)


def nested(layer, x):
    """`layer` in a chain, in a fan, in a chain. If it keeps its input's shape, it is scanned too."""
    y = jax.eval_shape(layer, jax.eval_shape(layer.init, KEY, x), x)
    inner = fn.connect(stack(layer, 2) if y.shape == x.shape else layer, fn.tanh())
    return fn.connect(body=fan(left=inner))


@pytest.mark.parametrize("name", MUTANTS)
def test_a_bug_alone(name):
    layer, shape, where, kind = MUTANTS[name]
    report = fn.check(layer, halves(shape))
    assert not report.ok
    first = report.faults[0]
    assert (first.path, first.name, first.where, first.kind) == ("", "copy", where, kind)
    assert first.modes == ONLY_IN.get(name, ("training", "inference"))


# Finding the layer does not depend on the bug, so these are one for each way of finding a fault.
BURIED = [
    *("dense: descends", "dense: no dx", "dense: results swapped", "dropout: scaled at inference"),
    *("flatten: closure", "pool: every tie wins", "pool: starts from zero", "relu_divides_by_x"),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", BURIED)
def test_a_bug_three_deep(name):
    layer, shape, where, _ = MUTANTS[name]
    report = fn.check(nested(layer, halves(shape)), halves(shape))
    assert {(fault.path, fault.name) for fault in report.faults} == {("body/left/0", "copy")}
    assert where in {fault.where for fault in report.faults}
    assert report.unverified == ()


@pytest.mark.slow
@pytest.mark.parametrize("name", SOUND)
def test_the_copies_are_right_without_their_bugs(name):
    layer, shape = SOUND[name]
    fn.check(layer, halves(shape)).assert_ok()


def test_the_one_wrong_entry_is_named_with_all_three_values():
    layer, shape, *_ = MUTANTS["dense: one entry in 10,000"]
    [fault] = fn.check(layer, halves(shape)).faults
    assert fault.index == (37, 58)
    assert fault.found == pytest.approx(1.01 * fault.expected, rel=1e-12)
    assert fault.numeric == pytest.approx(fault.expected, rel=1e-6)
    assert "in 1 of 10,000 entries" in str(fault)
