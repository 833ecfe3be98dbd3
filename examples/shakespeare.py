"""A transformer that learns Shakespeare one character at a time, and then writes some."""

import argparse
import sys

import jax
import numpy as np
import optax

import funnet as fn
from _data import find, text

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", nargs="?", help="a text file")
parser.add_argument("--steps", type=int, default=2000)
args = parser.parse_args()
CONTEXT, WIDTH, BATCH = 64, 96, 16

alphabet, ids = np.unique(list(text(find("tinyshakespeare/input.txt", args.path))), return_inverse=True)
train, test = np.split(ids, [len(ids) * 9 // 10])
if len(test) <= CONTEXT:
    sys.exit(f"the text has {len(ids)} characters, and needs more than {10 * CONTEXT}")


def passages(ids, starts):
    """The characters from each start, and as the target those one later."""
    spans = ids[starts[:, None] + np.arange(CONTEXT + 1)]
    return spans[:, :-1], spans[:, 1:]


block = fn.connect(
    attend=fn.residual(fn.layer_norm() >> fn.attention(heads=4, causal=True)),
    think=fn.residual(fn.layer_norm() >> fn.dense(4 * WIDTH) >> fn.gelu() >> fn.dense(WIDTH)),
)
net = fn.tied(
    fn.embedding(len(alphabet), WIDTH),
    fn.position_embedding(CONTEXT) >> fn.repeat(block, 3) >> fn.layer_norm(),
)

rng, loss = np.random.default_rng(0), fn.softmax_cross_entropy()
data = passages(train, rng.integers(0, len(train) - CONTEXT, args.steps * BATCH))
rate = optax.warmup_cosine_decay_schedule(0, 5e-3, args.steps // 20, args.steps)
recipe = dict(loss=loss, optimizer=optax.adamw(rate, b2=0.99, weight_decay=0.1), batch_size=BATCH, epochs=1)
weights = fn.train(net, net.init(jax.random.key(0), data[0]), data, **recipe, key=jax.random.key(1)).weights
held_out = passages(test, np.arange(0, len(test) - CONTEXT, CONTEXT))
print(f"Held-out loss: {fn.mean_loss(net, weights, held_out, loss) / CONTEXT:.2f} nats a character")

# There are only CONTEXT positions, so each piece of the text continues the end of the piece before.
written, half = [train[0]], CONTEXT // 2
for key in jax.random.split(jax.random.key(2), 10):
    written += fn.generate(net, weights, [written[-half:]], steps=half, temperature=0.8, key=key)[0].tolist()
print("".join(alphabet[written]))
