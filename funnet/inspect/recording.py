"""The values that a report runs on: drawn where the user gave none, and recorded inside the network."""

import hashlib
from collections.abc import Callable, Hashable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import Layer, Mode, Tree, Weights
from funnet.core.layer import rewrite
from funnet.core.mode import require_key, training
from funnet.core.part import call, forward_without_cache, input_like, locating
from funnet.core.places import Place, intercepted
from funnet.core.state import Kept
from funnet.utils.arguments import require_arrays
from funnet.utils.errors import MISMATCHES
from funnet.utils.foreign import as_arrays
from funnet.utils.gradients import abstract, is_float
from funnet.utils.jit import is_key, jit_quickly, unwrap_key
from funnet.utils.padded import Padded, expand, is_padded, values_of
from funnet.utils.trees import by_path, nested_as
from funnet.validation.pairing import has_a_cross_entropy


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


@dataclass(frozen=True)
class Call:
    """The arguments that one layer's `forward` got, as NumPy arrays."""

    place: Place
    weights: Weights
    x: Tree
    mode: Mode

    @property
    def mode_name(self) -> str:
        """The mode, as a finding lists it."""
        return "training" if self.mode.training else "inference"

    @property
    def signature(self) -> Any:
        """Equal for calls that can share compiled code."""
        leaves, structure = jax.tree.flatten(abstract((self.weights, self.x, self.mode)))
        return structure, *leaves


def fingerprints(tree: Tree) -> tuple[Hashable, ...]:
    """A value for each leaf, which is equal for arrays with the same shape, dtype and bits."""
    arrays = (np.asarray(unwrap_key(leaf)) for leaf in jax.tree.leaves(tree))
    return tuple((array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()) for array in arrays)


def send(receive: Callable[[Tree], None], values: Tree) -> None:
    """Have `receive` called with a copy of `values` each time that this point runs, in order."""
    leaves, structure = jax.tree.flatten(values)
    kinds = [jax.random.key_impl(leaf) if is_key(leaf) else None for leaf in leaves]
    arrays = [jnp.asarray(unwrap_key(leaf)) for leaf in leaves]
    dtypes = [array.dtype for array in arrays]

    def deliver(arrays: list[Any]) -> None:
        copies = (
            array if kind is None else jax.random.wrap_key_data(jnp.asarray(array), impl=kind)
            for array, kind in zip(map(_from_halves, arrays, dtypes), kinds, strict=True)
        )
        receive(jax.tree.unflatten(structure, list(copies)))

    jax.debug.callback(deliver, [_in_halves(array) for array in arrays], ordered=True)


def _in_halves(array: jax.Array) -> jax.Array:
    """A callback may run on a thread that `with jax.enable_x64` does not reach, and would round 64 bits."""
    is_wide = array.dtype in ("float64", "int64", "uint64")
    return jax.lax.bitcast_convert_type(array, jnp.uint32) if is_wide else array


def _from_halves(array: jax.Array, dtype: Any) -> np.ndarray:
    copy = np.array(array)
    return copy.view(dtype)[..., 0] if copy.dtype == "uint32" and dtype != "uint32" else copy


def run_sending(function: Callable[..., Any], *args: Tree) -> None:
    """Run `function` on one device, and wait for all that it sends.

    XLA for the GPU aborts the process on some programs that send in order, as with a `repeat` or an LSTM
    under JAX 0.11. So there, it runs an operation at a time.
    """
    on_one_device = jax.tree.map(lambda leaf: leaf if is_key(leaf) else jnp.asarray(np.asarray(leaf)), args)
    with nullcontext() if jax.default_backend() == "cpu" else jax.disable_jit():
        jax.block_until_ready(jit_quickly(function)(*on_one_device))
    jax.effects_barrier()


def record(net: Layer, weights: Weights, x: Tree, *modes: Mode) -> list[Call]:
    """Run `net` forward in each mode, and return every call of every layer in the order they began."""
    calls: list[Call] = []

    def forward(place: Place, layer: Layer, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        send(lambda arguments: calls.append(Call(place, *arguments)), (weights, x, mode))
        return forward_without_cache(layer, weights, x, mode)

    def run(net: Layer) -> None:
        run_sending(lambda w, x, modes: [net(w, x, mode) for mode in modes], weights, x, modes)

    try:
        run(intercepted(net, forward))
    except MISMATCHES:
        run(locating(net))  # Recording hides the parts, so a mismatch is located here.
        raise
    return calls
