"""Running a network that has layers in plain NumPy, which JAX cannot trace, and standing in for them."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.analysis.automatic import automatic
from funnet.analysis.recording import Call, recording
from funnet.core.builtin import unedited
from funnet.core.calls import forward_without_cache
from funnet.core.gradients import float_dtype, is_float
from funnet.core.layer import Layer, rewrite
from funnet.core.locate import MISMATCHES, locating
from funnet.core.mode import INFERENCE, Mode, training
from funnet.core.state import Kept
from funnet.core.tracers import is_key, is_traced
from funnet.core.types import Tree, Weights


def is_users(layer: Layer) -> bool:
    """Whether the layer may run a user's own formula."""
    return unedited(layer) in (None, "activation")


def bare(layer: Layer) -> Layer:
    """`layer`, but an `activation` loses its guards, which would hand JAX's arrays to its functions."""
    if unedited(layer) != "activation":
        return layer
    f, df = layer.settings["f"], layer.settings["df"]
    return layer.replace(
        forward=lambda w, x, mode: (f(x.copy()), x), backward=lambda w, x, dy: (dy * df(x), ())
    )


def on_copies(function: Callable[..., Any], *args: Tree) -> Any:
    """Call `function` on NumPy copies, which it may write into, or on JAX's arrays if it needs `.at`."""
    try:
        return function(*copied(args))
    except AttributeError as error:
        if error.name != "at":
            raise
        return function(*_converted(jnp.asarray, args))


def copied(tree: Tree) -> Tree:
    """NumPy copies of the arrays, which stay as they are if the layer writes into its own."""
    return _converted(np.array, tree)


def has_numpy_forward(layer: Layer, weights: Weights, x: Tree, mode: Mode) -> bool:
    """Whether a user's layer without parts answers NumPy's arrays with NumPy's, in either mode.

    This is found by running it. Tracing would leave a tracer in any state that the layer keeps in Python.
    """
    if layer.parts or not is_users(layer):
        return False

    def gives_numpy(mode: Mode) -> bool:
        y = on_copies(bare(layer), weights, x, mode)
        return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(y))

    with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
        weights, x, mode = _with_values(weights, x, mode)
        try:
            if gives_numpy(mode):
                return True
        except Exception as error:
            # JAX's arrays allow some things that NumPy's refuse, such as an index that is out of range.
            return not (_is_from_jax(error) or _succeeds(layer, *_converted(jnp.asarray, (weights, x, mode))))
        with suppress(Exception):  # A draw from `mode.key` makes a JAX array, but only in training.
            return gives_numpy(INFERENCE if mode.training else training(jax.random.key(0)))
    return False


def without_jax_arrays(cache: Tree) -> Tree:
    """A cache with NumPy's arrays for JAX's. One that has none stays the very same object."""
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(cache)):
        return cache
    return copied(cache)


@contextmanager
def keeping_numpys_generator() -> Iterator[None]:
    """Put NumPy's global random state back afterwards, since a layer may draw from it."""
    state = np.random.get_state()
    try:
        yield
    finally:
        np.random.set_state(state)


def runnable(net: Layer) -> Layer:
    """`net`, with a forward that takes any arrays and keeps no cache."""
    return rewrite(
        net, lambda path, layer: layer.replace(forward=partial(_forward, layer)) if is_users(layer) else layer
    )


def with_untraced_inits(net: Layer) -> Layer:
    """`net`, whose users' inits get a real key even under `eval_shape`. Only the shapes are then of use."""

    def init(layer: Layer, key: jax.Array, x: Tree) -> Weights:
        with jax.ensure_compile_time_eval():
            return layer.init(jax.random.key(0), x)

    def untraced(path: str, layer: Layer) -> Layer:
        return (
            layer.replace(init=partial(init, layer)) if unedited(layer) is None and not layer.parts else layer
        )

    return rewrite(net, untraced)


def record_eagerly(net: Layer, weights: Weights, x: Tree, *modes: Mode) -> list[Call]:
    """As `record`, without `jit`. A `scan` runs as a Python loop, so each layer gets real values."""
    calls: list[Call] = []
    recorded, (weights, x) = recording(net, calls, _forward), _converted(jnp.asarray, (weights, x))
    with jax.disable_jit(), np.errstate(all="ignore"):
        try:
            for mode in modes:
                recorded(weights, x, mode)
        except MISMATCHES:
            # Recording hides the parts, so a mismatch is located here.
            locating(runnable(net))(weights, x, mode)
            raise
    jax.effects_barrier()
    return calls


def stand_in(layer: Layer, calls: list[Call]) -> Layer:
    """A smooth JAX function with the shapes of `layer`, on which the combinators around it can be checked.

    Each output depends on every input and weight, and stays near a real one, so that it suits the next layer.
    """
    firsts = {_shapes(call.x): call for call in reversed(calls)}
    outputs = {key: _forward(layer, call.weights, call.x, call.mode)[0] for key, call in firsts.items()}
    outputs = _converted(np.asarray, outputs)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Tree]:
        dtype = float_dtype((weights, x))
        given = [jnp.ravel(leaf).astype(dtype) for leaf in jax.tree.leaves((weights, x)) if is_float(leaf)]
        shared = sum(jnp.mean(leaf * np.cos(np.arange(leaf.size)).astype(dtype)) for leaf in given)

        def varied(y: np.ndarray) -> Any:
            if not is_float(y):
                return y
            wave = jnp.sin(shared + sum(jnp.resize(leaf, y.shape) for leaf in given))
            return (np.where(np.isfinite(y) & (y != 0), y, 1).astype(dtype) * (0.9 + wave / 10)).astype(dtype)

        return jax.tree.map(varied, outputs[_shapes(x)]), ()

    return automatic(Layer(layer.init, forward, layer.backward))


def _forward(layer: Layer, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
    """The forward in NumPy if it is written in NumPy or cannot be traced, and otherwise in JAX."""
    if not is_users(layer):
        return forward_without_cache(layer, weights, x, mode)
    in_jax = partial(forward_without_cache, layer)
    if not has_numpy_forward(layer, weights, x, mode) and _succeeds(jax.eval_shape, in_jax, weights, x, mode):
        weights, x = _converted(jnp.asarray, (weights, x))
        return in_jax(weights, x, mode)
    with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
        y, kept = on_copies(partial(forward_without_cache, bare(layer)), *_with_values(weights, x, mode))
    return jax.tree.map(lambda leaf: np.array(leaf, jnp.result_type(np.asarray(leaf))), y), kept


def _with_values(weights: Weights, x: Tree, mode: Mode) -> tuple[Weights, Tree, Mode]:
    """Made-up arguments for traced ones. A chain's init asks only for shapes, which any values will show."""
    if not is_traced((weights, x, mode)):
        return weights, x, mode
    weights, x = jax.tree.map(_example, (weights, x))
    return weights, x, mode if mode.key is None else Mode(mode.training, jax.random.key(0))


def _is_from_jax(error: Exception) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith("jax.") for module in modules)


def _succeeds(function: Callable[..., Any], *args: Any) -> bool:
    try:
        function(*args)
    except Exception:  # If it is a real error, running the layer in NumPy raises it again.
        return False
    return True


def _example(like: Any) -> Any:
    if is_key(like):
        return jax.random.split(jax.random.key(0), like.shape)
    return np.random.default_rng(0).uniform(0.1, 0.9, jnp.shape(like)).astype(jnp.result_type(like))


def _shapes(x: Tree) -> str:
    return str([jnp.shape(leaf) for leaf in jax.tree.leaves(x)])


def _converted(convert: Callable[[Any], Any], tree: Tree) -> Tree:
    def one(leaf: Any) -> Any:
        return convert(leaf) if isinstance(leaf, jax.Array | np.ndarray) and not is_key(leaf) else leaf

    return jax.tree.map(one, tree)
