"""A small vision transformer on MNIST. Each digit becomes a sequence of 16 patches and a class token."""

import argparse

import jax
import numpy as np
import optax

import funnet as fn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", help="the full MNIST; by default, the built-in sample")
parser.add_argument("--epochs", type=int, default=15)
args = parser.parse_args()
train, test = fn.datasets.mnist(args.folder) if args.folder else fn.datasets.mnist_sample()
PATCH, WIDTH, BATCH = 7, 48, 50


def tokens(images, embed):
    """A learnt class token, and then each patch's embedding."""
    batch, height, width, channels = images.shape
    grid = images.reshape(batch, height // PATCH, PATCH, width // PATCH, PATCH, channels).swapaxes(2, 3)
    patches = embed(grid.reshape(batch, -1, PATCH * PATCH * channels))
    token = fn.graph.parameter("token", np.zeros(WIDTH))
    return np.concatenate([np.broadcast_to(token, (batch, 1, WIDTH)), patches], axis=1)


block = fn.connect(
    attend=fn.residual(fn.layer_norm() >> fn.attention(heads=4)),
    think=fn.residual(fn.layer_norm() >> fn.dense(2 * WIDTH) >> fn.gelu() >> fn.dense(WIDTH)),
)
net = fn.connect(
    tokens=fn.wire(tokens, embed=fn.dense(WIDTH)) >> fn.position_embedding(1 + (28 // PATCH) ** 2),
    blocks=fn.dropout(0.1) >> fn.repeat(block, 3),
    head=fn.wire(lambda x: x[:, 0]) >> fn.layer_norm() >> fn.dense(10),  # It reads the class token alone.
)

steps = args.epochs * len(train[0]) // BATCH
rate = optax.warmup_cosine_decay_schedule(0, 4e-3, steps // 10, steps)
recipe = dict(
    loss=fn.softmax_cross_entropy(), optimizer=optax.adamw(rate, weight_decay=0.1), batch_size=BATCH
)
weights = net.init(jax.random.key(0), train[0])
run = fn.train(net, weights, train, **recipe, epochs=args.epochs, key=jax.random.key(1))
print(f"Test accuracy: {fn.accuracy(net, run.weights, test):.2%}")
