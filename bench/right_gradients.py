"""Functions with right backward passes, for `checkers.py` to mutate.

Each runs with NumPy, JAX or PyTorch as `xp`. A forward returns `(y, cache)`, and its backward a gradient for
each float argument.
"""

import numpy as np

xp = np
ROWS, SQUARE, ROW, STEPS = (4, 5), (5, 5), (5,), (2, 4, 3)
LABELS = np.array([2, 0, 4, 2])

# The arguments of each function. A shape stands for normal floats. In a square, a wrong axis raises no error.
ARGUMENTS = {
    **dict.fromkeys(["sigmoid", "silu", "gelu", "elu", "softmax"], (ROWS,)),
    **dict.fromkeys(["log_softmax", "normalize"], (SQUARE,)),
    **dict.fromkeys(["layer_norm", "batch_norm"], (SQUARE, ROW, ROW)),
    **dict.fromkeys(["huber", "gate", "polar", "cosine"], (ROWS, ROWS)),
    "rms_norm": (SQUARE, ROW),
    "dense_tanh": ((5, 4), (4, 4), (4,)),
    "cross_entropy": (ROWS, LABELS),
    "embedding": ((5, 3), LABELS),
    "max_pool": ((3, 4, 3),),
    "conv1d": ((3, 7), (3,)),
    "rnn": (STEPS, (3, 3), (3, 3)),
    "attention": ((4, 4), (4, 4), (4, 4)),
}


def sigmoid_forward(x):
    y = 1 / (1 + xp.exp(-x))
    return y, (x, y)


def sigmoid_backward(dy, cache):
    x, y = cache
    return (dy * y * (1 - y),)


def silu_forward(x):
    s = 1 / (1 + xp.exp(-x))
    return x * s, (x, s)


def silu_backward(dy, cache):
    x, s = cache
    return (dy * (s + x * s * (1 - s)),)


def gelu_forward(x):
    t = xp.tanh(0.7978845608 * (x + 0.044715 * x**3))
    return 0.5 * x * (1 + t), (x, t)


def gelu_backward(dy, cache):
    x, t = cache
    inner = 0.7978845608 * (1 + 3 * 0.044715 * x**2)
    return (dy * (0.5 * (1 + t) + 0.5 * x * (1 - t**2) * inner),)


def elu_forward(x):
    y = xp.where(x > 0, x, xp.exp(x) - 1)
    return y, (x, y)


def elu_backward(dy, cache):
    x, y = cache
    return (xp.where(x > 0, dy, dy * (y + 1)),)


def softmax_forward(x):
    y = xp.exp(x) / xp.exp(x).sum(axis=1, keepdims=True)
    return y, (x, y)


def softmax_backward(dy, cache):
    x, y = cache
    return (y * (dy - (dy * y).sum(axis=1, keepdims=True)),)


def log_softmax_forward(x):
    y = x - xp.log(xp.exp(x).sum(axis=1, keepdims=True))
    return y, (x, y)


def log_softmax_backward(dy, cache):
    x, y = cache
    return (dy - xp.exp(y) * dy.sum(axis=1, keepdims=True),)


def normalize_forward(x):
    norm = xp.sqrt((x * x).sum(axis=1, keepdims=True))
    return x / norm, (x, x / norm, norm)


def normalize_backward(dy, cache):
    x, y, norm = cache
    return ((dy - y * (dy * y).sum(axis=1, keepdims=True)) / norm,)


def layer_norm_forward(x, gain, bias):
    centred = x - x.mean(axis=1, keepdims=True)
    std = xp.sqrt((centred**2).mean(axis=1, keepdims=True) + 1e-5)
    return centred / std * gain + bias, (x, centred / std, std, gain)


def layer_norm_backward(dy, cache):
    x, z, std, gain = cache
    dz = dy * gain
    dx = (dz - dz.mean(axis=1, keepdims=True) - z * (dz * z).mean(axis=1, keepdims=True)) / std
    return dx, (dy * z).sum(axis=0), dy.sum(axis=0)


def batch_norm_forward(x, gain, bias):
    centred = x - x.mean(axis=0)
    var = (centred**2).mean(axis=0) + 1e-5
    return centred / xp.sqrt(var) * gain + bias, (centred, var, gain)


def batch_norm_backward(dy, cache):
    centred, var, gain = cache
    dz = dy * gain
    dvar = -0.5 * (dz * centred).sum(axis=0) * var**-1.5
    dcentred = dz / xp.sqrt(var) + 2 * centred * dvar / len(dy)
    return dcentred - dcentred.mean(axis=0), (dy * centred / xp.sqrt(var)).sum(axis=0), dy.sum(axis=0)


def rms_norm_forward(x, gain):
    r = ((x**2).mean(axis=1, keepdims=True) + 1e-5) ** -0.5
    return x * r * gain, (x, r, gain)


def rms_norm_backward(dy, cache):
    x, r, gain = cache
    dz = dy * gain
    return r * dz - x * r**3 * (dz * x).mean(axis=1, keepdims=True), (dy * x * r).sum(axis=0)


def huber_forward(x, target):
    gap = x - target
    return xp.where(abs(gap) < 1, 0.5 * gap**2, abs(gap) - 0.5), (x, gap)


def huber_backward(dy, cache):
    x, gap = cache
    dx = dy * xp.where(abs(gap) < 1, gap, xp.sign(gap))
    return dx, -dx


def gate_forward(a, b):
    s = 1 / (1 + xp.exp(-b))
    return a * s, (a, b, s)


def gate_backward(dy, cache):
    a, b, s = cache
    return dy * s, dy * a * s * (1 - s)


def polar_forward(r, angle):
    return (r * xp.cos(angle), r * xp.sin(angle)), (r, angle)


def polar_backward(dy, cache):
    r, angle = cache
    dr = dy[0] * xp.cos(angle) + dy[1] * xp.sin(angle)
    return dr, r * (dy[1] * xp.cos(angle) - dy[0] * xp.sin(angle))


def cosine_forward(a, b):
    aa, bb = (a * a).sum(axis=1, keepdims=True), (b * b).sum(axis=1, keepdims=True)
    y = (a * b).sum(axis=1, keepdims=True) / xp.sqrt(aa * bb)
    return y, (a, b, aa, bb, y)


def cosine_backward(dy, cache):
    a, b, aa, bb, y = cache
    lengths = xp.sqrt(aa * bb)
    return dy * (b / lengths - y * a / aa), dy * (a / lengths - y * b / bb)


def dense_tanh_forward(x, w, b):
    y = xp.tanh(x @ w / 2 + b)
    return y, (x, w, y)


def dense_tanh_backward(dy, cache):
    x, w, y = cache
    dz = dy * (1 - y**2)
    return dz @ w.T / 2, x.T @ dz / 2, dz.sum(axis=0)


def cross_entropy_forward(x, labels):
    p = xp.exp(x) / xp.exp(x).sum(axis=1, keepdims=True)
    one_hot = xp.where(labels[:, None] == xp.arange(5)[None], xp.ones_like(x), xp.zeros_like(x))
    return -xp.log((p * one_hot).sum(axis=1)).mean(), (x, p, one_hot)


def cross_entropy_backward(dy, cache):
    x, p, one_hot = cache
    return (dy * (p - one_hot) / x.shape[0],)


def embedding_forward(table, ids):
    return table[ids], (table, ids)


def embedding_backward(dy, cache):
    table, ids = cache
    dtable = xp.zeros_like(table)
    for n in range(4):
        dtable += xp.where(xp.arange(5)[:, None] == ids[n], dy[n][None], 0)
    return (dtable,)


def max_pool_forward(x):
    first = xp.argmax(x, axis=2)[:, :, None] == xp.arange(3)[None, None]
    return xp.amax(x, axis=2), (x, first)


def max_pool_backward(dy, cache):
    x, first = cache
    return (xp.where(first, dy[:, :, None], 0 * x),)


def conv1d_forward(x, taps):
    return sum(taps[k] * x[:, k : k + 5] for k in range(3)), (x, taps)


def conv1d_backward(dy, cache):
    x, taps = cache
    dx, zeros = xp.zeros_like(x), xp.zeros_like(x)
    for k in range(3):
        dx += xp.concatenate([zeros[:, :k], taps[k] * dy, zeros[:, k + 5 :]], axis=1)
    return dx, xp.stack([(dy * x[:, k : k + 5]).sum() for k in range(3)])


def rnn_forward(x, wx, wh):
    states = [xp.zeros_like(x[:, 0])]
    for t in range(4):
        states.append(xp.tanh((x[:, t] @ wx + states[t] @ wh) / 2))
    return xp.stack(states[1:], axis=1), (x, wx, wh, xp.stack(states))


def rnn_backward(dy, cache):
    x, wx, wh, states = cache
    dxs, dwx, dwh, dh = [], xp.zeros_like(wx), xp.zeros_like(wh), xp.zeros_like(states[0])
    for t in range(3, -1, -1):
        dz = (dy[:, t] + dh) * (1 - states[t + 1] ** 2) / 2
        dwx += x[:, t].T @ dz
        dwh += states[t].T @ dz
        dh = dz @ wh.T
        dxs.insert(0, dz @ wx.T)
    return xp.stack(dxs, axis=1), dwx, dwh


def attention_forward(q, k, v):
    scores = xp.exp(q @ k.T / 2)
    p = scores / scores.sum(axis=1, keepdims=True)
    return p @ v, (q, k, v, p)


def attention_backward(dy, cache):
    q, k, v, p = cache
    dp = dy @ v.T
    ds = p * (dp - (dp * p).sum(axis=1, keepdims=True)) / 2
    return ds @ k, ds.T @ q, p.T @ dy
