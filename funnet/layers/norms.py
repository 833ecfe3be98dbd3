"""Normalisation: `y = x̂ × scale + bias`, where `x̂ = (x − mean) / s` and `s = √(variance + epsilon)`.

The norms differ only in which values share a mean and a variance. Each x moves its own x̂, and every
other through the mean and through s. With `g = dy × scale`, and means over the same values:

    dx = (g − mean(g) − x̂ × mean(g × x̂)) / s        dscale = Σ dy × x̂        dbias = Σ dy

Statistics are at least float32, and leave padding out. The variance is the mean of (x − mean)², as
mean(x²) − mean² would cancel to nothing for values far from zero. With `scale=False` or `bias=False`, that
weight is absent, and counts as ones or as zeros.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from funnet.core import Cache, Init, Layer, Mode, Tree, Weights, builtin, formula
from funnet.ops.dense import bias_of, summed_rows, weighted_mean
from funnet.ops.native import as_rows, kernel
from funnet.ops.products import Each
from funnet.utils.arguments import real_number, require_flag
from funnet.validation.guarded import Shapes, guarded
from funnet.validation.inputs import floats

_FEATURES = floats("batch", "...", "features")


class _NormCache(NamedTuple):
    """The input and its statistics, from which x̂ is computed again. `inverse` is 1 / s."""

    x: Array
    mean: Array
    inverse: Array


@builtin
@formula(
    "# Each mean is along a row.; s = sqrt(mean((x - mean(x))**2) + epsilon); z = (x - mean(x)) / s; "
    "y = z * scale + bias",
    "g = dy * scale; dx = (g - mean(g) - z * mean(g * z)) / s; dscale = sum(dy * z, axis=0); "
    "dbias = sum(dy, axis=0)",
)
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
    names = learnt("layer_norm", scale=scale, bias=bias)
    return _row_norm("layer_norm", checked_epsilon(epsilon, "layer_norm"), names, centered=True)


@builtin
@formula(
    "s = sqrt(mean(x**2) + epsilon)  # The mean is along a row.; z = x / s; y = z * scale",
    "g = dy * scale; dx = (g - z * mean(g * z)) / s; dscale = sum(dy * z, axis=0)",
)
def rms_norm(epsilon: float = 1e-5, *, scale: bool = True) -> Layer:
    """RMS normalisation: divide the features by their root mean square, and multiply by the weight `scale`.

    It is `layer_norm` without the subtracted mean or the bias, and its arguments mean the same:

        s = √(mean(x²) + epsilon)        x̂ = x / s        y = x̂ × scale
        g = dy × scale                   dx = (g − x̂ × mean(g × x̂)) / s
    """
    names = learnt("rms_norm", scale=scale)
    return _row_norm("rms_norm", checked_epsilon(epsilon, "rms_norm"), names, centered=False)


def _row_norm(name: str, epsilon: float, names: list[str], centered: bool) -> Layer:
    def forward(weights: Weights, x: Array, mode: Mode) -> tuple[Array, Cache]:
        scale, bias = scale_and_bias(weights, x)
        y, mean, inverse = _normalize_rows(x, scale, bias, jnp.asarray(epsilon, x.dtype), centered=centered)
        return y, _NormCache(x, mean, inverse)

    def backward(weights: Weights, cache: _NormCache, dy: Array) -> tuple[Array, Weights]:
        (x, mean, inverse), (scale, _) = cache, scale_and_bias(weights, dy)
        dx, dscale, dbias = _normalize_rows_back(x, mean, inverse, scale, dy, centered=centered)
        return dx, {"scale": dscale, "bias": dbias}

    def products(weights: Weights, cache: _NormCache, dy: Array) -> tuple[Array, Tree]:
        x_hat = (cache.x - cache.mean) * cache.inverse
        return backward(weights, cache, dy)[0], {"scale": Each.summing(dy * x_hat), "bias": Each.summing(dy)}

    bare = Layer(init_of(names), forward, backward, name=name, products=products)
    return guarded(bare, takes=_FEATURES, shapes=per_channel(*names), precision="wide", independent="steps")


@kernel("layer_norm", as_rows)
def _normalize_rows(
    x: Array, scale: Array, bias: Array, epsilon: Array, *, centered: bool
) -> tuple[Array, ...]:
    mean = jnp.mean(x, axis=-1, keepdims=True) if centered else jnp.zeros_like(x[..., :1])
    inverse = jax.lax.rsqrt(jnp.mean((x - mean) ** 2, axis=-1, keepdims=True) + epsilon)
    return (x - mean) * inverse * scale + bias, mean, inverse


@kernel("layer_norm_gradients", as_rows)
def _normalize_rows_back(
    x: Array, mean: Array, inverse: Array, scale: Array, dy: Array, *, centered: bool
) -> tuple[Array, ...]:
    x_hat, g = (x - mean) * inverse, dy * scale
    mean_g = weighted_mean(dy, scale) if centered else 0
    dx = (g - mean_g - x_hat * weighted_mean(dy * x_hat, scale)) * inverse
    return dx, summed_rows(dy * x_hat), summed_rows(dy)


def scale_and_bias(weights: Weights, x: Array) -> tuple[Array, Array]:
    """A norm's weights, with ones for a scale and zeros for a bias that it does not have."""
    scale = weights["scale"] if "scale" in weights else jnp.ones(x.shape[-1], x.dtype)
    return scale, bias_of(weights, x.shape[-1], x)


def learnt(layer: str, **flags: bool) -> list[str]:
    """The names of the weights that the layer has."""
    for name, flag in flags.items():
        require_flag(flag, f"{layer}'s {name}")
    return [name for name, flag in flags.items() if flag]


def init_of(names: list[str]) -> Init:
    """The `init` of a norm with these weights."""

    def init(key: Array, x: Array) -> Weights:
        ones = jnp.ones(x.shape[-1], jnp.result_type(x))
        return {name: ones if name == "scale" else jnp.zeros_like(ones) for name in names} or ()

    return init


def per_channel(*names: str) -> Callable[[Array], Shapes]:
    """The shapes of these weights, which have an entry for each channel."""
    return lambda x: dict.fromkeys(names, x.shape[-1:])


def checked_epsilon(epsilon: float, name: str) -> float:
    """A norm's `epsilon` as a float. The usual mistake is to give the width in its place."""
    if real_number(epsilon, f"{name}'s epsilon") <= 0 or epsilon >= 1:
        raise ValueError(f"{name}'s epsilon must be between 0 and 1, not {epsilon!r}; the width is inferred")
    return float(epsilon)
