"""Random networks of every layer and combinator, each with its plain definition."""

import math

import jax
import jax.numpy as jnp
import numpy as np

import funnet as fn
import oracles
from support import centre, fan, held, skip, stack
from table_combined import around, of_two, wired

ELEMENTWISE = [
    (fn.relu(), oracles.relu),
    (fn.sigmoid(), oracles.sigmoid),
    (fn.tanh(), oracles.of(jnp.tanh)),
    (fn.softmax(), oracles.of(jax.nn.softmax)),
    (fn.log_softmax(), oracles.of(jax.nn.log_softmax)),
    (fn.activation(jnp.sin, jnp.cos), oracles.of(jnp.sin)),
    (fn.gelu(), oracles.gelu),
    (fn.gelu(False), oracles.exact_gelu),
    (fn.silu(), oracles.of(jax.nn.silu)),
    (fn.softplus(), oracles.of(jax.nn.softplus)),
    (fn.elu(), oracles.of(jax.nn.elu)),
    (fn.leaky_relu(0.1), oracles.leaky_relu(0.1)),
]
IDENTITY, DROPOUT = (fn.identity(), oracles.of(lambda x: x)), (fn.dropout(0.25), oracles.dropout(0.25))
USERS = [
    fn.relu(),
    centre(),
    fn.lift(jax.nn.gelu),
    fn.activation(lambda x: jnp.maximum(x, 0), lambda x: x > 0, name="half_at_zero_by_autodiff"),
    fn.activation(jnp.abs, jnp.sign, name="abs"),
]


def same(name, *args):
    return getattr(fn, name)(*args), getattr(oracles, name)(*args)


def bare(name):
    return getattr(fn, name)(), getattr(oracles, name)


def nested(name, parts):
    """`connect`, `branch` or `parallel` of a list or a dict of parts."""
    keyed = parts if isinstance(parts, dict) else dict(enumerate(parts))
    layers, plains = ({at: part[side] for at, part in keyed.items()} for side in (0, 1))
    layer = getattr(fn, name)(**layers) if keyed is parts else getattr(fn, name)(*layers.values())
    return layer, getattr(oracles, "chain" if name == "connect" else name)(plains)


def output_shape(layer, shape):
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.eval_shape(layer, jax.eval_shape(layer.init, jax.random.key(0), x), x).shape


def shared(x, f, g):
    return f(x) * g(f(0.5 * x)) - x


def cell(x, read, step):
    h = step(read(x[0]) + x[1])
    return h, 0.5 * h


class Networks:
    """With `separable`, only layers under which an example's result does not depend on its batch.

    With `for_check`, also users' own layers and combinators, and more kinks. Those have no definition.
    """

    def __init__(self, seed, separable=False, for_check=False):
        self.rng, self.separable, self.for_check = np.random.default_rng(seed), separable, for_check

    def some(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def one_of(self, *options):
        return options[self.some(0, len(options) - 1)]

    def divisor(self, n):
        return self.one_of(*(d for d in (1, 2, 3) if n % d == 0))

    def dense(self, features):
        return fn.dense(features, self.one_of(True, False)), oracles.dense

    def keeping(self, shape, depth):
        """A part that keeps this shape."""
        features, inner = shape[-1], lambda shape=shape: self.keeping(shape, depth - 1)
        makers = [
            lambda: self.one_of(*ELEMENTWISE),
            lambda: nested("connect", [self.dense(features), self.one_of(*ELEMENTWISE)]),
            lambda: self.one_of(
                same("layer_norm", 0.1),
                same("rms_norm", 0.1),
                same("group_norm", self.divisor(features), 0.1),
            ),
        ]
        if not self.separable:
            makers.append(
                lambda: self.one_of(IDENTITY, DROPOUT, (fn.batch_norm(epsilon=0.1), oracles.batch_norm(0.1)))
            )
        if len(shape) == 3:
            makers += [
                lambda: self.recurrent(features),
                lambda: same("attention", self.divisor(features), self.one_of(True, False)),
                lambda: self.one_of(
                    (fn.position_embedding(shape[1]), oracles.position_embedding),
                    same("conv1d", features, 2, 1, "same"),
                ),
            ]
        if depth and self.rng.random() < 0.6:
            half = (*shape[:-1], features // 2)
            makers = [
                lambda: around(self.one_of("residual", "frozen"), inner()),
                lambda: (fn.recompute((part := inner())[0]), part[1]),
                lambda: around("repeat", inner(), self.some(1, 2)),
                lambda: wired(shared, f=inner(), g=inner()),
                lambda: nested("connect", [nested("branch", [inner(), inner()]), bare("add")]),
            ]
            if features % 2 == 0:
                makers.append(lambda: of_two("reversible", self.smooth(half), self.smooth(half), 2))
        if self.for_check and self.rng.random() < 0.5:
            return self.users_own(shape, depth), None
        return self.one_of(*makers)()

    def users_own(self, shape, depth):
        if not depth or self.rng.random() < 0.5:
            return self.one_of(*USERS)
        first, second = (self.keeping(shape, depth - 1)[0] for _ in range(2))
        return self.one_of(skip(first), stack(first, 2), held(first), fan(a=first, b=second))

    def smooth(self, shape):
        """Rebuilt activations are rounded, so at an exact kink a reversible stack may take either side."""
        return nested("connect", [self.dense(shape[-1]), self.one_of(*ELEMENTWISE[1:3], *ELEMENTWISE[5:10])])

    def recurrent(self, features):
        name = self.one_of("rnn", "lstm", "gru")
        return getattr(fn, name)(features), oracles.recurrent(name, features)

    def window(self, shape):
        space, channels, rank = shape[1:-1], shape[-1], len(shape) - 2

        def each(make):
            return make(space[0]) if rank == 1 else tuple(map(make, space))

        size, stride = self.some(1, min(*space, 3)), each(lambda n: self.some(1, 3))
        window = size if rank == 1 else (size, self.some(1, min(space[1], 3)))
        most = int(np.min(window)) - 1
        padding = self.one_of("valid", "same", each(lambda n: (self.some(0, most), self.some(0, most))))
        if self.separable:  # A strided "same" is refused, and a sequence alone must be as long as its window.
            stride, padding = self.one_of((1, "same"), (stride, (most, 0)), (stride, (0, most)))
        groups, dilation = self.divisor(channels), 1
        if min(space) > 4 and not self.separable:
            dilation = self.some(1, 2)
        convolution = (
            groups * self.some(1, 3),
            window,
            stride,
            padding,
            dilation,
            groups,
            self.one_of(True, False),
        )
        layers = [
            same(f"conv{rank}d", *convolution),
            same(f"max_pool{rank}d", window, stride, padding),
            same(f"avg_pool{rank}d", window, stride, padding),
        ]
        if rank == 2:
            transposed = self.some(1, 3), window, self.some(1, 2), self.one_of("valid", "same")
            layers.append(same("conv_transpose2d", *transposed))
        return self.one_of(*layers)

    def part(self, shape, depth):
        makers = [lambda: self.keeping(shape, depth)] * 3 + [lambda: self.dense(self.some(1, 6))]
        if len(shape) > 2:
            reductions = "global_avg_pool", "global_max_pool", "last_step"
            makers += [lambda: self.window(shape)] * 3 + [lambda: bare(self.one_of(*reductions))]
        if not self.separable:
            steps = (math.prod(shape[1:-1]), shape[-1])
            reshape = fn.reshape(steps), oracles.of(lambda x: x.reshape(-1, *steps))
            makers += [lambda: self.one_of(bare("flatten"), reshape if steps[0] < 9 else bare("flatten"))]
        if len(shape) == 3:
            makers += [
                lambda: of_two("bidirectional", self.recurrent(2), self.keeping(shape, 0)),
                lambda: around(
                    "recurrence", wired(cell, read=self.dense(2), step=self.keeping((shape[0], 2), 0)), 2
                ),
            ]
        if depth:
            makers += [lambda: self.chain(shape, depth - 1), lambda: self.fork(shape, depth - 1)]
        return self.one_of(*makers)()

    def fork(self, shape, depth):
        fanned = nested("branch", {"z": self.keeping(shape, depth), "a": self.dense(2)})
        apart = nested("parallel", [self.keeping(shape, depth), self.one_of(*ELEMENTWISE)])
        return nested("connect", [fanned, apart, bare("concat")])

    def chain(self, shape, depth):
        parts = []
        for _ in range(self.some(2, 3)):
            parts.append(self.part(shape, depth))
            shape = output_shape(parts[-1][0], shape)
        return nested("connect", self.one_of(parts, dict(zip("cab", parts, strict=False))))

    def language(self, shape, depth):
        """A network from ids, below 5, of this shape without its last axis."""
        embedding = fn.embedding(5, shape[-1], float), oracles.embedding
        return nested(
            "connect",
            [of_two("tied", embedding, self.keeping(shape, depth)), self.chain((*shape[:-1], 5), 0)],
        )
