"""Teach SmolLM2 Shakespeare with LoRA: a third of a percent of its weights are trained, and saved alone."""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import funnet as fn
import smollm2

sys.path.append(str(Path(__file__).parent.parent))
import _data

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", help="a text file (default: $FUNNET_DATA/tinyshakespeare/input.txt)")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--save", metavar="FILE", help="write the adapters to this safetensors file")
args = parser.parse_args()
BATCH, CONTEXT, HELD_OUT = 2, 128, 32

words = smollm2.tokenizer()
ids = np.array(words.encode(_data.text(_data.find("tinyshakespeare/input.txt", args.text))).ids)
spans = ids[: len(ids) - len(ids) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
if len(spans) <= HELD_OUT:
    parser.error(f"the text must have at least {(HELD_OUT + 1) * (CONTEXT + 1):,} tokens, not {len(ids):,}")
train, test = np.random.default_rng(0).permutation(spans[:-HELD_OUT])[: args.steps * BATCH], spans[-HELD_OUT:]

base, loss = jax.device_put(smollm2.port(smollm2.published())), fn.softmax_cross_entropy()
net, weights = fn.lora(
    smollm2.net, base, rank=8, alpha=16, path=["*/query", "*/value"], key=jax.random.key(0)
)
print(str(fn.summary(net, train[:BATCH, :-1])).splitlines()[-1])


def held_out_loss(weights):
    return fn.mean_loss(net, weights, (test[:, :-1], test[:, 1:]), loss, batch_size=4) / CONTEXT


before = held_out_loss(weights)
recipe = dict(loss=loss, optimizer=optax.adamw(1e-3), batch_size=BATCH, epochs=1, key=jax.random.key(1))
weights = fn.train(net, weights, (train[:, :-1], train[:, 1:]), **recipe).weights
after = held_out_loss(weights)
print(f"Held-out loss: {before:.3f} before and {after:.3f} after, in nats a token")
if args.save:
    fn.save(args.save, weights["adapters"])

prompt = "ROMEO:\nWhat is"
new = fn.generate(
    net, weights, [words.encode(prompt).ids], steps=60, temperature=0.8, top_p=0.9, key=jax.random.key(2)
)
print(prompt + words.decode(new[0].tolist()))
if after >= before:
    parser.exit(1, "The fine-tune did not lower the held-out loss.\n")
