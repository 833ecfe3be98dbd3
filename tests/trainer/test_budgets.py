"""`steps`, `every`, `log`, `keep_best` and `average`, against gradient descent written out in NumPy."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
import runs
from support import KEY, assert_identical, assert_same

_RNG = np.random.default_rng(0)
X = _RNG.normal(size=(18, 2)).astype(np.float32)
TARGET = X @ np.array([[2], [-1]], np.float32)
BATCHES = [(X[at : at + 4], TARGET[at : at + 4]) for at in range(0, 18, 4)]
NET, LOSS, SGD = fn.dense(1, bias=False), fn.sum_of_squares(), optax.sgd(0.1)
HALFWAY = X, TARGET / 2  # Its loss falls, and then rises again.


def train(data=(X, TARGET), **options):
    """Four batches of 4 and one of 2 make an epoch."""
    recipe = dict(loss=LOSS, optimizer=SGD, batch_size=4, shuffle=False, key=KEY)
    return fn.train(NET, {"kernel": jnp.zeros((2, 1))}, data, **recipe | options)


def loss_of(kernel, batch):
    return ((batch[0] @ kernel - batch[1]) ** 2).sum() / 2 / len(batch[0])


def descent(steps):
    """The kernel after each step, and the loss that each step saw."""
    kernel, kernels, losses = np.zeros((2, 1)), [], []
    for x, target in itertools.islice(itertools.cycle(BATCHES), steps):
        losses.append(loss_of(kernel, (x, target)))
        kernel = kernel - 0.1 * x.T @ (x @ kernel - target) / len(x)
        kernels.append(kernel)
    return kernels, losses


def close(expected):
    return pytest.approx(expected, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("form", ["pair", "batches", "endless"])
def test_a_budget_in_steps(form):
    run = train(
        {"pair": (X, TARGET), "batches": BATCHES, "endless": itertools.cycle(BATCHES)}[form], steps=13
    )
    assert np.asarray(run.weights["kernel"]) == close(descent(13)[0][-1])
    expected = [(1, 13)] if form == "endless" else [(1, 5), (2, 10), (3, 13)]
    assert [(entry.epoch, entry.steps) for entry in run.history] == expected


def test_the_first_limit_ends_the_run_and_no_more_is_read():
    assert (train(epochs=2, steps=7).steps, train(epochs=2, steps=70).steps) == (7, 10)
    numbers = itertools.count()
    train((BATCHES[0] for _ in numbers), steps=300)
    assert next(numbers) == 300


@pytest.mark.parametrize("data", [(X, TARGET), BATCHES], ids=["pair", "batches"])
def test_every_makes_entries_across_epochs(data):
    seen, (kernels, losses), sizes = [], descent(15), [4, 4, 4, 4, 2] * 3
    run = train(data, epochs=3, every=4, validation=HALFWAY, callback=seen.append)
    assert [(entry.epoch, entry.steps) for entry in run.history] == [(1, 4), (2, 8), (3, 12), (3, 15)]
    for start, entry, then in zip((0, 4, 8, 12), run.history, seen, strict=True):
        own = slice(start, entry.steps)
        assert entry.loss == close(np.average(losses[own], weights=sizes[own]))
        assert entry.validation_loss == close(loss_of(kernels[entry.steps - 1], HALFWAY))
        assert np.asarray(then.weights["kernel"]) == close(kernels[entry.steps - 1])


@pytest.mark.parametrize("every", [None, 5, 4])
@pytest.mark.parametrize("stop", [3, 5, 8])
def test_more_steps_carry_on_to_the_same_bits(tmp_path, every, stop):
    options = dict(shuffle=True, every=every, average=0.5)
    whole, first = train(steps=17, **options), train(steps=stop, checkpoints=tmp_path, **options)
    for again in dict(resume=first), dict(checkpoints=tmp_path), dict(checkpoints=tmp_path):
        run = train(steps=17, **again, **options)
        assert_identical((run.weights, run.averaged_weights), (whole.weights, whole.averaged_weights))
        assert run.history[-1] == whole.history[-1]
    with pytest.raises(ValueError, match="already past step 16; ask for more steps"):
        train(steps=16, checkpoints=tmp_path, **options)
    with pytest.raises(ValueError, match=f"steps counts the {stop} already run"):
        train(steps=stop, resume=first, **options)


def test_a_run_that_stopped_early_stays_stopped_until_asked_for_more_steps(tmp_path):
    options = dict(every=3, checkpoints=tmp_path)
    assert train(steps=20, callback=lambda run: run.steps == 6, **options).steps == 6
    assert [train(steps=steps, callback=print, **options).steps for steps in (20, 21)] == [6, 21]


def test_the_log_gets_each_step_and_each_validation():
    lines, (kernels, losses) = [], descent(7)
    train(
        steps=7, every=4, validation=HALFWAY, metrics={"rmse": fn.rmse}, log=lambda *line: lines.append(line)
    )
    expected = [(number, {"loss": close(loss)}) for number, loss in enumerate(losses, 1)]
    for at, number in (4, 4), (8, 7):
        loss = loss_of(kernels[number - 1], HALFWAY)
        expected.insert(at, (number, {"validation_loss": close(loss), "rmse": close((2 * loss) ** 0.5)}))
    assert lines == expected
    assert all(type(value) is float for _, figures in lines for value in figures.values())


def test_the_best_weights_are_kept_through_a_checkpoint(tmp_path):
    kernels, _ = descent(30)
    best = min(range(2, 31, 2), key=lambda step: loss_of(kernels[step - 1], HALFWAY))
    assert 2 < best < 20
    options = dict(every=2, validation=HALFWAY, keep_best=True, checkpoints=tmp_path)
    for run in train(steps=20, **options), train(steps=30, **options):
        assert run.best.steps == best and run.best in run.history
        assert np.asarray(run.best_weights["kernel"]) == close(kernels[best - 1])
    saved = fn.load(tmp_path / "step-000000030.safetensors", run.weights, part="best_weights")
    assert_identical(saved, run.best_weights)


def test_the_best_so_far_is_measured_again_on_other_validation_data():
    first, (kernels, _) = train(steps=10, validation=HALFWAY, keep_best=True), descent(15)
    watch = dict(metrics={"rmse": fn.rmse}, keep_best=lambda entry: -entry.metrics["rmse"])
    run = train(steps=15, resume=first, validation=(X, -TARGET), **watch)
    assert run.best.steps == first.best.steps
    assert run.best.validation_loss == close(loss_of(kernels[run.best.steps - 1], (X, -TARGET)))


def test_a_function_chooses_the_best_and_nan_never_wins():
    scores = {1: np.nan, 2: 1, 3: 5, 4: 5, 5: np.nan}
    assert train(steps=5, every=1, keep_best=lambda entry: scores[entry.steps]).best.steps == 3
    assert train(steps=2).best is None


def test_a_moving_average_is_validated_kept_and_returned():
    run = train(steps=12, validation=HALFWAY, average=0.8, keep_best=lambda entry: entry.steps == 10)
    kernels, _ = descent(12)
    means = {n: np.average(kernels[:n], axis=0, weights=0.8 ** np.arange(n)[::-1]) for n in (10, 12)}
    assert np.asarray(run.weights["kernel"]) == close(kernels[-1])
    assert np.asarray(run.averaged_weights["kernel"]) == close(means[12])
    assert np.asarray(run.best_weights["kernel"]) == close(means[10])
    assert run.history[-1].validation_loss == close(loss_of(means[12], HALFWAY))


def test_an_average_and_the_best_may_begin_or_end_at_a_checkpoint(tmp_path):
    train(steps=5, checkpoints=tmp_path)
    again = dict(checkpoints=tmp_path, allow_changes=["average", "keep_best"])
    run = train(steps=10, average=0.1, validation=HALFWAY, keep_best=True, **again)
    kernels, _ = descent(15)
    assert np.asarray(run.averaged_weights["kernel"]) == close(
        np.average(kernels[4:10], axis=0, weights=[0.1**5, *(0.9 * 0.1 ** np.arange(5)[::-1])])
    )
    later = train(steps=15, **again)
    assert later.averaged_weights is None and later.best == run.best
    assert np.asarray(later.weights["kernel"]) == close(kernels[-1])


def test_small_changes_add_up_in_an_average_of_bfloat16_weights():
    jump = optax.stateless(lambda grads, weights: jax.tree.map(lambda weight: 2 - weight, weights))
    stay, data = (
        optax.stateless(lambda g, w: jax.tree.map(jnp.zeros_like, w)),
        (X.astype(jnp.bfloat16), TARGET),
    )
    weights, options = {"kernel": jnp.ones((2, 1), jnp.bfloat16)}, dict(loss=LOSS, key=KEY, average=0.999)
    run = fn.train(NET, weights, itertools.repeat(data), optimizer=stay, steps=1000, **options)
    run = fn.train(NET, weights, itertools.repeat(data), optimizer=jump, steps=2000, resume=run, **options)
    assert run.averaged_weights["kernel"].dtype == jnp.bfloat16
    assert float(run.averaged_weights["kernel"][0, 0]) == pytest.approx(1 + 1 / (1 + 0.999**1000), abs=2**-8)


@pytest.mark.slow
@pytest.mark.parametrize("average", [0.9, optax.contrib.schedule_free_eval_params])
def test_an_average_leaves_frozen_weights_alone(average):
    net = fn.connect(body=runs.NET["body"], fixed=fn.frozen(fn.dense(8)), head=fn.dense(3))
    optimizer = optax.contrib.schedule_free_adamw(0.05, weight_decay=0.1)
    run = runs.train(net=net, optimizer=optimizer, average=average, validation=(runs.X, runs.LABELS))
    weights, averaged = run.weights, run.averaged_weights
    assert_identical(averaged["fixed"], weights["fixed"])
    assert not np.allclose(averaged["head"]["kernel"], weights["head"]["kernel"])
    if callable(average):
        assert_same(averaged["head"], average(run.optimizer_state, weights)["head"])
    assert run.history[-1].validation_loss == fn.mean_loss(net, averaged, (runs.X, runs.LABELS), runs.LOSS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        dict(optimizer=optax.adam(0.03), average=0.99),
        dict(optimizer=optax.adam(0.03), average=0.99, microbatch_size=16, compute_dtype="bfloat16"),
        dict(optimizer=optax.apply_if_finite(optax.adam(0.03), 9), average=0.99),
        dict(
            optimizer=optax.contrib.schedule_free_adamw(0.03), average=optax.contrib.schedule_free_eval_params
        ),
    ],
    ids=["a decay", "in parts", "a bad batch", "a function"],
)
def test_averaged_weights_have_the_statistics_of_their_own_activations(tmp_path, options):
    rng, net = np.random.default_rng(0), fn.dense(8) >> fn.batch_norm() >> fn.relu() >> fn.dense(2)
    x = rng.normal(3, 1, (4096, 6)).astype(np.float32)
    labels, given = (x[:, 0] + x[:, 1] > 6).astype(np.int32), x.copy()
    given[7] = np.nan if options["optimizer"].update.__qualname__.startswith("apply_if") else x[7]
    recipe = dict(loss=runs.LOSS, batch_size=32, key=KEY, **options)
    train = functools.partial(fn.train, net, net.init(KEY, x), (given, labels), **recipe)
    run = train(epochs=1)
    dense, norm = run.averaged_weights[:2]
    hidden = x @ np.asarray(dense["kernel"]) + np.asarray(dense["bias"])
    assert np.abs((norm["mean"].value - hidden.mean(0)) / hidden.std(0)).max() < 0.25
    assert np.asarray(norm["var"].value) == pytest.approx(hidden.var(0), rel=0.25)
    assert fn.accuracy(net, run.averaged_weights, (x, labels)) > 0.9
    train(steps=50, checkpoints=tmp_path)
    assert_identical(train(epochs=1, checkpoints=tmp_path).averaged_weights, run.averaged_weights)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"steps": None}, "train needs epochs, steps or both"),
        ({"steps": 0}, "steps must be a whole number"),
        ({"every": 2.5}, "every must be a whole number"),
        ({"log": "out.txt"}, "log must be a function"),
        ({"log": print, "validation": HALFWAY, "metrics": {"loss": fn.rmse}}, "another name"),
        ({"keep_best": True}, "needs validation="),
        ({"keep_best": "accuracy"}, "lambda entry: entry.metrics['accuracy']"),
        ({"keep_best": lambda entry: entry.validation_loss}, "keep_best must return one number"),
        ({"average": 1}, "a decay between 0 and 1"),
        ({"average": lambda state, weights: state}, "must return arrays like the weights"),
        ({"every": 2, "epochs": 1, "validation": iter(BATCHES)}, "the validation data is a list_iterator"),
        ({"data": iter(BATCHES)}, "dry by epoch 2"),
        ({"shard": lambda path, weight: jax.P()}, "shard needs a mesh"),
        ({"local_data": True}, "local_data needs a mesh"),
    ],
)
def test_bad_input(options, cause):
    with pytest.raises((ValueError, TypeError), match=re.escape(cause)):
        train(**{"steps": 7} | options)


def test_an_average_that_does_not_fit_the_optimiser_fails_before_any_step():
    lines = []
    with pytest.raises(AttributeError):
        train(steps=5, average=optax.contrib.schedule_free_eval_params, log=lambda *line: lines.append(line))
    assert lines == []


def test_progress_counts_steps(capsys):
    train(steps=7, every=4, progress=True)
    train(epochs=1, every=4, progress=True)
    titles = re.findall(r"^(.*?)  loss", capsys.readouterr().err, re.MULTILINE)
    assert titles == ["step 4/7", "step 7/7", "step 4", "step 5"]
