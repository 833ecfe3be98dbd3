"""Normalisation: `y = x̂ × scale + bias`, where `x̂ = (x − mean) / s` and `s = √(variance + epsilon)`.

The norms differ only in which values share a mean and a variance. Each x moves its own x̂, and every
other through the mean and through s. With `g = dy × scale`, and means over the same values:

    dx = (g − mean(g) − x̂ × mean(g × x̂)) / s        dscale = Σ dy × x̂        dbias = Σ dy

Statistics are at least float32, and leave padding out. The variance is the mean of (x − mean)², as
mean(x²) − mean² would cancel to nothing for values far from zero. With `scale=False` or `bias=False`, that
weight is absent, and counts as ones or as zeros.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funnet.core.arguments import real_number, require_flag, whole_number
from funnet.core.builtin import builtin
from funnet.core.errors import LayerError
from funnet.core.functions import Backward, Init
from funnet.core.gradients import zero_gradient
from funnet.core.layer import Layer
from funnet.core.mode import Mode, require_mode
from funnet.core.state import Kept, State, is_state
from funnet.core.types import Cache, Tree, Weights
from funnet.guards.guarded import Shapes, guarded
from funnet.guards.inputs import floats
from funnet.kernels.per_example import Each
from funnet.kernels.precision import wide
from funnet.kernels.products import summed_rows, weighted_mean
from funnet.padding import rules
from funnet.padding.masks import Mask, count_real, real_mean

_FEATURES = floats("batch", "...", "features")


class _NormCache(NamedTuple):
    """The input and its statistics, from which x̂ is computed again. `inverse` is 1 / s."""

    x: jax.Array
    mean: Any
    inverse: jax.Array
    mask: Mask = None
    share: Any = None
    """For a batch norm in training, 1 / n, or 0 if the running statistics stood in."""


@builtin
def layer_norm(epsilon: float = 1e-5, *, scale: bool = True, bias: bool = True) -> Layer:
    """Layer normalisation: give the features of each example, step or pixel a mean of 0 and a variance of 1.

    The result, x̂, is then scaled and shifted by the weights `scale` and `bias`, each `(features,)`. With
    means taken over the features:

        s = √(variance + epsilon)        x̂ = (x − mean(x)) / s        y = x̂ × scale + bias
        g = dy × scale                   dx = (g − mean(g) − x̂ × mean(g × x̂)) / s

    Args:
        epsilon: A small number that is added to the variance, to avoid dividing by zero.
        scale: Whether the layer has the weight `scale`.
        bias: Whether the layer has the weight `bias`.
    """
    epsilon, names = _epsilon(epsilon, "layer_norm"), _learnt("layer_norm", scale=scale, bias=bias)

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, Cache]:
        mean = jnp.mean(x, axis=-1, keepdims=True)
        inverse = jax.lax.rsqrt(jnp.mean((x - mean) ** 2, axis=-1, keepdims=True) + epsilon)
        return _scaled_and_shifted(weights, (x - mean) * inverse), _NormCache(x, mean, inverse)

    def backward(weights: Weights, cache: _NormCache, dy: jax.Array) -> tuple[jax.Array, Weights]:
        x_hat, scale = (cache.x - cache.mean) * cache.inverse, scale_of(weights, dy)
        g, mean_g, mean_g_x_hat = dy * scale, weighted_mean(dy, scale), weighted_mean(dy * x_hat, scale)
        dx = (g - mean_g - x_hat * mean_g_x_hat) * cache.inverse
        return dx, {"scale": summed_rows(dy * x_hat), "bias": summed_rows(dy)}

    bare = Layer(_init_of(names), forward, backward, name="layer_norm", products=products_of(backward))
    return guarded(bare, takes=_FEATURES, shapes=_per_channel(*names), precision="wide")


@builtin
def rms_norm(epsilon: float = 1e-5, *, scale: bool = True) -> Layer:
    """RMS normalisation: divide the features by their root mean square, and multiply by the weight `scale`.

    It is `layer_norm` without the subtracted mean or the bias, and its arguments mean the same:

        s = √(mean(x²) + epsilon)        x̂ = x / s        y = x̂ × scale
        g = dy × scale                   dx = (g − x̂ × mean(g × x̂)) / s
    """
    epsilon, names = _epsilon(epsilon, "rms_norm"), _learnt("rms_norm", scale=scale)

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, Cache]:
        inverse = jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + epsilon)
        return x * inverse * scale_of(weights, x), _NormCache(x, None, inverse)

    def backward(weights: Weights, cache: _NormCache, dy: jax.Array) -> tuple[jax.Array, Weights]:
        x_hat, scale = cache.x * cache.inverse, scale_of(weights, dy)
        dx = (dy * scale - x_hat * weighted_mean(dy * x_hat, scale)) * cache.inverse
        return dx, {"scale": summed_rows(dy * x_hat)}

    bare = Layer(_init_of(names), forward, backward, name="rms_norm", products=products_of(backward))
    return guarded(bare, takes=_FEATURES, shapes=_per_channel(*names), precision="wide")


@builtin
def group_norm(groups: int, epsilon: float = 1e-5, *, scale: bool = True, bias: bool = True) -> Layer:
    """Group normalisation: normalise each group of channels, over all the pixels or steps of one example.

    The channels are split into `groups` equal blocks. The weights `scale` and `bias` have an entry for each
    channel. The other arguments are those of `layer_norm`, and so is the backward within each block.
    """
    groups, epsilon = whole_number(groups, "group_norm's groups"), _epsilon(epsilon, "group_norm")
    names = _learnt("group_norm", scale=scale, bias=bias)

    def shapes(x: jax.Array) -> Shapes:
        if x.shape[-1] % groups:
            raise LayerError(f"groups ({groups}) must divide the channels of the input, of shape {x.shape}")
        return _per_channel(*names)(x)

    def in_blocks(x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)

    def block_mean(blocks: jax.Array, mask: Mask) -> jax.Array:
        return real_mean(blocks, (*range(1, blocks.ndim - 2), blocks.ndim - 1), mask)

    def forward(weights: Weights, x: jax.Array, mode: Mode, mask: Mask = None) -> tuple[jax.Array, Cache]:
        mean = block_mean(in_blocks(x), mask)
        inverse = jax.lax.rsqrt(block_mean((in_blocks(x) - mean) ** 2, mask) + epsilon)
        x_hat = ((in_blocks(x) - mean) * inverse).reshape(x.shape)
        return _scaled_and_shifted(weights, x_hat), _NormCache(x, mean, inverse, mask=mask)

    def backward(weights: Weights, cache: _NormCache, dy: jax.Array) -> tuple[jax.Array, Weights]:
        x_hat, g = (in_blocks(cache.x) - cache.mean) * cache.inverse, in_blocks(dy * scale_of(weights, dy))
        dx = (g - block_mean(g, cache.mask) - x_hat * block_mean(g * x_hat, cache.mask)) * cache.inverse
        grads = {"scale": summed_rows(dy * x_hat.reshape(dy.shape)), "bias": summed_rows(dy)}
        return dx.reshape(dy.shape), grads

    def x_hat_of(cache: _NormCache) -> jax.Array:
        return ((in_blocks(cache.x) - cache.mean) * cache.inverse).reshape(cache.x.shape)

    products = products_of(backward, x_hat_of)
    bare = Layer(_init_of(names), forward, backward, name="group_norm", products=products)
    return guarded(bare, takes=_FEATURES, shapes=shapes, padding=rules.with_mask, precision="wide")


@builtin
def batch_norm(
    momentum: float = 0.9, epsilon: float = 1e-5, *, scale: bool = True, bias: bool = True
) -> Layer:
    """Batch normalisation: normalise each channel by its mean and variance over the whole batch.

    Training uses the batch's own statistics, and inference uses running averages of them. The weights are
    `scale` and `bias`, and the running `mean` and `var`, which are `State`. A batch that has at most one
    value for each channel, not counting padding, has no variance to measure. It is treated as at inference.

    In training, the backward is that of `layer_norm`, with the means taken over the batch. The weights'
    gradients already hold those sums. So with x̂ and s as in `layer_norm`, and n values for each channel:

        dx = scale × (dy − dbias / n − x̂ × dscale / n) / s

    At inference the statistics are constants, so `dx = scale × dy / s`.

    Args:
        momentum: How slowly the running statistics change. Each training pass moves them to
            `momentum × old value + (1 − momentum) × the batch's value`.
        epsilon: A small number that is added to the variance, to avoid dividing by zero.
        scale: Whether the layer has the weight `scale`.
        bias: Whether the layer has the weight `bias`.
    """
    momentum = real_number(momentum, "batch_norm's momentum", 0, 1)
    epsilon, names = _epsilon(epsilon, "batch_norm"), _learnt("batch_norm", scale=scale, bias=bias)

    def init(key: jax.Array, x: jax.Array) -> Weights:
        ones = jnp.ones(x.shape[-1], wide(jnp.result_type(x)))
        return dict(_init_of(names)(key, x)) | {"mean": State(jnp.zeros_like(ones)), "var": State(ones)}

    def forward(weights: Weights, x: jax.Array, mode: Mode, mask: Mask = None) -> tuple[jax.Array, Kept]:
        running = {name: weights[name] for name in ("mean", "var")}
        mean, var = (jax.lax.stop_gradient(state.value).astype(x.dtype) for state in running.values())
        share = None
        if mode.training:
            batch = range(x.ndim - 1)
            count = count_real(x.shape, batch, mask).squeeze()
            mean = jnp.where(count > 1, real_mean(x, batch, mask).ravel(), mean)
            var = jnp.where(count > 1, real_mean((x - mean) ** 2, batch, mask).ravel(), var)
            share = jnp.where(count > 1, 1 / jnp.maximum(count, 1).astype(x.dtype), 0)
            for name, new in ("mean", mean), ("var", var):
                old = running[name].value
                moved = jnp.where(count > 1, momentum * old + (1 - momentum) * new, old)
                running[name] = State(moved.astype(old.dtype))
        inverse = jax.lax.rsqrt(var + epsilon)
        y = _scaled_and_shifted(weights, (x - mean) * inverse)
        return y, Kept(running, _NormCache(x, mean, inverse, share=share))

    def backward(weights: Weights, kept: Kept, dy: jax.Array) -> tuple[jax.Array, Weights]:
        cache = kept.rest
        x_hat = (cache.x - cache.mean) * cache.inverse
        dscale, dbias = summed_rows(dy * x_hat), summed_rows(dy)
        if cache.share is not None:
            dy = dy - cache.share * (dbias + x_hat * dscale)
        dx = dy * (scale_of(weights, dy) * cache.inverse)
        return dx, {"scale": dscale, "bias": dbias} | zero_gradient(kept.next)

    bare = Layer(init, forward, backward, name="batch_norm")
    shapes = _per_channel(*names, "mean", "var")
    return guarded(
        bare, takes=_FEATURES, shapes=shapes, padding=rules.with_mask, precision="wide", needs=_state
    )


def _x_hat(cache: _NormCache) -> jax.Array:
    return (cache.x if cache.mean is None else cache.x - cache.mean) * cache.inverse


def products_of(backward: Backward, x_hat_of: Callable[[Any], jax.Array] = _x_hat) -> Backward:
    """A norm's `backward`, with the sums over the examples left undone."""

    def products(weights: Weights, cache: Cache, dy: jax.Array) -> tuple[jax.Array, Tree]:
        each = {"scale": Each.summing(dy * x_hat_of(cache)), "bias": Each.summing(dy)}
        return backward(weights, cache, dy)[0], each

    return products


def scale_of(weights: Weights, x: jax.Array) -> jax.Array:
    """A norm's scale, or ones if it has none."""
    return weights["scale"] if "scale" in weights else jnp.ones(x.shape[-1], x.dtype)


def _scaled_and_shifted(weights: Weights, x_hat: jax.Array) -> jax.Array:
    return x_hat * scale_of(weights, x_hat) + dict(weights).get("bias", 0)


def _learnt(layer: str, **flags: bool) -> list[str]:
    """The names of the weights that the layer has."""
    for name, flag in flags.items():
        require_flag(flag, f"{layer}'s {name}")
    return [name for name, flag in flags.items() if flag]


def _init_of(names: list[str]) -> Init:
    def init(key: jax.Array, x: jax.Array) -> Weights:
        ones = jnp.ones(x.shape[-1], jnp.result_type(x))
        return {name: ones if name == "scale" else jnp.zeros_like(ones) for name in names} or ()

    return init


def _per_channel(*names: str) -> Callable[[jax.Array], Shapes]:
    return lambda x: dict.fromkeys(names, x.shape[-1:])


def _state(weights: Weights, mode: Mode) -> None:
    require_mode(mode)
    if not (is_state(weights["mean"]) and is_state(weights["var"])):
        raise LayerError("mean and var must each be wrapped in fn.State, so that no optimiser trains them")


def _epsilon(epsilon: float, name: str) -> float:
    if real_number(epsilon, f"{name}'s epsilon") <= 0 or epsilon >= 1:
        raise ValueError(f"{name}'s epsilon must be between 0 and 1, not {epsilon!r}; the width is inferred")
    return float(epsilon)
