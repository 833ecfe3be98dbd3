"""A small diffusion model on MNIST. `augment` adds the noise in each step. It needs matplotlib."""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import funnet as fn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", help="the full MNIST; by default, the built-in sample")
parser.add_argument("--steps", type=int, default=4000)
args = parser.parse_args()
(images, _), (held_out, _) = fn.datasets.mnist(args.folder) if args.folder else fn.datasets.mnist_sample()
WIDTH, LEVELS = 64, 100


def shares(level):
    """How much of the digit and of the noise there is at each level. The last level is all noise."""
    angle = (level * np.pi / 2 / LEVELS)[:, None, None, None]
    return jnp.cos(angle), jnp.sin(angle)


def add_noise(key, batch):
    """The network sees a noisy digit and its level, and must give the clean digit."""
    level_key, noise_key = jax.random.split(key)
    clean = 2 * batch[0] - 1
    level = jax.random.randint(level_key, clean.shape[:1], 1, LEVELS + 1)
    signal, noise = shares(level)
    return (signal * clean + noise * jax.random.normal(noise_key, clean.shape), level), clean


def convolution():
    return fn.group_norm(8) >> fn.silu() >> fn.conv2d(WIDTH, 3, padding="same")


def block(given, first, shift, second):
    x, time = given
    return x + second(first(x) + shift(time)[:, None, None])


blocks = fn.wire(block, first=convolution(), shift=fn.dense(WIDTH), second=convolution())
net = fn.connect(
    fn.parallel(fn.conv2d(WIDTH, 8, stride=4, padding=2), fn.embedding(LEVELS + 1, WIDTH) >> fn.silu()),
    fn.repeat(blocks, 4, side=True),
    fn.conv_transpose2d(16, 8, stride=4, padding=2) >> fn.silu() >> fn.conv2d(1, 3, padding="same"),
)

init_key, train_key, test_key, sample_key = jax.random.split(jax.random.key(0), 4)
validation = add_noise(test_key, (held_out, None))  # The same noise each time, so that losses compare.
run = fn.train(
    net,
    net.init(init_key, validation[0]),
    (images, None),
    augment=add_noise,
    loss=fn.sum_of_squares(),
    optimizer=optax.adam(optax.warmup_cosine_decay_schedule(0, 3e-3, args.steps // 10, args.steps)),
    batch_size=64,
    steps=args.steps,
    every=args.steps // 4,
    validation=validation,
    key=train_key,
)
print("Held-out loss:", ", then ".join(f"{entry.validation_loss:.1f}" for entry in run.history))


@jax.jit
def step_back(weights, noisy, level):
    """One level less noise (DDIM): guess the digit, see what noise that leaves, and mix the two again."""
    clean, (signal, noise) = net(weights, (noisy, level)).clip(-1, 1), shares(level)
    next_signal, next_noise = shares(level - 1)
    return next_signal * clean + next_noise * (noisy - signal * clean) / noise


samples = jax.random.normal(sample_key, (48, 28, 28, 1))
for level in range(LEVELS, 0, -1):
    samples = step_back(run.weights, samples, np.full(48, level))
sheet = samples.reshape(4, 12, 28, 28).swapaxes(1, 2).reshape(4 * 28, 12 * 28)
plt.imsave("diffusion.png", np.kron(sheet, np.ones((2, 2))), cmap="gray_r", vmin=-1, vmax=1)
