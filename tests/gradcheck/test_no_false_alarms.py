"""`check` passes random correct networks. `FUNNET_NETWORKS=150` tries that many."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from networks import Networks, output_shape

LOSSES = [fn.softmax_cross_entropy(), fn.sigmoid_cross_entropy(), fn.sum_of_squares()]


def network_and_input(seed):
    """A third take `Padded`. The inputs have ties, zeros and large values, in float32 or bfloat16."""
    is_padded = seed % 3 == 2
    made = Networks(seed, separable=is_padded, for_check=not is_padded)
    rng, space = made.rng, [made.some(4, 7) for _ in range(2 if seed % 3 == 0 else 1)]
    shape = made.some(1, 4), *space, made.some(1, 4)
    net, _ = made.chain(shape, 1)
    output = output_shape(net, shape)
    if not is_padded and output[-1] > 1 and rng.random() < 0.3:
        labels = rng.integers(0, output[-1], output[:-1]).astype(np.int32)
        net = fn.connect(net, fn.lift(lambda y: (y, jnp.asarray(labels))), made.one_of(*LOSSES))
    ties, normal = rng.integers(-1, 2, shape), rng.normal(size=shape)
    x = made.one_of(ties, ties, normal, normal * (rng.random(shape) < 0.2), 30 * normal, 0 * ties)
    x = x.astype(made.one_of(np.float32, jnp.bfloat16))
    return net, fn.Padded(x, rng.random(shape[:2]) < 0.7) if is_padded else x


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("FUNNET_NETWORKS", "6"))))
def test_a_correct_network_passes(seed):
    report = fn.check(*network_and_input(seed), key=jax.random.key(seed))
    report.assert_ok()
    assert {note.kind for note in report.notes} <= {"kink"}
