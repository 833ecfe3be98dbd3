"""Batch normalisation, the one norm whose statistics span the examples."""

import jax
import jax.numpy as jnp
from jax import Array

from funnet.core import Layer, LayerError, Mode, Weights, builtin, formula
from funnet.core.mode import require_mode
from funnet.core.state import Kept, State, Static, is_state
from funnet.layers.channel_norm import Activation, Normalized, NormCache, moments
from funnet.layers.norms import checked_epsilon, init_of, learnt, per_channel, scale_and_bias
from funnet.utils.arguments import real_number
from funnet.utils.gradients import wide, zero_gradient
from funnet.utils.padded import Mask, count_real
from funnet.validation.guarded import guarded
from funnet.validation.inputs import floats
from funnet.validation.padding import with_mask


@builtin
@formula(
    "# Each mean is over the batch. Inference uses the running mean and variance instead.; "
    "s = sqrt(mean((x - mean(x))**2) + epsilon); z = (x - mean(x)) / s; y = z * scale + bias",
    "g = dy * scale; dx = (g - mean(g) - z * mean(g * z)) / s if training else g / s; "
    "dscale = sum(dy * z, axis=0); dbias = sum(dy, axis=0)",
)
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
        bare_batch_norm(momentum, epsilon, names, Activation.NONE),
        takes=floats("batch", "...", "features"),
        shapes=per_channel(*names, "mean", "var"),
        padding=with_mask,
        precision="wide",
        needs=_state,
    )


def bare_batch_norm(momentum: float, epsilon: float, names: list[str], activation: Activation) -> Layer:
    """The formula."""

    def init(key: Array, x: Array) -> Weights:
        ones = jnp.ones(x.shape[-1], wide(jnp.result_type(x)))
        return dict(init_of(names)(key, x)) | {"mean": State(jnp.zeros_like(ones)), "var": State(ones)}

    def forward(weights: Weights, x: Array, mode: Mode, mask: Mask = None) -> tuple[Array, Kept]:
        running = {name: weights[name] for name in ("mean", "var")}
        mean, var = (jax.lax.stop_gradient(state.value).astype(x.dtype) for state in running.values())
        share = None
        if mode.training:
            count = count_real(x.shape, range(x.ndim - 1), mask).squeeze()
            own_mean, own_var = (each.ravel() for each in moments(x, mask, by_example=False))
            mean, var = jnp.where(count > 1, own_mean, mean), jnp.where(count > 1, own_var, var)
            share = jnp.where(count > 1, 1 / jnp.maximum(count, 1).astype(x.dtype), 0)
            for name, new in ("mean", mean), ("var", var):
                old = running[name].value
                moved = jnp.where(count > 1, momentum * old + (1 - momentum) * new, old)
                running[name] = State(moved.astype(old.dtype))
        mean, inverse = (jnp.expand_dims(a, range(x.ndim - 1)) for a in (mean, jax.lax.rsqrt(var + epsilon)))
        cache = NormCache(
            Normalized(x, mean, inverse, *scale_and_bias(weights, x)), share, Static(activation)
        )
        return cache.output(), Kept(running, cache)

    def backward(weights: Weights, kept: Kept, dy: Array) -> tuple[Array, Weights]:
        cache, (scale, _) = kept.rest.reusing_x(), scale_and_bias(weights, dy)
        dscale, dbias = cache.sums(dy)
        means = (None if cache.share is None else total * scale * cache.share for total in (dbias, dscale))
        grads = {"scale": dscale.ravel(), "bias": dbias.ravel()}
        return cache.input_gradient(dy, scale, *means), grads | zero_gradient(kept.next)

    return Layer(init, forward, backward, name="batch_norm")


def _state(weights: Weights, mode: Mode) -> None:
    require_mode(mode)
    if not (is_state(weights["mean"]) and is_state(weights["var"])):
        raise LayerError("mean and var must each be wrapped in fn.State, so that no optimiser trains them")
