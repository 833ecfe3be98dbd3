"""A variational autoencoder on MNIST. Its divergence is a `penalty` in the middle. It needs matplotlib."""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import funnet as fn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", help="the full MNIST; by default, the built-in sample")
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()
(images, _), (held_out, _) = fn.datasets.mnist(args.folder) if args.folder else fn.datasets.mnist_sample()
CODE = 10


def noise():
    """Normal values shaped like the input, or zeros without a key. They do not depend on it, so `dx` is 0."""

    def forward(weights, x, mode):
        return jnp.zeros_like(x) if mode.key is None else jax.random.normal(mode.key, x.shape, x.dtype), ()

    return fn.Layer(lambda key, x: (), forward, lambda w, cache, dy: (jnp.zeros_like(dy), ()), name="noise")


def divergence(x):
    mean, log_variance = x
    return (mean**2 + np.exp(log_variance) - log_variance - 1).sum(axis=1) / 2


def draw_code(x, noise):
    mean, log_variance = x
    return mean + np.exp(log_variance / 2) * noise(mean)


encoder = fn.flatten() >> fn.dense(256) >> fn.silu() >> fn.branch(mean=fn.dense(CODE), spread=fn.dense(CODE))
decoder = fn.connect(
    fn.dense(7 * 7 * 16) >> fn.silu() >> fn.reshape((7, 7, 16)),
    fn.conv_transpose2d(16, 4, stride=2, padding="same") >> fn.silu(),
    fn.conv_transpose2d(1, 4, stride=2, padding="same"),
)
code = fn.penalty(fn.wire(divergence), name="divergence") >> fn.wire(draw_code, noise=noise())
net, loss = fn.connect(encoder=encoder, code=code, decoder=decoder), fn.sigmoid_cross_entropy()

init_key, train_key, test_key, sample_key = jax.random.split(jax.random.key(0), 4)
recipe = dict(loss=loss, optimizer=optax.adam(2e-3), batch_size=100, epochs=args.epochs, key=train_key)
weights = fn.train(net, net.init(init_key, images), (images, images), **recipe).weights
bound = jax.jit(fn.backprop(net, loss))(weights, held_out, held_out, fn.training(test_key)).loss
print(f"Negative ELBO of the test digits: {bound:.1f} nats")

samples = jax.nn.sigmoid(decoder(weights["decoder"], jax.random.normal(sample_key, (48, CODE))))
sheet = samples.reshape(4, 12, 28, 28).swapaxes(1, 2).reshape(4 * 28, 12 * 28)
plt.imsave("vae.png", np.kron(sheet, np.ones((2, 2))), cmap="gray_r", vmin=0, vmax=1)
