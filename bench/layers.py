"""Every built-in layer, on XLA and on the native kernels, against its automatic twin, forward and back.

Give words, such as `conv pool`, to run only the rows that have one of them.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import funnet as fn

IMAGES, LARGE, STEPS, ROWS = (32, 32, 32, 32), (4, 224, 224, 3), (32, 128, 128), (256, 1024)
ELEMENTWISE = "relu sigmoid tanh gelu silu elu leaky_relu softplus softmax log_softmax layer_norm rms_norm"
SWEEP = {
    "dense 1024": (fn.dense(1024), ROWS),
    "dense 10": (fn.dense(10), ROWS),
    "dense on steps": (fn.dense(512), STEPS),
    "conv 3×3": (fn.conv2d(32, 3, padding="same"), IMAGES),
    "conv 3×3, 256 channels": (fn.conv2d(256, 3, padding="same"), (32, 8, 8, 256)),
    "conv 5×5 on digits": (fn.conv2d(32, 5), (128, 28, 28, 1)),
    "conv 1×1": (fn.conv2d(128, 1), IMAGES),
    "conv 1×1, stride 2": (fn.conv2d(64, 1, 2), IMAGES),
    "conv 3×3, stride 2": (fn.conv2d(64, 3, 2, "same"), IMAGES),
    "conv 3×3, dilated": (fn.conv2d(32, 3, padding="same", dilation=2), IMAGES),
    "conv 3×3, 4 groups": (fn.conv2d(32, 3, padding="same", groups=4), IMAGES),
    "conv depthwise 3×3": (fn.conv2d(32, 3, padding="same", groups=32), IMAGES),
    "conv depthwise 3×3, stride 2": (fn.conv2d(32, 3, 2, "same", groups=32), IMAGES),
    "conv depthwise 7×7": (fn.conv2d(96, 7, padding="same", groups=96), (16, 14, 14, 96)),
    "conv 3×3, large images": (fn.conv2d(16, 3, padding="same"), LARGE),
    "conv 7×7, stride 2, large images": (fn.conv2d(64, 7, 2, 3), LARGE),
    "conv 11×11, stride 4, large images": (fn.conv2d(64, 11, 4, 2), LARGE),
    "conv 16×16 patches": (fn.conv2d(192, 16, 16), LARGE),
    "conv1d": (fn.conv1d(128, 5, padding="same"), STEPS),
    "conv transposed": (fn.conv_transpose2d(16, 4, 2, "same"), (32, 16, 16, 32)),
    "max pool 2×2": (fn.max_pool2d(2), IMAGES),
    "max pool 3×3, stride 2, large images": (fn.max_pool2d(3, 2, 1), (4, 112, 112, 64)),
    "max pool1d": (fn.max_pool1d(2), STEPS),
    "average pool 2×2": (fn.avg_pool2d(2), IMAGES),
    "average pool 3×3, stride 1": (fn.avg_pool2d(3, 1, "same"), IMAGES),
    "average pool1d": (fn.avg_pool1d(2), STEPS),
    "global average pool": (fn.global_avg_pool(), IMAGES),
    "global max pool": (fn.global_max_pool(), IMAGES),
    "batch_norm on images": (fn.batch_norm(), IMAGES),
    "batch_norm on rows": (fn.batch_norm(), ROWS),
    "group_norm": (fn.group_norm(8), IMAGES),
    **{name: (getattr(fn, name)(), STEPS) for name in ELEMENTWISE.split()},
    "dropout": (fn.dropout(0.1), STEPS),
    "last_step": (fn.last_step(), STEPS),
    "embedding": (fn.embedding(10_000, 128), np.random.default_rng(0).integers(10_000, size=STEPS[:2])),
    "position_embedding": (fn.position_embedding(128), STEPS),
    **{name: (getattr(fn, name)(256), (32, 64, 128)) for name in ("rnn", "lstm", "gru")},
    "lstm, small": (fn.lstm(32), (16, 50, 16)),
    "attention, 32 steps": (fn.attention(4), (64, 32, 128)),
    "attention, 128 steps": (fn.attention(4, causal=True), STEPS),
    "attention, 1,024 steps": (fn.attention(4, causal=True), (2, 1024, 128)),
}

if __name__ == "__main__":
    chosen = [name for name in SWEEP if any(word in name for word in sys.argv[1:] or [""])]
    if not chosen:
        sys.exit(f"no row has any of those words; the rows are: {'; '.join(SWEEP)}")
    headings = f"{'ms':>8}{'twin':>8}{'native':>8}{'speed-up':>10}{'native':>9}{'over XLA':>10}"
    print(f"{'layer':38}{'input':20}{headings}")
    for name in chosen:
        layer, x = SWEEP[name]
        x = jax.ShapeDtypeStruct(x, jnp.float32) if isinstance(x, tuple) else x
        row = fn.compare(layer, x, rounds=15).rows[0]
        times = f"{row.hand.seconds * 1000:8.2f}{row.automatic.seconds * 1000:8.2f}"
        if row.native is None:
            ratios = f"{'':8}{row.speedup:9.2f}×"
        else:
            ratios = f"{row.native.seconds * 1000:8.2f}{row.speedup:9.2f}×{row.native_speedup:8.2f}×"
            ratios += f"{row.native_speedup / row.speedup:9.2f}×"
        print(f"{name:38}{x.shape!s:20}{times}{ratios}", flush=True)
