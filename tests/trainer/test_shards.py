"""Weights and optimiser state divided among devices and processes give what one device does."""

import contextlib
import re
import signal
import sys
from unittest import mock

import chex
import jax
import numpy as np
import optax
import pytest

import funnet as fn
from funnet.trainer import stepper
from runs import LABELS, LOSS, X, in_two_processes, join_the_other_process

NET = fn.connect(
    body=fn.conv2d(8, 3, bias=False) >> fn.batch_norm() >> fn.tanh() >> fn.flatten(),
    blocks=fn.dense(16) >> fn.repeat(fn.residual(fn.dense(16) >> fn.gelu()), 2),
    head=fn.dropout(0.2) >> fn.dense(3),
)
# For what concerns the data and not the layers. It still has state and dropout, and compiles sooner.
SMALL = fn.flatten() >> fn.dense(16, False) >> fn.batch_norm() >> fn.dropout(0.2) >> fn.dense(3)
ADAM = optax.chain(optax.clip_by_global_norm(1), optax.adam(1e-3, eps=1e-4))
WATCH = dict(validation=(X, LABELS), metrics={"accuracy": fn.accuracy}, average=0.9, keep_best=True)
LAYOUTS = {
    "fully sharded": ({"data": 4}, "data"),
    "a model axis": ({"data": 2, "model": 2}, "model"),
    "only a model axis": ({"model": 4}, "model"),
    "both": ({"data": 2, "model": 2}, ("data", "model")),
}


def train(data=(X, LABELS), net=NET, weights=None, **options):
    weights = net.init(jax.random.key(0), X) if weights is None else weights
    recipe = dict(loss=LOSS, optimizer=ADAM, batch_size=8, epochs=2, key=jax.random.key(1))
    return fn.train(net, weights, data, **recipe | options)


def layout(name):
    """The arguments that divide each weight along its last axis that is a multiple of 4."""
    sizes, axes = LAYOUTS[name]

    def shard(path, weight):
        fitting = [at for at, size in enumerate(weight.shape) if size % 4 == 0]
        return jax.P(*[None] * fitting[-1], axes) if fitting else jax.P()

    return dict(
        mesh=jax.make_mesh(tuple(sizes.values()), tuple(sizes), devices=jax.devices("cpu")), shard=shard
    )


def assert_same(actual, expected, tolerance):
    """The processes that run this file cannot import `support`, which starts JAX."""
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=tolerance, atol=tolerance)
    chex.assert_tree_all_finite(actual)


def arrays(run):
    return run.weights, run.optimizer_state, run.averaged_weights, run.best_weights


def share_of_one_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves) / sum(
        leaf.nbytes for leaf in leaves
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "most_bytes"), [*((name, 2**27) for name in LAYOUTS), ("fully sharded", 0)])
def test_shards_reach_the_weights_of_one_device(monkeypatch, name, most_bytes):
    alone, shares = train(**WATCH), []
    monkeypatch.setattr(stepper, "_MOST_BYTES_TO_COPY", most_bytes)
    run = train(**WATCH, **layout(name), callback=lambda run: shares.append(share_of_one_device(arrays(run))))
    assert_same(arrays(run), arrays(alone), 1e-5)
    for entry, expected in zip(run.history, alone.history, strict=True):
        assert (entry.loss, entry.validation_loss) == pytest.approx(
            (expected.loss, expected.validation_loss), 1e-5
        )
        assert entry.metrics == expected.metrics
    share = 0.5 if name == "a model axis" else 0.25
    assert [*shares, share_of_one_device(arrays(run))] == pytest.approx([share] * 3, abs=0.002)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        dict(optimizer=optax.lbfgs(0.01, linesearch=None)),
        dict(optimizer=optax.adafactor(0.01, min_dim_size_to_factor=8)),
        dict(optimizer=optax.noisy_sgd(0.01, key=0)),
        dict(batch_size=16, microbatch_size=8),
        dict(optimizer=optax.sgd(0.01, 0.9), update_in_backward=True),
        dict(clip_examples=0.5, net=fn.flatten() >> fn.dense(16) >> fn.tanh() >> fn.dense(3)),
    ],
    ids=["lbfgs", "adafactor", "a key", "microbatches", "early updates", "clipping"],
)
def test_shards_go_with_other_options(options):
    with jax.numpy_rank_promotion("allow"):
        run, alone = train(steps=3, **options, **layout("fully sharded")), train(steps=3, **options)
    assert_same(run.weights, alone.weights, 1e-5)
    floats = [leaf for leaf in jax.tree.leaves((run.weights, run.optimizer_state)) if leaf.dtype == "float32"]
    assert share_of_one_device(floats) < 0.31  # Adafactor's rows and columns stay whole.


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fully sharded", "only a model axis"])
def test_no_device_holds_all_the_weights_during_a_step(monkeypatch, name):
    spy, net = (
        mock.Mock(wraps=stepper.steps_in_place),
        fn.connect(fn.flatten(), *[fn.dense(256), fn.tanh()] * 12),
    )
    monkeypatch.setattr(stepper, "_MOST_BYTES_TO_COPY", 0)
    monkeypatch.setattr(stepper, "steps_in_place", spy)
    run = train(net=net, optimizer=optax.adam(1e-3), steps=1, **layout(name))
    memory = spy.lower(*spy.call_args.args).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.5 * sum(leaf.nbytes for leaf in jax.tree.leaves(run.weights))


@pytest.mark.slow
def test_taps_rules_penalties_and_tied_weights_on_shards():
    def halved(weights, seen, dy):
        dx, grads = seen.backward(weights, dy)
        return dx, jax.tree.map(lambda grad: grad / 2, grads)

    body = (
        fn.residual(fn.attention(2)) >> fn.lstm(8) >> fn.penalty(lambda x: (x**2).mean((1, 2)), name="size")
    )
    body = fn.swap_backward(body >> fn.dense(8) >> fn.frozen(fn.dense(8)), halved, name="dense")
    net = fn.tap(fn.tied(fn.embedding(12, 8), body), lambda weights, seen, dy: dy.sum(), name="lstm")
    ids = np.random.default_rng(0).integers(0, 12, (16, 6))
    options = dict(data=(ids[:, :-1], ids[:, 1:]), net=net, weights=net.init(jax.random.key(0), ids))
    run, alone = train(**options, **layout("fully sharded")), train(**options)
    assert_same(run.weights, alone.weights, 1e-5)
    assert run.history[-1].penalties == pytest.approx(alone.history[-1].penalties, 1e-5)


@pytest.mark.slow
def test_a_run_moves_between_meshes(tmp_path):
    first = train(epochs=1, checkpoints=tmp_path, **WATCH, **layout("fully sharded"))
    second = train(checkpoints=tmp_path, **WATCH, **layout("a model axis"))
    assert share_of_one_device(arrays(second)) == pytest.approx(0.5, abs=0.002)
    alone = train(epochs=3, **WATCH)
    for again in dict(checkpoints=tmp_path), dict(resume=first, **layout("a model axis")), dict(resume=first):
        assert_same(arrays(train(epochs=3, **WATCH, **again)), arrays(alone), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_set", [False, True])
def test_weights_may_be_born_sharded_and_serve_afterwards(is_set):
    options, alone = layout("fully sharded"), train()
    with jax.set_mesh(options["mesh"]) if is_set else contextlib.nullcontext():
        like = jax.eval_shape(NET.init, jax.random.key(0), X)
        shardings = jax.tree.map(lambda w: jax.NamedSharding(options["mesh"], options["shard"]("", w)), like)
        weights = jax.jit(NET.init, out_shardings=shardings)(jax.random.key(0), X)
        run = train(weights=weights, **options)
        assert_same(fn.predict(NET, run.weights, X), fn.predict(NET, alone.weights, X), 1e-5)
        losses = (fn.mean_loss(NET, each, (X, LABELS), LOSS) for each in (weights, jax.device_get(weights)))
        assert_same(*losses, 1e-5)


@pytest.mark.slow
def test_a_nan_names_its_layer_on_shards():
    x = X.copy()
    x[20] = np.nan
    with pytest.raises(fn.Diverged, match=r"step 3.*the batch's input holds NaN") as caught:
        train((x, LABELS), shuffle=False, **layout("fully sharded"))
    assert_same(caught.value.run.weights, train(shuffle=False, steps=2).weights, 1e-5)
    assert share_of_one_device(caught.value.run.weights) == pytest.approx(0.25, abs=0.002)


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        (jax.P("data"), "shard must be a function"),
        (lambda path, weight: "data", "must return a PartitionSpec, such as jax.P('data')"),
        (lambda path, weight: jax.P("model"), "the mesh's axes are ('data',)"),
        (
            lambda path, weight: jax.P(None, "data"),
            "for blocks/0/bias, of shape (16,), which has too few axes",
        ),
        (lambda path, weight: jax.P("data") if "head" in path else None, "3 does not divide among 4 devices"),
    ],
)
def test_bad_shards(shard, cause):
    with pytest.raises((TypeError, ValueError), match=re.escape(cause)):
        train(**layout("fully sharded") | {"shard": shard})


def own_batches(process, fail_at=None, ends=(8, 16, 24, 32, 40, 42)):
    """One half of each batch, or all of it for no process. The last does not divide among four devices."""
    for number, (start, end) in enumerate(zip((0, *ends), ends, strict=False), 1):
        if number == fail_at:
            raise OSError("the disk is gone")
        rows = np.arange(start, end) if process is None else np.split(np.arange(start, end), 2)[process]
        yield X[rows], LABELS[rows]


def one_of_two(folder, port, process):
    """Each process has a folder of its own, as on separate machines, and reads only its half of the data."""
    process = join_the_other_process(port, process)
    stepper._MOST_BYTES_TO_COPY = 0
    options = dict(
        checkpoints=f"{folder}/checkpoints-{process}", local_data=True, **WATCH, **layout("fully sharded")
    )

    def terminate(run):
        if process == 1:
            signal.raise_signal(signal.SIGTERM)

    for data, more in (
        (own_batches(process, fail_at=3 if process else None), dict(epochs=1)),
        (own_batches(process, ends=(8, 16, 24, 32)[: 3 + process]), dict(epochs=1)),
        (own_batches(process), dict(epochs=1, callback=terminate)),
    ):
        try:
            train(data, **options | more)
        except (OSError, ValueError, fn.Interrupted) as error:
            print(f"{error.run.steps} steps: {error}")

    with pytest.raises(ValueError, match="pass local_data=True"):
        train(own_batches(process), SMALL, steps=1, mesh=options["mesh"])
    with pytest.raises(ValueError, match="label 3 is out of range"):
        batches = [(X[:4], LABELS[:4]), (X[:4], np.full(4, 2 + process, np.int32))]
        train(batches, SMALL, local_data=True, mesh=options["mesh"])

    class Again:
        def __iter__(self):
            return own_batches(process)

    run = train(Again(), **options | layout("a model axis"))
    fn.save(f"{folder}/streamed", arrays(run), {"losses": [entry.loss for entry in run.history]})
    rows = np.concatenate([np.split(batch, 2)[process] for batch in np.split(np.arange(40), 5)])
    run = train((X[rows], LABELS[rows]), SMALL, shuffle=False, local_data=True, mesh=options["mesh"])
    fn.save(f"{folder}/pair", run.weights)
    run = train(net=SMALL, **layout("only a model axis"))
    fn.save(f"{folder}/whole data", run.weights)
    print(f"share {share_of_one_device(run.weights):.2f}")


@pytest.mark.slow
def test_two_processes_with_their_own_data_reach_the_weights_of_one_device(tmp_path):
    for output in in_two_processes(__file__, tmp_path):
        assert re.search(r"2 steps: .*the disk is gone", output)
        assert re.search(r"3 steps: every process must have the same number of batches", output)
        assert "6 steps: by SIGTERM" in output and "share 0.25" in output
    alone = train(list(own_batches(None)), **WATCH)
    assert_same(fn.load(tmp_path / "streamed", arrays(alone)), arrays(alone), 1e-5)
    losses = fn.load_metadata(tmp_path / "streamed")["losses"]
    assert losses == pytest.approx([entry.loss for entry in alone.history], 1e-5)
    pair, whole = train((X[:40], LABELS[:40]), SMALL, shuffle=False), train(net=SMALL)
    for name, expected in ("pair", pair), ("whole data", whole):
        assert_same(fn.load(tmp_path / name, expected.weights), expected.weights, 1e-5)


if __name__ == "__main__":
    one_of_two(*sys.argv[1:])
