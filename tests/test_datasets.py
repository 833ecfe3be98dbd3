"""Reading MNIST from the package, a folder, the cache or a mirror on loopback."""

import functools
import gzip
import hashlib
import http.server
import re
import struct
import threading

import numpy as np
import pytest

import funnet as fn
from funnet.datasets import download
from support import idx, write_digits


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


IMAGES = idx(np.zeros((12, 28, 28)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"<html>403</html>", "not an IDX file"),
        (IMAGES[:9], "its header needs 12 bytes"),
        (IMAGES[:-1], "needs 9,408 bytes, but there are 9,407"),
        (IMAGES + b"\0", "holds more than"),
        (gzip.compress(IMAGES)[:-9], "truncated gzip"),
        (gzip.compress(IMAGES)[:-8] + bytes(8), "damaged"),
        (struct.pack(">4I", 0x803, *[2**32 - 1] * 3), "is truncated"),
        (struct.pack(">4I", 0xD03, 1, 1, 1), "only unsigned bytes"),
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
