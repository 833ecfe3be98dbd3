"""Every optimiser of optax gives in `train` what it gives in a plain loop, or is refused with the reason.

Each is tried alone. Those that need more than gradients or are refused, and a fifth of the rest, are also
tried in one wrapper. With FUNNET_EVERY_WRAPPER=1, each is tried in every wrapper.
"""

import inspect
import itertools
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import funnet as fn
from support import KEY, assert_identical, assert_same

_RNG = np.random.default_rng(0)
X, LABELS = _RNG.normal(size=(24, 4)), _RNG.integers(0, 3, 24)
NET, LOSS = fn.dense(5) >> fn.tanh() >> fn.dense(3), fn.softmax_cross_entropy()
BATCHES = [(X[at : at + 4], LABELS[at : at + 4]) for at in range(0, 24, 4)]


def kernels(weights):
    return jax.tree.map(lambda weight: weight.ndim == 2, weights)


def kinds(weights):
    return jax.tree.map(lambda weight: "kernel" if weight.ndim == 2 else "bias", weights)


def matrices(weights):
    return jax.tree.map(lambda weight: contrib.MuonDimensionNumbers(), weights)


# A value for each argument that some constructor needs, by its name.
ARGUMENTS = {
    **dict.fromkeys(["inner", "base_optimizer", "optimizer", "fast_optimizer", "tx"], optax.adam(0.05)),
    **dict.fromkeys(["clipping", "max_delta", "threshold", "max_norm", "l2_norm_clip", "eta"], 0.1),
    **dict.fromkeys(["gamma", "decay", "noise_multiplier", "slow_step_size"], 0.5),
    **dict.fromkeys(["max_consecutive_errors", "max_backtracking_steps", "max_linesearch_steps"], 5),
    **dict.fromkeys(["mask", "freeze_mask"], kernels(NET.init(KEY, X))),
    "learning_rate": 0.05,
    "step_size": -0.05,
    "sync_period": 2,
    **dict.fromkeys(["key", "seed"], 1),
    "rank": 2,
    "adv_optimizer": optax.chain(contrib.normalize(), optax.sgd(0.01)),
    "should_transform_fn": lambda step: step % 2 == 0,
    "step_size_fn": optax.linear_schedule(-0.1, -0.01, 6),
    "transforms": {"kernel": optax.adam(0.05), "bias": optax.sgd(0.1)},
    "param_labels": kinds,
    "measure": lambda grads: grads,
    "measure_name": "norm",
    "f": lambda grads, weights: jax.tree.map(lambda grad: -0.1 * grad, grads),
}


def made(constructor):
    wanted = inspect.signature(constructor).parameters.values()
    names = [p.name for p in wanted if p.default is p.empty or p.name in ("key", "rank")]
    names += [p.name for p in wanted if p.name == "learning_rate" and p.default is None]
    with warnings.catch_warnings():  # In optax 0.2.8, dpsgd needs the seed that it calls deprecated.
        warnings.filterwarnings("ignore", '"seed" is deprecated')
        return constructor(**{name: ARGUMENTS[name] for name in names})


def constructors(module):
    """Whatever the module says returns an optimiser, so that a new one in optax is tested too."""
    for name, value in vars(module).items():
        is_public = inspect.isfunction(value) and not name.startswith("_")
        if is_public and "Transformation" in str(inspect.signature(value).return_annotation):
            yield name, lambda value=value: made(value)


OPTIMIZERS = {
    **dict(constructors(optax)),
    **dict(constructors(contrib)),
    "chain": lambda: optax.chain(optax.adam(0.05), contrib.reduce_on_plateau(patience=1)),
    "named_chain": lambda: optax.named_chain(("clip", optax.clip(0.1)), ("sgd", optax.sgd(0.1))),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0, 6)),
    "MultiSteps": lambda: optax.MultiSteps(optax.adam(0.05), 2),
    "scale_by_muon": lambda: optax.masked(contrib.scale_by_muon(weight_dimension_numbers=matrices), kernels),
    "opaque sam": lambda: contrib.sam(optax.sgd(0.1), ARGUMENTS["adv_optimizer"], opaque_mode=True),
}
del OPTIMIZERS["inject_stateful_hyperparams"]  # It is an old name of inject_hyperparams.

REFUSED = {
    "dpsgd": "clip_examples",
    "differentially_private_aggregate": "clip_examples",
    "lookahead": "a fast and a slow copy",
}
SEARCH = "value", "grad", "value_fn"
NEEDS = {
    **dict.fromkeys(["lbfgs", "scale_by_zoom_linesearch", "scale_by_backtracking_linesearch"], SEARCH),
    **dict.fromkeys(["polyak_sgd", "scale_by_polyak", "momo", "momo_adam"], ("value",)),
    **dict.fromkeys(["reduce_on_plateau", "chain"], ("value",)),
    "sophia": ("obj_fn",),
    "opaque sam": ("grad_fn",),
}
WRAPPERS = {
    "chain": lambda inner: optax.chain(optax.clip_by_global_norm(1), inner),
    "MultiSteps": lambda inner: optax.MultiSteps(inner, 2),
    "apply_if_finite": lambda inner: optax.apply_if_finite(inner, 3),
    "masked": lambda inner: optax.masked(inner, kernels),
    "partition": lambda inner: optax.partition({"kernel": inner, "bias": optax.sgd(0.1)}, kinds),
    "inject_hyperparams": lambda inner: optax.inject_hyperparams(
        lambda scale: optax.chain(inner, optax.scale(scale))
    )(0.5),
}
if os.environ.get("FUNNET_EVERY_WRAPPER"):
    WRAPPED = list(itertools.product(OPTIMIZERS, WRAPPERS))
else:
    WRAPPED = [
        (name, wrapper)
        for at, (name, wrapper) in enumerate(zip(OPTIMIZERS, itertools.cycle(WRAPPERS)))
        if name in NEEDS | REFUSED or at % 5 == 0
    ]


@pytest.fixture(autouse=True)
def optax_broadcasts():
    with jax.numpy_rank_promotion("allow"):
        yield


def formula(weights, x, labels):
    first, _, last = weights
    logits = jnp.tanh(x @ first["kernel"] + first["bias"]) @ last["kernel"] + last["bias"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


VALUE_AND_GRAD = jax.jit(jax.value_and_grad(formula))  # It is compiled once for all the optimisers.


def plain_loop(optimizer, weights, needs=()):
    """The loop of optax's manual, on the network's formula and JAX's own gradient."""

    @jax.jit
    def step(weights, state, value, grads, x, labels):
        def loss(weights):
            return formula(weights, x, labels)

        offered = dict(value=value, grad=grads, value_fn=loss, obj_fn=loss)
        offered["grad_fn"] = lambda weights, _: jax.grad(loss)(weights)
        updates, state = optimizer.update(grads, state, weights, **{name: offered[name] for name in needs})
        return optax.apply_updates(weights, updates), state

    state = optimizer.init(weights)
    for batch in BATCHES:
        weights, state = step(weights, state, *VALUE_AND_GRAD(weights, *batch), *batch)
    return weights


def train(optimizer, weights, net=NET, data=BATCHES, **options):
    return fn.train(net, weights, data, loss=LOSS, optimizer=optimizer, key=KEY, **{"epochs": 1} | options)


def test_the_list_has_all_of_optax():
    assert len(OPTIMIZERS) > 110 and {"adam", "muon", "sam", "scale_by_adam", "zero_nans"} < OPTIMIZERS.keys()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`optimistic_adam` is deprecated")
@pytest.mark.parametrize(("name", "wrapper"), [*((name, "alone") for name in OPTIMIZERS), *WRAPPED])
def test_train_gives_the_weights_of_a_plain_loop(float64, name, wrapper):
    optimizer = WRAPPERS.get(wrapper, lambda alone: alone)(OPTIMIZERS[name]())
    weights = NET.init(KEY, X)
    if name in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[name]):
            train(optimizer, weights)
        return
    try:
        expected = plain_loop(optimizer, weights, NEEDS.get(name, ()))
    except Exception:
        assert wrapper != "alone"  # optax itself cannot put these two together.
        with pytest.raises((TypeError, ValueError, AttributeError)):
            train(optimizer, weights)
        pytest.skip("a plain loop fails too")
    if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected)):
        assert_same(train(optimizer, weights).weights, expected, 1e-6)
    else:
        with pytest.raises(fn.Diverged):
            train(optimizer, weights)


@pytest.mark.slow
def test_sam_gives_the_weights_of_a_plain_loop_on_the_kernels():
    weights = NET.init(KEY, X)
    assert_same(train(OPTIMIZERS["sam"](), weights).weights, plain_loop(OPTIMIZERS["sam"](), weights), 1e-5)


def test_dpsgd_is_refused_where_a_kernel_s_rows_could_pass_for_examples():
    net = fn.dense(3, bias=False)
    own = optax.stateless(lambda grads, weights: jax.tree.map(lambda grad: -grad.mean(0), grads))
    for optimizer in OPTIMIZERS["dpsgd"](), own:
        with pytest.raises(ValueError, match=r"a gradient for each example.*clip_examples"):
            train(optimizer, net.init(KEY, X), net)


@pytest.mark.slow
def test_a_state_that_widens_its_dtypes_trains_and_resumes(tmp_path):
    net, optimizer = (
        fn.dense(5) >> fn.batch_norm() >> fn.dense(3),
        optax.inject_hyperparams(optax.adamw)(0.05),
    )
    data = [(x.astype(jnp.bfloat16), labels) for x, labels in BATCHES]
    weights = net.init(KEY, data[0][0])
    whole = train(optimizer, weights, net, data, epochs=8)
    assert whole.history[-1].loss < whole.history[0].loss and whole.weights[0]["kernel"].dtype == jnp.bfloat16
    first = train(optimizer, weights, net, data, checkpoints=tmp_path)
    for again in dict(resume=first), dict(checkpoints=tmp_path):
        assert_identical(train(optimizer, weights, net, data, epochs=8, **again).weights, whole.weights)


def test_a_state_that_starts_as_python_and_numpy_values():
    def update(grads, state, weights):
        velocity = jax.tree.map(lambda old, grad: 0.5 * old + grad, state["velocity"], grads)
        rate = state["rate"] * 0.9
        return jax.tree.map(lambda v: -rate * v, velocity), {"velocity": velocity, "rate": rate}

    weights = NET.init(KEY, X)
    for zero in lambda weight: 0, np.zeros_like:
        own = optax.GradientTransformation(
            lambda weights, zero=zero: {"velocity": jax.tree.map(zero, weights), "rate": 1}, update
        )
        assert_same(train(own, weights).weights, plain_loop(own, weights), 1e-5)


def test_what_train_cannot_serve_is_refused_with_the_reason():
    growing = optax.GradientTransformation(lambda w: (), lambda g, state, w: (g, (*state, g)))
    with pytest.raises(ValueError, match="state must keep its structure and shapes"):
        train(growing, NET.init(KEY, X))
    greedy = optax.GradientTransformationExtraArgs(lambda w: (), lambda g, s, w, *, hessian, **_: (g, s))
    with pytest.raises(TypeError, match=r"'hessian'; train can give the optimizer only grad, grad_fn"):
        train(greedy, NET.init(KEY, X))
