"""Whatever stops `train` finds a whole run, whether its steps copy that run or write over it."""

import faulthandler
import itertools
import multiprocessing
import os
import signal
import threading
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
from funnet.trainer import chunks, stepper
from funnet.trainer.passes import Recipe
from funnet.trainer.steps import Carry
from runs import LABELS, LOSS, assert_same_run, steps_in
from runs import X as IMAGES
from support import KEY, assert_identical, assert_same

X = IMAGES[:, 0, :, 0]
NET, ADAM = fn.dense(5, bias=False) >> fn.batch_norm() >> fn.dense(3), optax.adam(0.01)
BATCHES = [(X[at : at + 8], LABELS[at : at + 8]) for at in range(0, 40, 8)]
NAN = np.full((8, 6), np.nan, np.float32), LABELS[:8]


def train(data=BATCHES, weights=None, **options):
    weights = NET.init(KEY, X) if weights is None else weights
    return fn.train(NET, weights, data, **dict(loss=LOSS, optimizer=ADAM, key=KEY, steps=20) | options)


def stream(at=None, then=None):
    """An endless stream, which does something before it gives the batch with that number."""
    for number, batch in enumerate(itertools.cycle(BATCHES), 1):
        if number == at:
            then()
        yield batch


@pytest.fixture(params=["copying", "in place"])
def either_way(request, monkeypatch):
    if request.param == "in place":
        monkeypatch.setattr(stepper, "_MOST_BYTES_TO_COPY", 0)


@pytest.fixture(autouse=True)
def ctrl_c():
    """A shell's background job starts with it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def own_handler():
    """The signals that have reached the program's own handler for SIGTERM."""
    received = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    yield received
    signal.signal(signal.SIGTERM, before)


@pytest.mark.slow
def test_steps_in_place_give_the_same_run_and_use_up_nothing_of_the_user_s(monkeypatch):
    options = dict(every=5, average=0.9, keep_best=lambda entry: entry.steps == 10)
    copied, seen, weights = train(**options), [], NET.init(KEY, X)
    monkeypatch.setattr(stepper, "_MOST_BYTES_TO_COPY", 0)
    run = train(weights=weights, callback=seen.append, **options)
    for field in "weights", "optimizer_state", "averaged_weights", "best_weights":
        assert_same(getattr(run, field), getattr(copied, field), 1e-5)
    assert_identical((weights, seen[1].averaged_weights), (NET.init(KEY, X), run.best_weights))
    for _ in range(2):
        assert_same_run(train(resume=seen[1], **options), run)


def test_a_large_run_is_updated_in_place_rather_than_early(monkeypatch):
    monkeypatch.setattr(stepper, "_MOST_BYTES_TO_COPY", 0)
    monkeypatch.setattr(stepper, "steps", None)
    assert_same_run(train(update_in_backward=True), train())


def test_steps_in_place_need_scratch_for_the_gradients_alone():
    net, x = fn.connect(*[fn.dense(256) for _ in range(8)]), jnp.zeros((2, 4, 256))
    weights = jax.eval_shape(net.init, KEY, x[0])
    carry = Carry(weights, jax.eval_shape(ADAM.init, weights), jnp.int32(0))
    lowered = stepper.steps_in_place.lower(
        Recipe(net, fn.sum_of_squares(), ADAM), carry, None, (x, x), 0, 2, KEY, in_place=True
    )
    memory, one_copy = lowered.compile().memory_analysis(), 8 * 257 * 256 * 4
    assert memory.alias_size_in_bytes >= 3 * one_copy and memory.temp_size_in_bytes < 1.2 * one_copy


def test_a_run_that_the_callback_does_not_keep_is_freed(either_way):
    kernels, alive = [], []

    def callback(run):
        alive.append(sum(kernel() is not None for kernel in kernels))
        kernels.append(weakref.ref(run.weights[0]["kernel"]))

    train(callback=callback, validation=BATCHES)
    assert alive == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("optimizer", "is_in_place"),
    [(ADAM, True), (optax.adafactor(0.1), True), (optax.lbfgs(), False), (optax.contrib.muon(0.1), False)],
)
def test_a_costly_update_is_never_computed_twice(monkeypatch, optimizer, is_in_place):
    monkeypatch.setattr(stepper, "_MOST_BYTES_TO_COPY", 0)
    weights = NET.init(KEY, X)
    with jax.numpy_rank_promotion("allow"):
        carry = Carry(weights, optimizer.init(weights), jnp.int32(0))
        assert stepper._suits_in_place(Recipe(NET, LOSS, optimizer), carry, room=0) == is_in_place


@pytest.mark.parametrize("fault", ["input", "update"])
@pytest.mark.slow
def test_a_nan_finds_the_run_before_it(either_way, tmp_path, fault):
    optimizer = optax.adam(lambda count: jnp.where((count == 12) & (fault == "update"), jnp.inf, 0.01))
    data = [*BATCHES, *BATCHES, *BATCHES[:2], NAN if fault == "input" else BATCHES[2], *BATCHES]
    with pytest.raises(fn.Diverged, match=f"step 13, .*{fault}") as caught:
        train(data, optimizer=optimizer, checkpoints=tmp_path)
    good, run = train(data, optimizer=optimizer, steps=12), caught.value.run
    assert_identical((run.weights, run.optimizer_state), (good.weights, good.optimizer_state))
    assert steps_in(tmp_path) == [12]


@pytest.mark.slow
def test_the_optimiser_may_skip_a_nan(either_way, capsys):
    optimizer, lines = optax.apply_if_finite(ADAM, 2), []
    options = dict(optimizer=optimizer, steps=None, epochs=1)
    run = train(
        [*BATCHES[:3], NAN, NAN, *BATCHES[3:]], log=lambda *line: lines.append(line), progress=True, **options
    )
    clean = train(**options)
    assert_identical(
        (run.weights, run.optimizer_state.inner_state), (clean.weights, clean.optimizer_state.inner_state)
    )
    [entry] = run.history
    assert (entry.steps, entry.skipped, entry.loss) == (7, 2, clean.history[0].loss)
    assert run.optimizer_state.total_notfinite == 2
    assert [number for number, _ in lines] == [1, 2, 3, 6, 7] and "skipped 2" in capsys.readouterr().err
    with pytest.raises(fn.Diverged, match="step 4"):  # The optimiser gives up.
        train([BATCHES[0], NAN, NAN, NAN], **options)


def test_a_nan_that_the_optimiser_stores_is_not_skipped():
    hoarding = optax.chain(optax.trace(0.5), optax.set_to_zero())
    with pytest.raises(fn.Diverged, match="step 2"):
        train([BATCHES[0], NAN], optimizer=hoarding)


def test_an_error_in_the_loader_keeps_every_step_before_it(either_way, tmp_path):
    with pytest.raises(ZeroDivisionError) as caught:
        train(stream(200, lambda: 1 / 0), steps=300, checkpoints=tmp_path)
    assert caught.value.run.steps == 199 and steps_in(tmp_path) == [199]
    whole = train(stream(), steps=300)
    assert_same_run(train(stream(), steps=300, checkpoints=tmp_path), whole)
    assert_same_run(train(stream(), steps=300, resume=caught.value.run), whole)


def test_a_bad_batch_or_hook_keeps_the_steps_before_it():
    with pytest.raises(ValueError, match="unequal numbers") as caught:
        train([*BATCHES, (X[:8], LABELS[:7])])
    assert caught.value.run.steps == 5
    with pytest.raises(ZeroDivisionError) as caught:
        train(every=4, validation=BATCHES, metrics={"broken": lambda *_: 1 / 0})
    assert_same_run(train(every=4, resume=caught.value.run), train(every=4))


def test_a_slow_loader_gets_its_checkpoints_on_time(monkeypatch, tmp_path):
    clock, behind = types.SimpleNamespace(monotonic=lambda: len(behind)), []  # A batch takes a second.
    monkeypatch.setattr(chunks, "time", clock)

    def slow():
        for number, batch in enumerate(stream()):
            behind.append(number - max(steps_in(tmp_path), default=0))
            yield batch

    train(slow(), steps=40, checkpoints=tmp_path, checkpoint_seconds=0)
    assert len(behind) == 40 and max(behind) <= 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
@pytest.mark.parametrize("where", ["loader", "call", "callback", "saving"])
def test_a_signal_keeps_the_work_done(either_way, own_handler, monkeypatch, tmp_path, number, where):
    whole, handlers = train(stream(), every=5), [signal.getsignal(each) for each in (2, 15)]

    def signalling(function, at):
        calls = itertools.count(1)

        def then_signal(*args):
            result = function(*args)
            if next(calls) == at:
                signal.raise_signal(number)
                signal.raise_signal(number)  # People press it twice.
            return result

        return then_signal

    logged = []
    data = stream(10 if where == "loader" else None, lambda: signal.raise_signal(number))
    callback = signalling(lambda run: None, 2) if where == "callback" else None
    with monkeypatch.context() as patch, pytest.raises(fn.Interrupted) as caught:
        if where == "call":
            patch.setattr(stepper.Stepper, "_launch", signalling(stepper.Stepper._launch, 3))
        if where == "saving":
            patch.setattr(os, "fsync", signalling(os.fsync, 3))
        train(
            data,
            every=5,
            callback=callback,
            log=lambda step, _: logged.append(step),
            checkpoints=tmp_path,
            checkpoint_seconds=0,
        )
    assert 0 < caught.value.run.steps == steps_in(tmp_path)[-1] < 20 and caught.value.signal == number
    assert [signal.getsignal(each) for each in (2, 15)] == handlers
    assert logged == list(range(1, caught.value.run.steps + 1))
    assert own_handler == ([number] if number == signal.SIGTERM else [])
    assert_same_run(train(stream(), every=5, resume=caught.value.run), whole)
    assert_same_run(train(stream(), every=5, checkpoints=tmp_path), whole)


@pytest.mark.parametrize("order", [(signal.SIGCHLD, signal.SIGTERM), (signal.SIGTERM, signal.SIGCHLD)])
def test_a_loader_s_dying_workers_do_not_cost_the_checkpoint(either_way, monkeypatch, tmp_path, order):
    """A scheduler ends all of a job's processes, and PyTorch's handler raises for each worker."""
    fsync, before = os.fsync, signal.signal(signal.SIGCHLD, lambda *_: 1 / 0)

    def both():
        monkeypatch.setattr(os, "fsync", lambda file: (signal.raise_signal(signal.SIGCHLD), fsync(file)))
        try:
            signal.raise_signal(order[0])
        finally:
            signal.raise_signal(order[1])

    try:
        with pytest.raises(fn.Interrupted, match="by SIGTERM") as caught:
            train(stream(10, both), checkpoints=tmp_path)
    finally:
        signal.signal(signal.SIGCHLD, before)
    assert [caught.value.run.steps] == steps_in(tmp_path) and caught.value.run.steps >= 7


def test_ctrl_c_in_the_loader_is_heeded_even_after_the_last_step():
    with pytest.raises(fn.Interrupted):
        train(stream(8, lambda: signal.raise_signal(signal.SIGINT)), every=7, callback=lambda run: True)


def test_a_label_out_of_range_is_never_skipped():
    with pytest.raises(ValueError, match="label 3 is out of range") as caught:
        train([BATCHES[0], (X[:8], np.full(8, 3, np.int32))], optimizer=optax.apply_if_finite(ADAM, 2))
    assert caught.value.run.steps == 1


def test_without_checkpoints_a_program_s_own_handler_decides(own_handler):
    data = stream(7, lambda: signal.raise_signal(signal.SIGTERM))
    assert train(data, every=10, callback=lambda run: bool(own_handler)).steps == 10


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_handler_that_c_has_set_is_as_it_was(tmp_path, is_saved):
    """Like that of `jax.distributed.initialize`, the handler of `faulthandler` is unknown to Python."""
    with open(tmp_path / "dumps", "w") as file:
        faulthandler.register(signal.SIGTERM, file, all_threads=False)
        try:
            with pytest.raises(fn.Interrupted, match="by SIGTERM"):
                data = stream(7, lambda: signal.raise_signal(signal.SIGTERM))
                train(data, checkpoints=tmp_path if is_saved else None)
            signal.raise_signal(signal.SIGTERM)
        finally:
            faulthandler.unregister(signal.SIGTERM)
    assert (tmp_path / "dumps").read_text().count("Stack (most recent call first)") == 1 + is_saved


def test_an_ignored_signal_stays_ignored_and_a_thread_may_train(own_handler, tmp_path):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    runs = [train(stream(7, lambda: signal.raise_signal(signal.SIGTERM)), checkpoints=tmp_path)]
    thread = threading.Thread(target=lambda: runs.append(train(stream())))
    thread.start()
    thread.join()
    assert_same_run(*runs)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loader_s_forked_worker_still_dies_of_sigterm():
    worker = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
    train(stream(3, worker.start))
    worker.join()
    assert worker.exitcode == -signal.SIGTERM


def test_the_later_of_resume_and_the_folder_is_used(tmp_path):
    first, later, taken = train(steps=5, checkpoints=tmp_path), train(steps=15), []
    options = dict(checkpoints=tmp_path, log=lambda number, figures: taken.append(number))
    assert_same_run(train(resume=later, **options), train())
    assert_same_run(train(resume=first, steps=25, **options), train(steps=25))
    assert taken == list(range(16, 26))
