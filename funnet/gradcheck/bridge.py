"""Layers in plain NumPy, which JAX cannot trace: how they are run, and what stands in for them."""

import dataclasses
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import INFERENCE, Layer, Mode, Tree, Weights
from funnet.core.layer import rewrite
from funnet.core.mode import training
from funnet.core.part import call, forward_without_cache
from funnet.core.state import Kept
from funnet.gradcheck.differences import widened
from funnet.gradcheck.subject import Passes
from funnet.inspect.recording import Call
from funnet.layers.activations import activation
from funnet.transforms.automatic import automatic
from funnet.utils.gradients import float_dtype, has_floats, is_float, zero_gradient
from funnet.utils.jit import is_key, is_traced


class NumpyPasses(Passes):
    """A layer's functions, which run on NumPy copies of their arguments. There is no `by_autodiff`.

    Attributes:
        written: The arguments that the layer was seen to write into.
    """

    in_numpy = True

    def __init__(self, layer: Layer, seed: int) -> None:
        self.layer, self._seed, self.written = _bare(layer), seed, set[str]()
        self.round_trip = self._round_trip
        self.by_hand = partial(self.run, self._round_trip)
        self.output = partial(self.run, self.layer)
        self.plain = partial(self.run, self.layer.plain or self.layer)
        self.output_like = partial(self.shapes, self.layer)

    def shapes(self, function: Callable[..., Tree], *args: Tree) -> Tree:
        """The shapes of the results, found by running in float64. A Python number counts as an array."""

        def shape(leaf: Any) -> Any:
            is_numeric = hasattr(leaf, "dtype") or isinstance(leaf, int | float)
            return jax.ShapeDtypeStruct(np.shape(leaf), np.asarray(leaf).dtype) if is_numeric else leaf

        with jax.enable_x64(True):
            wide = _converted(lambda leaf: widened(leaf) if is_float(leaf) else leaf, args)
            return jax.tree.map(shape, self.run(function, *wide))

    def run(self, function: Callable[..., Tree], *args: Tree) -> Tree:
        """Call `function` on copies, with the same draws from `np.random` as in every other run."""
        np.random.seed(self._seed)
        return _on_copies(function, *args)

    def _round_trip(
        self, weights: Weights, x: Tree, mode: Mode, dy: Tree, between: Callable[[], object] = lambda: None
    ) -> dict[str, Tree]:
        given = {"weights": weights, "x": x, "dy": dy}
        before = jax.tree.map(np.array, given)
        y, cache = call(self.layer, "forward", weights, x, mode)
        y = jax.tree.map(np.array, y)  # The backward may write into a `y` that is in the cache.
        if _has_jax_arrays(cache):
            cache = _converted(np.array, cache)  # Any other cache stays the very same object.
        between()
        if has_floats(y):
            dx, grads = call(self.layer, "backward", weights, cache, dy)
        else:
            dx, grads = zero_gradient((x, weights))
        is_equal = partial(np.array_equal, equal_nan=True)
        for name, old in before.items():
            if not all(map(is_equal, jax.tree.leaves(old), jax.tree.leaves(given[name]))):
                self.written.add(name)
        return {"y": y, "dx": dx, "grads": grads}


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
            args = _with_values((weights, x, mode))
            try:
                y = _on_copies(_bare(layer), *args)
            except Exception as error:
                # JAX's arrays allow some things that NumPy's refuse, such as an index that is out of range.
                return not (_is_from_jax(error) or _succeeds(layer, *_converted(jnp.asarray, args)))
            if not _has_jax_arrays(y):
                return True
    return False


@contextmanager
def keeping_numpys_generator() -> Iterator[None]:
    """Put NumPy's global random state back afterwards, since a layer may draw from it."""
    state = np.random.get_state()
    try:
        yield
    finally:
        np.random.set_state(state)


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
    in_jax = partial(forward_without_cache, layer)
    if not has_numpy_forward(layer, weights, x) and _succeeds(jax.eval_shape, in_jax, weights, x, mode):
        return in_jax(*_converted(jnp.asarray, (weights, x, mode)))
    with jax.ensure_compile_time_eval():
        y, kept = _on_copies(partial(forward_without_cache, _bare(layer)), *_with_values((weights, x, mode)))
    return jax.tree.map(lambda leaf: np.array(leaf, jnp.result_type(np.asarray(leaf))), y), kept


def _bare(layer: Layer) -> Layer:
    """`layer`, but an `activation` loses its guards, which would hand JAX's arrays to its functions."""
    if layer.made_by is not activation:
        return layer
    f, df = layer.settings["f"], layer.settings["df"]
    return layer.replace(
        forward=lambda w, x, mode: (f(x.copy()), x), backward=lambda w, x, dy: (dy * df(x), ())
    )


def _on_copies(function: Callable[..., Any], *args: Tree) -> Any:
    """Call `function` on NumPy copies, which it may write into, or on JAX's arrays if it needs `.at`."""
    try:
        return function(*_converted(np.array, args))
    except AttributeError as error:
        if error.name != "at":
            raise
        return function(*_converted(jnp.asarray, args))


def _with_values(args: Tree) -> Tree:
    """Made-up arguments for traced ones. A chain's init asks only for shapes, which any values will show."""

    def example(like: Any) -> Any:
        if is_key(like):
            return jax.random.split(jax.random.key(0), like.shape)
        return np.random.default_rng(0).uniform(0.1, 0.9, jnp.shape(like)).astype(jnp.result_type(like))

    return jax.tree.map(example, args) if is_traced(args) else args


def _has_jax_arrays(tree: Tree) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))


def _is_from_jax(error: Exception) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith("jax.") for module in modules)


def _succeeds(function: Callable[..., Any], *args: Any) -> bool:
    try:
        function(*args)
    except Exception:  # If it is a real error, running the layer in NumPy raises it again.
        return False
    return True


def _shapes(x: Tree) -> str:
    return str([jnp.shape(leaf) for leaf in jax.tree.leaves(x)])


def _converted(convert: Callable[[Any], Any], tree: Tree) -> Tree:
    def one(leaf: Any) -> Any:
        return convert(leaf) if isinstance(leaf, jax.Array | np.ndarray) and not is_key(leaf) else leaf

    return jax.tree.map(one, tree)
