"""Training on several devices and processes gives what one device does."""

import contextlib
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import funnet as fn
import runs
from funnet.trainer import stepper
from runs import LABELS, X, train
from support import assert_same

CPUS = jax.devices("cpu")
MESHES = {
    "explicit": jax.make_mesh((4,), ("data",), devices=CPUS),
    "two axes": jax.make_mesh((2, 2), ("a", "b"), devices=CPUS),
    "automatic, of two": Mesh(CPUS[2:], "x"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "is_set"), [*((name, False) for name in MESHES), ("explicit", True)])
def test_a_mesh_reaches_the_weights_of_one_device(name, is_set):
    options = dict(validation=(X, LABELS), metrics={"accuracy": fn.accuracy})
    alone = train(**options)
    with jax.set_mesh(MESHES[name]) if is_set else contextlib.nullcontext():
        run = train(mesh=MESHES[name], **options)
        assert fn.accuracy(runs.NET, run.weights, (X, LABELS)) == alone.history[-1].metrics["accuracy"]
    assert_same((run.weights, run.optimizer_state), (alone.weights, alone.optimizer_state), 1e-5)
    assert [epoch.loss for epoch in run.history] == pytest.approx(
        [epoch.loss for epoch in alone.history], 1e-5
    )


@pytest.mark.slow
def test_each_device_computes_only_its_share(monkeypatch):
    steps, spy = stepper.steps, mock.Mock(wraps=stepper.steps)
    monkeypatch.setattr(stepper, "steps", spy)
    train(mesh=MESHES["explicit"], batch_size=32, epochs=1)
    for (args, _), share in zip(
        spy.call_args_list, (8, 11), strict=True
    ):  # A quarter of 32, and all of the last 11.
        convolutions = [
            line for line in steps.lower(*args).compile().as_text().splitlines() if " convolution(" in line
        ]
        assert convolutions
        assert all(f"f32[{share},4,4,4]" in line for line in convolutions)


@pytest.mark.slow
def test_padded_sequences_in_microbatches_on_a_mesh():
    ids = np.random.default_rng(0).integers(0, 5, (43, 6))
    x = fn.Padded(ids, np.arange(6) < ids[:, :1] + 1)
    net = fn.embedding(5, 4) >> fn.lstm(4) >> fn.residual(fn.attention(2)) >> fn.last_step() >> fn.dense(3)
    options = dict(data=(x, LABELS), net=net, weights=net.init(jax.random.key(0), x), batch_size=43)
    assert_same(
        train(**options, mesh=MESHES["explicit"], microbatch_size=16).weights, train(**options).weights, 1e-5
    )


@pytest.mark.slow
def test_a_batch_size_that_never_divides_is_right_with_a_warning():
    net = fn.flatten() >> fn.dense(5) >> fn.lift(lambda x: jax.numpy.sort(x, axis=1)) >> fn.dense(3)
    with pytest.warns(UserWarning, match="10 examples do not divide among 4 devices"):
        run = train(net=net, batch_size=10, mesh=MESHES["explicit"])
    assert_same(run.weights, train(net=net, batch_size=10).weights, 1e-5)


@pytest.mark.slow
def test_a_checkpoint_moves_between_meshes(tmp_path):
    train(epochs=1, mesh=MESHES["explicit"], checkpoints=tmp_path)
    assert_same(train(checkpoints=tmp_path).weights, train().weights, 1e-5)
    with pytest.raises(TypeError, match="mesh must be a Mesh"):
        train(mesh=4)


@pytest.mark.slow
def test_two_processes_reach_the_weights_of_one_device_and_one_writes(tmp_path):
    outputs = runs.in_two_processes(runs.__file__, tmp_path)
    assert all("every process must give train the same" in output for output in outputs)
    alone = train(epochs=4)
    for file in tmp_path / "weights-0", tmp_path / "weights-1":
        assert_same(fn.load(file, alone.weights), alone.weights, 1e-5)
        assert fn.load_metadata(file)["losses"] == pytest.approx(
            [epoch.loss for epoch in alone.history], 1e-5
        )
    assert [path.name for path in tmp_path.glob("checkpoints-*")] == ["checkpoints-0"]
