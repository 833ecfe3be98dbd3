import gc
import os
from pathlib import Path

import jax
import pytest

from funnet.datasets import download

gc.set_threshold(200_000, 20, 20)  # Importing and tracing make many objects, and little garbage.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 4)

# The processes that a test starts import this folder's helpers too.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)])
)

# Compiling is most of the suite's time, so XLA is told to hurry, except in `make test-default-flags`.
HAS_DEFAULT_FLAGS = bool(os.environ.get("FUNNET_TEST_DEFAULT_FLAGS"))
if jax.__version_info__ < (0, 11) and not HAS_DEFAULT_FLAGS:  # Its older code generator takes half as long.
    flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"


def configure(option, value):
    """Set one of JAX's options here, and in the processes that a test starts."""
    jax.config.update(option, value)
    os.environ[option.upper()] = str(value)


def pytest_configure(config):
    """Compiled programs are shared by the workers, and kept in `.pytest_cache` for the next run."""
    configure("jax_compilation_cache_dir", str(config.cache.mkdir(f"jax-{jax.__version__}")))
    configure("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Under pytest, tracebacks are long.


def pytest_collection_modifyitems(items):
    """The long tests go together, since each change between the two kinds drops all compiled code."""
    items.sort(key=lambda item: not item.get_closest_marker("long"))


def pytest_collection_finish():
    """What has been imported lives for good, so the garbage collector need not walk it again."""
    gc.freeze()


def pytest_runtest_setup(item):
    """Most tests compile much and run little, so their machine code is left unoptimised."""
    is_quick = not (item.get_closest_marker("long") or HAS_DEFAULT_FLAGS)
    if is_quick != jax.config.read("jax_disable_most_optimizations"):
        jax.clear_caches()  # The other kind of code rounds differently.
    configure("jax_disable_most_optimizations", is_quick)


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """No test can reach a real mirror, or the user's cache."""
    monkeypatch.setattr(download, "MIRRORS", ())
    monkeypatch.setattr("pooch.os_cache", lambda project: tmp_path / "cache" / project)


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def full_mnist():
    """The folder of the full set. Tests that need it skip without `FUNNET_DATA`."""
    root = os.environ.get("FUNNET_DATA")
    if not root or not (Path(root) / "mnist").is_dir():
        pytest.skip("needs the full MNIST in $FUNNET_DATA/mnist")
    return Path(root) / "mnist"


@pytest.fixture
def compilations():
    """A list that grows by one whenever XLA compiles something."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
