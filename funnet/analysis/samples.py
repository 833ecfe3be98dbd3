"""The weights, input and `dy` that a report runs on, drawn at random where the user gave none."""

from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.analysis.recording import jit_quickly
from funnet.core import Layer, Mode, Tree, Weights
from funnet.core.arguments import require_arrays
from funnet.core.calls import call, forward_without_cache, input_like
from funnet.core.foreign import as_arrays
from funnet.core.gradients import is_float
from funnet.core.layer import rewrite
from funnet.core.locate import locating
from funnet.core.mode import require_key, training
from funnet.core.paths import by_path, nested_as
from funnet.guards.pairing import has_a_cross_entropy
from funnet.padding.masks import expand
from funnet.padding.padded import Padded, is_padded, values_of


def arguments(
    net: Layer, x: Tree, weights: Weights, key: jax.Array | None
) -> tuple[Weights, Tree, Mode, np.random.Generator]:
    """Finite weights and input, drawn if the caller gave none, a mode for training, and random numbers."""
    key = jax.random.key(0) if key is None else key
    require_key(key)
    weights_key, x_key, key = jax.random.split(key, 3)
    mode_key, draw_key = jax.random.split(key)
    weights, x = as_arrays(weights), as_arrays(x)
    like, rng = input_like(x), _generator(x_key)
    cacheless = locating(rewrite(net, _without_cache))

    def init(key: jax.Array) -> Weights:
        return call(cacheless, "init", key, like)

    if weights is None:
        weights = jit_quickly(init)(weights_key)
    else:
        with suppress(Exception):  # With weights given, init need not work.
            weights = nested_as(jax.eval_shape(init, weights_key), weights)
    require_arrays(weights)

    def filled(leaf: Any, shape: jax.ShapeDtypeStruct) -> Any:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        if is_float(shape) and isinstance(x, tuple | list) and has_a_cross_entropy(net, weights, like):
            return rng.uniform(0.1, 0.9, shape.shape).astype(shape.dtype)
        return _drawn(shape, rng)

    x = jax.tree.map(_finite_padding, jax.tree.map(filled, x, like), is_leaf=is_padded)
    for path, leaf in by_path({"x": x, "weights": weights}).items():
        if is_float(leaf) and np.isnan(np.asarray(leaf)).any():
            raise ValueError(
                f"{path} holds NaN, on which no gradient can be judged; fn.probe finds its source"
            )
    if any(jnp.size(leaf) == 0 for leaf in jax.tree.leaves(x)):
        raise ValueError("x is empty: it has no examples")
    return weights, x, training(mode_key), _generator(draw_key)


def _generator(key: jax.Array) -> np.random.Generator:
    """NumPy's random numbers from a JAX key. Unlike JAX's, they compile nothing for each new shape."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)).tolist())


def random_gradient(y: Tree, rng: np.random.Generator) -> Tree:
    """A normal `dy` for outputs like `y`. All ones would not do: softmax turns that into zero."""
    return jax.tree.map(lambda leaf: _drawn(leaf, rng) if is_float(leaf) else None, y)


def _without_cache(path: str, layer: Layer) -> Layer:
    """A chain's init runs its parts' forward, which a faulty cache must not stop."""
    return layer if layer.parts else layer.replace(forward=partial(forward_without_cache, layer))


def _drawn(like: jax.ShapeDtypeStruct, rng: np.random.Generator) -> np.ndarray:
    values = rng.normal(size=like.shape) if is_float(like) else rng.integers(0, 2, like.shape)
    return values.astype(like.dtype)


def _finite_padding(x: Tree) -> Tree:
    """NaN in the padding is allowed, but spoils finite differences. Other values there still count."""
    if not is_padded(x) or not is_float(values := np.asarray(values_of(x))):
        return x
    harmless = expand(np.asarray(x.mask), values.ndim) | np.isfinite(values)
    return Padded(np.where(harmless, values, np.ones((), values.dtype)), x.mask)
