"""Plain definitions, `(weights, x, mode) -> y`, for `jax.vjp` to differentiate. None uses funnet."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def pair(value):
    return tuple(value) if isinstance(value, tuple) else (value, value)


def pads(padding):
    return padding.upper() if isinstance(padding, str) else [pair(axis) for axis in pair(padding)]


def biased(y, weights):
    return y + jnp.broadcast_to(weights["bias"], y.shape) if "bias" in weights else y


def dense(weights, x, mode):
    return biased(jnp.tensordot(x, weights["kernel"], 1), weights)


def lora_of_dense(scale):
    def plain(weights, x, mode):
        adapter = weights["adapters"]["kernel"]
        return (
            dense(lax.stop_gradient(weights["base"]), x, mode) + scale * (x @ adapter["down"]) @ adapter["up"]
        )

    return plain


def conv2d(features, window, stride=1, padding="valid", dilation=1, groups=1, bias=True):
    def plain(weights, x, mode):
        assert weights["kernel"].shape == (*pair(window), x.shape[-1] // groups, features)
        assert ("bias" in weights) == bias
        layout = ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(
            x, weights["kernel"], pair(stride), pads(padding), None, pair(dilation), layout, groups
        )
        return biased(y, weights)

    return plain


def max_pool2d(window, stride=None, padding="valid"):
    spatial = pads(padding)
    padding = spatial if isinstance(spatial, str) else [(0, 0), *spatial, (0, 0)]
    size, strides = (1, *pair(window), 1), (1, *pair(stride or window), 1)
    return lambda weights, x, mode: lax.reduce_window(x, -jnp.inf, lax.max, size, strides, padding)


def dropout(rate):
    def plain(weights, x, mode):
        if not mode.training:
            return x
        return x * jax.random.bernoulli(mode.key, jnp.float32(1 - rate), x.shape) / (1 - rate)

    return plain


def of(function):
    return lambda weights, x, mode: function(x)


relu = of(lambda x: jnp.where(x > 0, x, 0))
sigmoid = of(lambda x: 1 / (1 + jnp.exp(-x)))
tanh = of(lambda x: jnp.sinh(x) / jnp.cosh(x))
softmax = of(lambda x: jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True))
flatten = of(lambda x: jax.vmap(jnp.ravel)(x))


def loss(terms):
    def plain(weights, x, mode):
        y, t = x
        t = t.reshape(y.shape).astype(y.dtype) if t.size == y.size else jnp.eye(y.shape[-1], dtype=y.dtype)[t]
        return jax.vmap(jnp.sum)(terms(y, t))

    return plain


softmax_cross_entropy = loss(lambda z, t: -t * jnp.log(softmax((), z, None)))
sigmoid_cross_entropy = loss(lambda z, t: t * jnp.log(1 + jnp.exp(-z)) + (1 - t) * jnp.log(1 + jnp.exp(z)))
categorical_cross_entropy = loss(lambda p, t: -t * jnp.log(p))
sum_of_squares = loss(lambda y, t: 0.5 * jnp.square(y - t))
absolute_error = loss(lambda y, t: jnp.where(y > t, y - t, 0) + jnp.where(y < t, t - y, 0))
quartic = loss(lambda y, t: (y - t) ** 4 + jnp.cos(y))


def huber(delta):
    return loss(
        lambda y, t: jnp.where(abs(y - t) < delta, (y - t) ** 2 / 2, delta * (abs(y - t) - delta / 2))
    )


def cross_entropy(smoothing=0.0, class_weights=None, ignore=None):
    """PyTorch's form: a mixture of the target's own loss and the mean loss of all the classes."""

    def plain(weights, x, mode):
        z, t = x
        costs = -jnp.log(softmax((), z, None))
        if class_weights is not None:
            costs = costs * jnp.broadcast_to(jnp.array(class_weights), z.shape)
        if t.shape == z.shape:
            counted, own = True, (t * costs).sum(-1)
        else:
            counted = True if ignore is None else t != ignore
            own = jnp.take_along_axis(costs, jnp.where(counted, t, 0)[..., None], -1)[..., 0]
        return jax.vmap(jnp.sum)(jnp.where(counted, (1 - smoothing) * own + smoothing * costs.mean(-1), 0))

    return plain


def modes(mode, n):
    keys = [None] * n if mode.key is None else jax.random.split(mode.key, n)
    return [type(mode)(mode.training, key) for key in keys]


def chain(plains):
    """`plains` maps each part's key to its definition, in the order they run."""

    def plain(weights, x, mode):
        for (at, part), part_mode in zip(plains.items(), modes(mode, len(plains)), strict=True):
            x = part(weights[at], x, part_mode)
        return x

    return plain


def over_time(plain2d):
    """A 1-D window is a 2-D one on an image of width 1."""

    def plain(weights, x, mode):
        wider = {**weights, "kernel": weights["kernel"][:, None]} if weights else weights
        return plain2d(wider, x[:, :, None], mode)[:, :, 0]

    return plain


def column(padding):
    return padding if isinstance(padding, str) else (padding, 0)


def conv1d(features, window, stride=1, padding="valid", dilation=1, groups=1, bias=True):
    return over_time(conv2d(features, (window, 1), (stride, 1), column(padding), (dilation, 1), groups, bias))


def max_pool1d(window, stride=None, padding="valid"):
    return over_time(max_pool2d((window, 1), (stride or window, 1), column(padding)))


def avg_pool1d(window, stride=None, padding="valid"):
    return over_time(avg_pool2d((window, 1), (stride or window, 1), column(padding)))


def avg_pool2d(window, stride=None, padding="valid"):
    def total(x):
        ones = {"kernel": jnp.ones((*pair(window), 1, x.shape[-1]), x.dtype)}
        return conv2d(x.shape[-1], window, stride or window, padding, 1, x.shape[-1], False)(ones, x, None)

    return lambda weights, x, mode: total(x) / total(jnp.ones_like(x))


def conv_transpose2d(features, window, stride=1, padding="valid", dilation=1, bias=True):
    """Padding in numbers crops the output, as in PyTorch."""
    spans = [(k - 1) * d for k, d in zip(pair(window), pair(dilation), strict=True)]
    edges = pads(padding)
    if not isinstance(edges, str):
        edges = [(span - low, span - high) for span, (low, high) in zip(spans, edges, strict=True)]
    return lambda weights, x, mode: biased(
        lax.conv_transpose(x, weights["kernel"], pair(stride), edges, pair(dilation)), weights
    )


def upsample2d(factor, method="nearest"):
    def enlarged(x):
        sides = (n * times for n, times in zip(x.shape[1:3], pair(factor), strict=True))
        return jax.image.resize(x, (len(x), *sides, x.shape[-1]), method)

    return of(enlarged)


def upsample1d(factor, method="nearest"):
    return over_time(upsample2d((factor, 1), method))


def first_maximum(x):
    flat = x.reshape(len(x), -1, 1, x.shape[-1])
    return max_pool2d((flat.shape[1], 1))((), flat, None)[:, 0, 0]


global_max_pool = of(first_maximum)
global_avg_pool = of(lambda x: x.mean(range(1, x.ndim - 1)))
last_step = of(lambda x: x[:, -1])
log_softmax = of(lambda x: jnp.log(softmax((), x, None)))
softplus = of(lambda x: jnp.log(1 + jnp.exp(x)))
silu = of(lambda x: x / (1 + jnp.exp(-x)))
gelu = of(lambda x: x * (1 + jnp.tanh((2 / jnp.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2)
exact_gelu = of(lambda x: x * jax.scipy.stats.norm.cdf(x))
add = of(sum)
concat = of(lambda x: jnp.concatenate(x, -1))


def elu(alpha):
    return of(lambda x: jnp.where(x > 0, x, alpha * (jnp.exp(x) - 1)))


def leaky_relu(slope):
    return of(lambda x: slope * x + (1 - slope) * relu((), x, None))


def scaled(normal, weights):
    return biased(normal * jnp.broadcast_to(dict(weights).get("scale", 1), normal.shape), weights)


def standardised(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + epsilon)


def layer_norm(epsilon=1e-5):
    return lambda weights, x, mode: scaled(standardised(x, -1, epsilon), weights)


def rms_norm(epsilon=1e-5):
    return lambda weights, x, mode: scaled(x / jnp.sqrt((x * x).mean(-1, keepdims=True) + epsilon), weights)


def group_norm(groups, epsilon=1e-5):
    def plain(weights, x, mode):
        blocks = [standardised(block, range(1, x.ndim), epsilon) for block in jnp.split(x, groups, -1)]
        return scaled(jnp.concatenate(blocks, -1), weights)

    return plain


def batch_norm(epsilon=1e-5):
    def plain(weights, x, mode):
        if mode.training and x.size > x.shape[-1]:
            return scaled(standardised(x, range(x.ndim - 1), epsilon), weights)
        mean, var = (
            lax.stop_gradient(jnp.broadcast_to(weights[at].value, x.shape)) for at in ("mean", "var")
        )
        return scaled((x - mean) / jnp.sqrt(var + epsilon), weights)

    return plain


def embedding(weights, ids, mode):
    return jax.nn.one_hot(ids, len(weights["table"]), dtype=weights["table"].dtype) @ weights["table"]


def position_embedding(weights, x, mode):
    return x + weights["table"][None, : x.shape[1]]


def rnn_step(weights, x, h):
    h = jnp.tanh(biased(x @ weights["input_kernel"] + h @ weights["hidden_kernel"], weights))
    return h, h


def lstm_step(weights, x, state):
    gates = biased(x @ weights["input_kernel"] + state[0] @ weights["hidden_kernel"], weights)
    i, f, g, o = jnp.split(gates, 4, -1)
    c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), (jax.nn.sigmoid(o) * jnp.tanh(c), c)


def gru_step(weights, x, h):
    xr, xz, xn = jnp.split(biased(x @ weights["input_kernel"], weights), 3, -1)
    hr, hz, hn = jnp.split(h @ weights["hidden_kernel"], 3, -1)
    n = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * (hn + weights["hidden_bias"][None]))
    h = n + jax.nn.sigmoid(xz + hz) * (h - n)
    return h, h


def recurrent(name, features, carry=False):
    step = {"rnn": rnn_step, "lstm": lstm_step, "gru": gru_step}[name]
    widths = (features, features) if name == "lstm" else features
    return recurrence(lambda weights, x, mode: step(weights, *x), widths, carry)


def recurrence(cell, features, carry=False):
    def plain(weights, x, mode):
        x, state = x if carry else (x, None)
        if state is None:
            state = jax.tree.map(lambda n: jnp.zeros((len(x), n), x.dtype), features)
        ys = []
        for row, row_mode in zip(jnp.unstack(x, axis=1), modes(mode, x.shape[1]), strict=True):
            y, state = cell(weights, (row, state), row_mode)
            ys.append(y)
        return (jnp.stack(ys, 1), state) if carry else jnp.stack(ys, 1)

    return plain


def kept_scores(seeds, keys, keep):
    """Attention's dropout mask, from each query's seed. It takes NumPy's arrays or JAX's."""
    h = seeds[..., None] + (np.arange(keys) * 0x9E3779B9).astype(np.uint32).reshape(*[1] * seeds.ndim, keys)
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        h = (h ^ h // 2**shift) * np.uint32(factor)
    return h // 256 < round(keep * 2**24)


def turned(x, base):
    """Rotary positions, as a product of complex numbers."""
    if base is None:
        return x
    real, imaginary = jnp.split(x, 2, -1)
    angles = np.outer(np.arange(x.shape[1]), base ** -(np.arange(0, x.shape[-1], 2) / x.shape[-1]))
    points = lax.complex(real, imaginary) * np.exp(1j * angles)[None]
    return jnp.concatenate([points.real, points.imag], -1).astype(x.dtype)


def attention(heads, causal=False, bias=True, kv_heads=None, head_features=None, rotary=None, dropout=0):
    def plain(weights, x, mode):
        x, memory = x if isinstance(x, tuple) else (x, x)
        q = jnp.split(dense(weights["query"], x, mode), heads, -1)
        k, v = (jnp.split(dense(weights[at], memory, mode), kv_heads or heads, -1) for at in ("key", "value"))
        assert q[0].shape[-1] == (head_features or x.shape[-1] // heads)
        hidden = jnp.triu(jnp.ones((1, x.shape[1], memory.shape[1]), bool), 1) & causal
        mixed = []
        for head, queries in enumerate(q):
            own = head * len(k) // heads
            scores = turned(queries, rotary) @ turned(k[own], rotary).mT / queries.shape[-1] ** 0.5
            p = jax.nn.softmax(jnp.where(hidden, -jnp.inf, scores))
            if dropout and mode.training:
                seeds = jax.random.bits(mode.key, (len(x), heads, x.shape[1]), "uint32")[:, head]
                p = p * kept_scores(seeds, memory.shape[1], 1 - dropout) / (1 - dropout)
            mixed.append(p @ v[own])
        return dense(weights["out"], jnp.concatenate(mixed, -1), mode)

    return plain


def dot_product_attention(causal=False, window=None, scale=None, dropout=0):
    def plain(weights, x, mode):
        (q, k, v, *bias), mixed = x, []
        (batch, time, heads, width), keys = q.shape, k.shape[1]
        bias = jnp.broadcast_to(bias[0] if bias else 0, (batch, heads, time, keys))
        seen = np.array(
            [
                [(j <= i or not causal) and abs(i - j) < (window or 1e9) for j in range(keys)]
                for i in range(time)
            ]
        )
        for head in range(heads):
            own = head * k.shape[2] // heads
            scores = q[:, :, head] @ k[:, :, own].mT * (scale or width**-0.5) + bias[:, head]
            p = jax.nn.softmax(jnp.where(seen[None], scores, -1e30)) * seen[None]
            if dropout and mode.training:
                seeds = jax.random.bits(mode.key, (batch, heads, time), "uint32")[:, head]
                p = p * kept_scores(seeds, keys, 1 - dropout) / (1 - dropout)
            mixed.append(p @ v[:, :, own])
        return jnp.stack(mixed, 2)

    return plain


def windowed_attention(heads, **options):
    def plain(weights, x, mode):
        q, k, v = (
            dense(weights[at], x, mode).reshape(*x.shape[:2], heads, -1) for at in ("query", "key", "value")
        )
        return dense(
            weights["out"], dot_product_attention(**options)((), (q, k, v), mode).reshape(x.shape), mode
        )

    return plain


def first_step(weights, x, mode):
    return x[:, 0]


def class_token(weights, x, mode):
    return jnp.stack([jnp.vstack([weights["token"], row]) for row in x])


def repeat_with_side(part, times):
    def plain(weights, given, mode):
        x, side = given
        for at, own_mode in enumerate(modes(mode, times)):
            x = part(jax.tree.map(lambda stack, at=at: stack[at], weights), (x, side), own_mode)
        return x

    return plain


def residual(part):
    return lambda weights, x, mode: jax.tree.map(jnp.add, x, part(weights, x, mode))


def frozen(part):
    return lambda weights, x, mode: part(lax.stop_gradient(weights), x, type(mode)(False, None))


def parallel(plains):
    return lambda weights, x, mode: tuple(
        part(weights[at], own, own_mode)
        for (at, part), own, own_mode in zip(plains.items(), x, modes(mode, len(plains)), strict=True)
    )


def branch(plains):
    return lambda weights, x, mode: parallel(plains)(weights, [x] * len(plains), mode)


def repeat(part, times):
    def plain(weights, x, mode):
        each = [jax.tree.map(lambda stack, at=at: stack[at], weights) for at in range(times)]
        return chain(dict.fromkeys(range(times), part))(each, x, mode)

    return plain


def reversible(f, g, times):
    def block(weights, x, mode):
        (a, b), (f_mode, g_mode) = jnp.split(x, 2, -1), modes(mode, 2)
        a = a + f(weights["f"], b, f_mode)
        return jnp.concatenate([a, b + g(weights["g"], a, g_mode)], -1)

    return repeat(block, times)


def bidirectional(part, reverse):
    def against_time(weights, x, mode):
        y = reverse(weights, x[:, ::-1], mode)
        return y[:, ::-1] if y.ndim > 2 else y

    both = branch({"forward": part, "backward": against_time})
    return lambda weights, x, mode: jnp.concatenate(both(weights, x, mode), -1)


def tied(first, body, held=False):
    def plain(weights, x, mode):
        table = weights["embedding"]["table"]
        hidden = chain({"embedding": first, "body": body})(weights, x, mode)
        return hidden @ (lax.stop_gradient(table) if held else table).T

    return plain


def wire(function, **plains):
    def plain(weights, x, mode):
        calls = itertools.count()

        def run(name, x):
            key = None if mode.key is None else jax.random.fold_in(mode.key, next(calls))
            return plains[name](weights[name], x, type(mode)(mode.training, key))

        return function(x, **{name: functools.partial(run, name) for name in plains})

    return plain
