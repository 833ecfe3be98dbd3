"""Batch normalisation, the one norm whose statistics span the examples. `norms.py` has the others."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from funnet.core import Layer, LayerError, Mode, Weights, builtin
from funnet.core.mode import require_mode
from funnet.core.state import Kept, State, is_state
from funnet.layers.norms import checked_epsilon, init_of, learnt, per_channel, scale_and_bias
from funnet.ops.dense import summed_rows
from funnet.ops.native import as_rows, kernel
from funnet.utils.arguments import real_number
from funnet.utils.gradients import wide, zero_gradient
from funnet.utils.padded import Mask, count_real, real_mean
from funnet.validation.guarded import guarded
from funnet.validation.inputs import floats
from funnet.validation.padding import with_mask


class Channels(NamedTuple):
    """The statistics and the weights that a call used. `inverse` is 1 / s."""

    mean: Array
    inverse: Array
    scale: Array
    bias: Array


class BatchCache(NamedTuple):
    """In training, `share` is 1 / n, or 0 if the running statistics stood in. At inference it is `None`."""

    x: Array
    channels: Channels
    share: Array | None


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
    epsilon, names = checked_epsilon(epsilon, "batch_norm"), learnt("batch_norm", scale=scale, bias=bias)
    return guarded(
        bare_batch_norm(momentum, epsilon, names, relu=False),
        takes=floats("batch", "...", "features"),
        shapes=per_channel(*names, "mean", "var"),
        padding=with_mask,
        precision="wide",
        needs=_state,
    )


def bare_batch_norm(momentum: float, epsilon: float, names: list[str], relu: bool) -> Layer:
    """The formula. With `relu`, a ReLU follows it in the same pass over the values."""

    def init(key: Array, x: Array) -> Weights:
        ones = jnp.ones(x.shape[-1], wide(jnp.result_type(x)))
        return dict(init_of(names)(key, x)) | {"mean": State(jnp.zeros_like(ones)), "var": State(ones)}

    def forward(weights: Weights, x: Array, mode: Mode, mask: Mask = None) -> tuple[Array, Kept]:
        running = {name: weights[name] for name in ("mean", "var")}
        mean, var = (jax.lax.stop_gradient(state.value).astype(x.dtype) for state in running.values())
        share = None
        if mode.training:
            count = count_real(x.shape, range(x.ndim - 1), mask).squeeze()
            own_mean, own_var = _moments(x, mask)
            mean, var = jnp.where(count > 1, own_mean, mean), jnp.where(count > 1, own_var, var)
            share = jnp.where(count > 1, 1 / jnp.maximum(count, 1).astype(x.dtype), 0)
            for name, new in ("mean", mean), ("var", var):
                old = running[name].value
                moved = jnp.where(count > 1, momentum * old + (1 - momentum) * new, old)
                running[name] = State(moved.astype(old.dtype))
        channels = Channels(mean, jax.lax.rsqrt(var + epsilon), *scale_and_bias(weights, x))
        return normalize(x, channels, relu=relu), Kept(running, BatchCache(x, channels, share))

    def backward(weights: Weights, kept: Kept, dy: Array) -> tuple[Array, Weights]:
        (x, channels, share), (scale, _) = kept.rest, scale_and_bias(weights, dy)
        dx, dscale, dbias = _normalize_back(
            x, channels, scale, dy, share, relu=relu, measured=share is not None
        )
        return dx, {"scale": dscale, "bias": dbias} | zero_gradient(kept.next)

    return Layer(init, forward, backward, name="batch_norm")


@kernel("moments", as_rows, gains=lambda x, mask: mask is None)
def _moments(x: Array, mask: Mask) -> tuple[Array, Array]:
    """The mean and the variance of each channel."""
    mean = real_mean(x, range(x.ndim - 1), mask)
    return mean.ravel(), real_mean((x - mean) ** 2, range(x.ndim - 1), mask).ravel()


@kernel("batch_norm", as_rows)
def normalize(x: Array, channels: Channels, *, relu: bool) -> Array:
    """The output."""
    y = (x - channels.mean) * channels.inverse * channels.scale + channels.bias
    return jax.nn.relu(y) if relu else y


@kernel("batch_norm_gradients", as_rows)
def _normalize_back(
    x: Array, channels: Channels, scale: Array, dy: Array, share: Array, *, relu: bool, measured: bool
) -> tuple[Array, ...]:
    """`measured` says that the statistics are those of `x`. A rule may have changed `scale`."""
    if relu:
        dy = jnp.where(normalize(x, channels, relu=False) > 0, dy, 0)
    x_hat = (x - channels.mean) * channels.inverse
    dscale, dbias = summed_rows(dy * x_hat), summed_rows(dy)
    if measured:
        dy = dy - share * (dbias + x_hat * dscale)
    return dy * (scale * channels.inverse), dscale, dbias


def _state(weights: Weights, mode: Mode) -> None:
    require_mode(mode)
    if not (is_state(weights["mean"]) and is_state(weights["var"])):
        raise LayerError("mean and var must each be wrapped in fn.State, so that no optimiser trains them")
