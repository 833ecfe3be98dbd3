"""Cut the sample that the package embeds from the full MNIST: `python scripts/cut_sample.py FOLDER`.

It keeps 1,000 training and 200 test images of each digit, evenly spaced through the originals,
which are ordered by the groups of people who wrote them. Order and pixels are unchanged.
"""

import gzip
import struct
import sys
from pathlib import Path

import numpy as np

from funnet.datasets.binary import read_idx

SAMPLE = Path(__file__).parent.parent / "funnet" / "datasets" / "sample"


def cut(source: Path, prefix: str, each: int) -> None:
    names = f"{prefix}-images-idx3-ubyte.gz", f"{prefix}-labels-idx1-ubyte.gz"
    images, labels = (read_idx(source / name) for name in names)
    by_digit = (np.flatnonzero(labels == digit) for digit in range(10))
    kept = np.sort(np.concatenate([rows[np.arange(each) * len(rows) // each] for rows in by_digit]))
    for name, array in zip(names, (images[kept], labels[kept]), strict=True):
        header = struct.pack(f">HBB{array.ndim}I", 0, 0x08, array.ndim, *array.shape)
        (SAMPLE / name).write_bytes(gzip.compress(header + array.tobytes(), mtime=0))


if __name__ == "__main__":
    cut(Path(sys.argv[1]), "train", 1000)
    cut(Path(sys.argv[1]), "t10k", 200)
