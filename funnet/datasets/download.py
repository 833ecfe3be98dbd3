"""MNIST in the user's cache, downloaded if it is not there."""

from pathlib import Path

MIRRORS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
)
SHA256 = {
    "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}


def cache_folder() -> Path:
    """Where the full set is kept for this user."""
    import pooch  # Loaded only when the full set is asked for.

    return Path(pooch.os_cache("funnet")) / "mnist"


def fetch_mnist(folder: Path) -> None:
    """Download each of the four files that `folder` does not hold with the right checksum."""
    import pooch

    for name, digest in SHA256.items():
        failures = []
        for mirror in MIRRORS:
            try:
                pooch.retrieve(mirror + name, f"sha256:{digest}", fname=name, path=folder)
                break
            except OSError as error:
                failures.append(f"{mirror}: {_cause(error)}")
            except ValueError:
                failures.append(f"{mirror}: wrong checksum")
        else:
            raise OSError(
                f"could not download {name} ({'; '.join(failures)}); put MNIST's four files in {folder}, "
                "or in $FUNNET_DATA/mnist"
            )


def _cause(error: OSError) -> str:
    response = getattr(error, "response", None)
    return f"HTTP {response.status_code}" if response is not None else error.strerror or type(error).__name__
