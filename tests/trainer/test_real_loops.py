"""Loaders, metrics, early stopping, accumulation, mixed precision, and runs that turn NaN."""

import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
from funnet.trainer import stepper
from runs import LABELS, NET, X, train
from support import KEY, assert_identical, assert_same, scale

ROWS = X.reshape(43, -1)[:, :5]
SGD = optax.sgd(0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:jax.sharding.SingleDeviceSharding is deprecated")  # In Grain's Orbax.
def test_a_grain_loader_trains_as_its_batches_do_and_resumes(tmp_path):
    import grain

    examples = grain.MapDataset.source(list(zip(X, LABELS, strict=True))).shuffle(seed=0)
    loader = examples.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)).batch(8)
    order = [next(i for i in range(43) if np.array_equal(X[i], x)) for x, _ in examples]
    train(loader, epochs=1, checkpoints=tmp_path)
    run = train(loader, checkpoints=tmp_path, validation=loader, metrics={"accuracy": fn.accuracy})
    assert_identical(run.weights, train((X[order], LABELS[order]), shuffle=False).weights)
    assert run.history[-1].metrics == {"accuracy": fn.accuracy(NET, run.weights, (X, LABELS))}


@pytest.mark.slow
def test_a_stream_is_never_held_whole():
    net, x = fn.dense(3), np.zeros((256, 1024), np.float32)
    stream, weights = ((x + 0, np.zeros(256, np.int32)) for _ in range(400)), net.init(KEY, x)
    tracemalloc.start()
    try:
        assert train(stream, net, weights, epochs=1).steps == 400
        assert tracemalloc.get_traced_memory()[1] < 400 * x.nbytes / 8
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_metrics_are_recorded_and_a_callback_stops_the_run(capsys):
    seen, held = [], (X[:10], LABELS[:10])
    run = train(
        validation=held,
        metrics={"right": fn.accuracy},
        callback=lambda run: seen.append(run) or len(seen) == 2,
        epochs=9,
        progress=True,
    )
    assert [epoch.metrics["right"] for epoch in run.history] == [
        np.mean(np.argmax(NET(each.weights, held[0]), axis=1) == held[1]) for each in seen
    ]
    assert_identical([each.weights for each in seen], [train(epochs=n).weights for n in (1, 2)])
    assert len(re.findall(r"validation loss [\d.]+  right [\d.]+", capsys.readouterr().err)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 3, 4, 100])
def test_microbatches_add_up_to_the_batch(float64, size):
    net, x = fn.dense(4) >> fn.tanh() >> fn.dense(3), ROWS.astype(float)
    options = dict(data=(x, LABELS), net=net, weights=net.init(KEY, x))
    run, whole = train(**options, microbatch_size=size), train(**options)
    assert_same(run.weights, whole.weights)
    assert run.history[-1].loss == pytest.approx(whole.history[-1].loss, 1e-10)


def test_each_microbatch_moves_the_state_and_has_its_own_key():
    keys, mean = [], np.zeros(5)

    def forward(weights, x, mode):
        if mode.training:
            jax.debug.callback(lambda key: keys.append(tuple(key.tolist())), jax.random.key_data(mode.key))
        return x, ()

    net = fn.batch_norm() >> fn.identity().replace(forward=forward)
    run = train(
        (ROWS, LABELS), net, net.init(KEY, ROWS), batch_size=43, microbatch_size=20, epochs=1, shuffle=False
    )
    for piece in ROWS[:20], ROWS[20:40], ROWS[40:]:
        mean = 0.9 * mean + 0.1 * piece.mean(axis=0)
    np.testing.assert_allclose(run.weights[0]["mean"].value, mean, atol=1e-6)
    assert len(set(keys)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("ids", [False, True])
def test_bfloat16_passes_leave_float32_weights(ids):
    seen, x = set(), LABELS if ids else ROWS

    def forward(weights, x, mode):
        if mode.training:
            seen.add(x.dtype.name)
        return x, ()

    first = fn.embedding(3, 5) if ids else fn.dense(5)
    net = (
        fn.frozen(first)
        >> scale()
        >> fn.batch_norm()
        >> fn.identity().replace(forward=forward)
        >> fn.dense(3)
    )
    weights = net.init(KEY, x)
    options = dict(data=(x, LABELS), net=net, weights=weights, optimizer=optax.adamw(1e-4, weight_decay=0.1))
    run = train(**options, compute_dtype=jnp.bfloat16)
    assert seen == {"bfloat16"}
    assert {leaf.dtype.name for leaf in jax.tree.leaves(run.weights)} == {"float32"}
    assert_identical(run.weights[0], weights[0])
    # Steps this small would be lost on a bfloat16 weight of 1.
    assert 0 < np.abs(run.weights[2]["scale"] - 1).min() < 2**-9
    assert run.history[-1].loss == pytest.approx(train(**options).history[-1].loss, 0.02)


def with_row(array, row, value):
    array = array.copy()
    array[row] = value
    return array


ROOT = fn.activation(jnp.sqrt, lambda x: 0.5 / jnp.sqrt(x), name="root")
SHARP = fn.activation(jnp.abs, lambda x: x / jnp.abs(x), name="sharp")
POSITIVE = 1 + np.abs(ROWS)
LATE_INFINITY = optax.scale_by_schedule(lambda step: jnp.where(step == 3, jnp.inf, -0.01))


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0, 1e9])
@pytest.mark.parametrize(
    ("middle", "row", "options", "path", "cause"),
    [
        (ROOT, -1, {}, "body/1", "layer body/1 (root) is the first to make NaN, going forward"),
        (ROOT, -1, {"microbatch_size": 2}, "body/1", "(root) is the first to make NaN, going forward"),
        (SHARP, 0, {}, "body/1", "layer body/1 (sharp) is the first to make NaN, going backward"),
        (SHARP, np.nan, {}, None, "the batch's input holds NaN"),
        (fn.tanh(), np.inf, {}, None, "the batch's input holds NaN or an infinity"),
        (SHARP, 1, {"optimizer": LATE_INFINITY}, None, "but the update to body/0/gain is not"),
    ],
)
def test_nan_stops_the_run_with_the_step_the_layer_and_the_last_good_weights(
    monkeypatch, tmp_path, seconds, middle, row, options, path, cause
):
    monkeypatch.setattr(stepper, "_SECONDS_A_CALL", seconds)
    net, x = fn.connect(body=scale() >> middle, head=fn.dense(3)), with_row(POSITIVE, 29, row)
    options = dict(net=net, weights=net.init(KEY, x), shuffle=False, optimizer=SGD) | options
    with pytest.raises(fn.Diverged, match=f"step 4, in epoch 1: .*{re.escape(cause)}") as caught:
        train((x, LABELS), checkpoints=tmp_path, **options)
    good = train((x[:24], LABELS[:24]), epochs=1, **options).weights
    assert (caught.value.step, caught.value.path) == (4, path)
    assert_same(caught.value.run.weights, good, 1e-6)
    assert_identical(
        fn.load(tmp_path / "step-000000003.safetensors", good, part="weights"), caught.value.run.weights
    )


@pytest.mark.slow
def test_a_rate_that_is_too_high_and_a_target_that_is_nan():
    net = fn.dense(5) >> fn.dense(5)
    options = dict(net=net, weights=net.init(KEY, ROWS), loss=fn.sum_of_squares())
    with pytest.raises(fn.Diverged, match=r"is the first to make|the loss") as caught:
        train((ROWS, ROWS), optimizer=optax.sgd(50), epochs=50, **options)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(caught.value.run.weights))
    assert np.isfinite(
        [caught.value.run.position.summed_loss, *(e.loss for e in caught.value.run.history)]
    ).all()
    with pytest.raises(fn.Diverged, match="the batch's target holds NaN"):
        train((ROWS, with_row(ROWS, 7, np.nan)), **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metrics": {"accuracy": fn.accuracy}}, "they need validation="),
        ({"metrics": [fn.accuracy], "validation": (X, LABELS)}, "metrics must be functions by name"),
        (
            {"metrics": {"all": lambda *_: [1, 2]}, "validation": (X, LABELS)},
            "the metric all must return one number",
        ),
        ({"callback": "stop"}, "the callback must be a function"),
        ({"microbatch_size": 0}, "microbatch_size must be a whole number"),
        ({"compute_dtype": "int8"}, "compute_dtype must be bfloat16 or float32"),
        ({"compute_dtype": "half-ish"}, "compute_dtype must be bfloat16 or float32"),
        ({"checkpoints": True}, "the path of a folder"),
        ({"checkpoint_seconds": -1}, "checkpoint_seconds must be 0 or more"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises((ValueError, TypeError), match=re.escape(cause)):
        train(**options)
