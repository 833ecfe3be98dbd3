"""Layers in plain NumPy, which JAX cannot trace: how they are recognised, and what stands in for them."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from traceback import walk_tb
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import INFERENCE, Layer, Mode, Tree, Weights
from funnet.core.layer import rewrite
from funnet.core.mode import training
from funnet.core.part import forward_without_cache
from funnet.core.state import Kept
from funnet.gradcheck.subjects.eager import converted, on_numpy_or_jax
from funnet.inspect.recording import Call
from funnet.layers.activations import activation
from funnet.transforms.automatic import automatic
from funnet.utils.gradients import float_dtype, is_float
from funnet.utils.jit import is_key, is_traced


def is_users(layer: Layer) -> bool:
    """Whether the layer may run a user's own formula."""
    return layer.made_by in (None, activation)


def has_numpy_forward(layer: Layer, weights: Weights, x: Tree) -> bool:
    """Whether a user's layer without parts answers NumPy's arrays with NumPy's, in either mode.

    This is found by running it. Tracing would leave a tracer in any state that the layer keeps in Python.
    """
    if layer.parts:
        return False
    with jax.ensure_compile_time_eval():
        # A draw from `mode.key` makes a JAX array, but only in training.
        for mode in training(jax.random.key(0)), INFERENCE:
            args = _copies(weights, x, mode)
            try:
                y = on_numpy_or_jax(bare(layer), *args)
            except Exception as error:
                # JAX's arrays allow some things that NumPy's refuse, such as an index that is out of range.
                frames = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
                is_jaxs = any(name.startswith("jax.") for name in frames)
                return not (is_jaxs or _succeeds(layer, *converted(jnp.asarray, args)))
            if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(y)):
                return True
    return False


def bridged(net: Layer) -> Layer:
    """`net`, whose `init` and `forward` can run under `jax.disable_jit` and be asked for their shapes.

    A NumPy layer then gets real values, even in a `scan`. Where there are none, it gets made-up ones.
    """

    def init(layer: Layer, key: jax.Array, x: Tree) -> Weights:
        if layer.parts or layer.made_by or not is_traced(()):
            return layer.init(key, x)
        with jax.ensure_compile_time_eval():
            return layer.init(jax.random.key(0), x)

    def bridge(layer: Layer) -> Layer:
        if not is_users(layer):
            return layer
        rebuild = layer.rebuild
        return dataclasses.replace(  # Unlike `layer.replace`, this keeps a combinator's parts.
            layer,
            init=partial(init, layer),
            forward=partial(_forward, layer),
            rebuild=rebuild and (lambda parts: bridge(rebuild(parts))),
        )

    return rewrite(net, lambda path, layer: bridge(layer))


def stand_in(layer: Layer, calls: list[Call]) -> Layer:
    """A smooth JAX function with the shapes of `layer`, on which the combinators around it can be checked.

    Each output depends on every input and weight, and stays near a real one, so that it suits the next layer.
    """
    firsts = {str(jax.tree.map(jnp.shape, call.x)): call for call in reversed(calls)}
    outputs = {key: _forward(layer, call.weights, call.x, call.mode)[0] for key, call in firsts.items()}
    outputs = converted(np.asarray, outputs)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Tree]:
        dtype = float_dtype((weights, x))
        given = [jnp.ravel(leaf).astype(dtype) for leaf in jax.tree.leaves((weights, x)) if is_float(leaf)]
        shared = sum(jnp.mean(leaf * np.cos(np.arange(leaf.size)).astype(dtype)) for leaf in given)

        def varied(y: np.ndarray) -> Any:
            if not is_float(y):
                return y
            wave = jnp.sin(shared + sum(jnp.resize(leaf, y.shape) for leaf in given))
            return (np.where(np.isfinite(y) & (y != 0), y, 1).astype(dtype) * (0.9 + wave / 10)).astype(dtype)

        return jax.tree.map(varied, outputs[str(jax.tree.map(jnp.shape, x))]), ()

    return automatic(Layer(layer.init, forward, layer.backward))


def _forward(layer: Layer, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
    """The forward in NumPy if it is written in NumPy or cannot be traced, and otherwise in JAX."""
    in_jax = partial(forward_without_cache, layer)
    if not has_numpy_forward(layer, weights, x) and _succeeds(jax.eval_shape, in_jax, weights, x, mode):
        return in_jax(*converted(jnp.asarray, (weights, x, mode)))
    with jax.ensure_compile_time_eval():
        y, kept = on_numpy_or_jax(partial(forward_without_cache, bare(layer)), *_copies(weights, x, mode))
    return jax.tree.map(lambda leaf: np.array(leaf, jnp.result_type(np.asarray(leaf))), y), kept


def bare(layer: Layer) -> Layer:
    """`layer`, but an `activation` loses its guards, which would hand JAX's arrays to its functions."""
    if layer.made_by is not activation:
        return layer
    f, df = layer.settings["f"], layer.settings["df"]
    return layer.replace(forward=lambda w, x, _: (f(x.copy()), x), backward=lambda w, x, dy: (dy * df(x), ()))


def _copies(*args: Tree) -> Tree:
    """NumPy copies, or made-up arguments for traced ones. A chain's init asks only for shapes."""

    def example(like: Any) -> Any:
        if is_key(like):
            return jax.random.split(jax.random.key(0), like.shape)
        return np.random.default_rng(0).uniform(0.1, 0.9, jnp.shape(like)).astype(jnp.result_type(like))

    return jax.tree.map(example, args) if is_traced(args) else converted(np.array, args)


def _succeeds(function: Callable[..., Any], *args: Any) -> bool:
    with suppress(Exception):  # If it is a real error, running the layer in NumPy raises it again.
        function(*args)
        return True
    return False
