"""`jax.export` with a symbolic batch: every layer, and a process that has no funnet."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import funnet as fn
from funnet.ops.backend import backend
from support import KEY, MODES, ROOT, arguments, assert_same, by_hand
from table import CASES, CODE_PATHS, SHARED_BIAS, WINDOWED

X = jax.random.normal(KEY, (5, 3, 4))


def any_batch(tree):
    [batch] = export.symbolic_shape("batch")
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((batch, *leaf.shape[1:]), jnp.result_type(leaf)), tree
    )


def through_bytes(function, *like):
    return export.deserialize(export.export(jax.jit(function))(*like).serialize())


def assert_exports(function, weights, *batches, tolerance=1e-10, own_size=True):
    """One export gives what `function` gives, on a longer batch and, with `own_size`, on this one."""
    exported = through_bytes(function, weights, *any_batch(batches))
    longer = jax.tree.map(lambda leaf: np.concatenate([leaf, leaf[-1:], leaf[:1]]), batches)

    def at_each_size(run):
        sizes = [longer, batches] if own_size else [longer]
        return jax.jit(lambda weights, sizes: [run(weights, *size) for size in sizes])(weights, sizes)

    assert_same(at_each_size(exported.call), at_each_size(function), tolerance)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", CASES)
def test_every_layer_exports(name):
    """Rows with code of their own go forward and back in training too.

    An export knows no batch size, so one size tests it. A batch of one is run too, since it may broadcast.
    """
    layer, _, draw, gain = CASES[name]

    def passes(weights, x, dy):
        trained = by_hand(layer, MODES["training"])(weights, x, dy) if name in CODE_PATHS else ()
        return layer(weights, x), trained

    weights, x, dy = arguments(layer, draw, gain=gain)
    if name in SHARED_BIAS:
        with_bias = fn.Layer(
            lambda key, x: (), lambda w, x, mode, bias=x[3]: ((*x, bias), ()), lambda w, _, dy: (dy[:3], ())
        )
        layer, weights, x = with_bias >> layer, ((), ()), x[:3]
    assert_exports(passes, weights, x, dy, own_size=len(jax.tree.leaves(x)[0]) == 1)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["cpu", "gpu"])
def test_the_kernels_of_each_back_end_take_a_symbolic_batch(form):
    for name in WINDOWED.keys() & CODE_PATHS | {"attention causal, in blocks"}:
        layer, x = CASES[name].layer, any_batch(CASES[name].draw(np.random.default_rng(0)))
        weights = jax.eval_shape(layer.init, KEY, x)
        with backend(form):
            _, dx, _ = jax.eval_shape(
                by_hand(layer, fn.INFERENCE), weights, x, jax.eval_shape(layer, weights, x)
            )
        assert dx.shape == x.shape


@pytest.mark.slow
def test_a_native_network_stays_on_xla_and_exports_with_its_backprop():
    images = (
        fn.conv2d(4, 3) >> fn.relu() >> fn.max_pool2d(2) >> fn.conv2d(4, 1) >> fn.batch_norm() >> fn.relu()
    )
    steps = (
        fn.reshape((4, 4)) >> fn.attention(2) >> fn.layer_norm() >> fn.gelu() >> fn.lstm(3) >> fn.last_step()
    )
    net = images >> steps >> fn.penalty(lambda h: (h**2).sum(1)) >> fn.dense(3)
    x, labels, loss = jax.random.normal(KEY, (4, 6, 6, 2)), np.arange(4) % 3, fn.softmax_cross_entropy()
    weights = jax.jit(net.init)(KEY, x)

    def step(net):
        def run(weights, x, labels, mode):
            found = fn.backprop(net, loss)(weights, x, labels, mode)
            return found.loss, found.grads, found.penalties, fn.update_state(weights, found.cache)

        return run

    exported = through_bytes(step(fn.native(net)), weights, *any_batch((x, labels)), MODES["training"])
    assert not re.search(r"custom_call @funnet", exported.mlir_module())
    for size in 2, 4:
        args = weights, x[:size], labels[:size], MODES["training"]
        assert_same(exported.call(*args), jax.jit(step(net))(*args), 1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(x.shape[0], -1) @ np.ones(12),
        lambda x: np.reshape(x, (x.shape[0] * 3, 4)).reshape(-1, 12),
        lambda x: x / x.shape[0] + x.shape[0] * x + x.size,
        lambda x: x - x.mean(0) + x.max(0) * x.min() + x.var(0) + x.sum(0),
        lambda x: x[0] * x[::-1] + x[-1] + x[:, [2, 0, 2], ::-1],
        lambda x: np.concatenate([x, 2 * x])[x.shape[0] :] + np.stack([x, x**2])[1],
        lambda x: np.split(x.repeat(2, axis=0), 2)[1] * np.pad(x, ((1, 0), (0, 0), (0, 0)))[:-1],
        lambda x: np.broadcast_to(x[:1], x.shape) * x[:1].repeat(x.shape[0], axis=0),
        lambda x: np.einsum("ati,btj,b...->a...", x, x, x.T.swapaxes(0, 2)),
    ],
)
def test_wire_s_operators_take_a_symbolic_size(function):
    net = fn.wire(function)
    assert_exports(by_hand(net, fn.INFERENCE), *arguments(net, lambda rng: rng.normal(size=X.shape)))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x / len(x), r"write x.shape\[0\] for len\(x\)"),
        (lambda x: x[3], "symbolic size counts as 1"),
    ],
)
def test_what_needs_the_batch_s_size_is_refused(function, words):
    with pytest.raises(fn.LayerError, match=words):
        jax.eval_shape(fn.wire(function), (), any_batch(X))


def test_a_rule_s_state_serialises():
    net = fn.swap_backward(
        fn.dense(2),
        lambda weights, seen, dy: (*seen.backward(weights, dy), seen.state),
        path="",
        init=lambda key, weights, x: {"trace": jnp.ones(2)},
    )
    weights = net.init(KEY, X)
    assert "RuleState" in repr(weights)
    assert_exports(lambda weights, x: (net(weights, x), weights), weights, X, tolerance=1e-6)


@pytest.mark.slow
def test_the_manual_s_exports_run_where_funnet_cannot_be_imported(tmp_path, monkeypatch):
    """The page's `python` blocks export, and its `py` blocks are the program that serves."""
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "export.md").read_text("utf-8")
    blocks, names = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    for block in blocks:
        exec(block, names)
    serving = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    script = "\n".join(
        ["import sys; sys.modules['funnet'] = None", *serving, "np.savez('served', scores, same, ids, mask)"]
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    scores, same, ids, mask = np.load("served.npz").values()
    expected = names["net"](names["weights"], fn.Padded(ids, mask))
    assert_same((scores, same), (expected, expected), 1e-5)
