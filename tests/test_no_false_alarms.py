"""`check` passes random correct networks. `FUNNET_NETWORKS=500` tries that many."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from networks import Networks
from support import KEY, centre, fan, held, skip, stack

NETWORKS = int(os.environ.get("FUNNET_NETWORKS", "10"))
SAME_SHAPE = [
    fn.relu(),
    fn.relu(),
    fn.tanh(),
    fn.sigmoid(),
    fn.softmax(),
    fn.dropout(0.4),
    centre(),
    fn.lift(jax.nn.gelu),
    fn.activation(lambda x: jnp.maximum(x, 0), lambda x: x > 0, name="half_at_zero_by_autodiff"),
    fn.activation(jnp.abs, jnp.sign, name="abs"),
]
LOSSES = [fn.softmax_cross_entropy(), fn.sigmoid_cross_entropy(), fn.sum_of_squares()]


def random_network(seed):
    rng = np.random.default_rng(seed)

    def some(least, most):
        return int(rng.integers(least, most + 1))

    def one_of(*options):
        return options[some(0, len(options) - 1)]

    def keeping(shape):
        mixers = [fn.dense(shape[-1])] + [fn.conv2d(shape[-1], 3, padding="same")] * (len(shape) == 4)
        return fn.connect(one_of(*mixers), one_of(*SAME_SHAPE))

    def part(shape, depth):
        makers = [lambda: one_of(*SAME_SHAPE)] * 3 + [
            lambda: fn.dense(some(1, 5), rng.random() < 0.7),
            fn.flatten,
        ]
        if len(shape) == 4:
            window, stride = [some(1, min(n, 3)) for n in shape[1:3]], [some(1, 2), some(1, 2)]
            padding, groups = one_of("valid", "same"), one_of(1, shape[-1])
            makers += 2 * [
                lambda: fn.conv2d(groups * some(1, 2), window, stride, padding, groups=groups),
                lambda: fn.max_pool2d(window, one_of(None, stride), padding),
            ]
        if depth:
            makers += [
                lambda: one_of(skip, lambda layer: stack(layer, 2))(keeping(shape)),
                lambda: fan(a=keeping(shape), b=one_of(*SAME_SHAPE)),
                lambda: one_of(held, fn.connect)(chain(shape, depth - 1)[0]),
            ]
        return one_of(*makers)()

    def chain(shape, depth):
        layers = []
        for _ in range(some(2, 4)):
            layers.append(part(shape, depth))
            like = jax.ShapeDtypeStruct(shape, jnp.float32)
            shape = jax.eval_shape(layers[-1], jax.eval_shape(layers[-1].init, KEY, like), like).shape
        return fn.connect(*layers), shape

    shape = some(1, 4), some(4, 8), some(4, 8), some(1, 3)
    net, output = chain(shape, depth=2)
    if rng.random() < 0.3 and output[-1] > 1:
        labels = rng.integers(0, output[-1], output[:-1]).astype(np.int32)
        net = fn.connect(net, fn.lift(lambda y: (y, jnp.asarray(labels))), one_of(*LOSSES))
    ties, normal = rng.integers(-1, 2, shape), rng.normal(size=shape)
    x = one_of(ties, ties, normal, normal * (rng.random(shape) < 0.2), 30 * normal, 0 * ties)
    return net, x.astype(one_of(np.float32, jnp.bfloat16))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(NETWORKS))
def test_a_correct_network_passes(seed):
    report = fn.check(*random_network(seed), key=jax.random.key(seed))
    report.assert_ok()
    assert {note.kind for note in report.notes} <= {"kink"}


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("seed", range(NETWORKS // 2))
def test_a_correct_architecture_passes(seed):
    made = Networks(seed, separable=seed % 2)
    net, _ = made.chain(shape := (2, 4, 4), 1)
    x = made.one_of(made.rng.integers(-1, 2, shape), made.rng.normal(size=shape))
    x = x.astype(made.one_of(np.float32, jnp.bfloat16))
    report = fn.check(net, fn.Padded(x, made.rng.random(shape[:2]) < 0.7) if made.separable else x)
    report.assert_ok()
    assert {note.kind for note in report.notes} <= {"kink"}
