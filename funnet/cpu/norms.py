"""Norms on the kernels of `native/batch_norm.cc` and `native/layer_norm.cc`. `inverse` is 1 / deviation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from funnet.core.gradients import zero_gradient
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.state import Kept, State, Static
from funnet.core.types import Cache, Weights
from funnet.cpu.kernel import kernel
from funnet.cpu.shapes import as_rows, bias_of
from funnet.layers.norms import products_of, scale_of
from funnet.padding.masks import Mask

Arrays = tuple[jax.Array, ...]


class Channels(NamedTuple):
    """A batch norm's statistics and weights."""

    mean: jax.Array
    inverse: jax.Array
    scale: jax.Array
    bias: jax.Array


@kernel
def moments(x: jax.Array) -> Arrays:
    return x.mean(axis=0), ((x - x.mean(axis=0, keepdims=True)) ** 2).mean(axis=0)


@kernel
def batch_norm(x: jax.Array, channels: Channels, *, relu: bool) -> jax.Array:
    mean, inverse, scale, bias = (each[None] for each in channels)
    y = (x - mean) * inverse * scale + bias
    return jax.nn.relu(y) if relu else y


@kernel
def batch_norm_gradients(
    x: jax.Array, channels: Channels, scale: jax.Array, dy: jax.Array, *, relu: bool, measured: bool
) -> Arrays:
    """The gradients of `x`, the scale and the bias. `measured` says that the statistics are those of `x`."""
    mean, inverse, forward_scale, bias = (each[None] for each in channels)
    x_hat = (x - mean) * inverse
    dy = jnp.where(x_hat * forward_scale + bias > 0, dy, 0) if relu else dy
    dscale, dbias = (dy * x_hat).sum(axis=0), dy.sum(axis=0)
    dy = dy - (dbias[None] + x_hat * dscale[None]) / len(x) if measured else dy
    return dy * scale[None] * inverse, dscale, dbias


@kernel
def layer_norm(
    x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: jax.Array, *, centered: bool
) -> Arrays:
    """The output, and each row's mean and inverse."""
    mean = x.mean(axis=1) if centered else jnp.zeros(len(x), x.dtype)
    inverse = jax.lax.rsqrt(((x - mean[:, None]) ** 2).mean(axis=1) + epsilon)
    return (x - mean[:, None]) * inverse[:, None] * scale[None] + bias[None], mean, inverse


@kernel
def layer_norm_gradients(
    x: jax.Array, mean: jax.Array, inverse: jax.Array, scale: jax.Array, dy: jax.Array, *, centered: bool
) -> Arrays:
    x_hat, g = (x - mean[:, None]) * inverse[:, None], dy * scale[None]
    mean_g = g.mean(axis=1, keepdims=True) if centered else 0
    dx = (g - mean_g - x_hat * (g * x_hat).mean(axis=1, keepdims=True)) * inverse[:, None]
    return dx, (dy * x_hat).sum(axis=0), dy.sum(axis=0)


class BatchCache(NamedTuple):
    """What a batch norm keeps, which is enough to compute its output again."""

    x: jax.Array
    channels: Channels
    relu: Static[bool]
    measured: Static[bool]

    def output(self) -> jax.Array:
        return batch_norm(as_rows(self.x), self.channels, relu=self.relu.value).reshape(self.x.shape)


def batch_formula(bare: Layer, relu: bool = False) -> Layer:
    """`batch_norm`, and ReLU after it. Statistics that must leave out padding stay on XLA."""
    momentum, epsilon = float(bare.settings["momentum"]), float(bare.settings["epsilon"])

    def forward(weights: Weights, x: jax.Array, mode: Mode, mask: Mask = None) -> tuple[jax.Array, Kept]:
        if mask is not None:
            return bare.forward(weights, x, mode, mask=mask)  # type: ignore[call-arg]
        running = {name: weights[name] for name in ("mean", "var")}
        mean, var = (jax.lax.stop_gradient(state.value) for state in running.values())
        if measured := mode.training and len(as_rows(x)) > 1:
            mean, var = moments(as_rows(x))
            for name, new in ("mean", mean), ("var", var):
                running[name] = State(momentum * running[name].value + (1 - momentum) * new)
        channels = Channels(
            mean, jax.lax.rsqrt(var + epsilon), scale_of(weights, x), bias_of(weights, len(var))
        )
        cache = BatchCache(x, channels, Static(relu), Static(measured))
        return cache.output(), Kept(running, cache)

    def backward(weights: Weights, kept: Kept, dy: jax.Array) -> tuple[jax.Array, Weights]:
        if not isinstance(cache := kept.rest, BatchCache):
            return bare.backward(weights, kept, dy)
        arrays = as_rows(cache.x), cache.channels, scale_of(weights, dy), as_rows(dy)
        dx, dscale, dbias = batch_norm_gradients(*arrays, relu=relu, measured=cache.measured.value)
        return dx.reshape(dy.shape), {"scale": dscale, "bias": dbias} | zero_gradient(kept.next)

    return bare.replace(forward=forward, backward=backward)


class _LayerCache(NamedTuple):
    x: jax.Array
    mean: jax.Array
    inverse: jax.Array


def layer_formula(bare: Layer) -> Layer:
    """`layer_norm` or `rms_norm`."""
    centered, epsilon = bare.name == "layer_norm", float(bare.settings["epsilon"])

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, Cache]:
        own = scale_of(weights, x), bias_of(weights, x.shape[-1]), jnp.float32(epsilon)
        y, mean, inverse = layer_norm(as_rows(x), *own, centered=centered)
        return y.reshape(x.shape), _LayerCache(x, mean, inverse)

    def backward(weights: Weights, cache: _LayerCache, dy: jax.Array) -> tuple[jax.Array, Weights]:
        dx, dscale, dbias = layer_norm_gradients(
            as_rows(cache.x), cache.mean, cache.inverse, scale_of(weights, dy), as_rows(dy), centered=centered
        )
        return dx.reshape(dy.shape), {"scale": dscale, "bias": dbias}

    def x_hat_of(cache: _LayerCache) -> jax.Array:
        return ((as_rows(cache.x) - cache.mean[:, None]) * cache.inverse[:, None]).reshape(cache.x.shape)

    return bare.replace(forward=forward, backward=backward, products=products_of(backward, x_hat_of))
