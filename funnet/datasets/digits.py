"""MNIST, and other sets with its layout."""

import os
from pathlib import Path
from typing import TypeAlias

import numpy as np

from funnet.datasets.download import cached_mnist
from funnet.datasets.idx import read_idx

Split: TypeAlias = tuple[np.ndarray, np.ndarray]


def mnist(source: str | os.PathLike[str] | None = None) -> tuple[Split, Split]:
    """`(x_train, y_train), (x_test, y_test)`: float32 `(n, 28, 28, 1)` in [0, 1], and int32 labels.

    `source` is a folder with MNIST's four IDX files, gzipped or not. Without one, the full set comes
    from `$FUNNET_DATA/mnist` if that exists, or else from the user's cache, into which it is
    downloaded the first time.
    """
    if source == "":
        raise ValueError("the name of the data's folder is empty; write . for the current one")
    folder = _full_set() if source is None else Path(source).expanduser()
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise FileNotFoundError(f"{folder} {problem}; give a folder that holds MNIST's four IDX files")
    train, test = _split(folder, "train"), _split(folder, "t10k")
    if train[0].shape[1:] != test[0].shape[1:]:
        raise ValueError(
            f"in {folder}, the training images have the size {train[0].shape[1:3]} "
            f"but the test images {test[0].shape[1:3]}"
        )
    return train, test


def mnist_sample() -> tuple[Split, Split]:
    """As `mnist`, from the sample inside the package: 1,000 training and 200 test images of each digit.

    MNIST is by LeCun, Cortes and Burges, from NIST data, and is licensed under CC BY-SA 3.0.
    """
    return mnist(Path(__file__).parent / "sample")


def _full_set() -> Path:
    root = os.environ.get("FUNNET_DATA")
    if root and (folder := Path(root).expanduser() / "mnist").exists():
        return folder
    return cached_mnist()


def _split(folder: Path, prefix: str) -> Split:
    images_path, labels_path = _find(folder, f"{prefix}-images", 3), _find(folder, f"{prefix}-labels", 1)
    images, labels = read_idx(images_path), read_idx(labels_path)
    for path, array, ndim in (images_path, images, 3), (labels_path, labels, 1):
        if array.ndim != ndim:
            raise ValueError(f"{path} must hold an array of rank {ndim}, but its shape is {array.shape}")
        if not array.size:
            raise ValueError(f"{path} is empty: its shape is {array.shape}")
    if len(images) != len(labels):
        raise ValueError(
            f"unequal numbers of examples and labels: {len(images):,} in {images_path} "
            f"and {len(labels):,} in {labels_path}"
        )
    return np.divide(images[..., None], 255, dtype=np.float32), labels.astype(np.int32)


def _find(folder: Path, stem: str, ndim: int) -> Path:
    names = [f"{stem}{dash}idx{ndim}-ubyte{ending}" for dash in "-." for ending in ("", ".gz")]
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise FileNotFoundError(f"{folder} has no {names[0]} or {names[1]}")
