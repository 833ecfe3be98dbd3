"""`check_gradient` on the custom gradients of installed packages, which are called and not copied.

A case with a reason is one that is not expected to pass.
"""

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torchvision.ops
from flax.linen import fp8_ops
from jax.scipy import special
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import funnet as fn

RNG = np.random.default_rng(0)
X, Y, SQUARE, IMAGE = (RNG.normal(size=s).astype("float32") for s in [(3, 4), (3, 4), (4, 4), (1, 4, 5, 5)])
P, POSITIVE, LABELS = 1 / (1 + np.exp(-X)), abs(Y) + 0.5, np.array([1, 3, 0])
T = torch.tensor


def loop(x):
    def step(state):
        return state[0] + 1, jnp.sin(state[1])

    return eqxi.while_loop(lambda state: state[0] < 3, step, (0, x), max_steps=4, kind="checkpointed")[1]


def solved(a, b):
    return jax.scipy.sparse.linalg.cg(a @ a.T + jnp.eye(4), b, tol=1e-12)[0]


def root(x):
    def newton(f, y):
        return jax.lax.fori_loop(0, 30, lambda _, y: y - f(y) / (3 * y * y), y)

    return jax.lax.custom_root(
        lambda y: y**3 - x, jnp.ones_like(x), newton, lambda g, y: y / g(jnp.ones_like(y))
    )


def fake_fp8(x):
    return fp8_ops.in_qdq(x.dtype, jnp.float8_e4m3fn, x, jnp.ones(1), jnp.zeros(4))


CASES = {
    "jax.nn.relu6": (jax.nn.relu6, 5 * X),
    "jax.nn.log1mexp": (jax.nn.log1mexp, POSITIVE),
    "jnp.logaddexp": (jnp.logaddexp, X, Y),
    "jnp.sinc": (jnp.sinc, X * (X > 0)),
    "jnp.linalg.det": (jnp.linalg.det, SQUARE),
    "jnp.linalg.slogdet": (lambda a: jnp.linalg.slogdet(a)[1], SQUARE),
    "jnp.linalg.pinv": (jnp.linalg.pinv, X),
    "jax.scipy.special.logit": (special.logit, P),
    "jax.scipy.special.xlogy": (special.xlogy, X, POSITIVE),
    "jax.scipy.special.log_ndtr": (special.log_ndtr, 4 * X),
    "jax.scipy.special.exp1": (special.exp1, POSITIVE),
    "jax.scipy.special.zeta": (lambda q: special.zeta(3.0, q), POSITIVE),
    "jax.scipy.special.poch": (special.poch, POSITIVE, P),
    "jax.scipy.special.hyp1f1": (special.hyp1f1, POSITIVE, 1 + P, X),
    "jax.scipy.sparse.linalg.cg": (solved, SQUARE, X[0]),
    "jax.lax.custom_root": (root, POSITIVE),
    "optax.projections.projection_simplex": (optax.projections.projection_simplex, X[0]),
    "optax.losses.safe_softmax_cross_entropy": (optax.losses.safe_softmax_cross_entropy, X, P),
    "equinox.internal.while_loop": (loop, X),
    "equinox.filter_checkpoint": (eqx.filter_checkpoint(jnp.tanh), X),
    "equinox.internal.nextafter": (eqxi.nextafter, X),
    "torch.utils.checkpoint": (lambda x: checkpoint(torch.tanh, x, use_reentrant=False), T(X)),
    "torch ctc_loss": (
        lambda x: functional.ctc_loss(x.log_softmax(-1)[:, None], T([[1, 2]]), [3], [2]),
        T(X),
    ),
    "torch grid_sample": (
        lambda x, at: functional.grid_sample(x, at, align_corners=False),
        T(IMAGE),
        T(P).view(1, 2, 3, 2),
    ),
    "torchvision roi_align": (
        lambda x: torchvision.ops.roi_align(x, [x.new_tensor([[0.3, 0.6, 3.2, 3.9]])], 2),
        T(IMAGE),
    ),
    "torchvision deform_conv2d": (
        torchvision.ops.deform_conv2d,
        T(IMAGE[:, :1, :3, :3]),
        T(P.ravel()[:8]).view(1, 8, 1, 1).repeat(1, 1, 2, 2),
        T(X[0]).view(1, 1, 2, 2),
    ),
}
EXPECTED = {
    "torch.nn.CrossMapLRN2d": ("gradcheck fails it too", torch.nn.CrossMapLRN2d(3, alpha=0.5), T(IMAGE)),
    "optax.scale_gradient": ("it scales the gradient", lambda x: optax.scale_gradient(x, 0.5), X),
    "flax fp8_ops.in_qdq": ("8-bit floats are too coarse", fake_fp8, X),
    "torch ctc_loss, on its own": (
        "it assumes that a log_softmax comes before it",
        lambda x: functional.ctc_loss(x[:, None], T([[1, 2]]), [3], [2]),
        T(X).log_softmax(-1),
    ),
}

if __name__ == "__main__":
    for name, (f, *args) in CASES.items():
        print(f"{name}: {fn.check_gradient(f, *args)}", flush=True)
    for name, (reason, f, *args) in EXPECTED.items():
        print(f"{name} ({reason}): {fn.check_gradient(f, *args)}", flush=True)
