"""The formulas that layers state. Those that are plain Python are run, and must give the layer's results."""

import inspect

import jax
import numpy as np
import pytest
from scipy import special, stats

import funnet as fn
from support import KEY
from table import CASES

X = np.round(2 * np.random.default_rng(0).normal(size=(4, 6)), 0).astype(np.float32) / 2  # With zeros.
T = np.eye(6, dtype=np.float32)[[0, 5, 2, 2]]
RUNNABLE = [
    *(fn.identity(), fn.stop_gradient(), fn.relu(), fn.sigmoid(), fn.tanh(), fn.leaky_relu(0.2), fn.elu(0.5)),
    *(fn.softplus(), fn.silu(), fn.gelu(False), fn.softmax(), fn.log_softmax(), fn.dense(3), fn.flatten()),
    *(fn.activation(lambda x: x**2, lambda x: 2 * x).replace(name="square"), fn.dropout(0.5)),
    *(fn.layer_norm(), fn.rms_norm(), fn.group_norm(1), fn.batch_norm()),
]
LOSSES = [
    *(fn.softmax_cross_entropy(), fn.sigmoid_cross_entropy(), fn.categorical_cross_entropy()),
    *(fn.sum_of_squares(), fn.absolute_error(), fn.huber(0.5)),
]


def run(layer, axis=1, **values):
    """The names that the layer's two formulas leave. `mean` and `sum` go along `axis` by default."""
    names = {name: getattr(np, name) for name in ("exp", "log", "tanh", "sqrt", "maximum", "where", "sign")}
    names |= dict(
        clip=np.clip,
        sum=lambda a, axis=None: a.sum(1, keepdims=True) if axis is None else a.sum(axis),
        mean=lambda a: a.mean(axis, keepdims=True),
        sigmoid=special.expit,
        softmax=lambda a: special.softmax(a, 1),
        normal_cdf=stats.norm.cdf,
        normal_pdf=stats.norm.pdf,
    )
    names |= dict(layer.settings) | values
    exec("\n".join(layer.formula), names)
    return names


@pytest.mark.slow
@pytest.mark.parametrize("layer", RUNNABLE, ids=lambda layer: layer.name)
def test_a_layer_s_formula_gives_its_results(layer):
    rng, mode = np.random.default_rng(1), fn.training(KEY)
    weights = jax.tree.map(lambda w: rng.normal(size=w.shape).astype(np.float32), layer.init(KEY, X))
    y, cache = layer.forward(weights, X, mode)
    dy = rng.normal(size=y.shape).astype(np.float32)
    dx, grads = layer.backward(weights, cache, dy)
    learned = {name: w for name, w in dict(weights).items() if not isinstance(w, fn.State)}
    mask = np.asarray(layer(weights, np.ones_like(X), mode)) > 0
    found = run(layer, int(layer.name != "batch_norm"), x=X, dy=dy, training=True, mask=mask, **learned)
    for name, expected in ({"y": y, "dx": dx} | {f"d{name}": grads[name] for name in learned}).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: loss.name)
def test_a_loss_s_formula_gives_its_results(loss):
    given = special.softmax(X, 1) if loss.name.startswith("categorical") else X
    losses, cache = loss.forward((), (given, T), fn.INFERENCE)
    dlosses = np.float32([1, 2, 3, 4])
    (dx, _), _ = loss.backward((), cache, dlosses)
    found = run(loss, z=given, p=given, t=T, dlosses=dlosses[:, None])
    np.testing.assert_allclose(found["losses"][:, 0], losses, atol=1e-5)
    np.testing.assert_allclose(found.get("dz", found.get("dp")), dx, rtol=1e-5, atol=1e-5)


def test_every_built_in_layer_states_a_formula():
    made = {case.layer.made_by: case.layer for case in CASES.values() if case.layer.made_by}
    assert len(made) > 50 and all(map(inspect.isfunction, made))
    without = {layer.name for layer in made.values() if not all(layer.formula)}
    assert without == {"connect", "automatic", "lora", "swap_cache"}  # These only pass values on, or edit.


def test_a_new_function_drops_the_formula_of_the_old():
    tanh = fn.tanh()
    assert tanh.replace(backward=tanh.backward).formula == ("y = tanh(x)", "")
    assert tanh.replace(forward=tanh.forward).formula == ("", "")
    with pytest.raises(TypeError, match="formula must be two strings"):
        tanh.replace(formula="y = x")
