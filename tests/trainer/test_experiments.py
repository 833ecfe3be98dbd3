"""A checkpoint belongs to one experiment: the same call carries on, and any other is refused."""

import dataclasses
import itertools
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
import released_runs
from funnet.trainer import experiment
from runs import assert_same_run
from support import KEY, ROOT, assert_identical, assert_same

FIXTURES = ROOT / "tests" / "fixtures"
X = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
LABELS = (X[:, 0] > 0).astype(np.int32)
BATCHES = [(X[at : at + 5], LABELS[at : at + 5]) for at in range(0, 20, 5)]
FLIPPED = [(x, 1 - labels) for x, labels in BATCHES]
PRICES = X * np.float32([1e6, 1, 1])


def network(middle=None):
    return fn.dense(4) >> (middle or fn.leaky_relu(0.1)) >> fn.dense(2)


NET, LOSS, SGD = network(), fn.softmax_cross_entropy(), optax.sgd(0.1)
WEIGHTS = NET.init(KEY, X)
WATCH = dict(validation=(X, LABELS), metrics={"accuracy": fn.accuracy})


def train(net=NET, weights=WEIGHTS, data=(X, LABELS), **options):
    recipe = dict(loss=LOSS, optimizer=SGD, batch_size=5, epochs=1, key=jax.random.key(1))
    return fn.train(net, weights, data() if callable(data) else data, **recipe | options)


class Loader:
    def __init__(self, batches, rng=None):
        self.batches, self.rng = batches, rng

    def __iter__(self):
        return ((x + (self.rng.random() if self.rng else 0), labels) for x, labels in self.batches)


def adapted(alpha=2, base=WEIGHTS):
    return dict(zip(("net", "weights"), fn.lora(NET, base, rank=2, alpha=alpha, key=KEY), strict=True))


def rule(factor):
    def backward(weights, cache, dy):
        return factor * dy, ()

    return {"net": network(fn.tanh().replace(backward=backward, exact=False))}


def nudged(array, by):
    return array + np.float32(by) * (np.arange(array.size).reshape(array.shape) == 4)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_refused(folder, cause, **options):
    before = contents(folder)
    with pytest.raises(ValueError, match=f"from a different run: .*{re.escape(cause)}") as caught:
        train(checkpoints=folder, **options)
    assert contents(folder) == before
    return str(caught.value)


def upgrade(monkeypatch, what):
    """From now on, it looks as if funnet, the platform or the devices were others."""
    own = experiment._surroundings
    monkeypatch.setattr(experiment, "_surroundings", lambda devices: own(devices) | {what: "another"})


# For each change, the arguments before and after it, the name that allows it, and words from its refusal.
CHANGES = {
    "rate": ({}, {"optimizer": optax.sgd(0.5)}, "optimizer", "optimizer computes with 0.1, not 0.5"),
    "sign": ({}, {"optimizer": optax.sgd(-0.1)}, "optimizer", "optimizer computes something else"),
    "late schedule": (
        *({"optimizer": optax.sgd(optax.piecewise_constant_schedule(0.1, {n: 0.1}))} for n in (900, 901)),
        *("optimizer", "900, not 901"),
    ),
    "idle limit": (
        *({"optimizer": optax.chain(optax.clip_by_global_norm(limit), SGD)} for limit in (50.0, 60.0)),
        *("optimizer", "50, not 60"),
    ),
    "injected rate": (
        *({"optimizer": optax.inject_hyperparams(optax.sgd)(rate)} for rate in (0.1, 0.3)),
        *("optimizer", "0.1, not 0.3"),
    ),
    "loss": ({}, {"loss": fn.softmax_cross_entropy(class_weights=[1, 3])}, "loss", "None, not [1"),
    "own loss": (
        *({"loss": fn.lift(lambda pair, f=f: f(pair[0]).sum(-1) * pair[1])} for f in (jnp.sin, jnp.cos)),
        *("loss", "loss computes something else"),
    ),
    "slope": (
        {},
        {"net": network(fn.leaky_relu(0.2))},
        "net",
        "slope in layer 1 (leaky_relu) is 0.1, not 0.2",
    ),
    "kind": ({}, {"net": network(fn.tanh())}, "net", "not connect(dense, tanh, dense)"),
    "closure": (
        *({"net": network(fn.lift(lambda x, c=c: c * x))} for c in (3.0, 3.001)),
        "net",
        "3, not 3.001",
    ),
    "rule": (rule(3.0), rule(7.0), "net", "3, not 7"),
    "alpha": (adapted(), adapted(alpha=8), "net", "alpha in the network (lora) is 2"),
    "base": (
        adapted(),
        adapted(base=NET.init(jax.random.key(5), X)),
        "weights",
        "weight base/0/kernel differs",
    ),
    "weights": ({}, {"weights": NET.init(jax.random.key(5), X)}, "weights", "weight 0/kernel differs"),
    "one value": ({}, {"data": (nudged(X, 1e-5), LABELS)}, "data", "data had other values"),
    "labels": ({}, {"data": (X, LABELS[::-1])}, "data", "data's target differs"),
    "amount": ({}, {"data": (X[:15], LABELS[:15])}, "data", "number of examples is 20, not 15"),
    "last batch": ({"data": BATCHES}, {"data": BATCHES[:3] + FLIPPED[3:]}, "data", "data's target differs"),
    "loader": ({"data": Loader(BATCHES)}, {"data": Loader(FLIPPED)}, "data", "data's target differs"),
    "generator": (
        *({"data": lambda own=own: itertools.cycle(own), "steps": 8} for own in (BATCHES, FLIPPED)),
        *("data", "data's target differs"),
    ),
    "batch size": ({}, {"batch_size": 4}, "batch_size", "batch size is 5, not 4"),
    "key": ({}, {"key": jax.random.key(2)}, "key", "key is [0, 1], not [0, 2]"),
    "shuffle": ({}, {"shuffle": False}, "shuffle", "shuffle is True, not False"),
    "clipping": ({}, {"clip_examples": 0.1}, "clip_examples", "clip examples is None, not 0.1"),
    "microbatches": ({}, {"microbatch_size": 2}, "microbatch_size", "None, not 2"),
    "dtype": ({}, {"compute_dtype": "bfloat16"}, "compute_dtype", "None, not bfloat16"),
    "average": ({"average": 0.9}, {"average": 0.5}, "average", "average is 0.9, not 0.5"),
    "averaging function": (
        *({"average": lambda _, w, c=c: jax.tree.map(lambda a: c * a, w)} for c in (3.0, 5.0)),
        *("average", "average computes with 3, not 5"),
    ),
    "validation": (WATCH, WATCH | {"validation": (-X, LABELS)}, "validation", "validation data's x differs"),
    "score": (
        WATCH | {"keep_best": True},
        WATCH | {"keep_best": lambda entry: entry.metrics["accuracy"]},
        *("keep_best", "best score is"),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_another_experiment_is_refused_unless_its_change_is_allowed(tmp_path, change):
    old, new, name, cause = CHANGES[change]
    first = train(checkpoints=tmp_path, **old | {"steps": 4})
    assert_same_run(train(checkpoints=tmp_path, **old | {"steps": 4}), first)
    for epochs in 1, 2:
        assert assert_refused(tmp_path, cause, epochs=epochs, **new).endswith(f"allow_changes={[name]}")
    assert_refused(tmp_path, cause, allow_changes="resume", **new)
    run = train(checkpoints=tmp_path, epochs=2, allow_changes=name, **new)
    assert run.history[0] == first.history[0] and run.steps > 4
    assert_same_run(run, train(resume=first, epochs=2, **new))
    assert_same_run(train(checkpoints=tmp_path, epochs=2, **new), run)  # The folder is now the new one's.


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"net": (net := NET[0] >> NET[1] >> fn.dense(3)), "weights": net.init(KEY, X)}, "2/bias has shape"),
        ({"optimizer": optax.adam(0.1)}, "optimizer_state/0/mu/0/kernel is missing"),
        ({"weights": NET.init(KEY, X.astype(jnp.bfloat16))}, "is float32, not bfloat16"),
    ],
)
def test_arrays_that_do_not_fit_are_always_refused(tmp_path, options, cause):
    train(checkpoints=tmp_path)
    assert_refused(tmp_path, cause, allow_changes=["net", "weights", "optimizer"], **options)


def test_only_an_argument_s_name_allows_a_change():
    for wrong in "learning_rate", True, [3]:
        with pytest.raises(ValueError, match="allow_changes takes names from net, weights"):
            train(allow_changes=wrong)


@pytest.mark.slow
def test_a_call_that_is_made_anew_and_computes_the_same_carries_on(tmp_path):
    def talking(x):
        jax.debug.callback(lambda total: None, 7 * x.sum())
        return 3 * x

    train(network(fn.lift(lambda x: 3 * x)), checkpoints=tmp_path)
    again = dict(net=network(fn.lift(talking)), loss=fn.softmax_cross_entropy(), optimizer=optax.sgd(0.1))
    shapes = jax.eval_shape(NET.init, KEY, X)
    assert_same_run(train(**again, weights=shapes, epochs=2, checkpoints=tmp_path), train(**again, epochs=2))
    assert_refused(tmp_path, "weight 0/kernel differs", **again, weights=NET.init(jax.random.key(5), X))


def test_a_loader_that_augments_at_random_carries_on(tmp_path):
    rng = np.random.default_rng(0)
    train(data=Loader(BATCHES, rng), checkpoints=tmp_path)
    assert train(data=Loader(BATCHES, rng), epochs=2, checkpoints=tmp_path).steps == 8
    assert_refused(tmp_path, "0.1, not 0.5", data=Loader(BATCHES, rng), optimizer=optax.sgd(0.5))


def test_a_loader_that_shuffles_is_known_by_its_examples(tmp_path):
    rng = np.random.default_rng(0)

    class Shuffling:
        def __init__(self, labels):
            self.labels = labels

        def __iter__(self):
            return ((X[rows], self.labels[rows]) for rows in rng.permutation(20).reshape(4, 5))

    train(data=Shuffling(LABELS), checkpoints=tmp_path)
    assert_refused(tmp_path, "data's x differs", data=Shuffling(1 - LABELS), epochs=2)
    assert train(data=Shuffling(LABELS), epochs=2, checkpoints=tmp_path).steps == 8


def test_a_run_to_resume_must_be_the_folder_s_own(tmp_path):
    first, other = train(), train(optimizer=optax.sgd(0.5))
    later = train(epochs=2, checkpoints=tmp_path)
    assert_refused(tmp_path, "not that of the run given as resume", epochs=3, resume=other)
    assert_same_run(
        train(weights=later.weights, epochs=3, resume=first, checkpoints=tmp_path), train(epochs=3)
    )


def test_a_run_that_began_from_another_needs_that_one_again(tmp_path):
    first = train(optimizer=optax.sgd(0.5))
    run, pruned = (
        train(epochs=2, resume=first, checkpoints=tmp_path),
        dataclasses.replace(first, weights=WEIGHTS),
    )
    assert_refused(tmp_path, "starting step is 4, not 0", epochs=3)
    assert_refused(tmp_path, "resumed run's weights/0/bias differs", epochs=3, resume=pruned)
    assert_same_run(train(epochs=2, resume=first, checkpoints=tmp_path), run)
    edited = dataclasses.replace(run, weights=WEIGHTS)
    assert_same_run(train(epochs=3, resume=edited, checkpoints=tmp_path), train(epochs=3, resume=edited))


def test_a_run_goes_on_without_the_callback_that_stopped_it(tmp_path):
    assert train(epochs=3, callback=lambda run: True, checkpoints=tmp_path).steps == 4
    assert_same_run(train(epochs=3, checkpoints=tmp_path), train(epochs=3))


@pytest.mark.slow
def test_a_checkpoint_s_run_computes_what_its_record_says(tmp_path):
    rates = [0.1]
    optimizer = optax.sgd(lambda step: rates[-1])
    train(optimizer=optimizer, checkpoints=tmp_path / "old")
    rates.append(0.5)
    assert_refused(tmp_path / "old", "0.1, not 0.5", optimizer=optimizer)
    run = train(optimizer=optimizer, checkpoints=tmp_path / "new")
    assert_same(run.weights, train(optimizer=optax.sgd(0.5)).weights)


@pytest.mark.parametrize("what", ["funnet", "platform", "devices"])
def test_other_surroundings_excuse_rounding_and_no_more(tmp_path, monkeypatch, what):
    small = jax.tree.map(lambda weight: 1e-6 * weight, WEIGHTS)
    train(weights=small, data=(PRICES, LABELS), optimizer=optax.sgd(1e-12), checkpoints=tmp_path)
    upgrade(monkeypatch, what)
    same = dict(
        weights=jax.tree.map(lambda weight: weight * (1 + 3e-7), small),
        data=(np.nextafter(PRICES, np.float32(np.inf)), LABELS),
        optimizer=optax.sgd(1e-12),
    )
    for other, cause in (
        ({"optimizer": optax.sgd(2e-12)}, "1e-12, not 2e-12"),
        ({"net": network(fn.leaky_relu(0.2))}, "0.1, not 0.2"),
        ({"weights": WEIGHTS}, "weight 0/kernel differs"),
        ({"data": (nudged(PRICES, 1), LABELS)}, "data's x differs"),
    ):
        assert_refused(tmp_path, cause, **same | other)
    assert train(**same, epochs=2, checkpoints=tmp_path).steps == 8


def test_a_rate_that_equals_another_of_the_optimiser_s_numbers_counts_after_an_upgrade(tmp_path, monkeypatch):
    train(optimizer=optax.adam(0.001), checkpoints=tmp_path)
    upgrade(monkeypatch, "platform")
    assert_refused(tmp_path, "0.001, not 0.1", optimizer=optax.adam(0.1))


def test_another_funnet_may_compute_otherwise_and_draw_other_first_weights(tmp_path, monkeypatch):
    def halving(init, f):
        return network(fn.lift(f)).replace(init=init)

    first = train(halving(NET.init, lambda x: x / 2), checkpoints=tmp_path)
    upgrade(monkeypatch, "funnet")
    net = halving(lambda key, x: NET.init(jax.random.split(key)[1], x), lambda x: x * 0.5)
    optimizer = optax.chain(optax.sgd(0.1), optax.scale(1.0))
    run = train(net, net.init(KEY, X), optimizer=optimizer, epochs=2, checkpoints=tmp_path)
    assert_same_run(run, train(net, epochs=2, resume=first, optimizer=optimizer))


def test_an_injected_rate_is_the_new_optimiser_s_or_else_the_state_s():
    # A product with a power of two is exact, whether or not the compiler knows the rate.
    old, new = (optax.inject_hyperparams(optax.sgd)(rate) for rate in (0.125, 0.25))
    expected = train(epochs=2, resume=train(optimizer=optax.sgd(0.125)), optimizer=optax.sgd(0.25)).weights
    first = train(optimizer=old)
    assert_same(train(epochs=2, resume=first, optimizer=new).weights, expected)
    assert first.optimizer_state.hyperparams["learning_rate"] == 0.125
    first.optimizer_state.hyperparams["learning_rate"] = 0.25
    assert_same(train(epochs=2, resume=first, optimizer=old).weights, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in (FIXTURES / "checkpoints").iterdir()))
def test_a_release_s_checkpoint_carries_on_to_that_release_s_result(tmp_path, name):
    shutil.copytree(FIXTURES / "checkpoints" / name, tmp_path, dirs_exist_ok=True)
    options = released_runs.RUNS[name.split("-")[1]][0] | {"checkpoints": tmp_path}
    like, path = released_runs.NET.init(KEY, X), tmp_path / "unbroken.safetensors"
    weights, steps = fn.load(path, {"first": like, "last": like}), []
    with pytest.raises(ValueError, match="different run: its network is"):
        net = fn.rewrite(released_runs.NET, lambda path, layer: fn.tanh() if path == "2" else layer)
        released_runs.train(weights["first"], net=net, **options)
    if "data" not in options:
        with pytest.raises(ValueError, match="different run: its data had other values"):
            released_runs.train(weights["first"], (X, released_runs.LABELS), **options)
    if "stopped" in name:
        assert released_runs.train(weights["first"], epochs=2, callback=print, **options).steps == 4
    run = released_runs.train(weights["first"], log=lambda step, _: steps.append(step), **options)
    assert min(steps) > 4 and run.steps == 12
    assert_same(run.weights, weights["last"], 1e-4)
    assert [entry.loss for entry in run.history] == pytest.approx(fn.load_metadata(path)["losses"], rel=1e-4)
    assert_identical(released_runs.train(weights["first"], **options).weights, run.weights)


def test_checkpoint_format_1_always_opens(tmp_path):
    """The file is from the second epoch of this run, after its first step. NumPy does the same run."""
    shutil.copytree(FIXTURES / "checkpoint-1", tmp_path, dirs_exist_ok=True)
    x, t = np.array([[1], [2], [3]], np.float32), np.array([[2], [4], [6]], np.float32)
    recipe = dict(
        loss=fn.sum_of_squares(), optimizer=optax.sgd(0.1, momentum=0.5), batch_size=2, shuffle=False
    )
    weights = {"kernel": jnp.full((1, 1), 99.0)}  # The checkpoint's take the place of these.
    run = fn.train(
        fn.dense(1, bias=False), weights, (x, t), **recipe, epochs=3, key=KEY, checkpoints=tmp_path
    )
    w, trace, losses = 0.0, 0.0, [0.0] * 3
    for epoch, rows in itertools.product(range(3), (slice(2), slice(2, 3))):
        error = w * x[rows] - t[rows]
        trace, losses[epoch] = 0.5 * trace + (error * x[rows]).mean(), losses[epoch] + (error**2).sum() / 6
        w -= 0.1 * trace
    assert run.weights["kernel"].item() == pytest.approx(w, rel=1e-5)
    assert [epoch.loss for epoch in run.history] == pytest.approx(losses, rel=1e-5)


def test_only_funnet_s_own_source_counts_as_an_upgrade(tmp_path, monkeypatch):
    """An upgrade weakens the comparison, so a package beside funnet must not pass for one."""
    (tmp_path / "funnet" / "trainer").mkdir(parents=True)
    monkeypatch.setattr(experiment, "__file__", str(tmp_path / "funnet" / "trainer" / "experiment.py"))

    def checksum_with(name):
        (tmp_path / name).write_text("x = 1")
        return experiment._checksum_of_the_source.__wrapped__()

    assert checksum_with("funnet/a.py") == checksum_with("other.py") != checksum_with("funnet/b.py")
