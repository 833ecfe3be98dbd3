"""Group normalisation, from each channel's own statistics."""

import jax
import jax.numpy as jnp
from jax import Array

from funnet.core import Layer, LayerError, Mode, Tree, Weights, builtin, formula
from funnet.core.state import Static
from funnet.layers.channel_norm import Activation, Normalized, NormCache, moments
from funnet.layers.norms import checked_epsilon, init_of, learnt, per_channel, scale_and_bias
from funnet.ops.dense import summed_rows
from funnet.ops.products import Each
from funnet.utils.arguments import whole_number
from funnet.utils.padded import Mask, count_real
from funnet.validation.guarded import Shapes, guarded
from funnet.validation.inputs import floats
from funnet.validation.padding import with_mask


@builtin
@formula(
    "# Each mean is over one group of one example.; s = sqrt(mean((x - mean(x))**2) + epsilon); "
    "z = (x - mean(x)) / s; y = z * scale + bias",
    "g = dy * scale; dx = (g - mean(g) - z * mean(g * z)) / s; dscale = sum(dy * z, axis=0); "
    "dbias = sum(dy, axis=0)",
)
def group_norm(groups: int, epsilon: float = 1e-5, *, scale: bool = True, bias: bool = True) -> Layer:
    """Group normalisation: normalise each group of channels, over all the pixels or steps of one example.

    The channels are split into `groups` equal blocks. The weights `scale` and `bias` have an entry for each
    channel. The other arguments are those of `layer_norm`, and so is the backward within each block.
    """
    groups, epsilon = whole_number(groups, "group_norm's groups"), checked_epsilon(epsilon, "group_norm")
    names = learnt("group_norm", scale=scale, bias=bias)

    def shapes(x: Array) -> Shapes:
        if x.shape[-1] % groups:
            raise LayerError(f"groups ({groups}) must divide the channels of the input, of shape {x.shape}")
        return per_channel(*names)(x)

    return guarded(
        bare_group_norm(groups, epsilon, names, Activation.NONE),
        takes=floats("batch", "...", "features"),
        shapes=shapes,
        padding=with_mask,
        precision="wide",
        independent="examples",
    )


def bare_group_norm(groups: int, epsilon: float, names: list[str], activation: Activation) -> Layer:
    """The formula."""

    def in_its_group(values: Array) -> Array:
        """For each channel, the mean of `values` over the channels of its group."""
        width = values.shape[-1] // groups
        return values.reshape(*values.shape[:-1], groups, width).mean(axis=-1).repeat(width, axis=-1)

    def forward(weights: Weights, x: Array, mode: Mode, mask: Mask = None) -> tuple[Array, NormCache]:
        own_mean, own_variance = moments(x, mask, by_example=True)
        mean = in_its_group(own_mean)
        variance = in_its_group(own_variance + (own_mean - mean) ** 2)  # Within the channels, and among them.
        given = Normalized(x, mean, jax.lax.rsqrt(variance + epsilon), *scale_and_bias(weights, x))
        share = 1 / jnp.maximum(count_real(x.shape, range(1, x.ndim - 1), mask), 1).astype(x.dtype)
        cache = NormCache(given, share, Static(activation))
        return cache.output(), cache

    def by_example(weights: Weights, cache: NormCache, dy: Array) -> tuple[Array, dict[str, Array]]:
        (scale, _), (dscale, dbias) = scale_and_bias(weights, dy), cache.sums(dy)
        assert cache.share is not None
        mean_g, mean_g_x_hat = (in_its_group(total * scale) * cache.share for total in (dbias, dscale))
        return cache.input_gradient(dy, scale, mean_g, mean_g_x_hat), {"scale": dscale, "bias": dbias}

    def backward(weights: Weights, cache: NormCache, dy: Array) -> tuple[Array, Weights]:
        dx, each = by_example(weights, cache, dy)
        return dx, jax.tree.map(summed_rows, each)

    def products(weights: Weights, cache: NormCache, dy: Array) -> tuple[Array, Tree]:
        dx, each = by_example(weights, cache, dy)
        return dx, jax.tree.map(Each.summing, each)

    return Layer(init_of(names), forward, backward, name="group_norm", products=products)
