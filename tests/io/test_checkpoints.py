"""Nothing is lost to a kill, Ctrl-C, a full disk or a damaged file."""

import itertools
import multiprocessing
import random
import re
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
import runs
from funnet.io import checkpoints
from funnet.trainer import stepper
from runs import LABELS, X, assert_same_run, steps_in, train
from support import assert_identical

BATCHES = [(X[at : at + 8], LABELS[at : at + 8]) for at in range(0, 43, 8)]


@pytest.fixture
def interrupt(monkeypatch):
    """Call it with n, and Ctrl-C comes in the nth step from then, before that step is recorded."""
    steps = stepper.steps

    def at(number):
        calls = itertools.count(1)

        def step(*args):
            result = steps(*args)
            if next(calls) == number:
                signal.default_int_handler(signal.SIGINT, None)
            return result

        monkeypatch.setattr(stepper, "steps", mock.Mock(wraps=steps, side_effect=step))

    monkeypatch.setattr(stepper, "_SECONDS_A_CALL", 0)
    return at


@pytest.mark.long
def test_a_process_killed_at_10_random_moments_ends_with_the_same_bits(tmp_path):
    folder, rng, reached = tmp_path / "run", random.Random(0), [0]
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["funnet", "chex"])  # Importing would be most of a child's life.
    for _ in range(10):
        goal, deadline = reached[-1] + rng.randint(1, 9), time.monotonic() + 300
        child = processes.Process(target=runs.until_killed, args=[folder], daemon=True)
        child.start()
        while max(steps_in(folder), default=0) < goal and child.is_alive() and time.monotonic() < deadline:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.01))
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        reached.append(steps_in(folder)[-1])
        assert reached[-1] >= goal
    assert len({step % 6 for step in reached}) > 2  # Not only between epochs.
    epochs = reached[-1] // 6 + 2
    assert_same_run(train(epochs=epochs, checkpoints=folder), train(epochs=epochs))
    assert len(list(folder.iterdir())) == 2


@pytest.mark.slow
@pytest.mark.parametrize("data", [(X, LABELS), BATCHES], ids=["pair", "batches"])
@pytest.mark.parametrize("step", [1, 4, 6, 7, 9])
def test_ctrl_c_keeps_the_work_done(tmp_path, interrupt, data, step):
    whole = train(data)
    interrupt(step)
    with pytest.raises(KeyboardInterrupt) as caught:
        train(data, checkpoints=tmp_path)
    assert caught.value.run.steps == max(steps_in(tmp_path), default=0) == step - 1
    assert_same_run(train(data, resume=caught.value.run), whole)
    assert_same_run(train(data, checkpoints=tmp_path), whole)


@pytest.mark.slow
def test_an_error_in_a_callback_keeps_the_epoch(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(checkpoints=tmp_path, callback=lambda run: 1 / 0)
    assert steps_in(tmp_path) == [6]


def test_more_epochs_carry_on_and_a_finished_run_is_returned(tmp_path, interrupt, capsys):
    whole, folder = train(), tmp_path / "new/folder"
    train(epochs=1, checkpoints=folder)
    assert_same_run(train(checkpoints=folder, progress=True), whole)
    assert re.findall(r"step \d+|epoch \d", capsys.readouterr().err) == ["step 6", "epoch 2", "epoch 3"]
    interrupt(1)
    assert_same_run(train(checkpoints=folder), whole)
    assert steps_in(folder) == [12, 18]
    assert_identical(
        fn.load(folder / "step-000000018.safetensors", whole.weights, part="weights"), whole.weights
    )
    with pytest.raises(ValueError, match="already past epoch 2"):
        train(epochs=2, checkpoints=folder)


def test_a_run_that_stopped_early_stays_stopped_until_asked_for_more(tmp_path):
    options = dict(checkpoints=tmp_path, validation=(X, LABELS), metrics={"accuracy": fn.accuracy})
    first = train(**options, callback=lambda run: len(run.history) == 2)
    assert_same_run(train(**options, callback=lambda run: 1 / 0), first)
    assert len(first.history) == 2
    assert_identical(train(**options, epochs=4).weights, train(epochs=4).weights)


@pytest.mark.slow
def test_an_optimiser_with_a_random_key_resumes(tmp_path):
    noisy = optax.noisy_sgd(0.05, key=jax.random.key(2))
    train(optimizer=noisy, epochs=1, checkpoints=tmp_path)
    assert_identical(train(optimizer=noisy, checkpoints=tmp_path).weights, train(optimizer=noisy).weights)


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at:][1:]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: bytes(len(content)),
        lambda content: flipped(content, -5),
        lambda content: content.replace(b'\\"epoch\\": 1', b'\\"epoch\\": 7'),
        lambda content: content.replace(b'"funnet.checkpoint":"2"', b'"funnet.checkpoint":"3"'),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, damage):
    train(epochs=2, checkpoints=tmp_path)
    older, newest = sorted(tmp_path.iterdir())
    newest.write_bytes(damage(newest.read_bytes()))
    shutil.copytree(tmp_path, tmp_path / "both")
    with pytest.warns(UserWarning, match=f"{newest.name} is damaged.*carrying on from {older.name}"):
        assert_same_run(train(checkpoints=tmp_path), train())
    (tmp_path / "both" / older.name).write_bytes(b"")
    with pytest.raises(ValueError, match="no checkpoint is sound"):
        train(checkpoints=tmp_path / "both")
    assert steps_in(tmp_path / "both") == [6, 12]


def test_a_checkpoint_is_no_file_of_weights(tmp_path):
    run = train(epochs=1, checkpoints=tmp_path)
    [path] = tmp_path.iterdir()
    with pytest.raises(ValueError, match="is a checkpoint; load its weights with part='weights'"):
        fn.load(path, run.weights)
    with pytest.raises(FileExistsError, match="is not one of weights"):
        fn.save(path, run.weights)


def test_weights_that_a_callback_saves_in_the_folder_are_left_alone(tmp_path):
    train(checkpoints=tmp_path, callback=lambda run: fn.save(tmp_path / f"step-{run.steps}.safetensors", ()))
    assert_same_run(train(epochs=4, checkpoints=tmp_path), train(epochs=4))
    assert steps_in(tmp_path) == [6, 12, 18, 18, 24]


@pytest.mark.slow
def test_short_epochs_write_no_more_than_in_proportion_to_their_number(tmp_path, monkeypatch):
    written, write = [], checkpoints.write_checkpoint

    def counting(destination, arrays, record):
        written.append(len(record["history"]))
        if written[-1] == 1000:
            write(destination, arrays, record)

    monkeypatch.setattr(checkpoints, "write_checkpoint", counting)
    monkeypatch.setattr(checkpoints, "time", mock.Mock(monotonic=lambda: 0))
    train((X[:8], LABELS[:8]), fn.flatten() >> fn.dense(3), epochs=1000, checkpoints=tmp_path)
    assert written[:100] == list(range(1, 101)) and steps_in(tmp_path) == [1000]
    assert sum(written) < 110 * 1000  # One for each epoch would make 500 times 1,000.


@pytest.mark.parametrize(
    "change", [{"key": jax.random.key(7)}, {"shuffle": False}, {"batch_size": 4}], ids=lambda each: min(each)
)
@pytest.mark.parametrize("way", ["resume", "checkpoints"])
def test_an_epoch_that_has_begun_sees_each_example_once(tmp_path, change, way):
    """The kernel counts how often each example is seen, since the gradient is that of a sum."""
    data, net = (np.eye(64, dtype=np.float32), np.zeros(64, np.float32)), fn.dense(1, bias=False)
    options = dict(weights={"kernel": jnp.zeros((64, 1))}, optimizer=optax.sgd(-1.0), epochs=1)
    options["loss"] = fn.lift(lambda pair: pair[0][:, 0] * len(pair[0]))
    first = train(data, net, **options, steps=3, checkpoints=tmp_path)
    again = {"resume": first} if way == "resume" else {"checkpoints": tmp_path, "allow_changes": change}
    assert train(data, net, **options, **again, **change).weights["kernel"].tolist() == [[1]] * 64

    fewer = data[0][:40], data[1][:40]  # The epoch starts again on data of another size.
    counts = train(fewer, net, **options, resume=first).weights["kernel"] - first.weights["kernel"]
    assert counts.tolist() == [[1]] * 40 + [[0]] * 24


def test_a_loader_that_changed_is_refused(interrupt):
    interrupt(4)
    with pytest.raises(fn.Interrupted) as caught:
        train(BATCHES)
    with pytest.raises(ValueError, match="first 3 batches of epoch 1 held 24 examples, and now hold 19"):
        train(BATCHES[::-1], resume=caught.value.run)


def test_a_bad_folder_or_a_later_format_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="is a file"):
        train(checkpoints=tmp_path / "file")
    with monkeypatch.context() as later:
        later.setattr(checkpoints, "_VERSION", "3")
        train(epochs=1, checkpoints=tmp_path)
    with pytest.raises(ValueError, match=r"format 3.*upgrade funnet"):
        train(checkpoints=tmp_path)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's device that is always full")
def test_a_full_disk_costs_neither_the_run_nor_the_earlier_checkpoints(tmp_path):
    train(epochs=1, checkpoints=tmp_path)
    [first] = tmp_path.iterdir()

    def fill(run):
        (tmp_path / ".checkpoint.part").symlink_to("/dev/full")

    with pytest.warns(UserWarning, match="No space left on device.*earlier ones are intact"):
        assert_same_run(train(checkpoints=tmp_path, callback=fill), train())
    assert first.exists()
    assert_same_run(train(epochs=4, checkpoints=tmp_path), train(epochs=4))


@pytest.mark.slow
def test_a_disk_that_fills_during_a_write_leaves_no_part_of_it(tmp_path):
    resource, net = pytest.importorskip("resource"), fn.flatten() >> fn.dense(2000) >> fn.dense(3)
    run = train(net=net, epochs=1, checkpoints=tmp_path, optimizer=(sgd := optax.sgd(0.01)))
    fn.save(tmp_path / "model", run.weights)
    before, limits = (
        {path: path.read_bytes() for path in tmp_path.iterdir()},
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with pytest.warns(UserWarning, match="could not write a checkpoint"):
            run = train(net=net, checkpoints=tmp_path, optimizer=sgd)
        with pytest.raises(OSError, match="model"):
            fn.save(tmp_path / "model", run.weights)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
