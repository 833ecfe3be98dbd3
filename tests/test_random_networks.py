"""Randomly composed networks against `jax.vjp` of their plain definitions."""

import math

import jax
import jax.numpy as jnp
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import funnet as fn
import oracles
from cases import normal, tied
from support import MODES, arguments, assert_same, by_autodiff

SIMPLE = [
    (fn.relu(), oracles.relu),
    (fn.sigmoid(), oracles.sigmoid),
    (fn.tanh(), oracles.of(jnp.tanh)),
    (fn.softmax(), oracles.of(jax.nn.softmax)),
    (fn.identity(), oracles.of(lambda x: x)),
    (fn.activation(jnp.sin, jnp.cos), oracles.of(jnp.sin)),
    (fn.dropout(0.25), oracles.dropout(0.25)),
]


def some(least, most):
    return st.integers(least, most)


@st.composite
def convolutions(draw, shape):
    groups = draw(st.sampled_from([g for g in (1, 2, 3) if shape[-1] % g == 0]))
    window = tuple(draw(some(1, min(n, 3))) for n in shape[1:3])
    dilation = tuple(
        draw(some(1, 2 if 2 * k - 1 <= n else 1)) for k, n in zip(window, shape[1:3], strict=True)
    )
    side = st.tuples(some(0, 3), some(0, 3))
    padding = draw(st.sampled_from(["valid", "same"]) | some(0, 2) | st.tuples(side, side))
    stride = draw(st.tuples(some(1, 3), some(1, 3)))
    args = groups * draw(some(1, 3)), window, stride, padding, dilation, groups, draw(st.booleans())
    return fn.conv2d(*args), oracles.conv2d(*args)


@st.composite
def pools(draw, shape):
    window = tuple(draw(some(1, min(n, 3))) for n in shape[1:3])
    sides = st.tuples(*(st.tuples(some(0, k - 1), some(0, k - 1)) for k in window))
    args = (
        window,
        draw(st.none() | st.tuples(some(1, 3), some(1, 3))),
        draw(st.sampled_from(["valid", "same"]) | sides),
    )
    return fn.max_pool2d(*args), oracles.max_pool2d(*args)


@st.composite
def chains(draw, shape, depth):
    """A chain that takes this shape, and its definition."""
    layers, plains = [], []
    for _ in range(draw(some(2, 4))):
        column = (math.prod(shape[1:-1]), shape[-1], 1)
        choices = [
            st.sampled_from(SIMPLE),
            st.tuples(st.builds(fn.dense, some(1, 6), st.booleans()), st.just(oracles.dense)),
            st.sampled_from(
                [
                    (fn.flatten(), oracles.flatten),
                    (fn.reshape(column), oracles.of(lambda x, column=column: x.reshape(-1, *column))),
                ]
            ),
        ]
        choices += [convolutions(shape), pools(shape)] if len(shape) == 4 else []
        choices += [chains(shape, depth - 1)] if depth else []
        layer, plain = draw(draw(st.sampled_from(choices[::-1])))
        x = jax.ShapeDtypeStruct(shape, jnp.float64)
        shape = jax.eval_shape(layer, jax.eval_shape(layer.init, jax.random.key(0), x), x).shape
        layers.append(layer)
        plains.append(plain)
    if draw(st.booleans()):
        return fn.connect(*layers), oracles.chain(dict(enumerate(plains)))
    names = draw(st.permutations("abcd"))[: len(layers)]
    return fn.connect(**dict(zip(names, layers, strict=True))), oracles.chain(
        dict(zip(names, plains, strict=True))
    )


@pytest.mark.slow
@seed(2019)
@settings(max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_backward_is_the_vjp(data):
    with jax.enable_x64(True):
        shape = data.draw(st.tuples(some(1, 3), some(4, 9), some(4, 9), some(1, 4)))
        net, plain = data.draw(chains(shape, depth=2))
        weights, x, dy = arguments(net, data.draw(st.sampled_from([normal, tied]))(*shape))
        mode = MODES[data.draw(st.sampled_from(["training", "inference"]))]
        y, cache = jax.jit(net.forward)(weights, x, mode)
        actual = y, *jax.jit(net.backward)(weights, cache, dy)
        assert_same(actual, jax.jit(by_autodiff(plain, mode))(weights, x, dy))
