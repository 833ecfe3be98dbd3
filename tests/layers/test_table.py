"""Every layer against `jax.vjp` of an independent plain definition, in float64."""

import functools
import inspect
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from cases import normal
from funnet.ops.backend import backend
from support import (
    KEY,
    MODES,
    arguments,
    assert_same,
    by_autodiff,
    by_hand,
    is_float,
    is_state,
    random_like,
    zero_tangent,
)
from table import CASES, CODE_PATHS, LOSSES, PADDED, VARIATIONS, WINDOWED, conv

pytestmark = pytest.mark.usefixtures("float64")


@functools.cache
def reference(case, mode_name):
    return jax.jit(by_autodiff(case.oracle, MODES[mode_name]))


@functools.cache
def drawn(case, seed=0):
    return arguments(case.layer, case.draw, seed, case.gain)


def eagerly(case, mode):
    args = drawn(case)
    return by_hand(case.layer, MODES[mode])(*args), reference(case, mode)(*args)


def jitted_apart(case, mode):
    weights, x, dy = drawn(case)
    y, cache = jax.jit(case.layer.forward)(weights, x, mode)
    return y, *jax.jit(case.layer.backward)(weights, cache, dy)


def under_vmap(case, mode):
    each = [drawn(case, seed) for seed in range(3)]
    oracle = reference(case, mode)
    stack = functools.partial(jax.tree.map, lambda *leaves: np.stack(leaves))
    return jax.jit(jax.vmap(by_hand(case.layer, MODES[mode])))(*stack(*each)), stack(
        *(oracle(*args) for args in each)
    )


def under_jvp(case, mode):
    args = drawn(case)
    directions = random_like(np.random.default_rng(1), args)

    def push(function):
        tangents = jax.tree.map(lambda a, t: zero_tangent(a) if t is None else t, args, directions)
        return jax.jit(lambda *args: jax.jvp(function, args, tangents))(*args)

    return push(by_hand(case.layer, MODES[mode])), push(by_autodiff(case.oracle, MODES[mode]))


def through_its_own_forward(case, mode):
    """Users compare `backward` with `jax.grad` of the layer itself, so the two must break ties alike."""
    args = drawn(case)
    return jax.jit(by_autodiff(case.layer, MODES[mode]))(*args), reference(case, mode)(*args)


def largest(tree):
    return max(np.abs(leaf).max() for leaf in jax.tree.leaves(tree))


class Watched:
    """Stands for `True` as a mode's flag, and notes whether anything has read it."""

    was_read = False

    def __bool__(self):
        self.was_read = True
        return True


@pytest.mark.parametrize(
    "name", [pytest.param(at, marks=[pytest.mark.slow] * (at in VARIATIONS)) for at in CASES]
)
def test_backward_is_the_vjp(name):
    case, mode = CASES[name], fn.Mode(flag := Watched(), MODES["training"].key)
    assert_same(jitted_apart(case, mode), jax.jit(by_autodiff(case.oracle, mode))(*drawn(case)))
    if flag.was_read:
        assert_same(jitted_apart(case, fn.INFERENCE), reference(case, "inference")(*drawn(case)))


# Outside jit, the guards see values and each operation runs alone. These reach every guard and kind of loop.
EAGER = [
    *("conv groups", "pool overlapping ties", "gelu", "embedding", "dropout", "batch_norm", "gru, one step"),
    *("attention", "categorical loss, one-hot", "repeat", "tied", "wire with a parameter"),
    *("padded stepwise layers", "padded conv, strided", "padded embedding", "padded softmax loss"),
]
# Padding only moves and blanks steps, so two rows show that it has second derivatives.
TWICE = [name for name in CODE_PATHS if name not in PADDED] + [
    "padded conv, strided",
    "padded global maximum",
]
# These have a forward that is not the obvious one, or ties to break.
TUNED = [name for name in CODE_PATHS if CASES[name].layer.plain or re.search("ties|zero|many|max", name)]
WAYS = {eagerly: EAGER, under_vmap: CODE_PATHS, under_jvp: TWICE, through_its_own_forward: TUNED}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "way"), [(name, way) for name in CASES for way in WAYS if name in WAYS[way]]
)
def test_backward_is_the_vjp_under_other_transformations(name, way):
    assert_same(*way(CASES[name], "training"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "name"),
    [("gpu", name) for name in WINDOWED]
    + [("cpu", name) for name in WINDOWED if name.startswith(("conv", "transposed"))],
)
def test_the_kernels_of_each_back_end_are_the_vjp(form, name):
    """Left to choose, the table's convolutions are so small that they would miss the CPU's own kernels."""
    with backend(form):
        found = jitted_apart(CASES[name], MODES["training"])
        assert_same(found, reference(CASES[name], "training")(*drawn(CASES[name])))
        if name in CODE_PATHS:
            for way in under_vmap, under_jvp, through_its_own_forward:
                assert_same(*way(CASES[name], "training"))
            assert_close_in(CASES[name], "bfloat16", "float32")


@pytest.mark.slow
def test_cpu_path_of_large_convolutions_on_random_windows():
    rng = np.random.default_rng(0)

    def pair(least, most):
        return tuple(rng.integers(least, most + 1, 2).tolist())

    for _ in range(int(os.environ.get("FUNNET_NETWORKS", 30))):
        groups, (inputs, outputs), size = int(rng.choice([1, 1, 3])), pair(1, 4), pair(1, 4)
        stride, dilation = (pair(1, 4), 1) if rng.random() < 0.7 else (1, pair(1, 2))
        draw = normal(2, *pair(7, 10), groups * inputs)
        case = conv(draw, groups * outputs, size, stride, (pair(0, 4), pair(0, 4)), dilation, groups)
        with backend("cpu"):
            found = jax.jit(by_hand(case.layer, fn.INFERENCE))(*drawn(case))
        assert_same(found, reference(case, "inference")(*drawn(case)))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.layer.plain])
def test_plain_definition_is_the_oracle(name):
    case, args = CASES[name], drawn(CASES[name])
    found = jax.jit(by_autodiff(case.layer.plain, MODES["training"]))(*args)
    assert_same(found, reference(case, "training")(*args))


@pytest.mark.slow
@pytest.mark.parametrize("name", CODE_PATHS)
def test_narrow_floats_keep_their_dtypes_and_stay_close(name):
    assert_close_in(CASES[name], "float32", "float32")
    assert_close_in(CASES[name], "bfloat16", "bfloat16")
    if jax.tree.leaves(drawn(CASES[name])[0]):  # Without weights, it would be the same call again.
        assert_close_in(CASES[name], "bfloat16", "float32")


def assert_close_in(case, dtype, weight_dtype):
    layer = case.layer

    def cast(tree, dtype):
        return jax.tree.map(lambda a: np.asarray(a).astype(dtype) if is_float(a) else a, tree)

    weights, x, dy = cast(drawn(case), jnp.dtype(dtype))
    output_dtype = "float32" if layer.name.endswith(LOSSES) else dtype
    if any(map(is_float, jax.tree.leaves(x))):
        first = jax.eval_shape(layer.init, KEY, x)
        if layer.name == "lora":  # Adapters are float32 beside any base.
            assert {leaf.dtype.name for leaf in jax.tree.leaves(first.pop("adapters"))} == {"float32"}
        for leaf in jax.tree.leaves(first, is_leaf=is_state):
            assert leaf.value.dtype == "float32" if is_state(leaf) else leaf.dtype == dtype
    else:  # Ids have no float dtype, so the table's rules.
        output_dtype = weight_dtype
    actual = jax.jit(by_hand(layer, MODES["training"]))(
        cast(weights, weight_dtype), x, cast(dy, output_dtype)
    )
    expected = reference(case, "training")(*cast((weights, x, dy), "float64"))
    for ours, exact, kind in zip(actual, expected, (output_dtype, dtype, weight_dtype), strict=True):
        for a, e in zip(jax.tree.leaves(ours), jax.tree.leaves(exact), strict=True):
            assert a.dtype == (kind if is_float(e) else e.dtype)
            # A gradient that cancels to zero, as that of attention's key bias does, has no size of its own.
            size = np.abs(e).max() if not 0 < np.abs(e).max() < 1e-12 else largest(exact)
            rounding = 8 * float(jnp.finfo(dtype).eps) * size
            np.testing.assert_allclose(np.asarray(a, float), e, rtol=0, atol=rounding, equal_nan=False)


def test_every_layer_is_in_the_table():
    functions = {name: getattr(fn, name) for name in fn.__all__ if inspect.isfunction(getattr(fn, name))}
    layers = {name for name, function in functions.items() if function.__annotations__["return"] is fn.Layer}
    assert CASES.keys() >= {*VARIATIONS, *EAGER, *TWICE}
    assert layers - {"rewrite", "native", "guarded", "compress"} | {"graph", "multiply", "lora"} == {
        case.layer.name for case in CASES.values()
    }
