"""Copies of the built-in layers, each of which can be built with one realistic bug.

`bug` names the line to get wrong. With `None`, a copy is right.
"""

import jax
import jax.numpy as jnp
from jax import lax

import funnet as fn
import oracles

NO_WEIGHTS = fn.identity().init


def dense(bug, features=6):
    def forward(weights, x, mode):
        y = x @ weights["kernel"]
        return y if bug == "forward forgets the bias" else y + weights["bias"][None], x

    def backward(weights, x, dy):
        kernel = weights["kernel"]
        dx, dkernel, dbias = dy @ kernel.T, x.T @ dy, dy.sum(0)
        match bug:
            case "kernel not transposed":
                dx = dy @ kernel
            case "operands swapped" | "operands swapped, not square":
                dkernel = dy.T @ x
            case "reshape for transpose":
                dkernel = (dy.T @ x).reshape(kernel.shape)
            case "bias averaged":
                dbias = dy.mean(0)
            case "kernel times the batch":
                dkernel *= len(x)
            case "bias not summed":
                dbias = dy
            case "bias of one example":
                dbias = dy[0]
            case "bias keeps its axis":
                dbias = dy.sum(0, keepdims=True)
            case "bias zero":
                dbias = jnp.zeros_like(dbias)
            case "descends":
                dkernel = -dkernel
            case "one entry in 10,000":
                dkernel = dkernel.at[37, 58].multiply(1.01)
            case "a thousandth too large":
                dx *= 1.001
            case "weight decay left in":
                dkernel += 1e-3 * kernel
            case "clipping left in":
                dx = jnp.clip(dy, -10, 10) @ kernel.T
            case "wrong dtype":
                dkernel = dkernel.astype(jnp.bfloat16)
            case "bias missing":
                return dx, {"kernel": dkernel}
            case "results swapped":
                return {"kernel": dkernel, "bias": dbias}, dx
            case "no dx":
                dx = None
        return dx, {"kernel": dkernel, "bias": dbias}

    return fn.Layer(fn.dense(features).init, forward, backward, name="copy", plain=oracles.dense)


def conv(bug, stride=1):
    def forward(weights, x, mode):
        return plain(weights, x, mode), x

    def backward(weights, x, dy):
        dx, dkernel = jnp.zeros_like(x), jnp.zeros_like(weights["kernel"])
        step = 1 if bug == "stride ignored" else stride
        for i, j in (0, 0), (0, 1), (1, 0), (1, 1):
            seen = jnp.s_[:, i : i + step * dy.shape[1] : step, j : j + step * dy.shape[2] : step]
            share = (
                dy @ (weights["kernel"][1 - i, 1 - j] if bug == "not mirrored" else weights["kernel"][i, j]).T
            )
            dx = dx.at[seen].set(share) if bug == "overlaps overwritten" else dx.at[seen].add(share)
            tap = (j, i) if bug == "height for width" else (i, j)
            dkernel = dkernel.at[tap].set(jnp.einsum("nhwi,nhwo->io", x[seen], dy))
        dbias = dy.mean((0, 1, 2)) if bug == "bias averaged" else dy.sum((0, 1, 2))
        return dx[:, :-1] if bug == "remainder dropped" else dx, {"kernel": dkernel, "bias": dbias}

    plain = oracles.conv2d(3, 2, stride)
    return fn.Layer(fn.conv2d(3, 2, stride).init, forward, backward, name="copy")


def pool(bug):
    def forward(weights, x, mode):
        n, h, w, c = x.shape
        tiles = (
            x.reshape(n, h // 2, 2, w // 2, 2, c).transpose(0, 1, 3, 5, 2, 4).reshape(n, h // 2, w // 2, c, 4)
        )
        winners = jax.nn.one_hot(tiles.argmax(-1), 4, dtype=x.dtype)
        match bug:
            case "every tie wins":
                winners = (tiles == tiles.max(-1, keepdims=True)).astype(x.dtype)
            case "spread evenly":
                winners = jnp.full_like(tiles, 1 / 4)
            case "last tie wins":  # This is no bug.
                winners = jax.nn.one_hot(3 - tiles[..., ::-1].argmax(-1), 4, dtype=x.dtype)
        return jnp.maximum(tiles.max(-1), 0) if bug == "starts from zero" else tiles.max(-1), winners

    def backward(weights, winners, dy):
        n, h, w, c = dy.shape
        order = (0, 1, 5, 2, 4, 3) if bug == "rows for columns" else (0, 1, 4, 2, 5, 3)
        return (winners * dy[..., None]).reshape(n, h, w, c, 2, 2).transpose(order).reshape(
            n, 2 * h, 2 * w, c
        ), ()

    return fn.Layer(NO_WEIGHTS, forward, backward, name="copy", plain=oracles.max_pool2d(2))


def elementwise(f, rule):
    """`rule` takes `(x, y, dy)`."""
    return fn.Layer(
        NO_WEIGHTS, lambda w, x, mode: (f(x), (x, f(x))), lambda w, c, dy: (rule(*c, dy), ()), name="copy"
    )


def dropout(bug):
    def forward(weights, x, mode):
        mask = jax.random.uniform(mode.key, x.shape, jnp.float32) < 0.75 if mode.training else None
        flag = mode.training if bug == "bare flag" else fn.Static(mode.training)
        return jnp.where(mask, x / 0.75, 0) if mode.training else x, (mask, flag)

    def backward(weights, cache, dy):
        mask, flag = cache
        if not (flag if bug == "bare flag" else flag.value):
            return dy / 0.75 if bug == "scaled at inference" else dy, ()
        if bug == "mask drawn again":
            mask = jax.random.uniform(jax.random.key(0), dy.shape, jnp.float32) < 0.75
        return jnp.where(mask, dy if bug == "not scaled" else dy / 0.75, 0), ()

    return fn.Layer(NO_WEIGHTS, forward, backward, name="copy")


def flatten(bug):
    def forward(weights, x, mode):
        shape = x.shape
        cache = {"bare shape": shape, "closure": lambda: shape}.get(bug, fn.Static(shape))
        return x.reshape(len(x), -1), cache

    def backward(weights, cache, dy):
        shape = cache if bug == "bare shape" else cache() if bug == "closure" else cache.value
        return dy if bug == "not reshaped" else dy.reshape(
            shape, order="F" if bug == "column order" else "C"
        ), ()

    return fn.Layer(NO_WEIGHTS, forward, backward, name="copy")


def cross_entropy(bug):
    """On the labels 0, 1, 2 and so on, so that it takes one array as the other copies do."""

    def forward(weights, z, mode):
        t = jnp.eye(*z.shape, dtype=z.dtype)
        return -(t * jax.nn.log_softmax(z)).sum(-1), jax.nn.softmax(z) - t

    def backward(weights, slope, dy):
        dz = slope if bug == "dy ignored" else dy[:, None] * slope
        return dz / len(dz) if bug == "mean taken twice" else dz, ()

    return fn.Layer(NO_WEIGHTS, forward, backward, name="copy")


def softmax_rule(axis):
    return lambda x, y, dy: y * (dy - (dy * y).sum(axis, keepdims=True))


def exact_gelu_rule(x, y, dy):
    return dy * ((1 + lax.erf(x / 2**0.5)) / 2 + x * jnp.exp(-x * x / 2) / (2 * jnp.pi) ** 0.5)


ROWS, WIDE, IMAGES = (5, 6), (5, 100), (2, 4, 6, 2)


def family(make, shape, *rows, **options):
    return {f"{make.__name__}: {bug}": (make(bug, **options), shape, *fault) for bug, *fault in rows}


def rules(**rows):
    return {name: (elementwise(f, rule), ROWS, "dx", kind) for name, (f, rule, kind) in rows.items()}


# Each is (layer, input shape, the array at fault, the kind of fault). Inputs have zeros and ties.
MUTANTS = {
    **family(
        dense,
        ROWS,
        ("kernel not transposed", "dx", "transposed"),
        ("operands swapped", "grads/kernel", "transposed"),
        ("bias averaged", "grads/bias", "batch"),
        ("kernel times the batch", "grads/kernel", "batch"),
        ("bias not summed", "grads/bias", "sum"),
        ("bias of one example", "grads/bias", "sum"),
        ("bias keeps its axis", "grads/bias", "shape"),
        ("bias zero", "grads/bias", "zero"),
        ("descends", "grads/kernel", "sign"),
        ("a thousandth too large", "dx", "factor"),
        ("weight decay left in", "grads/kernel", "offset"),
        ("clipping left in", "dx", "nonlinear"),
        ("wrong dtype", "grads/kernel", "dtype"),
        ("bias missing", "grads/bias", "structure"),
        ("results swapped", "backward", "structure"),
        ("no dx", "dx", "structure"),
        ("forward forgets the bias", "y", "value"),
    ),
    **family(
        dense,
        ROWS,
        ("operands swapped, not square", "grads/kernel", "transposed"),
        ("reshape for transpose", "grads/kernel", "transposed"),
        features=4,
    ),
    **family(dense, WIDE, ("one entry in 10,000", "grads/kernel", "value"), features=100),
    **family(
        conv,
        IMAGES,
        ("not mirrored", "dx", "transposed"),
        ("overlaps overwritten", "dx", "overwritten"),
        ("height for width", "grads/kernel", "transposed"),
        ("bias averaged", "grads/bias", "batch"),
    ),
    **family(
        conv, (2, 5, 6, 2), ("stride ignored", "dx", "route"), ("remainder dropped", "dx", "shape"), stride=2
    ),
    **family(
        pool,
        IMAGES,
        ("every tie wins", "dx", "ties"),
        ("spread evenly", "dx", "window"),
        ("rows for columns", "dx", "order"),
        ("starts from zero", "y", "value"),
    ),
    **family(
        dropout,
        ROWS,
        ("not scaled", "dx", "factor"),
        ("mask drawn again", "dx", "mask"),
        ("scaled at inference", "dx", "factor"),
        ("bare flag", "cache", "cache"),
    ),
    **family(
        flatten,
        IMAGES,
        ("bare shape", "cache", "cache"),
        ("closure", "cache", "cache"),
        ("not reshaped", "dx", "shape"),
        ("column order", "dx", "order"),
    ),
    **family(cross_entropy, ROWS, ("dy ignored", "dx", "ignored"), ("mean taken twice", "dx", "batch")),
    **rules(
        relu_masks_by_dy=(jax.nn.relu, lambda x, y, dy: dy * (dy > 0), "nonlinear"),
        relu_tests_y_at_least_zero=(jax.nn.relu, lambda x, y, dy: dy * (y >= 0), "unchanged"),
        relu_divides_by_x=(jax.nn.relu, lambda x, y, dy: dy * y / x, "nan"),
        sigmoid_uses_x=(jax.nn.sigmoid, lambda x, y, dy: dy * x * (1 - x), "input"),
        sigmoid_adds_epsilon=(jax.nn.sigmoid, lambda x, y, dy: dy * y * (1 - y) + 1e-3, "offset"),
        tanh_not_squared=(jnp.tanh, lambda x, y, dy: dy * (1 - y), "slope"),
        tanh_backwards=(jnp.tanh, lambda x, y, dy: dy * (y * y - 1), "sign"),
        softmax_diagonal_only=(jax.nn.softmax, lambda x, y, dy: dy * y * (1 - y), "diagonal"),
        softmax_sums_the_batch=(jax.nn.softmax, softmax_rule(0), "axis"),
        gelu_of_the_other_form=(jax.nn.gelu, exact_gelu_rule, "slope"),
    ),
}

SOUND = {
    "dense": (dense(None), ROWS),
    "conv": (conv(None), IMAGES),
    "strided conv": (conv(None, 2), (2, 5, 6, 2)),
    "pool": (pool(None), IMAGES),
    "dropout": (dropout(None), ROWS),
    "flatten": (flatten(None), IMAGES),
    "cross_entropy": (cross_entropy(None), ROWS),
    "softmax": (elementwise(jax.nn.softmax, softmax_rule(-1)), ROWS),
    "gelu": (elementwise(lambda x: jax.nn.gelu(x, approximate=False), exact_gelu_rule), ROWS),
}
