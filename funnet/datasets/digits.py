"""MNIST, and other sets with its layout, from the files that people have."""

import math
import os
import re
import warnings
from pathlib import Path

import numpy as np

from funnet.datasets import download
from funnet.datasets.binary import read_idx, read_npz, unzipped
from funnet.datasets.cells import read_cells
from funnet.datasets.columns import filled_columns
from funnet.datasets.splits import Split, hold_out
from funnet.datasets.tables import Table, table

SHAPE = (28, 28, 1)
_PIXELS = math.prod(SHAPE)
_INSIDE = ".", "raw", "MNIST/raw", "mnist", "MNIST", "FashionMNIST/raw"
_IDX_NAME = re.compile(
    r"(?P<prefix>.*?)(?P<part>train|t10k|test)[-_](?P<kind>images|labels)[-_.]idx\d[-_](ubyte|int)(\.gz)?",
    re.I,
)
_KERAS = "x_train", "y_train", "x_test", "y_test"


def mnist(source: str | os.PathLike[str] | None = None) -> tuple[Split, Split]:
    """Load the MNIST digits as `(x_train, y_train), (x_test, y_test)`.

    The images are float32 of shape `(n, 28, 28, 1)`, with values from 0 to 1. The labels are int32.

    Args:
        source: Keras's `mnist.npz`, a CSV file with a label and 784 pixels in each row, or a folder that
            holds such files or MNIST's four IDX files. If you name one CSV file, or a folder that has a
            training CSV file but no labelled test file, a fifth of the rows are held out for testing. Without
            a source, the full set is read from `$FUNNET_DATA/mnist` if that exists. Otherwise it is
            downloaded once, into your cache folder.
    """
    if source == "":
        raise ValueError("the name of the data's folder is empty; write . for the current one")
    path = _full_set() if source is None else Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    train, test = _folder(path) if path.is_dir() else hold_out(_csv(path)) if is_text(path) else _npz(path)
    if train[0].shape[1:] != test[0].shape[1:]:
        raise ValueError(
            f"in {path}, the training images have the size {train[0].shape[1:3]} "
            f"but the test images {test[0].shape[1:3]}"
        )
    return train, test


def mnist_sample() -> tuple[Split, Split]:
    """Load the sample of MNIST that comes with funnet, in the same form as `mnist`.

    It has 1,000 training images and 200 test images of each digit, and needs no download.

    MNIST is by LeCun, Cortes and Burges, from NIST data, and is licensed under CC BY-SA 3.0.
    """
    return mnist(Path(__file__).parent / "sample")


def is_text(path: Path) -> bool:
    """Whether `path` is a file for the table reader, and not an npz. One IDX file is refused."""
    if not path.exists() or path.is_dir():
        return False
    if not path.is_file():
        raise ValueError(f"{path} is a pipe or a device; save the data in a file")
    with unzipped(path) as file:
        start = file.read(4)
    if start.startswith(b"\0\0"):
        raise ValueError(f"{path} is one IDX file; give the folder that holds all four")
    if re.match(b"\x80[\x02-\x05]", start):
        raise ValueError(f"{path} is a pickle, which could run any code, so funnet never opens one")
    return path.suffix != ".npz" and (not start.startswith(b"PK") or path.suffix in (".xlsx", ".ods"))


def are_digits(rows: Table) -> bool:
    """Whether a table has the pixels and the labels of MNIST."""
    return rows.x.shape[1] == _PIXELS and set(rows.classes) <= set("0123456789")


def digits_of(rows: Table, path: Path) -> Split:
    """The images and digits in a table."""
    if not are_digits(rows):
        raise ValueError(
            f"{path} must have {_PIXELS} pixels and a label from 0 to 9 in each row, but has "
            f"{rows.x.shape[1]} and the labels {', '.join(rows.classes[:12])}; see fn.datasets.table"
        )
    return _split(rows.x, np.array(rows.classes, int)[rows.labels], str(path), str(path))


def scaled(pixels: np.ndarray, where: str) -> np.ndarray:
    """Pixels from 0 to 255, or already from 0 to 1, as float32 from 0 to 1."""
    if pixels.dtype != np.uint8 and not (inside := (pixels >= 0) & (pixels <= 255)).all():
        image = np.argwhere(~inside)[0][0]
        raise ValueError(
            f"in {where}, image {image + 1} has the pixel {pixels[~inside][0]:g}, outside 0 to 255"
        )
    return np.divide(pixels, 1 if pixels.max() <= 1 else 255, dtype=np.float32)


def _full_set() -> Path:
    root = os.environ.get("FUNNET_DATA")
    if root and (folder := Path(root).expanduser() / "mnist").exists():
        return folder
    # Files that the user put in the cache may be unzipped, or zipped again, so no checksum fits them.
    folder = download.cache_folder()
    names = {path.name for path in _idx_set(folder).values()}
    if len(names) < 4 or names == download.SHA256.keys():
        try:
            download.fetch_mnist(folder)
        except OSError:
            if len(names) < 4:
                raise
    return folder


def _folder(folder: Path) -> tuple[Split, Split]:
    for inner in _INSIDE:
        if found := _idx_set(folder / inner):
            return _idx(found, folder / inner, "train"), _idx(found, folder / inner, "t10k")
    if (folder / "mnist.npz").is_file():
        return _npz(folder / "mnist.npz")
    files = {path.name.lower(): path for path in sorted(folder.glob("*"))}
    train, test = (
        [path for name, path in files.items() if name.endswith(f"{part}.csv")]
        or [path for name, path in files.items() if name.endswith(f"{part}.csv.gz")]
        for part in ("train", "test")
    )
    if not train:
        others = ", ".join(sorted(path.name for path in folder.glob("*"))[:8]) or "nothing"
        raise FileNotFoundError(
            f"{folder} has no train-images-idx3-ubyte, gzipped or not, no mnist.npz and no train.csv; "
            f"it holds {others}"
        )
    if len(train) > 1 or len(test) > 1:
        raise ValueError(
            f"{folder} has several sets ({', '.join(p.name for p in train + test)}); name one file"
        )
    digits = _csv(train[0])
    if not test or len(filled_columns(read_cells(test[0]))) == _PIXELS:  # A competition's has no labels.
        return hold_out(digits)
    return digits, _csv(test[0])


def _csv(path: Path) -> Split:
    """`mnist` returns only arrays, so a line that is left out is told in a warning."""
    rows = table(path)
    if rows.skipped:
        warnings.warn(f"in {path}, {rows.notes[0]}", stacklevel=2)
    return digits_of(rows, path)


def _npz(path: Path) -> tuple[Split, Split]:
    arrays, where = read_npz(path, _KERAS), [f"{name} in {path}" for name in _KERAS]
    return _split(arrays[0], arrays[1], *where[:2]), _split(arrays[2], arrays[3], *where[2:])


def _idx_set(folder: Path) -> dict[str, Path]:
    """The IDX files of the one set in `folder`, by names such as `train-images`."""
    sets: dict[str, dict[str, Path]] = {}
    for entry in sorted(folder.glob("*")):
        # Some tools unpack a file into a folder of its own name.
        for path in (
            sorted(entry.iterdir()) if entry.is_dir() and _IDX_NAME.fullmatch(entry.name) else [entry]
        ):
            if path.is_file() and (name := _IDX_NAME.fullmatch(path.name.lower())):
                part = "train" if name["part"] == "train" else "t10k"
                sets.setdefault(name["prefix"], {}).setdefault(f"{part}-{name['kind']}", path)
    sets = {prefix: files for prefix, files in sets.items() if "train-images" in files}
    if len(sets) > 1 and "" not in sets:
        names = ", ".join(files["train-images"].name for files in sets.values())
        raise ValueError(
            f"{folder} has several sets ({names}); put one set's four files in a folder of their own"
        )
    return sets[min(sets)] if sets else {}


def _idx(files: dict[str, Path], folder: Path, part: str) -> Split:
    for kind, rank in ("images", 3), ("labels", 1):
        if f"{part}-{kind}" not in files:
            raise FileNotFoundError(f"{folder} has no {part}-{kind}-idx{rank}-ubyte, gzipped or not")
    paths = files[f"{part}-images"], files[f"{part}-labels"]
    images, labels = map(read_idx, paths)
    if paths[0].name.lower().startswith("emnist") and images.ndim == 3:  # It stores each image by columns.
        images = np.ascontiguousarray(images.swapaxes(1, 2))
    if "idx2" in paths[1].name.lower() and labels.ndim == 2:  # QMNIST has the class, and then its source.
        labels = labels[:, 0]
    return _split(images, labels, *map(str, paths))


def _split(images: np.ndarray, labels: np.ndarray, images_at: str, labels_at: str) -> Split:
    if images.shape[1:] == (_PIXELS,):
        images = images.reshape(-1, *SHAPE)
    images, labels = (a[..., 0] if a.shape[rank:] == (1,) else a for a, rank in ((images, 3), (labels, 1)))
    for where, array, rank in (images_at, images, 3), (labels_at, labels, 1):
        if array.ndim != rank:
            raise ValueError(f"{where} must hold an array of rank {rank}, but its shape is {array.shape}")
        if not array.size:
            raise ValueError(f"{where} is empty: its shape is {array.shape}")
    if len(images) != len(labels):
        raise ValueError(
            f"unequal numbers of examples and labels: {len(images):,} in {images_at} "
            f"and {len(labels):,} in {labels_at}"
        )
    if len(wrong := np.flatnonzero(~((labels >= 0) & (labels < 2.0**31) & (labels == np.floor(labels))))):
        raise ValueError(
            f"in {labels_at}, label {wrong[0] + 1} is {labels[wrong[0]]}, and not a class's number"
        )
    return scaled(images[..., None], images_at), labels.astype(np.int32)
