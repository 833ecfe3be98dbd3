"""L2-regularised logistic regression on a formula that is not linear in its parameters.

With f = x₂ + (x₀ + θ₀ x₁)^θ₁ and labels y of 0 or 1, steepest descent minimises

    mean(−y f + log₂(1 + 2^f)) + log₂(e) / 2σ² × ‖θ‖²

The labels are drawn from that same model, at θ = (0.5, 3).
"""

import jax
import numpy as np
import optax
import scipy.optimize

import funnet as fn
from funnet import graph

TRUE, SIGMA = (0.5, 3.0), 20
PENALTY = np.log2(np.e) / (2 * SIGMA**2)


def score(x, theta):
    """This serves for graph nodes and for NumPy arrays alike, as `example_loss` does."""
    x0, x1, x2 = x.T
    return x2 + (x0 + theta[0] * x1) ** theta[1]


def example_loss(f, y):
    return -y * f + np.log2(1 + 2**f)


rng = np.random.default_rng(0)
x = rng.uniform([0.5, 0, -12], [1.5, 2, 4], (4000, 3)).astype(np.float32)
y = (rng.random(len(x)) < 1 / (1 + 2 ** -score(x, TRUE))).astype(np.int32)
train, test = (x[:2000], y[:2000]), (x[2000:], y[2000:])

theta = graph.parameter("theta", [1.0, 1.0])
net = graph.trace(lambda x: score(x, theta), x).layer()
loss = graph.trace(example_loss, 0.0, 0.0).layer("loss")

# Weight decay adds the penalty's gradient. One batch of all the examples makes it steepest descent.
optimizer = optax.chain(optax.add_decayed_weights(2 * PENALTY), optax.sgd(0.1))
key = jax.random.key(0)
run = fn.train(net, net.init(key, x), [train] * 3000, loss=loss, optimizer=optimizer, epochs=1, key=key)


def objective(theta):
    return example_loss(score(train[0].astype(float), theta), train[1]).mean() + PENALTY * theta @ theta


found = np.asarray(run.weights["theta"], float)
best = scipy.optimize.minimize(objective, [1, 1], method="Nelder-Mead", tol=1e-8).x
for name, values in ("Steepest descent", found), ("SciPy, without gradients", best):
    print(f"{name}: theta = {values.round(4)}, objective {objective(values):.6f}")
assert np.allclose(found, best, atol=1e-3)
print(f"Test accuracy: {fn.accuracy(net, run.weights, test):.2%}")
