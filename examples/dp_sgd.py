"""DP-SGD (Abadi and others, 2016): clip each example's gradient, and add noise to their mean.

This shows the mechanism, and gives no guarantee of privacy. funnet does no privacy accounting, and its
batches are shuffled, where the usual accounting assumes that they are sampled independently.

Run it as it is for the built-in sample, or give it a folder with the full MNIST.
"""

import sys

import jax
import optax

import funnet as fn

LENGTH, BATCH_SIZE = 1.0, 250  # The batch size divides both sets, so every step has the same noise.
train, test = fn.datasets.mnist(sys.argv[1]) if sys.argv[1:] else fn.datasets.mnist_sample()
init_key, train_key, noise_key = jax.random.split(jax.random.key(0), 3)

net = fn.connect(
    fn.conv2d(16, 8, stride=2) >> fn.tanh() >> fn.max_pool2d(2, stride=1),
    fn.conv2d(32, 4, stride=2) >> fn.tanh() >> fn.max_pool2d(2, stride=1),
    fn.flatten() >> fn.dense(32) >> fn.tanh() >> fn.dense(10),
)
weights = net.init(init_key, train[0])
recipe = dict(loss=fn.softmax_cross_entropy(), batch_size=BATCH_SIZE, epochs=8, key=train_key)

for multiplier in 0.0, 1.0, 3.0:
    deviation = multiplier * LENGTH / BATCH_SIZE
    noise = optax.add_noise(eta=deviation**2, gamma=0, key=noise_key)  # Its variance is eta / step ** gamma.
    optimizer = optax.chain(noise, optax.sgd(0.1, momentum=0.9))
    run = fn.train(net, weights, train, optimizer=optimizer, clip_examples=LENGTH, **recipe)
    print(f"Noise multiplier {multiplier}. Test accuracy: {fn.accuracy(net, run.weights, test):.2%}")
