"""A new layer and a new combinator, written with funnet's public names, which every feature then takes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import funnet as fn


def gated_recurrence(features):
    """`hₜ = hₜ₋₁ + zₜ × (cₜ − hₜ₋₁)`, with the gate `z = σ(x @ gate_kernel)` and `c = x @ kernel`."""

    def init(key, x):
        gate, kernel = jax.random.normal(key, (2, x.shape[-1], features), x.dtype) / x.shape[-1] ** 0.5
        return {"gate_kernel": gate, "kernel": kernel}

    def run(weights, x, first, mask):
        z, c = jax.nn.sigmoid(x @ weights["gate_kernel"]), x @ weights["kernel"]
        if mask is not None:  # A shut gate leaves the state as it was.
            z, c = jnp.where(mask[..., None], z, 0), jnp.where(mask[..., None], c, 0)

        def step(h, now):
            new = h + now[0] * (now[1] - h)
            return new, (new, now[1] - h)

        first = jnp.zeros_like(c[:, 0]) if first is None else first
        _, (h, gaps) = jax.lax.scan(step, first, (z.swapaxes(0, 1), c.swapaxes(0, 1)))
        return h.swapaxes(0, 1), (x, z, gaps.swapaxes(0, 1))

    def forward(weights, x, mode, mask=None):
        return run(weights, x, None, mask)

    def decode(weights, x, state, at):
        """The state is the last `h`, and is `None` for the prompt."""
        h, _ = run(weights, x, state, at.mask)
        return h, h[:, -1]

    def products(weights, cache, dy):
        """Each kernel's gradient is `xᵀ @ d`, for its own `d`. These are the two factors."""
        x, z, gaps = cache

        def step(from_later, now):
            dh = now[0] + from_later
            return dh * (1 - now[1]), dh

        _, dh = jax.lax.scan(
            step, jnp.zeros_like(dy[:, 0]), (dy.swapaxes(0, 1), z.swapaxes(0, 1)), reverse=True
        )
        dc = dh.swapaxes(0, 1) * z
        dgate = dc * gaps * (1 - z)
        dx = dgate @ weights["gate_kernel"].T + dc @ weights["kernel"].T
        return dx, {"gate_kernel": (x, dgate), "kernel": (x, dc)}

    def backward(weights, cache, dy):
        dx, factors = products(weights, cache, dy)
        return dx, {name: jnp.einsum("nti,nto->io", *pair) for name, pair in factors.items()}

    bare = fn.Layer(
        init,
        forward,
        backward,
        name="gated_recurrence",
        independent="examples",
        decode=decode,
        products=products,
    )
    takes = fn.validation.floats("batch", "time", "features")
    return fn.guarded(bare, takes=takes, padding=fn.validation.with_mask)


def highway(body, gate):
    """`y = x + t × (body(x) − x)`, where `t = gate(x)` lies between 0 and 1."""
    parts = {"body": fn.Part(body, "body"), "gate": fn.Part(gate, "gate")}

    def init(key, x):
        return {
            name: parts[name].init(own, x) for name, own in zip(parts, jax.random.split(key), strict=True)
        }

    def forward(weights, x, mode):
        body_mode, gate_mode = mode.split(2)
        new, body_cache = parts["body"].forward(weights["body"], x, body_mode)
        t, gate_cache = parts["gate"].forward(weights["gate"], x, gate_mode)
        return x + t * (new - x), {"body": body_cache, "gate": gate_cache, "own": (t, new - x)}

    def backward(weights, cache, dy):
        t, change = cache["own"]
        by_body, body_grads = parts["body"].backward(weights["body"], cache["body"], dy * t)
        by_gate, gate_grads = parts["gate"].backward(weights["gate"], cache["gate"], dy * change)
        return dy * (1 - t) + by_body + by_gate, {"body": body_grads, "gate": gate_grads}

    return fn.Layer(
        init,
        forward,
        backward,
        name="highway",
        parts={"body": body, "gate": gate},
        rebuild=lambda parts: highway(**parts),
        independent="steps",  # This is said of the three functions above. The body may look along time.
        routing="once",
    )


def main():
    """Learn to count in steps of 1, 2 or 3. The step shows only in the tokens before the last."""
    block = highway(fn.layer_norm() >> gated_recurrence(32) >> fn.dense(32), fn.dense(32) >> fn.sigmoid())
    net = fn.embedding(10, 32) >> fn.repeat(block, 2) >> fn.dense(10)

    rng, key = np.random.default_rng(0), jax.random.key(0)
    rows = [
        (rng.integers(10) + rng.integers(1, 4) * np.arange(rng.integers(5, 12))) % 10 for _ in range(1024)
    ]
    x, target = fn.Padded.stack(row[:-1] for row in rows), fn.Padded.stack(row[1:] for row in rows)
    print(fn.check(net, fn.Padded(x.values[:3], x.mask[:3])))

    recipe = dict(loss=fn.softmax_cross_entropy(), optimizer=optax.adam(1e-2), batch_size=32, key=key)
    weights = fn.train(net, net.init(key, x), (x, target), epochs=10, clip_examples=10.0, **recipe).weights
    print(fn.generate(net, weights, [[1, 2, 3], [0, 2, 4, 6], [5, 8, 1]], steps=5))


if __name__ == "__main__":
    main()
