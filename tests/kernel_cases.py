"""Random calls of each native kernel, with what they must give by its definition in NumPy's float64.

A case takes a `Draw`, and yields `(kernel, arrays, settings, expected)`. The definitions use nothing of
funnet's. A gradient kernel gets the forward kernel's expected results, not its computed ones.
"""

import inspect
import itertools
import math
from unittest import mock

import numpy as np

import funnet as fn
import oracles
from funnet.layers import activations, channel_norm, norms, through_time
from funnet.ops import attention, backend, convolution, cross_entropy, dense, pooling, quantize, rows
from funnet.ops import products as per_example
from funnet.ops.window import Window
from funnet.ops.xla_attention import Attended
from funnet.trainer import chunks, formulas

with mock.patch("funnet.layers.recurrent.recurrent_layer", lambda name, cell, *others: cell):
    CELLS = {name: inspect.unwrap(getattr(fn, name))(1) for name in ("rnn", "lstm", "gru")}

# Around each width of a vector and of a panel.
SIZES = [1, 1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 65]


class Draw:
    """Seeds take turns: normal values, whole numbers that tie, a NaN or infinity, and a size of zero."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.kind = ["normal", "ties", "spoiled", "ties", "spoiled", "empty"][seed % 6]

    def one_of(self, *options):
        return options[self.rng.integers(len(options))]

    def size(self, *larger):
        is_zero = self.kind == "empty" and self.rng.random() < 0.4
        return 0 if is_zero else self.one_of(*self.one_of(SIZES, larger or SIZES))

    def batch(self):
        return self.one_of(0, 0, 1) if self.kind == "empty" else self.one_of(1, 2, 3, 9)

    def values(self, *shape, whole=False, spoilers=(np.nan, np.inf, -np.inf)):
        is_whole = whole or self.kind == "ties"
        values = self.rng.integers(-2, 3, shape) if is_whole else self.rng.normal(size=shape)
        values = values.astype(np.float32).astype(np.float64)
        if self.kind == "spoiled" and values.size and self.rng.random() < 0.4:
            values.flat[self.rng.integers(values.size)] = self.one_of(*spoilers)
        return values

    def window(self, pooled=False):
        axes = []
        for _ in range(2):
            size, stride = self.one_of(1, 2, 3, 3, 5), self.one_of(1, 1, 1, 2, 3)
            dilation = 1 if pooled else self.one_of(1, 1, 1, 2)
            pads = tuple(int(n) for n in self.rng.integers(size if pooled else size + 1, size=2))
            space = max((size - 1) * dilation + 1 - sum(pads), 1) + self.one_of(0, 1, 4, 7, 12, 26)
            axes.append((space, size, stride, dilation, pads))
        return Window(*zip(*axes, strict=True))


def summed(axes, *factors):
    """`einsum` by NumPy's own loops, which never skip a zero."""
    return np.einsum(axes, *factors, optimize=False)


def product(a, b):
    """`a @ b` for large factors. BLAS may skip a zero, so it gets none of the terms with NaN or infinity."""
    plain = (np.isfinite(a).all(axis=-2) & np.isfinite(b).all(axis=-1)).all(axis=tuple(range(a.ndim - 2)))
    if plain.all():
        return a @ b
    return a[..., plain] @ b[..., plain, :] + summed("...ij,...jk->...ik", a[..., ~plain], b[..., ~plain, :])


def padded(x, window, fill):
    return np.pad(x, [(0, 0), *window.padding, (0, 0)], constant_values=fill)


def cropped(x, window):
    (top, _), (left, _) = window.padding
    return x[:, top : top + window.space[0], left : left + window.space[1]]


def taps(window):
    """For each tap in order, the index of what it sees in the padded input."""
    axes = []
    for n, k, s, d, pads in zip(*vars(window).values(), strict=True):
        axes.append([slice(t * d, n + sum(pads) - (k - 1 - t) * d, s) for t in range(k)])
    return [(slice(None), *place) for place in itertools.product(*axes)]


def pooled(x, window):
    seen = np.stack([padded(x, window, -np.inf)[tap] for tap in taps(window)])
    return seen.max(axis=0), seen.argmax(axis=0).astype(np.int8)


def sent_back(shares, window):
    """The sum of each tap's share, at the place that the tap saw."""
    dx = padded(np.zeros((len(shares[0]), *window.space, shares[0].shape[-1])), window, 0)
    for tap, share in zip(taps(window), shares, strict=True):
        dx[tap] += share
    return cropped(dx, window)


def unpooled(winners, dy, window):
    return sent_back([np.where(winners == tap, dy, 0) for tap in range(math.prod(window.size))], window)


def dense_case(draw):
    return dense_calls(draw, draw.size(4, 32, 130, 530), draw.size(257, 300, 800), draw.size(128, 144, 270))


def tall_dense_case(draw):
    """So many rows that the products go a strip at a time, even with 16 threads."""
    return dense_calls(draw, draw.one_of(1025, 1700, 8300), draw.size(9, 9, 270), draw.size())


def short_dense_case(draw):
    """So few rows that the kernel is read a strip at a time."""
    return dense_calls(
        draw, draw.one_of(1, 2, 4, 5, 32), draw.one_of(256, 301, 803), draw.one_of(128, 144, 272, 259)
    )


def wide_dense_case(draw):
    """Rows of 4 kB are copied. The sizes are just large enough for that, in x or in dy."""
    n, other = draw.one_of(64, 67), draw.one_of(1024, 1031)
    return dense_calls(draw, n, *draw.one_of((1024, other), (other, 1024)))


def dense_calls(draw, n, i, o):
    x, kernel, bias, dy = draw.values(n, i), draw.values(i, o), draw.values(o), draw.values(n, o)
    y, dx = product(x, kernel) + bias, product(dy, kernel.T)
    yield dense._affine, (x, kernel, bias), {}, y
    yield dense._times_transposed, (dy, kernel), {}, dx
    left = draw.values(n, rank := draw.one_of(0, 1, 8, 300))
    up, down = draw.values(rank, o), draw.values(rank, i)
    yield dense._affine_of_parts, (x, kernel, bias, left, up), {}, y + product(left, up)
    yield dense._times_transposed_parts, (dy, kernel, left, down), {}, dx + product(left, down)
    dkernel, dbias = product(x.T, dy), dy.sum(axis=0)
    yield dense._weight_gradients, (x, dy), {}, (dkernel, dbias)
    yield dense.add_weight_gradients, (kernel, x, dy), {}, (kernel + dkernel, dbias)
    examples, positions = min(draw.batch(), 2 if i * o >= 2**20 else 9), draw.size(300)
    x, dy = draw.values(examples, positions, i), draw.values(examples, positions, o)
    yield per_example._outer_products, (x, dy), {}, product(x.mT, dy)


def convolution_case(draw):
    return convolution_calls(draw, draw.window(), max(draw.size(), 1))


def narrow_convolution_case(draw):
    """Features that fit one vector, and a window that moves one pixel at a time along a wide row."""
    down = (pair[0] for pair in vars(draw.window()).values())
    across = draw.one_of(12, 17, 45), draw.one_of(2, 3, 4), 1, 1, tuple(draw.rng.integers(3, size=2).tolist())
    return convolution_calls(draw, Window(*zip(down, across, strict=True)), draw.one_of(1, 3, 4, 4, 7, 8, 16))


def winograd_case(draw):
    """A 3×3 window that moves one pixel at a time, with enough channels and outputs for Winograd's method."""
    pads = draw.rng.integers(4, size=(2, 2))
    outputs = np.array([draw.one_of(5, 6, 9, 14, 23) for _ in range(2)])
    space, pads = (outputs + 2 - pads.sum(axis=1)).tolist(), tuple(map(tuple, pads.tolist()))
    window = Window(tuple(space), (3, 3), (1, 1), (1, 1), pads)
    n, (c, f) = draw.one_of(256, 256, 1100) // outputs.prod() + 1, draw.rng.choice([16, 17, 24, 33, 65], 2)
    return convolution_calls(draw, window, int(f), (int(n), int(c)))


def wide_convolution_case(draw):
    """Enough channels and features for tasks to take slices of them."""
    stride, side = draw.one_of(1, 1, 2), draw.one_of(6, 7)
    window = Window((side, side), (3, 3), (stride, stride), (1, 1), ((1, 1), (1, 1)))
    return convolution_calls(draw, window, draw.one_of(20, 130), (8, draw.one_of(20, 131)))


def depthwise_case(draw):
    window, n, c = draw.window(), draw.batch(), max(draw.size(), 2)
    x, kernel, bias = draw.values(n, *window.space, c), draw.values(*window.size, 1, c), draw.values(c)
    seen, factors = [padded(x, window, 0)[tap] for tap in taps(window)], kernel.reshape(-1, c)
    y, settings = sum(map(np.multiply, seen, factors)) + bias, dict(op=convolution.Convolution(window, c))
    dy = draw.values(*y.shape)
    yield convolution._output, (x, kernel, bias), settings, y
    yield (
        convolution._input_gradient,
        (kernel, dy, None),
        settings,
        sent_back([dy * f for f in factors], window),
    )
    grads = np.array([(each * dy).sum(axis=(0, 1, 2)) for each in seen]), dy.sum(axis=(0, 1, 2))
    yield convolution._weight_gradients, (x, dy, None), settings, grads


def convolution_calls(draw, window, f, batch_and_channels=None):
    n, c = batch_and_channels or (draw.batch(), max(draw.size(), 1))
    pool = tuple(map(min, draw.one_of((1, 1), (1, 1), (2, 2), (2, 2), (3, 2), (4, 1)), window.output))
    relu = draw.one_of(False, True)
    settings = dict(op=convolution.Convolution(window, 1, None if pool == (1, 1) else pool, relu))
    is_fused = relu or pool != (1, 1)  # Whole numbers add exactly, so rounding picks no winner.
    shapes = (n, *window.space, c), (*window.size, c, f), (f,)
    x, kernel, bias = (draw.values(*shape, whole=is_fused) for shape in shapes)
    kernel[kernel == 0] = draw.one_of(0, 3, 3, 3)  # A zero rules out Winograd's method.
    seen, matrices = [padded(x, window, 0)[tap] for tap in taps(window)], kernel.reshape(-1, c, f)
    y = sum(summed("nhwc,cf->nhwf", *pair) for pair in zip(seen, matrices, strict=True)) + bias
    tiles, winners = Window(y.shape[1:3], pool, pool, (1, 1), ((0, 0), (0, 0))), None
    if is_fused:
        y, winners = pooled(y, tiles)
    if relu:
        y, winners = np.maximum(y, 0), np.where(y > 0, winners, np.int8(-1))
    yield convolution._output, (x, kernel, bias), settings, (y, winners)
    dy = draw.values(*y.shape)
    full = unpooled(winners, dy, tiles) if is_fused else dy
    dx = sent_back([summed("nhwf,cf->nhwc", full, matrix) for matrix in matrices], window)
    yield convolution._input_gradient, (kernel, dy, winners), settings, dx
    dkernel = np.reshape([summed("nhwc,nhwf->cf", each, full) for each in seen], kernel.shape)
    grads = dkernel, full.sum(axis=(0, 1, 2))
    yield convolution._weight_gradients, (x, dy, winners), settings, grads
    each = np.concatenate([summed("nhwc,nhwf->ncf", tap, full) for tap in seen], axis=1)
    yield per_example._patch_products, (x, dy, winners), settings, each


def pooling_case(draw):
    window = draw.window(pooled=True)
    x, settings = draw.values(draw.batch(), *window.space, draw.size()), dict(window=window)
    y, winners = pooled(x, window)
    dy = draw.values(*y.shape)
    yield pooling.max_and_winner, (x,), settings, (y, winners)
    yield pooling.route_to_winner, (winners, dy), settings, unpooled(winners, dy, window)
    yield pooling.add_up, (x,), settings, sum(padded(x, window, 0)[tap] for tap in taps(window))
    yield pooling.share_out, (dy,), settings, sent_back([dy] * len(taps(window)), window)


def channel_norm_case(draw):
    sets, n, c = draw.one_of(1, 1, 2, 5), draw.size(700, 4099), draw.size(100, 259)
    x, dy, activation, measured = (
        draw.values(sets, n, c),
        draw.values(sets, n, c),
        draw.one_of(0, 1, 2),
        draw.one_of(False, True),
    )
    far = (x + 100).astype(np.float32).astype(np.float64)
    mean = far.sum(axis=1, keepdims=True) / n
    yield (
        channel_norm.moments,
        (far, None),
        dict(by_example=sets > 1),
        (mean, ((far - mean) ** 2).sum(axis=1) / n),
    )
    (mean, inverse), (scale, bias) = draw.values(2, sets, 1, c, whole=True), draw.values(2, c, whole=True)
    x = np.round(x * 8) / 8  # So rounding cannot move a value across ReLU's kink.
    x_hat, given, settings = (
        (x - mean) * inverse,
        (x, mean, inverse, scale, bias),
        dict(activation=activation),
    )
    y = x_hat * scale + bias
    yield channel_norm._normalize, given, settings, [y, np.maximum(y, 0), y * sigmoid(y)][activation]
    g = [dy, np.where(y > 0, dy, 0), dy * derivative(lambda y: y * sigmoid(y), y)][activation]
    yield channel_norm._sums, (*given, dy), settings, ((g * x_hat).sum(axis=1), g.sum(axis=1))
    shift, slope = draw.values(2, sets, 1, c) if measured else (None, None)
    dx = (3 * g * scale - (shift + x_hat * slope if measured else 0)) * inverse
    yield (
        channel_norm._input_gradient,
        (*given, dy, 3 * scale, shift, slope),
        settings | dict(measured=measured),
        dx,
    )


def derivative(f, x):
    """By central differences, of a function whose slope is flat far from zero."""
    near = np.clip(x, -200, 200)
    return ((f(near + 1e-6) - f(near - 1e-6)) / 2e-6).astype(np.float32)


def layer_norm_case(draw):
    n, f, centered = draw.size(300, 1100), draw.size(100, 259), draw.one_of(False, True)
    x, dy, scale, bias = draw.values(n, f), draw.values(n, f), draw.values(f), draw.values(f)
    mean = x.sum(axis=1) / f if centered else np.zeros(n)
    inverse = (((x.T - mean) ** 2).sum(axis=0) / f + 0.125) ** -0.5
    x_hat, settings = ((x.T - mean) * inverse).T, dict(centered=centered)
    yield (
        norms._normalize_rows,
        (x, scale, bias, np.float64(0.125)),
        settings,
        (x_hat * scale + bias, mean, inverse),
    )
    g = (dy * scale).T
    dx = (g - (g.sum(axis=0) / f if centered else 0) - x_hat.T * ((g * x_hat.T).sum(axis=0) / f)) * inverse
    expected = dx.T, (dy * x_hat).sum(axis=0), dy.sum(axis=0)
    yield norms._normalize_rows_back, (x, mean[:, None], inverse[:, None], scale, dy), settings, expected


def gated_case(draw):
    x, dy = draw.values(2, draw.size(1000, 50_001))
    x = x * draw.one_of(1, 1, 4, 2.0**40)

    def gelu(x):
        return x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2

    for f in gelu, lambda x: x * sigmoid(x):
        yield activations._gated, (x,), dict(gelu=f is gelu), f(x)
        yield activations._gated_back, (x, dy), dict(gelu=f is gelu), dy * derivative(f, x)


def cross_entropy_case(draw):
    n, classes = draw.size(300), max(draw.size(1031), 1)
    z, labels = draw.values(n, classes) * draw.one_of(1, 64), draw.rng.integers(classes + 1, size=(n, 1))
    shifted = z - z.max(axis=1, keepdims=True)
    total = np.exp(shifted).sum(axis=1, keepdims=True)
    chosen = np.take_along_axis(np.pad(shifted, ((0, 0), (0, 1)), constant_values=np.nan), labels, axis=1)
    yield cross_entropy._softmax_and_loss, (z, labels), {}, (np.exp(shifted) / total, np.log(total) - chosen)


def formula_case(draw):
    """Adam's update, with a step of each other operation."""
    shape = max(draw.size(300), 1), max(draw.size(129), 1)
    w, m, g, v = *draw.values(3, *shape), abs(draw.values(*shape))
    scalars, is_wanted = (
        np.array([0.5, draw.one_of(0.25, 0.25, 0), draw.one_of(0, 1)]),
        draw.one_of(True, True, False),
    )
    half, epsilon, flag = scalars
    new_m, new_v = m * half + g, g * g + v
    new_w = np.minimum(np.maximum(w - new_m / (np.sqrt(new_v) + epsilon), np.sign(g)), half) + (
        g if flag else 0
    )
    names = ["w", "m", "v", "g", "half", "epsilon", "flag", *"abcdefhijklno"]
    steps = "mul m half, add a g, mul g g, add c v, sqrt d d, add e epsilon, "
    steps += "div b f, sub w h, sign g g, max i j, min k half, only g flag, add l n"
    operations = ["add", "sub", "mul", "div", "max", "min", "sqrt", "sign", "only"]
    coded = tuple(
        (operations.index(f), names.index(a), names.index(b)) for f, a, b in map(str.split, steps.split(","))
    )
    settings = dict(formula=formulas.Formula(4, coded, tuple(map(names.index, "obd"))))
    old, new = [w, m, v, g], [new_w, new_m, new_v]

    def bounds(arrays, are_known):
        return np.array(
            [[a.min(), a.max()] if are_known and np.isfinite(a).all() else [np.nan] * 2 for a in arrays]
        )

    is_spoiled = (~np.isfinite(new_w) & (new_w != w)).any()
    yield formulas.spoils, (old, scalars, bounds(old, draw.one_of(False, True))), settings, float(is_spoiled)
    yield (
        formulas.written,
        (old, scalars, np.array(is_wanted)),
        settings,
        (new if is_wanted else old[:3], bounds(new, is_wanted)),
    )


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def step(name, a, b, state):
    """The new state, and the cell's cache."""
    if name == "rnn":
        return (np.tanh(a + b),), [np.tanh(a + b)]
    if name == "lstm":
        i, f, g, o = np.split(a + b, 4, axis=1)
        c = sigmoid(f) * state[1] + sigmoid(i) * np.tanh(g)
        return (sigmoid(o) * np.tanh(c), c), [sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o), np.tanh(c)]
    (r, z, _), a_n, b_n = np.split(sigmoid(a + b), 3, axis=1), np.split(a, 3, 1)[2], np.split(b, 3, 1)[2]
    n = np.tanh(a_n + r * b_n)
    return ((1 - z) * n + z * state[0],), [r, z, n, b_n]


def step_back(name, a, b, state, dnew):
    """The gradients of `a`, `b` and the state, by complex steps: each feature depends on its own alone."""
    features = state[0].shape[1]

    def slope(a, b, state):
        return sum(d * new.imag / 1e-30 for d, new in zip(dnew, step(name, a, b, state)[0], strict=True))

    nudges = 1e-30j * np.repeat(np.eye(CELLS[name].gates), features, axis=1)
    da = np.hstack([slope(a + nudge, b, state) for nudge in nudges])
    db = np.hstack([slope(a, b + nudge, state) for nudge in nudges])
    moved = ([s + 1e-30j * (at == own) for at, s in enumerate(state)] for own in range(len(state)))
    return da, db, [slope(a, b, each) for each in moved]


def recurrent_case(draw):
    name, time, n, f = draw.one_of(*CELLS), draw.batch(), draw.batch(), draw.size()
    cell, finite = CELLS[name], Draw(0)
    width, real, finite.rng = cell.gates * f, draw.rng.random((time, n)) < 0.8, draw.rng
    kernel, bias = finite.values(f, width) / 8, finite.values(width)
    a = draw.values(time, n, width, spoilers=[np.nan]) * draw.one_of(1, 1, 32)
    first, dlast = (tuple(finite.values(cell.states, n, f)) for _ in range(2))
    states, caches, state = np.zeros((cell.states, time, n, f)), [], first
    for t in range(time):
        states[:, t] = state
        new, cache = step(name, a[t], summed("nf,fw->nw", state[0], kernel) + bias, state)
        state = tuple(np.where(real[t, :, None], *pair) for pair in zip(new, state, strict=True))
        caches.append(cache)
    caches = np.reshape(caches, (time, {"rnn": 1, "lstm": 5, "gru": 4}[name], n, f)).swapaxes(0, 1)
    yield through_time._steps, (kernel, real, bias, a, first), dict(cell=cell), (state, states, caches)
    if np.isnan(a).any():
        return  # A complex step spreads NaN further than the derivative does.
    dy, dstate, (da, db) = finite.values(time, n, f), dlast, np.zeros((2, time, n, width))
    for t in reversed(range(time)):
        dnew, b = (dstate[0] + dy[t], *dstate[1:]), states[0, t] @ kernel + bias
        own_da, own_db, dold = step_back(name, a[t], b, states[:, t], dnew)
        da[t], db[t], dold[0] = (
            own_da * real[t, :, None],
            own_db * real[t, :, None],
            dold[0] + own_db @ kernel.T,
        )
        dstate = [np.where(real[t, :, None], *pair) for pair in zip(dold, dnew, strict=True)]
    steps = tuple(states), caches[0] if name == "rnn" else tuple(caches)
    expected = dstate, da, db if name == "gru" else None
    yield through_time._steps_back, (kernel, real, steps, dy, dlast), dict(cell=cell), expected


def attention_case(draw):
    n, heads, width = min(draw.batch(), 2), draw.one_of(1, 2, 3), max(draw.size(), 1)
    time = draw.size(64, 130, 200)
    keys = draw.one_of(time, time, draw.size(48, 97))
    limits, numbers = np.tile(np.arange(time), (n, 1)), np.tile(np.arange(keys), (n, 1))
    limits += draw.one_of(0, 0, -3, 999)  # Causal, with queries that see nothing, or with no mask.
    numbers += 9999 * (draw.rng.random(numbers.shape) < draw.one_of(0, 0.3))
    shapes = ((n, length, heads, width) for length in (time, keys, keys, time))
    q, k, v, dout = (draw.values(*shape, spoilers=[np.nan]) for shape in shapes)
    gaps, span = limits[:, None, :, None] - numbers[:, None, None], draw.one_of(0, 0, 1, 20, 110)
    is_seen, biased = (gaps >= 0) & (gaps < (span or np.inf)), draw.one_of(False, True, True)
    sizes = draw.one_of(1, n), draw.one_of(1, heads), draw.one_of(1, time, time), keys
    bias = draw.values(*sizes, spoilers=[-np.inf]) if biased else 0
    scores = np.where(is_seen, summed("nqhw,nkhw->nhqk", q, k) / width**0.5 + bias, -np.inf)
    top = np.fmax.reduce(scores, axis=-1, initial=np.finfo(np.float32).min)
    total = np.exp(scores - top[..., None]).sum(axis=-1)
    total[total == 0] = 1
    p = np.exp(scores - top[..., None]) / total[..., None]
    seeds, keep = draw.rng.integers(0, 2**32, (n, heads, time), np.uint32), draw.one_of(1, 1, 0.6)
    is_kept = oracles.kept_scores(seeds, keys, keep)
    out = summed("nhqk,nkhw->nqhw", np.where(is_kept, p, 0), v)
    dp = is_kept * summed("nqhw,nkhw->nhqk", dout, v)
    dscores = p * (dp - (p * dp).sum(axis=-1, keepdims=True))
    dq, dk = (
        summed("nhqk,nkhw->nqhw", dscores, k / width**0.5),
        summed("nhqk,nqhw->nkhw", dscores, q / width**0.5),
    )
    dbias = dscores.sum(axis=tuple(axis for axis in (0, 2) if sizes[axis] == 1), keepdims=True)
    dv = summed("nhqk,nqhw->nkhw", np.where(is_kept, p, 0), dout)
    q, k, v, out, dout, *grads = (
        a.reshape(*a.shape[:2], heads * width) for a in (q, k, v, out, dout, dq, dk, dv)
    )
    given, mixed = (
        attention.Projected(
            q, k, v, limits, numbers, seeds.view(np.int32), fn.Exact(bias.mT) if biased else None
        ),
        Attended(out, top, total),
    )
    settings = dict(heads=heads, threshold=round(keep * 2**24), span=span, biased=biased)
    yield attention._attention, (given,), settings, mixed
    grads += [dbias.mT] if biased else []
    yield attention._attention_back, (given, mixed, dout), settings, grads


def attention_step_case(draw):
    n, kv_heads, each, width = draw.batch(), draw.one_of(1, 3), draw.one_of(1, 2), max(draw.size(), 1)
    columns = max(draw.size(300), 1)
    stop = draw.rng.integers(columns + 1)
    first = draw.rng.integers(stop + 1, size=n)
    q, k, v = (
        draw.values(n, heads, width, spoilers=[np.nan]) for heads in (each * kv_heads, kv_heads, kv_heads)
    )
    keys, values = (draw.values(n, kv_heads, columns, width, spoilers=[0]) for _ in range(2))
    out, biased = np.zeros_like(q), draw.one_of(False, True)
    bias = draw.values(*q.shape[:2], columns + 1, spoilers=[0])
    bias[draw.rng.random(bias.shape) < draw.one_of(0, 0.5, 1)] = -np.inf
    for at, head in np.ndindex(q.shape[:2]):
        own_keys, own_values = (
            np.vstack([old[at, head // each, first[at] : stop], new[at, head // each]])
            for old, new in ((keys, k), (values, v))
        )
        powers = np.exp(summed("kw,w->k", own_keys, q[at, head]) / width**0.5)
        powers *= np.exp(bias[at, head, [*range(first[at], stop), -1]]) if biased else 1
        out[at, head] = summed("k,kw->w", powers / (powers.sum() or 1), own_values)
    arrays = q, k, v, keys, values, first, np.int32(stop), bias if biased else None
    yield attention.attention_step, arrays, dict(biased=biased), out


def quantize_case(draw):
    """Whole numbers from a group's least up to its top level need no rounding, so the draws do not matter."""
    n, bits, (count, size) = draw.batch(), draw.one_of(2, 4, 8), draw.one_of((33, 64), (192, 192), (700, 256))
    groups, top = -(-count // size), 2**bits - 1
    codes = draw.rng.integers(0, top + 1, (n, groups * size))
    codes[:, ::size], codes[:, 1::size], codes[:, 2::size], codes[:, count:] = (
        0,
        1,
        top,
        codes[:, [count - 1]],
    )
    is_relu = draw.one_of(False, True)
    x = np.where(codes == 0, 0, codes / 2 + 3) if is_relu else codes / 2 - 1
    pieces = codes.reshape(n, groups, 8 // bits, size * bits // 8)
    packed = (pieces * (2 ** np.arange(0, 8, bits))[:, None]).sum(axis=2).astype(np.uint8).view(np.int8)
    scales = np.broadcast_to([3.5, -0.5] if is_relu else [-1, 0.5], (n, groups, 2))
    yield quantize._quantize, (x[:, :count], np.array(7)), dict(bits=bits, count=count), (packed, scales)


def gather_case(draw):
    data = draw.values(max(draw.size(), 1), max(draw.size(784), 1))
    numbers = draw.rng.integers(len(data), size=draw.size(300))
    head, body = np.split(data.ravel(), [draw.rng.integers(16)])
    yield chunks.gather_rows, (numbers, head, body), dict(width=data.shape[1]), data[numbers]


def table_case(draw):
    length, width = max(draw.size(5000), 1), draw.size()
    ids, table = draw.rng.integers(-2, length + 2, (draw.size(300), 1)), np.zeros((length, width))
    added = draw.values(len(ids), width)
    for [at], row in zip(ids, added, strict=True):
        table[at % length] += row if 0 <= at < length else 0
    yield rows._add_to_rows, (ids, added), dict(shape=table.shape), table
    yield backend.copy_of, (table,), dict(shape=table.shape), table
    yield backend.copy_of, (np.array(0.25),), dict(shape=table.shape), np.full(table.shape, 0.25)


def block_case(draw):
    shape = [max(draw.size(limit), 1) for limit in (9, 300, 200)][: draw.rng.integers(2, 4)]
    stack, block, number = draw.values(*shape), draw.values(1, *shape[1:]), draw.rng.integers(shape[0])
    expected = np.concatenate([stack[:number], block, stack[number + 1 :]])
    yield backend.put_block, (stack, block, np.array(number)), {}, expected


CASES = {name.removesuffix("_case"): case for name, case in list(globals().items()) if name.endswith("_case")}
