"""Reading MNIST from the package, a folder, the cache or a mirror on loopback."""

import functools
import gzip
import hashlib
import http.server
import io
import pickle
import re
import struct
import threading
import tracemalloc
import zipfile

import numpy as np
import pytest

import funnet as fn
from funnet.datasets import download
from support import assert_identical, idx, write_digits


def assert_written_digits(data):
    for (x, labels), n in zip(data, (12, 5), strict=True):
        assert (x.shape, x.dtype, labels.dtype) == ((n, 28, 28, 1), np.float32, np.int32)
        np.testing.assert_allclose(x[:, 3, 4, 0], np.arange(n) / 255)
        assert labels.tolist() == [i % 10 for i in range(n)]


def test_the_sample_is_balanced_and_scaled():
    for (x, labels), each in zip(fn.datasets.mnist_sample(), (1000, 200), strict=True):
        assert (x.shape, x.dtype, x.min(), x.max()) == ((10 * each, 28, 28, 1), np.float32, 0, 1)
        assert (np.bincount(labels).tolist(), labels.dtype) == ([each] * 10, np.int32)


def test_the_sample_is_real_mnist(full_mnist):
    full = fn.datasets.mnist()
    assert [len(x) for x, _ in full] == [60_000, 10_000]
    assert full[0][1][:5].tolist() == [5, 0, 4, 1, 9]
    for sample, whole in zip(fn.datasets.mnist_sample(), full, strict=True):
        kept, known = (
            {(hash(x.tobytes()), label) for x, label in zip(*split, strict=True)} for split in (sample, whole)
        )
        assert kept <= known
        assert len(kept) == len(sample[1])


def test_the_checksums_are_those_of_the_real_files(full_mnist):
    assert {
        name: hashlib.sha256((full_mnist / name).read_bytes()).hexdigest() for name in download.SHA256
    } == download.SHA256


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "rename", [str, lambda name: name.replace("-idx", ".idx"), lambda name: name.removesuffix(".gz")]
)
def test_a_folder_is_read(tmp_path, zipped, rename):
    for path in list(write_digits(tmp_path, zipped=zipped).iterdir()):
        path.rename(path.with_name(rename(path.name)))
    assert_written_digits(fn.datasets.mnist(str(tmp_path)))


@pytest.mark.parametrize(
    "rename", [str.upper, "fashion-{}".format, lambda name: f"k_{name}".replace("t10k", "test")]
)
def test_idx_files_may_have_a_prefix_or_capitals(tmp_path, rename):
    for path in list(write_digits(tmp_path).iterdir()):
        path.rename(path.with_name(rename(path.name)))
    assert_written_digits(fn.datasets.mnist(tmp_path))


def test_emnist_is_turned_upright_and_qmnist_gives_its_first_column(tmp_path):
    upright = np.arange(12).reshape(2, 2, 3)
    for part in "train", "test":
        (tmp_path / f"emnist-digits-{part}-images-idx3-ubyte").write_bytes(idx(upright.swapaxes(1, 2)))
        (tmp_path / f"emnist-digits-{part}-labels-idx1-ubyte").write_bytes(idx([3, 4]))
        (tmp_path / f"qmnist-{part}-images-idx3-ubyte").write_bytes(idx(upright))
        (tmp_path / f"qmnist-{part}-labels-idx2-int").write_bytes(
            struct.pack(">7I", 0xC02, 2, 2, 3, 900, 4, 901)
        )
    with pytest.raises(
        ValueError, match=r"several sets \(emnist-digits-train-images-idx3-ubyte, qmnist-train"
    ):
        fn.datasets.mnist(tmp_path)
    for name in "emnist", "qmnist":
        (tmp_path / name).mkdir()
        for path in list(tmp_path.glob(f"{name}-*")):
            path.rename(tmp_path / name / path.name)
        for x, labels in fn.datasets.mnist(tmp_path / name):
            assert (np.rint(255 * x[..., 0]).tolist(), labels.tolist()) == (upright.tolist(), [3, 4])


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_files_put_in_the_cache_are_used(tmp_path, monkeypatch, ending):
    monkeypatch.delenv("FUNNET_DATA", raising=False)
    for path in list(write_digits(tmp_path / "cache/funnet/mnist", zipped=False).iterdir()):
        path.rename(f"{path}{ending}")
    assert_written_digits(fn.datasets.mnist())


IMAGES = idx(np.zeros((12, 28, 28)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"403 Forbidden", "not an IDX file"),
        (b"\n<!DOCTYPE html><html>403</html>", "is a web page"),
        (gzip.compress(b"<html>403</html>"), "is a web page"),
        (IMAGES[:9], "its header needs 12 bytes"),
        (IMAGES[:-1], "needs 9,408 bytes, but there are 9,407"),
        (IMAGES + b"\0", "holds more than"),
        (gzip.compress(IMAGES)[:-9], "truncated gzip"),
        (gzip.compress(IMAGES)[:-8] + bytes(8), "damaged"),
        (struct.pack(">4I", 0x803, *[2**32 - 1] * 3), "the limit is 1,073,741,824"),
        (struct.pack(">4I", 0x703, 1, 1, 1), "not an IDX file"),
        (struct.pack(">4I12f", 0xD03, 12, 1, 1, *[0] * 11, -3), "image 12 has the pixel -3"),
        (idx(np.zeros(12)), "rank 3"),
        (idx(np.zeros((0, 28, 28))), "is empty"),
        (idx(np.zeros((11, 28, 28))), "unequal numbers of examples and labels: 11"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, cause):
    path = write_digits(tmp_path) / "train-images-idx3-ubyte.gz"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=re.escape(cause)) as caught:
        fn.datasets.mnist(tmp_path)
    assert str(path) in str(caught.value)


def keras(path, save=np.savez, change=lambda x: x, **others):
    arrays = {}
    for part, (x, labels) in zip(
        ("train", "test"), fn.datasets.mnist(write_digits(path.parent / "idx")), strict=True
    ):
        arrays |= {
            f"x_{part}": change(np.rint(x[..., 0] * 255).astype(np.uint8)),
            f"y_{part}": labels.astype(np.uint8),
        }
    save(path, **{name: array for name, array in (arrays | others).items() if array is not None})
    return path


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "change",
    [
        np.asarray,
        np.asfortranarray,
        lambda x: x / 255,
        lambda x: x.astype(">f4")[..., None],
        lambda x: x.reshape(-1, 784),
    ],
)
def test_an_npz_is_read(tmp_path, save, change):
    assert_written_digits(fn.datasets.mnist(keras(tmp_path / "mnist.npz", save, change)))
    assert_written_digits(fn.datasets.mnist(tmp_path))


def test_pixels_of_0_and_1_keep_their_scale(tmp_path):
    (x, _), _ = fn.datasets.mnist(keras(tmp_path / "a.npz", change=lambda x: (x > 0).astype(np.uint8)))
    assert np.unique(x).tolist() == [0, 1]


def test_torchvisions_and_kaggles_folders_are_read(tmp_path):
    write_digits(tmp_path / "data/MNIST/raw")
    for inner in "data", "data/MNIST", "data/MNIST/raw":
        assert_written_digits(fn.datasets.mnist(tmp_path / inner))
    for path in list(write_digits(tmp_path / "flat", zipped=False).iterdir()):
        (folder := tmp_path / "kaggle" / path.stem).mkdir(parents=True)
        path.rename(folder / path.stem)
    assert_written_digits(fn.datasets.mnist(tmp_path / "kaggle"))


@pytest.mark.parametrize("header", ["", ",".join(["label", *(f"pixel{i}" for i in range(784))])])
@pytest.mark.slow
def test_csv_files_are_read(tmp_path, header):
    def write(name, x, labels):
        rows = np.column_stack([labels, np.rint(x.reshape(-1, 784) * 255)])
        np.savetxt(tmp_path / name, rows, "%d", ",", header=header, comments="")

    train, test = (
        (x[:n], labels[:n]) for (x, labels), n in zip(fn.datasets.mnist_sample(), (200, 50), strict=True)
    )
    write("mnist_train.csv", *train)
    write("mnist_test.csv.gz", *test)
    assert_identical(fn.datasets.mnist(tmp_path), (train, test))

    (tmp_path / "mnist_test.csv.gz").unlink()
    np.savetxt(tmp_path / "test.csv", test[0].reshape(-1, 784) * 255, "%d", ",")  # Without labels.
    kept, held = fn.datasets.mnist(tmp_path)
    assert_identical(fn.datasets.mnist(tmp_path / "mnist_train.csv"), (kept, held))
    assert np.bincount(held[1]).tolist() == [round(n / 5) for n in np.bincount(train[1])]
    both = [(x.tobytes(), label) for split in (kept, held) for x, label in zip(*split, strict=True)]
    assert sorted(both) == sorted((x.tobytes(), label) for x, label in zip(*train, strict=True))


class Trap:
    """Unpickling this makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.mkdir, ()


def test_nothing_is_unpickled(tmp_path):
    trap = Trap(tmp_path / "sprung")
    (tmp_path / "mnist.pkl.gz").write_bytes(gzip.compress(pickle.dumps(trap)))
    for path in tmp_path / "mnist.pkl.gz", keras(tmp_path / "a.npz", x_test=np.array([trap])):
        with pytest.raises(ValueError, match=rf"{path.name}.*never"):
            fn.datasets.mnist(path)
    assert not trap.path.exists()


def test_a_bad_npz_is_named_with_the_cause(tmp_path):
    path = tmp_path / "a.npz"
    for arrays, cause in [
        ({"y_test": None}, "has no array y_test"),
        ({"y_train": np.zeros(11)}, "unequal numbers of examples and labels: 12 in x_train"),
        ({"y_train": np.full(12, 0.5)}, "label 1 is 0.5"),
    ]:
        with pytest.raises(ValueError, match=cause):
            fn.datasets.mnist(keras(path, **arrays))
    for content, cause in (keras(path).read_bytes()[:-40], "truncated npz"), (b"<html></html>", "a web page"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"a.npz is .*{cause}"):
            fn.datasets.mnist(path)


@pytest.mark.parametrize("form", ["raw", "gzip", "npz"])
def test_a_header_that_claims_too_much_allocates_nothing(tmp_path, form):
    shape, source = (1_000_000, 28, 28), write_digits(tmp_path)
    if form == "npz":
        np.lib.format.write_array_header_1_0(
            header := io.BytesIO(), {"descr": "u1", "fortran_order": False, "shape": shape}
        )
        with zipfile.ZipFile(source := keras(tmp_path / "a.npz", x_train=None), "a") as archive:
            archive.writestr("x_train.npy", header.getvalue() + bytes(100))
    else:
        content = struct.pack(">4I", 0x803, *shape) + bytes(100)
        (source / "train-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(content) if form == "gzip" else content
        )
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="needs 784,000,000 bytes, but there are 100"):
            fn.datasets.mnist(source)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_an_npz_header_that_claims_to_be_long_allocates_nothing(tmp_path):
    with zipfile.ZipFile(
        source := keras(tmp_path / "a.npz", x_train=None), "a", zipfile.ZIP_DEFLATED
    ) as file:
        file.writestr("x_train.npy", b"\x93NUMPY\x02\x00" + struct.pack("<I", 2**25) + bytes(2**25))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="is not a NumPy array"):
            fn.datasets.mnist(source)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_a_bad_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        fn.datasets.mnist(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="has no train-images-idx3-ubyte"):
        fn.datasets.mnist(tmp_path)
    (write_digits(tmp_path) / "t10k-images-idx3-ubyte.gz").write_bytes(idx(np.zeros((5, 8, 8))))
    with pytest.raises(ValueError, match=re.escape("(28, 28) but the test images (8, 8)")):
        fn.datasets.mnist(tmp_path)


def test_funnet_data_comes_first(tmp_path, monkeypatch):
    monkeypatch.setenv("FUNNET_DATA", str(write_digits(tmp_path / "mnist").parent))
    assert_written_digits(fn.datasets.mnist())


@pytest.fixture
def mirrors(tmp_path, monkeypatch):
    """Serves the folders `good` and `corrupt`. Call it with the mirrors to use; it returns the requests."""
    served, requests = tmp_path / "served", []
    digests = {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in write_digits(served / "good").iterdir()
    }
    write_digits(served / "corrupt", train=3, test=3)
    monkeypatch.setattr(download, "SHA256", digests)
    monkeypatch.setenv("FUNNET_DATA", str(tmp_path / "without-mnist"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            requests.append(self.path)

    def use(*names):
        monkeypatch.setattr(
            download, "MIRRORS", [f"http://127.0.0.1:{server.server_port}/{name}/" for name in names]
        )
        return requests

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield use
        server.shutdown()


def test_a_download_falls_to_the_next_mirror_and_is_cached(mirrors, tmp_path):
    requests = mirrors("missing", "corrupt", "good")
    assert_written_digits(fn.datasets.mnist())
    requests.clear()
    assert_written_digits(fn.datasets.mnist())
    assert requests == []
    (tmp_path / "cache/funnet/mnist/t10k-labels-idx1-ubyte.gz").write_bytes(b"damaged")
    assert_written_digits(fn.datasets.mnist())
    assert {path.split("/")[-1] for path in requests} == {"t10k-labels-idx1-ubyte.gz"}


def test_when_every_mirror_fails_it_says_where_to_put_the_files(mirrors, tmp_path):
    mirrors("missing", "corrupt")
    cache = tmp_path / "cache/funnet/mnist"
    with pytest.raises(
        OSError, match=f"HTTP 404.*wrong checksum.*put MNIST's four files in {re.escape(str(cache))}"
    ):
        fn.datasets.mnist()
    assert list(cache.iterdir()) == []
