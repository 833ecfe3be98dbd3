"""What several test modules need: the comparison with autodiff, a user's own layers, and IDX files."""

import gzip
import re
import struct
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn

ROOT = Path(__file__).parent.parent
KEY = jax.random.key(0)
MODES = {"inference": fn.INFERENCE, "training": fn.training(jax.random.key(7))}


def is_float(leaf):
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def is_state(node):
    return isinstance(node, fn.State)


def random_like(rng, tree):
    """Normal values for each float leaf, and `None` for the others."""
    return jax.tree.map(
        lambda a: jnp.asarray(rng.normal(size=a.shape), a.dtype) if is_float(a) else None, tree
    )


def arguments(layer, draw, seed=0, gain=1):
    """`(weights, x, dy)`, all random, so that no zero bias or constant `dy` can hide a fault."""
    rng = np.random.default_rng(seed)
    x = jax.tree.map(jnp.asarray, draw(rng))
    weights = jax.tree.map(  # A running variance is positive. JAX would compile these sums for each shape.
        lambda w: type(w)(0.5 + abs(w.value)) if is_state(w) else w.dtype.type(gain) * w,
        jax.device_get(random_like(rng, jax.eval_shape(layer.init, KEY, x))),
        is_leaf=is_state,
    )
    weights = jax.device_put(weights)
    return weights, x, random_like(rng, jax.eval_shape(layer, weights, x))


def by_hand(layer, mode):
    def run(weights, x, dy):
        y, cache = layer.forward(weights, x, mode)
        return y, *layer.backward(weights, cache, dy)

    return run


def by_autodiff(plain, mode):
    def run(weights, x, dy):
        y, pull = jax.vjp(lambda weights, x: plain(weights, x, mode), weights, x)
        grads, dx = pull(jax.tree.map(lambda a, d: zero_tangent(a) if d is None else d, y, dy))
        return y, jax.tree.map(lambda d: d if is_float(d) else None, dx), grads

    return run


def zero_tangent(leaf):
    return np.zeros(leaf.shape, jax.dtypes.float0)


def assert_same(actual, expected, tolerance=1e-10):
    """Equal structure, shapes and dtypes, no NaN on either side, and every entry close."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        if a.dtype != jax.dtypes.float0:
            np.testing.assert_allclose(a, e, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_identical(actual, expected):
    chex.assert_trees_all_equal(actual, expected, strict=True)


def scale():
    def init(key, x):
        return {"gain": jnp.ones(x.shape[-1], x.dtype)}

    def forward(weights, x, mode):
        return x * weights["gain"][None], x

    def backward(weights, x, dy):
        return dy * weights["gain"][None], {"gain": jnp.einsum("ni,ni->i", dy, x)}

    return fn.Layer(init, forward, backward, name="scale")


def counter():
    """Passes its input on, and counts in its state the examples that it has trained on."""

    def forward(weights, x, mode):
        return x, {"seen": fn.State(weights["seen"].value + (len(x) if mode.training else 0))}

    def backward(weights, cache, dy):
        return dy, jax.tree.map(jnp.zeros_like, weights)

    return fn.Layer(lambda key, x: {"seen": fn.State(jnp.zeros(()))}, forward, backward, name="counter")


def fan(**parts):
    """A combinator that gives its input to each part and adds their outputs."""

    def init(key, x):
        return {at: part.init(jax.random.fold_in(key, i), x) for i, (at, part) in enumerate(parts.items())}

    def forward(weights, x, mode):
        modes = dict(zip(parts, mode.split(len(parts)), strict=True))
        results = {at: part.forward(weights[at], x, modes[at]) for at, part in parts.items()}
        return sum(y for y, _ in results.values()), {at: cache for at, (_, cache) in results.items()}

    def backward(weights, cache, dy):
        results = {at: part.backward(weights[at], cache[at], dy) for at, part in parts.items()}
        return sum(dx for dx, _ in results.values()), {at: grads for at, (_, grads) in results.items()}

    return fn.Layer(init, forward, backward, name="fan", parts=parts, rebuild=lambda parts: fan(**parts))


def stack(layer, times):
    """A wrapper that scans its part over stacked weights."""

    def init(key, x):
        return jax.vmap(lambda key: layer.init(key, x))(jax.random.split(key, times))

    def forward(weights, x, mode):
        return jax.lax.scan(lambda x, w: layer.forward(w, x, mode), x, weights, length=times)

    def backward(weights, cache, dy):
        return jax.lax.scan(
            lambda dy, step: layer.backward(*step, dy), dy, (weights, cache), times, reverse=True
        )

    return fn.Layer(
        init, forward, backward, name="stack", parts={"": layer}, rebuild=lambda p: stack(p[""], times)
    )


def skip(layer):
    """A wrapper that adds its input to its part's output."""

    def forward(weights, x, mode):
        y, cache = layer.forward(weights, x, mode)
        return x + y, cache

    def backward(weights, cache, dy):
        dx, grads = layer.backward(weights, cache, dy)
        return dy + dx, grads

    return fn.Layer(
        layer.init, forward, backward, name="skip", parts={"": layer}, rebuild=lambda p: skip(p[""])
    )


def rows(layer):
    """A wrapper that runs its part on one example at a time, under `vmap`."""

    def forward(weights, x, mode):
        y, cache = jax.vmap(lambda x: layer.forward(weights, x[None], mode))(x)
        return y[:, 0], cache

    def backward(weights, cache, dy):
        dx, grads = jax.vmap(lambda cache, dy: layer.backward(weights, cache, dy[None]))(cache, dy)
        return dx[:, 0], jax.tree.map(lambda grad: grad.sum(0), grads)

    return fn.Layer(
        layer.init, forward, backward, name="rows", parts={"": layer}, rebuild=lambda p: rows(p[""])
    )


def held(layer):
    """A wrapper that freezes its part's weights, by offering them as their own next values."""

    def forward(weights, x, mode):
        y, cache = layer.forward(weights, x, fn.INFERENCE)
        return y, fn.Kept(weights, cache)

    def backward(weights, cache, dy):
        return layer.backward(weights, cache.rest, dy)[0], jax.tree.map(jnp.zeros_like, weights)

    return fn.Layer(
        layer.init, forward, backward, name="held", parts={"": layer}, rebuild=lambda p: held(p[""])
    )


def centre():
    """Subtracts the batch's mean in training, and a running mean, which is state, at inference."""

    def init(key, x):
        return {"mean": fn.State(jnp.zeros((1, *x.shape[1:]), jnp.promote_types(x.dtype, jnp.float32)))}

    def forward(weights, x, mode):
        old = weights["mean"].value
        mean = x.mean(0, keepdims=True) if mode.training else old.astype(x.dtype)
        return x - mean, fn.Kept({"mean": 0.9 * old + 0.1 * mean}, fn.Static(mode.training))

    def backward(weights, cache, dy):
        return dy - dy.mean(0, keepdims=True) if cache.rest.value else dy, jax.tree.map(
            jnp.zeros_like, weights
        )

    return fn.Layer(init, forward, backward, name="centre")


def idx(array):
    array = np.asarray(array, np.uint8)
    return struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write_digits(folder, train=12, test=5, size=(28, 28), zipped=True):
    """A folder laid out as MNIST. Image `i` is filled with the value `i`, and has the label `i % 10`."""
    folder.mkdir(parents=True, exist_ok=True)
    for prefix, n in ("train", train), ("t10k", test):
        images = np.arange(n).reshape(n, 1, 1) + np.zeros(size)
        for name, content in ("images-idx3", idx(images)), ("labels-idx1", idx(np.arange(n) % 10)):
            path = folder / f"{prefix}-{name}-ubyte{'.gz' if zipped else ''}"
            path.write_bytes(gzip.compress(content) if zipped else content)
    return folder


def flax_nnx():
    """NNX uses JAX's internals, so it can lag the newest JAX. Its tests then run only with the oldest."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def by_jax(formula, args):
    def floats(*args):
        return jax.tree.map(lambda y: y.astype(float), formula(jnp, *args))

    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        both = jax.jit(lambda *args: (floats(*args), jax.jacrev(floats, range(len(args)))(*args)))
        return jax.device_get(both(*args))


def arrows(picture):
    """Each arrow as (the first line of one box, that of the other, its label)."""
    names = dict(re.findall(r'(n\d+) \[label="(.*?)(?:\\n|", fill)', re.sub(r".*->.*", "", picture.dot)))
    found = re.findall(r'(n\d+) -> (n\d+)(?: \[label=" (.*?)  ")?', picture.dot)
    return sorted((names[start], names[end], label) for start, end, label in found)
