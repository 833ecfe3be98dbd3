"""The fdag report's five sequence classifiers, on sentences of unequal length from reviews."""

import argparse
import re
import sys

import jax
import numpy as np
import optax

import funnet as fn
from _data import find, records

READERS = {
    "conv": fn.conv1d(64, 3, padding="same") >> fn.relu() >> fn.global_max_pool(),
    "rnn": fn.rnn(32) >> fn.global_avg_pool(),
    "lstm": fn.lstm(32) >> fn.last_step(),
    "gru": fn.bidirectional(fn.gru(32) >> fn.last_step()),
    "lstm-conv": fn.lstm(32) >> fn.conv1d(64, 3, padding="same") >> fn.relu() >> fn.global_max_pool(),
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", nargs="?", help="the folder with the three files *_labelled.txt")
parser.add_argument("--model", choices=READERS, action="append", help="by default, all")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


def parse(line):
    sentence, label = line.rsplit("\t", 1)
    return tuple(re.findall(r"[\w']+|[!?]", sentence.lower())), ["0", "1"].index(label)


folder = find("sentiment", args.path)
files = sorted(folder.glob("*_labelled.txt")) or sys.exit(f"{folder} holds no file *_labelled.txt")
# A dict keeps each sentence once, so that none is on both sides of the split.
rows = list(
    dict(row for file in files for row in records(file, parse, "a sentence, a tab, and 0 or 1")).items()
)
np.random.default_rng(args.seed).shuffle(rows)
train, test = rows[len(rows) // 5 :], rows[: len(rows) // 5]
ids = {word: number for number, word in enumerate(sorted({w for words, _ in train for w in words}))}


def arrays(rows):
    """Words that training never saw are left out."""
    sentences = fn.Padded.stack([ids[word] for word in words if word in ids] for words, _ in rows)
    return sentences, np.array([label for _, label in rows])


print(f"{len(train):,} sentences to train on, {len(test):,} held out, {len(ids):,} words")
train, test = arrays(train), arrays(test)
recipe = dict(loss=fn.sigmoid_cross_entropy(), optimizer=optax.adam(3e-3), batch_size=32, epochs=args.epochs)
for name in args.model or READERS:
    net = fn.connect(
        words=fn.embedding(len(ids), 32, table_init=jax.nn.initializers.normal(0.05)) >> fn.dropout(0.5),
        reader=READERS[name],
        verdict=fn.dropout(0.5) >> fn.dense(1),
    )
    init_key, key = jax.random.split(jax.random.key(args.seed))
    run = fn.train(net, net.init(init_key, train[0]), train, **recipe, key=key)
    print(f"{name}. Test accuracy: {fn.accuracy(net, run.weights, test):.2%}")
