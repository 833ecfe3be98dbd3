"""The real values inside a network, brought to the host through any `scan`, `vmap` or `cond`."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.analysis.places import Place, rewrite_places
from funnet.core.calls import call, forward_without_cache, input_like, output_like, require_arrays
from funnet.core.gradients import abstract, is_float
from funnet.core.layer import Layer
from funnet.core.locate import MISMATCHES, locating
from funnet.core.mode import Mode, require_key
from funnet.core.padded import Padded, is_padded
from funnet.core.paths import by_path
from funnet.core.rewrite import rewrite
from funnet.core.state import Kept
from funnet.core.tracers import bare, is_key
from funnet.core.types import Tree, Weights
from funnet.layers.padding import spread, values_of


@dataclass(frozen=True)
class Call:
    """The arguments that one layer's `forward` got, as NumPy arrays."""

    place: Place
    weights: Weights
    x: Tree
    mode: Mode

    @property
    def signature(self) -> Any:
        """Equal for calls that can share compiled code."""
        leaves, structure = jax.tree.flatten(abstract((self.weights, self.x, self.mode)))
        return structure, *leaves

    @property
    def fingerprint(self) -> Any:
        """Equal for calls with equal arguments."""
        digest = hashlib.sha256()
        for leaf in jax.tree.leaves((self.weights, self.x, self.mode)):
            digest.update(np.asarray(bare(leaf)).tobytes())
        return self.signature, digest.digest()


def send(receive: Callable[[Tree], None], values: Tree) -> None:
    """Have `receive` called with a copy of `values` each time that this point runs, in order."""
    leaves, structure = jax.tree.flatten(values)
    kinds = [jax.random.key_impl(leaf) if is_key(leaf) else None for leaf in leaves]

    def deliver(arrays: list[Any]) -> None:
        copies = (
            np.array(array)
            if kind is None
            else jax.random.wrap_key_data(jnp.asarray(np.array(array)), impl=kind)
            for array, kind in zip(arrays, kinds, strict=True)
        )
        receive(jax.tree.unflatten(structure, list(copies)))

    jax.debug.callback(deliver, [bare(leaf) for leaf in leaves], ordered=True)


def jit_quickly(function: Callable[..., Any]) -> Any:
    """`jax.jit` without the machine code's optimisation, which would not pay for a few small runs."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def run_sending(function: Callable[..., Any], *args: Tree) -> None:
    """Compile and run `function` on one device, and wait for all that it sends."""
    on_one_device = jax.tree.map(lambda leaf: leaf if is_key(leaf) else np.asarray(leaf), args)
    jax.block_until_ready(jit_quickly(function)(*on_one_device))
    jax.effects_barrier()


def record(net: Layer, weights: Weights, x: Tree, *modes: Mode) -> list[Call]:
    """Run `net` forward in each mode, and return every call of every layer in the order they ended."""
    calls: list[Call] = []

    def recording(place: Place, layer: Layer) -> Layer:
        def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
            result = forward_without_cache(layer, weights, x, mode)
            send(lambda arguments: calls.append(Call(place, *arguments)), (weights, x, mode))
            return result

        return layer.replace(forward=forward)

    recorded = rewrite_places(net, recording)
    try:
        run_sending(lambda w, x, modes: [recorded(w, x, mode) for mode in modes], weights, x, modes)
    except MISMATCHES:
        output_like(locating(net), weights, x)  # Recording hides the parts, so a mismatch is located here.
        raise
    return calls


def arguments(
    net: Layer, x: Tree, weights: Weights, key: jax.Array | None
) -> tuple[Weights, Tree, jax.Array]:
    """Finite weights, a finite input and a key for the rest, drawn wherever the caller gave none."""
    key = jax.random.key(0) if key is None else key
    require_key(key)
    weights_key, x_key, key = jax.random.split(key, 3)
    like, rng = input_like(x), generator(x_key)
    x = jax.tree.map(
        lambda leaf, s: _drawn(s, rng) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf, x, like
    )
    x = jax.tree.map(_finite_padding, x, is_leaf=is_padded)
    if weights is None:
        # A chain's init runs its parts' forward, which a faulty cache must not stop.
        sturdy = rewrite(
            net,
            lambda path, layer: (
                layer if layer.parts else layer.replace(forward=partial(forward_without_cache, layer))
            ),
        )
        weights = jit_quickly(lambda key: call(locating(sturdy), "init", key, like))(weights_key)
    require_arrays(weights)
    for path, leaf in by_path({"x": x, "weights": weights}).items():
        if is_float(leaf) and np.isnan(np.asarray(leaf)).any():
            raise ValueError(
                f"{path} holds NaN, on which no gradient can be judged; fn.probe finds its source"
            )
    if any(jnp.size(leaf) == 0 for leaf in jax.tree.leaves(x)):
        raise ValueError("x is empty: it has no examples")
    return weights, x, key


def generator(key: jax.Array) -> np.random.Generator:
    """NumPy's random numbers from a JAX key. Unlike JAX's, they compile nothing for each new shape."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)).tolist())


def random_gradient(y: Tree, rng: np.random.Generator) -> Tree:
    """A normal `dy` for outputs like `y`. All ones would not do: softmax turns that into zero."""
    return jax.tree.map(lambda leaf: _drawn(leaf, rng) if is_float(leaf) else None, y)


def _drawn(like: jax.ShapeDtypeStruct, rng: np.random.Generator) -> np.ndarray:
    values = rng.normal(size=like.shape) if is_float(like) else rng.integers(0, 2, like.shape)
    return values.astype(like.dtype)


def _finite_padding(x: Tree) -> Tree:
    """NaN in the padding is allowed, but spoils finite differences. Other values there still count."""
    if not is_padded(x) or not is_float(values := np.asarray(values_of(x))):
        return x
    harmless = spread(np.asarray(x.mask), values.ndim) | np.isfinite(values)
    return Padded(np.where(harmless, values, np.ones((), values.dtype)), x.mask)
