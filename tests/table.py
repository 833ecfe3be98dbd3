"""The table of cases that every layer goes through. A new layer adds its rows here."""

import jax
import jax.numpy as jnp
import numpy as np

import funnet as fn
import oracles
from cases import (
    EVERY_OPTION,
    QUARTIC,
    Case,
    bare,
    both,
    cross_entropy,
    heads,
    ignoring,
    labels,
    negative,
    normal,
    one_hot,
    same,
    small,
    tied,
    unit,
)
from table_combined import COMBINED
from table_padded import PADDED


def conv(draw, *args, **options):
    return same("conv2d", draw, *args, **options)


def pool(draw, *args, **options):
    return same("max_pool2d", draw, *args, **options)


def recurrent(name, draw, *args, **options):
    return Case(
        getattr(fn, name)(*args, **options), oracles.recurrent(name, *args, **options), draw, gain=0.5
    )


def loss(name, prediction, target):
    return Case(getattr(fn, name)(), getattr(oracles, name), both(prediction, target))


WINDOWED = {
    "conv": conv(normal(2, 7, 5, 3), 4, 3),
    "conv non-square, no bias": conv(normal(3, 6, 9, 2), 5, (2, 3), bias=False),
    "conv stride with a remainder": conv(normal(2, 8, 9, 2), 3, (3, 2), stride=(2, 3)),
    "conv stride past the window": conv(normal(2, 9, 8, 3), 2, 1, stride=3, padding="SAME"),
    "conv same, even window": conv(normal(2, 6, 7, 1), 3, (4, 2), stride=(2, 1), padding="same"),
    "conv padding past the window": conv(normal(1, 3, 4, 2), 3, 2, padding=3),
    "conv dilated, uneven padding": conv(normal(2, 9, 8, 2), 3, (3, 2), 2, ((2, 0), (1, 3)), (2, 3)),
    "conv groups": conv(normal(2, 7, 6, 6), 4, (2, 3), (1, 2), "same", (2, 1), groups=2),
    "conv depthwise": conv(normal(2, 5, 7, 3), 6, 3, padding=(1, 2), groups=3),
    "conv of the whole image": conv(normal(3, 4, 5, 2), 3, (4, 5)),
    "conv with many taps": conv(normal(2, 19, 11, 4), 2, (8, 7), (2, 1), "valid", (2, 1), groups=2),
    "conv in several bands": conv(normal(9, 41, 37, 16), 2, 3, stride=(2, 1), padding=((1, 0), (1, 1))),
    "pool with a remainder": pool(normal(2, 7, 5, 3), 2),
    "pool ties": pool(tied(2, 6, 7, 2), (2, 3)),
    "pool overlapping ties": pool(tied(2, 7, 6, 2), (3, 2), stride=(2, 1)),
    "pool stride past the window": pool(tied(2, 8, 9, 1), (2, 1), stride=(3, 4)),
    "pool gaps and overlaps": pool(normal(2, 8, 7, 2), (2, 3), stride=(3, 1), padding=(1, 2)),
    "pool same, below zero": pool(negative(2, 5, 7, 2), (2, 3), padding="same"),
    "pool uneven padding": pool(tied(2, 5, 6, 2), 3, stride=2, padding=((2, 0), (1, 2))),
    "pool with many taps": pool(tied(2, 14, 15, 2), (12, 11), stride=2, padding=1),
    "pool of the whole image": pool(normal(2, 13, 11, 2), (13, 11)),
    "conv1d": same("conv1d", normal(2, 9, 4), 6, 3, 2, "same", 2, 2),
    "conv1d causal": same("conv1d", normal(3, 5, 2), 3, 3, padding=(2, 0)),
    "transposed": same("conv_transpose2d", normal(2, 3, 4, 3), 2, (3, 2), (2, 3)),
    "transposed same": same("conv_transpose2d", normal(2, 3, 4, 2), 3, (5, 2), (2, 3), "same"),
    "transposed cropped": same(
        "conv_transpose2d", normal(1, 4, 3, 2), 3, (4, 2), 2, ((1, 0), (3, 1)), (1, 2), bias=False
    ),
    "max_pool1d": same("max_pool1d", tied(2, 8, 3), 3, 2, "same"),
    "avg_pool1d": same("avg_pool1d", normal(2, 8, 3), 3, 2, (2, 1)),
    "average with a remainder": same("avg_pool2d", normal(2, 7, 5, 3), (2, 3)),
    "average, gaps and overlaps": same("avg_pool2d", normal(2, 8, 7, 2), (2, 3), (3, 1), "same"),
}

LAYERS = {
    "gelu": bare("gelu", normal(3, 7)),
    "gelu exact": Case(fn.gelu(approximate=False), oracles.exact_gelu, normal(3, 7)),
    "silu": bare("silu", normal(3, 7)),
    "softplus": bare("softplus", tied(3, 7)),
    "elu": same("elu", tied(3, 7), 0.7),
    "leaky_relu": same("leaky_relu", tied(3, 7), 0.2),
    "log_softmax": bare("log_softmax", normal(3, 2, 5)),
    "global average": bare("global_avg_pool", normal(2, 3, 5, 4)),
    "global maximum, ties": bare("global_max_pool", tied(2, 3, 5, 4)),
    "last_step": bare("last_step", normal(2, 5, 3)),
    "add": bare("add", both(normal(3, 5), normal(3, 5))),
    "concat": bare("concat", both(normal(2, 3, 5), normal(2, 3, 1))),
    "layer_norm": same("layer_norm", normal(2, 3, 7), 0.01),
    "rms_norm": same("rms_norm", normal(3, 7)),
    "group_norm": same("group_norm", normal(2, 3, 5, 6), 3),
    "batch_norm": same("batch_norm", normal(3, 2, 5, 4)),
    "batch_norm of one row": same("batch_norm", normal(1, 3)),
    "layer_norm, bare": Case(fn.layer_norm(scale=False, bias=False), oracles.layer_norm(), normal(3, 7)),
    "rms_norm, bare": Case(fn.rms_norm(scale=False), oracles.rms_norm(), normal(2, 3, 7)),
    "group_norm, no bias": Case(fn.group_norm(2, bias=False), oracles.group_norm(2), normal(2, 3, 6)),
    "batch_norm, no scale": Case(fn.batch_norm(scale=False), oracles.batch_norm(), normal(5, 4)),
    "upsample2d": same("upsample2d", normal(2, 3, 4, 2), (2, 3)),
    "upsample2d, bilinear": same("upsample2d", normal(2, 3, 4, 2), (3, 2), "bilinear"),
    "upsample1d of one step": same("upsample1d", normal(2, 1, 3), 4, "linear"),
    "embedding": Case(fn.embedding(4, 3, float), oracles.embedding, labels(4, 3, 5)),
    "position_embedding": Case(fn.position_embedding(6), oracles.position_embedding, normal(2, 5, 3)),
    "rnn": recurrent("rnn", small(2, 4, 5), 3),
    "lstm": recurrent("lstm", small(2, 4, 5), 3),
    "lstm carried": recurrent("lstm", both(small(2, 3, 5), both(small(2, 3), small(2, 3))), 3, True),
    "gru, one step": recurrent("gru", small(2, 1, 4), 4),
    "gru carried": recurrent("gru", both(small(2, 4, 5), small(2, 3)), 3, True),
    "attention": same("attention", small(2, 5, 6), 2),
    "attention causal, in blocks": same("attention", normal(1, 259, 4), 2, True)._replace(gain=0.25),
    "attention across": same("attention", both(small(2, 5, 4), small(2, 3, 7)), 2, True),
    "attention as in Llama": same(
        "attention", small(2, 5, 6), 4, True, False, kv_heads=2, head_features=4, rotary=100.0
    ),
    "attention across, rotary": same(
        "attention", both(small(2, 3, 4), small(2, 5, 7)), 2, kv_heads=1, rotary=10.0, dropout=0.3
    ),
    "attention with dropout, in blocks": same("attention", normal(1, 259, 4), 2, True, dropout=0.25)._replace(
        gain=0.25
    ),
    "attention in a window": Case(
        fn.attention(2, True, window=3, scale=0.4),
        oracles.windowed_attention(2, causal=True, window=3, scale=0.4),
        small(2, 5, 6),
    ),
    "dot product": same("dot_product_attention", heads((2, 5, 4, 3), (2, 6, 2, 3), (4, 5, 6)), scale=0.9),
    "dot product, no bias": same("dot_product_attention", heads((2, 5, 2, 3), (2, 5, 2, 3)), window=2),
    "dot product, a bias for each query": same(
        "dot_product_attention", heads((2, 3, 2, 3), (2, 4, 1, 3), (2, 1, 3, 1)), causal=True
    ),
    "dot product, a window in blocks": same(
        "dot_product_attention",
        heads((1, 530, 2, 2), (1, 530, 1, 2), (1, 1, 530)),
        causal=True,
        window=40,
        dropout=0.25,
    ),
    "dot product, both ways in blocks": same(
        "dot_product_attention", heads((2, 259, 1, 2), (2, 300, 1, 2), (259, 300)), window=9
    ),
    "dot product, a bias in bands": same(
        "dot_product_attention", heads((1, 259, 1, 2), (1, 259, 1, 2), (259, 259)), causal=True
    ),
    "first_step": bare("first_step", normal(2, 5, 3)),
    "class_token": bare("class_token", normal(2, 5, 3)),
    "dense": Case(fn.dense(3), oracles.dense, normal(5, 7)),
    "dense square": Case(fn.dense(4), oracles.dense, normal(4, 4)),
    "dense on steps, no bias": Case(fn.dense(2, bias=False), oracles.dense, normal(3, 5, 7)),
    "dense on one image": Case(fn.dense(1), oracles.dense, normal(1, 2, 3, 5)),
    "flatten": Case(fn.flatten(), oracles.flatten, normal(3, 2, 5, 7)),
    "reshape": Case(fn.reshape((5, -1, 1)), oracles.of(lambda x: x.reshape(3, 5, 6, 1)), normal(3, 2, 15)),
    "dropout": Case(fn.dropout(0.3), oracles.dropout(0.3), normal(5, 3, 7)),
    "dropout of nothing": Case(fn.dropout(0), oracles.of(lambda x: x), normal(5, 3)),
    "identity": Case(fn.identity(), oracles.of(lambda x: x), both(normal(3, 2), labels(4, 3))),
    "relu": Case(fn.relu(), oracles.relu, normal(3, 7)),
    "relu at zero": Case(fn.relu(), oracles.relu, tied(3, 5, 3)),
    "sigmoid": Case(fn.sigmoid(), oracles.sigmoid, normal(3, 5, 2)),
    "tanh": Case(fn.tanh(), oracles.tanh, normal(3, 5)),
    "softmax": Case(fn.softmax(), oracles.softmax, normal(3, 2, 5)),
    "activation": Case(fn.activation(jnp.sin, jnp.cos), oracles.of(jnp.sin), normal(3, 5)),
    "connect": Case(
        fn.connect(z=fn.dense(4) >> fn.dropout(0.5), a=fn.softmax()),
        oracles.chain(
            {"z": oracles.chain({0: oracles.dense, 1: oracles.dropout(0.5)}), "a": oracles.softmax}
        ),
        normal(5, 3),
    ),
    "lora": Case(
        fn.lora(fn.dense(4), {"kernel": np.ones((3, 4))}, rank=2, alpha=1, key=np.zeros(2, np.uint32))[0],
        oracles.lora_of_dense(0.5),
        normal(5, 2, 3),
    ),
    "automatic": Case(
        fn.automatic(fn.dense(4) >> fn.dropout(0.5)),
        oracles.chain({0: oracles.dense, 1: oracles.dropout(0.5)}),
        normal(5, 3),
    ),
    "lift": Case(fn.lift(jnp.sin), oracles.of(jnp.sin), normal(3, 5)),
    "swap_backward": Case(
        fn.swap_backward(
            fn.dense(2).replace(name="swap_backward"), lambda w, seen, dy: seen.backward(w, dy), path=""
        ),
        oracles.dense,
        normal(5, 3),
    ),
    "tap": Case(
        fn.tap(fn.dense(2).replace(name="tap"), lambda w, seen, dy: dy, path=""), oracles.dense, normal(5, 3)
    ),
    "penalty": Case(fn.penalty(fn.wire(lambda x: x.sum(axis=1))), oracles.of(lambda x: x), normal(5, 3)),
    "stop_gradient": Case(fn.stop_gradient(), oracles.of(jax.lax.stop_gradient), normal(5, 3)),
    "graph": Case(
        fn.graph.trace(
            lambda x: np.tanh(x @ fn.graph.parameter("w", np.ones((3, 2)))) * x[:, :1], np.ones((2, 3))
        ).layer(),
        lambda weights, x, mode: jnp.tanh(x @ weights["w"]) * x[:, :1],
        normal(5, 3),
    ),
    "graph operator": Case(
        fn.graph.multiply, oracles.of(lambda x: x[0] * x[1]), both(normal(3, 1), tied(3, 5))
    ),
    "softmax loss, labels": loss("softmax_cross_entropy", normal(5, 3), labels(3, 5)),
    "softmax loss, pixel labels": loss("softmax_cross_entropy", normal(2, 3, 5, 4), labels(4, 2, 3, 5)),
    "softmax loss, many classes": loss("softmax_cross_entropy", normal(3, 2, 1024), labels(1024, 3, 2)),
    "softmax loss, one-hot": loss("softmax_cross_entropy", normal(5, 3), one_hot(3, 5, float)),
    "softmax loss, integer one-hot": loss("softmax_cross_entropy", normal(3, 3), one_hot(3, 3, np.int32)),
    "softmax loss, soft": loss("softmax_cross_entropy", normal(5, 3), unit(5, 3)),
    "softmax loss, smoothed": Case(*cross_entropy(smoothing=0.1), both(normal(5, 3), labels(3, 5))),
    "softmax loss, weighted": Case(
        *cross_entropy(class_weights=[1, 2, 0.5]), both(normal(5, 3), labels(3, 5))
    ),
    "softmax loss, a class ignored": Case(
        *cross_entropy(ignore=1), both(normal(7, 3), ignoring(1, labels(3, 7)))
    ),
    "softmax loss, every option on pixels": Case(
        *EVERY_OPTION, both(normal(2, 4, 5, 3), ignoring(-100, labels(3, 2, 4, 5)))
    ),
    "softmax loss, every option, soft": Case(*EVERY_OPTION, both(normal(2, 5, 3), unit(2, 5, 3))),
    "softmax loss, many classes, ignored": Case(
        *cross_entropy(ignore=-1), both(normal(3, 2, 1024), ignoring(-1, labels(1024, 3, 2)))
    ),
    "softmax loss, many classes, every option": Case(
        *cross_entropy(smoothing=0.1, class_weights=np.linspace(0, 2, 1024), ignore=1024),
        both(normal(3, 2, 1024), ignoring(1024, labels(1024, 3, 2))),
    ),
    "sigmoid loss, one logit": loss("sigmoid_cross_entropy", normal(5, 1), labels(2, 5)),
    "sigmoid loss, flat logits": loss("sigmoid_cross_entropy", normal(5), unit(5, 1)),
    "sigmoid loss, labels": loss("sigmoid_cross_entropy", normal(5, 3), labels(3, 5)),
    "sigmoid loss, booleans": loss("sigmoid_cross_entropy", normal(5, 3), one_hot(3, 5, bool)),
    "sigmoid loss, soft pixels": loss("sigmoid_cross_entropy", normal(2, 3, 5), unit(2, 3, 5)),
    "categorical loss, labels": loss("categorical_cross_entropy", unit(5, 3), labels(3, 5)),
    "categorical loss, one-hot": loss("categorical_cross_entropy", unit(5, 3), one_hot(3, 5, float)),
    "categorical loss, soft": loss("categorical_cross_entropy", unit(2, 5, 3), unit(2, 5, 3)),
    "squares, pixels": loss("sum_of_squares", normal(3, 5, 2), normal(3, 5, 2)),
    "squares, a column against a vector": loss("sum_of_squares", normal(3, 1), normal(3)),
    "squares, counts": loss("sum_of_squares", normal(5, 1), labels(100, 5)),
    "squares, labels": loss("sum_of_squares", normal(5, 3), labels(3, 5)),
    "absolute error, ties": loss("absolute_error", tied(3, 5, 2), tied(3, 5, 2)),
    "absolute error, a column against a vector": loss("absolute_error", normal(4, 1), normal(4)),
    "huber": same("huber", both(normal(3, 5, 2), normal(3, 5, 2)), 0.7),
    "huber, ties": same("huber", both(tied(9, 1), tied(9)), 1),
    "own loss, a column against a vector": Case(*QUARTIC, both(normal(4, 1), normal(4))),
    "own loss, labels": Case(*QUARTIC, both(normal(2, 5, 3), labels(3, 2, 5))),
    "own loss, by autodiff": Case(
        fn.loss(lambda y, t: ((y - t) ** 4 + jnp.cos(y)).sum(-1)),
        oracles.quartic,
        both(normal(2, 5, 3), normal(2, 5, 3)),
    ),
}

LOSSES = "entropy", "squares", "absolute_error", "huber", "loss"  # How the losses' names end.
CASES = WINDOWED | LAYERS | COMBINED | PADDED

# These rows take no code path of their own: they vary the geometry or the target of another row. All are held
# against autodiff in float64. The other transformations and dtypes run on the rest, and so on any new row.
VARIATIONS = {
    *("conv", "conv non-square, no bias", "conv same, even window", "conv padding past the window"),
    *("conv of the whole image", "conv with many taps", "conv1d causal", "transposed cropped"),
    *("pool with a remainder", "pool stride past the window", "pool gaps and overlaps"),
    *("pool same, below zero", "pool uneven padding", "pool with many taps", "average, gaps and overlaps"),
    *("rms_norm, bare", "group_norm, no bias", "upsample1d of one step"),
    *("dot product, no bias", "dot product, a bias for each query", "dot product, a bias in bands"),
    *("dot product, both ways in blocks", "attention in a window", "first_step", "padded first_step"),
    *("dense square", "dense on one image", "relu", "flatten", "batch_norm of one row"),
    *(
        "lstm",
        "attention across",
        "attention across, rotary",
        "connect",
        "residual of a pair",
        "branch",
        "repeat",
    ),
    *("softmax loss, pixel labels", "softmax loss, one-hot", "softmax loss, integer one-hot"),
    *("sigmoid loss, flat logits", "sigmoid loss, labels", "sigmoid loss, booleans"),
    *("categorical loss, labels", "categorical loss, soft"),
    *("squares, a column against a vector", "squares, counts", "squares, labels"),
    *("softmax loss, smoothed", "softmax loss, weighted", "softmax loss, a class ignored"),
    *("softmax loss, many classes, every option", "absolute error, a column against a vector"),
    *("huber, ties", "own loss, labels", "own loss, by autodiff", "padded huber", "padded absolute error"),
    *("padded merges", "padded layer_norm", "padded conv, same", "padded bidirectional", "padded reversible"),
    *("padded lstm", "residual"),
    *("padded sigmoid loss, target alone", "padded squares, prediction alone"),
}
# In these, the examples share a bias. It has no batch axis, and its gradient is a sum over the examples.
SHARED_BIAS = {"dot product", "dot product, a window in blocks", "dot product, both ways in blocks"}
SHARED_BIAS |= {"dot product, a bias in bands", "padded dot product"}
CODE_PATHS = [name for name in CASES if name not in VARIATIONS]
