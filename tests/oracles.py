"""Plain definitions, `(weights, x, mode) -> y`, for `jax.vjp` to differentiate. None uses funnet."""

import jax
import jax.numpy as jnp
from jax import lax


def pair(value):
    return tuple(value) if isinstance(value, tuple) else (value, value)


def pads(padding):
    return padding.upper() if isinstance(padding, str) else [pair(axis) for axis in pair(padding)]


def biased(y, weights):
    return y + jnp.broadcast_to(weights["bias"], y.shape) if "bias" in weights else y


def dense(weights, x, mode):
    return biased(jnp.tensordot(x, weights["kernel"], 1), weights)


def conv2d(features, window, stride=1, padding="valid", dilation=1, groups=1, bias=True):
    def plain(weights, x, mode):
        assert weights["kernel"].shape == (*pair(window), x.shape[-1] // groups, features)
        assert ("bias" in weights) == bias
        layout = ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(
            x, weights["kernel"], pair(stride), pads(padding), None, pair(dilation), layout, groups
        )
        return biased(y, weights)

    return plain


def max_pool2d(window, stride=None, padding="valid"):
    spatial = pads(padding)
    padding = spatial if isinstance(spatial, str) else [(0, 0), *spatial, (0, 0)]
    size, strides = (1, *pair(window), 1), (1, *pair(stride or window), 1)
    return lambda weights, x, mode: lax.reduce_window(x, -jnp.inf, lax.max, size, strides, padding)


def dropout(rate):
    def plain(weights, x, mode):
        if not mode.training:
            return x
        return x * jax.random.bernoulli(mode.key, jnp.float32(1 - rate), x.shape) / (1 - rate)

    return plain


def of(function):
    return lambda weights, x, mode: function(x)


relu = of(lambda x: jnp.where(x > 0, x, 0))
sigmoid = of(lambda x: 1 / (1 + jnp.exp(-x)))
tanh = of(lambda x: jnp.sinh(x) / jnp.cosh(x))
softmax = of(lambda x: jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True))
flatten = of(lambda x: jax.vmap(jnp.ravel)(x))


def loss(terms):
    def plain(weights, x, mode):
        y, t = x
        t = t.reshape(y.shape).astype(y.dtype) if t.size == y.size else jnp.eye(y.shape[-1], dtype=y.dtype)[t]
        return jax.vmap(jnp.sum)(terms(y, t))

    return plain


softmax_cross_entropy = loss(lambda z, t: -t * jnp.log(softmax((), z, None)))
sigmoid_cross_entropy = loss(lambda z, t: t * jnp.log(1 + jnp.exp(-z)) + (1 - t) * jnp.log(1 + jnp.exp(z)))
categorical_cross_entropy = loss(lambda p, t: -t * jnp.log(p))
sum_of_squares = loss(lambda y, t: 0.5 * jnp.square(y - t))


def chain(plains):
    """`plains` maps each part's key to its definition, in the order they run."""

    def plain(weights, x, mode):
        keys = [None] * len(plains) if mode.key is None else jax.random.split(mode.key, len(plains))
        for (at, part), key in zip(plains.items(), keys, strict=True):
            x = part(weights[at], x, type(mode)(mode.training, key))
        return x

    return plain
