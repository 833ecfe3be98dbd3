"""The real values inside a network, brought to the host through any `scan`, `vmap` or `cond`."""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.analysis.places import Place, intercepted
from funnet.core import Layer, Mode, Tree, Weights
from funnet.core.calls import forward_without_cache
from funnet.core.gradients import abstract
from funnet.core.locate import MISMATCHES, locating
from funnet.core.state import Kept
from funnet.core.tracers import is_key, unwrap_key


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


def jit_quickly(function: Callable[..., Any]) -> Any:
    """`jax.jit` without the machine code's optimisation, which would not pay for a few small runs."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def run_sending(function: Callable[..., Any], *args: Tree) -> None:
    """Compile and run `function` on one device, and wait for all that it sends."""
    on_one_device = jax.tree.map(lambda leaf: leaf if is_key(leaf) else jnp.asarray(np.asarray(leaf)), args)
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
