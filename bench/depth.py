"""How the scratch memory and compile time of a gradient grow with a stack's depth and a sequence's length."""

import time

import jax

import funnet as fn

KEY = jax.random.key(0)


def cost(net, shape):
    """Megabytes of XLA's scratch memory, and seconds to trace and compile. Nothing runs."""

    def gradient(weights, x):
        y, cache = net.forward(weights, x, fn.INFERENCE)
        return net.backward(weights, cache, y)

    x = jax.ShapeDtypeStruct(shape, "float32")
    weights, began = jax.eval_shape(net.init, KEY, x), time.perf_counter()
    scratch = jax.jit(gradient).lower(weights, x).compile().memory_analysis().temp_size_in_bytes
    return f"{scratch / 1e6:,.1f} MB, {time.perf_counter() - began:.1f} s"


def block(width):
    return fn.layer_norm() >> fn.dense(4 * width) >> fn.gelu() >> fn.dense(width)


STACKS = {
    "connect": lambda n: fn.connect(*[fn.residual(block(128))] * n),
    "repeat": lambda n: fn.repeat(fn.residual(block(128)), n),
    "repeat of recompute": lambda n: fn.repeat(fn.recompute(fn.residual(block(128))), n),
    "reversible": lambda n: fn.reversible(block(64), block(64), n),
}

if __name__ == "__main__":
    cost(fn.dense(1), (1, 1))  # The first compilation also starts XLA.
    for name, stack in STACKS.items():
        print(name, *(f"depth {n}: {cost(stack(n), (1024, 128))}" for n in (4, 16, 64)), sep=" | ")
    attention = fn.attention(4, causal=True)
    for name, layer in ("attention", attention), ("its automatic twin", fn.automatic(attention)):
        print(name, *(f"{n} steps: {cost(layer, (1, n, 128))}" for n in (1024, 2048, 4096)), sep=" | ")
