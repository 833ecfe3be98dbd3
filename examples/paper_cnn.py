"""The convolutional network of "Compositional Deep Learning in Futhark", trained with `fn.train`.

Run it as it is for the built-in sample, or give it a folder with the full MNIST.
"""

import sys

import jax
import optax

import funnet as fn

train, test = fn.datasets.mnist(sys.argv[1]) if sys.argv[1:] else fn.datasets.mnist_sample()

net = fn.connect(
    first=fn.conv2d(32, 5) >> fn.relu() >> fn.max_pool2d(2),
    second=fn.conv2d(64, 3) >> fn.relu() >> fn.max_pool2d(2),
    head=fn.flatten() >> fn.dense(1024) >> fn.dense(10),
)
print(fn.summary(net, train[0][:128]))

init_key, train_key = jax.random.split(jax.random.key(0))
run = fn.train(
    net,
    net.init(init_key, train[0]),
    train,
    loss=fn.softmax_cross_entropy(),
    optimizer=optax.sgd(0.1),
    batch_size=128,
    epochs=1,
    key=train_key,
)
print(f"Test accuracy: {fn.accuracy(net, run.weights, test):.2%}")
