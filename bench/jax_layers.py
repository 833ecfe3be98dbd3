"""The benchmark's layers in Flax and in Equinox, with funnet's weights.

A layer here is `(params, state, apply)`, where `apply(params, state, x)` returns `(y, state)`.
"""

from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp

from workloads import unrolled

KEY = jax.random.key(0)
FUNCTIONS = {"relu": jax.nn.relu, "gelu": jax.nn.gelu, "silu": jax.nn.silu, "last": lambda x: x[:, -1]}


def in_flax(layers, weights):
    return _chain(_flax_layer, layers, weights)


def in_equinox(layers, weights):
    """Its images have their channels first."""
    params, state, apply = _chain(_equinox_layer, layers, weights)
    return params, state, lambda p, s, x: apply(p, s, x.transpose(0, 3, 1, 2) if x.ndim == 4 else x)


def _chain(make, layers, weights):
    made = [
        _sum(make, args, own[0]) if kind == "sum" else make(own, kind, *args)
        for (kind, *args), own in unrolled(layers, weights)
    ]

    def apply(params, state, x):
        state = list(state)
        for at, (_, _, layer) in enumerate(made):
            x, state[at] = layer(params[at], state[at], x)
        return x, state

    return [layer[0] for layer in made], [layer[1] for layer in made], apply


def _sum(make, ways, weights):
    params, states, applies = zip(*map(partial(_chain, make), ways, weights), strict=True)

    def apply(params, states, x):
        (a, b), states = zip(
            *(f(p, s, x) for f, p, s in zip(applies, params, states, strict=True)), strict=True
        )
        return a + b, states

    return params, states, apply


def _function(f):
    return (), (), lambda params, state, x: (f(x), state)


def _flax_layer(w, kind, *args):
    def of(module, params=w, **options):
        return params, (), lambda p, s, x: (module.apply({"params": p}, x, **options), s)

    match kind, *args:
        case "dense", features:
            return of(nn.Dense(features))
        case "conv", features, window, stride, padding, bias, groups:
            options = dict(feature_group_count=groups, use_bias=bias)
            return of(nn.Conv(features, (window, window), stride, padding, **options))
        case "conv_transpose2d", features, window, stride, padding:
            return of(nn.ConvTranspose(features, (window, window), (stride, stride), window - 1 - padding))
        case "pool", window, stride, padding:
            return _function(lambda x: nn.max_pool(x, (window,) * 2, (stride,) * 2, [(padding,) * 2] * 2))
        case "embedding", *sizes:
            return of(nn.Embed(*sizes), {"embedding": w["table"]})
        case "position_embedding", _:
            return w, (), lambda p, s, x: (x + p["table"], s)
        case "reshape", shape:
            return _function(lambda x: x.reshape(len(x), *shape))
        case "group_norm", groups:
            return of(nn.GroupNorm(groups, epsilon=1e-5))
        case ("layer_norm",):
            return of(nn.LayerNorm(1e-5))
        case ("batch_norm",):

            def normalise(params, state, x):
                variables = {"params": params, "batch_stats": state}
                y, new = nn.BatchNorm(False, momentum=0.9).apply(variables, x, mutable="batch_stats")
                return y, new["batch_stats"]

            return {k: w[k] for k in ("scale", "bias")}, {k: w[k].value for k in ("mean", "var")}, normalise
        case "lstm", features:
            cell = {}
            for at, gate in enumerate("ifgo"):
                own = {name: jnp.split(array, 4, -1)[at] for name, array in w.items()}
                cell[f"i{gate}"] = {"kernel": own["input_kernel"]}
                cell[f"h{gate}"] = {"kernel": own["hidden_kernel"], "bias": own["bias"]}
            return of(nn.RNN(nn.OptimizedLSTMCell(features)), {"cell": cell})
        case "attention", heads, causal:
            params = jax.tree.map(lambda a: a.reshape(*a.shape[:-1], heads, -1), w)
            params["out"] = {
                **w["out"],
                "kernel": w["out"]["kernel"].reshape(heads, -1, len(w["out"]["bias"])),
            }
            module = nn.MultiHeadDotProductAttention(heads)

            def attend(params, state, x):
                mask = nn.make_causal_mask(x[:1, :, 0], dtype=bool) if causal else None
                return module.apply({"params": params}, x, mask=mask), state

            return params, (), attend
    others = {
        "flatten": lambda x: x.reshape(len(x), -1),
        "mean": lambda x: x.mean(range(1, x.ndim - 1)),
    }
    return _function((FUNCTIONS | others)[kind])


def _equinox_layer(w, kind, *args):
    def of(module, run, **arrays):
        params, static = eqx.partition(_with(module, **arrays), eqx.is_array)
        return params, (), lambda p, s, x: (run(eqx.combine(p, static), x), s)

    def on_rows(module, x):
        return jnp.vectorize(module, signature="(i)->(o)")(x)

    match kind, *args:
        case "dense", features:
            linear = eqx.nn.Linear(len(w["kernel"]), features, key=KEY)
            return of(linear, on_rows, weight=w["kernel"].T, bias=w["bias"])
        case "conv", features, window, stride, padding, bias, 1:
            conv = eqx.nn.Conv2d(
                w["kernel"].shape[2], features, window, stride, padding, use_bias=bias, key=KEY
            )
            arrays = {"bias": w["bias"][:, None, None]} if bias else {}
            return of(conv, lambda m, x: jax.vmap(m)(x), weight=w["kernel"].transpose(3, 2, 0, 1), **arrays)
        case ("layer_norm",):
            return of(eqx.nn.LayerNorm(len(w["scale"])), on_rows, weight=w["scale"], bias=w["bias"])
        case ("batch_norm",):
            norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(
                len(w["scale"]), "n", momentum=0.9, mode="batch"
            )
            params, static = eqx.partition(_with(norm, weight=w["scale"], bias=w["bias"]), eqx.is_array)
            each = dict(in_axes=(0, None), out_axes=(0, None), axis_name="n")
            return params, state, lambda p, s, x: jax.vmap(eqx.combine(p, static), **each)(x, s)
        case "lstm", features:

            def scan(cell, x):
                def step(state, row):
                    return (new := jax.vmap(cell)(row, state)), new[0]

                return jax.lax.scan(step, (jnp.zeros((len(x), features)),) * 2, x.swapaxes(0, 1))[1].swapaxes(
                    0, 1
                )

            cell = eqx.nn.LSTMCell(len(w["input_kernel"]), features, key=KEY)
            return of(
                cell, scan, weight_ih=w["input_kernel"].T, weight_hh=w["hidden_kernel"].T, bias=w["bias"]
            )
        case "attention", heads, True:
            names = {"query": "query", "key": "key", "value": "value", "output": "out"}
            biases = {f"use_{name}_bias": True for name in names}
            module = eqx.nn.MultiheadAttention(heads, len(w["out"]["bias"]), **biases, key=KEY)
            projections = {
                f"{name}_proj": _with(module.query_proj, weight=w[own]["kernel"].T, bias=w[own]["bias"])
                for name, own in names.items()
            }
            return of(
                module,
                lambda m, x: jax.vmap(lambda x: m(x, x, x, jnp.tri(len(x), dtype=bool)))(x),
                **projections,
            )
    others = {
        "pool": jax.vmap(eqx.nn.MaxPool2d(2, 2)),
        "flatten": lambda x: x.transpose(0, 2, 3, 1).reshape(len(x), -1),
        "mean": lambda x: x.mean((2, 3) if x.ndim == 4 else 1),
    }
    return _function((FUNCTIONS | others)[kind])


def _with(module, **fields):
    return eqx.tree_at(lambda m: [getattr(m, name) for name in fields], module, list(fields.values()))
