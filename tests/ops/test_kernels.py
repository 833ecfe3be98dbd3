"""Each C++ kernel against its definition, on random odd shapes. `FUNNET_SEEDS=500` tries that many."""

import contextlib
import ctypes
import importlib
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import runner
from funnet.ops import dense
from funnet.ops import native as library
from funnet.ops.convolution import Convolution
from funnet.ops.native import using_kernels
from funnet.ops.window import Window
from funnet.utils.origins import Block
from kernel_cases import CASES, Draw
from support import ROOT

USUAL = "avx2" if platform.machine() == "x86_64" else "portable"
SEEDS = int(os.environ.get("FUNNET_SEEDS", 12))
SOURCES = ROOT / "csrc"


@pytest.fixture(autouse=True)
def other_build(monkeypatch):
    """`make test-sanitized` names the folder of a build of its own, and two other targets name a runner."""
    if folder := os.environ.get("FUNNET_TEST_BUILD"):
        monkeypatch.setattr(library, "_library", lambda name: ctypes.CDLL(f"{folder}/kernels_{name}.so"))
    command = os.environ.get("FUNNET_TEST_RUNNER", "").split()
    with runner.running_on(command, threads=7) if command else contextlib.nullcontext():
        yield


@pytest.fixture
def kernels(monkeypatch, other_build):
    monkeypatch.delenv("FUNNET_NATIVE", raising=False)
    if library.choice().instruction_set is None:
        pytest.skip(f"there are no kernels, since {library.choice().reason}")


def narrowed(tree):
    kinds = {np.dtype("float64"): np.float32, np.dtype("int64"): np.int32}
    return jax.tree.map(lambda leaf: np.array(leaf, kinds.get(leaf.dtype, leaf.dtype)), tree)


def in_cpp(operation):
    """The operation's kernel, even on arguments for which XLA would be chosen."""

    def run(*arrays, **settings):
        with using_kernels():
            return operation.compiled(*arrays, **settings)

    run.__name__, run.on_xla = operation.compiled.__name__, operation
    return run


def calls(name, seed):
    with np.errstate(all="ignore"):
        return [(in_cpp(op), narrowed(arrays), *rest) for op, arrays, *rest in CASES[name](Draw(seed))]


def results(made):
    """One program compiles sooner than several. But its calls share scratch memory, which could hide an
    overrun from the sanitizer, so there each call runs alone."""

    def run(given):
        return [kernel(*own, **settings) for own, (kernel, _, settings, _) in zip(given, made, strict=True)]

    return (run if os.environ.get("FUNNET_TEST_BUILD") else jax.jit(run))([call[1] for call in made])


def assert_agrees(found, expected, note):
    """NaN and infinity in the same places, and the rest within 2e-5 of the largest entry, or of 1."""
    found, expected = jax.tree.leaves(found), jax.tree.leaves(expected)
    ends = np.cumsum([leaf.size for leaf in found])
    wanted = np.concatenate([np.ravel(leaf) for leaf in expected])
    assert len(wanted) == ends[-1], note
    for got, want in zip(map(np.ravel, found), np.split(wanted, ends[:-1]), strict=True):
        most = 2e-5 * (sizes := abs(want)).max(initial=1, where=sizes < 1e30)
        with np.errstate(invalid="ignore"):
            doubted = ~(abs(got - want) <= most)  # NumPy's own comparison is slow, so it sees only these.
        np.testing.assert_allclose(got[doubted], want[doubted], rtol=1e-6, atol=most, err_msg=note)


def test_a_machine_with_a_compiler_has_the_kernels(monkeypatch):
    """A build that fails still installs, so only this shows it."""
    monkeypatch.delenv("FUNNET_NATIVE", raising=False)
    if not shutil.which("c++") or jax.default_backend() != "cpu":
        pytest.skip("needs a C++ compiler, and JAX on the CPU")
    assert library.choice().instruction_set is not None, library.choice().reason


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++"), reason="needs Clang")
def test_clang_takes_the_source_too():
    """GCC allows things that Clang does not, and a Mac has only Clang."""
    source = "".join(f'#include "{path}"\n' for path in sorted(SOURCES.glob("*.cc")) if path.name != "xla.cc")
    command = ["clang++", "-std=c++17", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-x", "c++", "-"]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "instruction_set",
    [pytest.param(at, marks=[pytest.mark.slow] * (at != USUAL)) for at in library.INSTRUCTION_SETS],
)
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_gives_what_its_definition_does(name, instruction_set, kernels, monkeypatch):
    monkeypatch.setenv("FUNNET_NATIVE", instruction_set)
    if library.choice().instruction_set != instruction_set:
        pytest.skip(f"this processor has no {instruction_set}")
    start = SEEDS * library.INSTRUCTION_SETS.index(instruction_set)
    for seed in range(start, start + SEEDS):
        made = calls(name, seed)
        for found, (kernel, arrays, settings, expected) in zip(results(made), made, strict=True):
            shapes = jax.tree.map(np.shape, arrays)
            note = f"{kernel.__name__}, seed {seed}, on {shapes} with {settings}"
            assert_agrees(found, expected, note)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_form_that_jax_differentiates_gives_the_same(name):
    for seed in 0, 1, 3:
        for kernel, arrays, settings, expected in calls(name, seed):
            plain = jax.jit(lambda *arrays, f=kernel.on_xla, settings=settings: f(*arrays, **settings))
            with jax.numpy_rank_promotion("allow"):
                assert_agrees(plain(*arrays), expected, f"{kernel.__name__}, seed {seed}")


def test_every_kernel_has_a_case():
    code = "".join(path.read_text("utf-8") for path in SOURCES.glob("*.cc"))
    tested = {kernel.__name__ for name in CASES for kernel, *_ in calls(name, 0)}
    assert tested | {"barrier", "unset"} == set(re.findall(r"FUNNET_KERNEL\((\w+)\)", code))


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_refuses_any_array_of_the_wrong_shape_or_dtype(name, kernels, monkeypatch):
    """Each call is caught on its way to JAX, and made again with one array changed."""
    made, ffi_call = [], jax.ffi.ffi_call

    def catching(target, results, **options):
        def call(*arrays, **settings):
            made.append((target, len(arrays), [*map(jax.typeof, arrays), *results], settings))
            return ffi_call(target, results, **options)(*arrays, **settings)

        return call

    monkeypatch.setattr(jax.ffi, "ffi_call", catching)
    for kernel, arrays, settings, _ in calls(name, 600):
        with jax.disable_jit():  # A trace that another test left would hide the call.
            jax.eval_shape(lambda *arrays, f=kernel, settings=settings: f(*arrays, **settings), *arrays)
    assert made
    for target, inputs, likes, settings in made:
        for at, like in enumerate(likes):
            is_free = settings["kernel"] in ("gather_rows", "copy_of") or (
                settings["kernel"].startswith("formula") and like.ndim == 1
            )
            longer = (
                (*like.shape[:-1], like.shape[-1] + 1) if like.shape and not is_free else (*like.shape, 1)
            )
            wrong = (like.shape, np.float16) if at % 3 == 2 else (longer, like.dtype)
            given = [np.zeros(*wrong) if n == at else np.zeros(a.shape, a.dtype) for n, a in enumerate(likes)]
            with pytest.raises(Exception, match=f"funnet's kernel {settings['kernel']}: "):
                jax.block_until_ready(ffi_call(target, given[inputs:])(*given[:inputs], **settings))


@pytest.mark.parametrize("features", [1, 4, 16])
def test_an_infinite_pixel_at_the_edge_spoils_only_the_taps_that_see_it(features, kernels):
    x, dy = np.ones((1, 1, 20, 1), np.float32), np.ones((1, 1, 18, features), np.float32)
    x[0, 0, 0] = np.inf
    window = Window((1, 20), (1, 3), (1, 1), (1, 1), ((0, 0), (0, 0)))
    with using_kernels():
        dkernel = Convolution(window).weight_gradients(x, dy)["kernel"]
    assert dkernel[0, :, 0].T.tolist() == [[np.inf, 18, 18]] * features


def test_taps_that_are_zero_add_no_noise(kernels):
    """Else a masked convolution would see its future, and a ReLU would pass what should be exactly zero."""
    x = np.maximum(np.random.default_rng(0).standard_normal((2, 18, 18, 32), np.float32), 0)
    kernel = np.zeros((3, 3, 32, 32), np.float32)
    kernel[1, 1] = np.eye(32)
    op = Convolution(Window((18, 18), (3, 3), (1, 1), (1, 1), ((1, 1), (1, 1))))
    with using_kernels():
        np.testing.assert_array_equal(op.output({"kernel": kernel}, x)[0], x)
        np.testing.assert_array_equal(op.input_gradient({"kernel": kernel}, x), x)


@pytest.mark.parametrize("sizes", [(128, 130, 144), (259, 1024, 128), (131, 129, 300)])
def test_products_in_bfloat16_round_at_most_their_factors(sizes, kernels):
    """A processor with no faster instruction multiplies in float32, and so may any for an odd size."""
    (n, i, o), rng = sizes, np.random.default_rng(0)
    x, kernel, dy = (rng.standard_normal(shape, np.float32) for shape in ((n, i), (i, o), (n, o)))
    x[3, 5] = np.uint32(0x7FFFFFFF).view(np.float32)  # Rounding this NaN up would carry into its sign.
    with using_kernels(), library.products_in(jax.numpy.bfloat16):
        dkernel, dbias = dense.weight_gradients(x, dy)
        found = dense.affine(x, kernel, np.zeros(o, np.float32)), dense.times_transposed(dy, kernel), dkernel
    assert_agrees(dbias, dy.sum(axis=0, dtype=float), "the bias")
    for result, pair in zip(found, [(x, kernel), (dy, kernel.T), (x.T, dy)], strict=True):
        with np.errstate(invalid="ignore"):
            both = [
                np.matmul(*(a.astype(dtype).astype(float) for a in pair)) for dtype in ("bfloat16", "float32")
            ]
        assert_agrees(result, min(both, key=lambda expected: np.nanmax(abs(expected - result))), str(sizes))


def test_sizes_whose_product_would_overflow_are_refused(kernels):
    far, x = 2**30, np.ones((1, 1, 1, 8), np.float32)
    op = Convolution(Window((1, 1), (1, 1), (far, far), (1, 1), ((far, far), (far, far))))
    with using_kernels(), pytest.raises(Exception, match="its sizes are too large"):
        op.output({"kernel": np.ones((1, 1, 8, 8), np.float32)}, x)[0].block_until_ready()


def test_any_input_may_be_a_block_of_a_stack(kernels):
    rng, affine = np.random.default_rng(0), in_cpp(dense._affine)
    x, matrix, bias = (rng.standard_normal((3, *shape), np.float32) for shape in ((2, 4, 5), (5, 7), (7,)))
    found = affine(Block(x, np.int32(2)), Block(matrix, np.int32(0)), Block(bias, np.int32(1)))
    assert_agrees(found, x[2] @ matrix[0] + bias[1], "")
    for number in -1, 3:
        with pytest.raises(Exception, match="there is no such block"):
            affine(x[0], Block(matrix, np.int32(number)), bias[0]).block_until_ready()


def test_a_row_out_of_range_is_refused(kernels):
    [(kernel, (_, head, body), settings, _)] = calls("gather", 0)
    for number in -1, (head.size + body.size) // settings["width"]:
        with pytest.raises(Exception, match="a row is out of range"):
            kernel(np.int32([number]), head, body, **settings).block_until_ready()


@pytest.mark.slow
def test_the_bits_do_not_depend_on_the_number_of_threads(kernels):
    """`NPROC` sets the size of XLA's pool. Tiny values show that every thread treats denormals alike."""
    script = """
import hashlib, os, jax, numpy as np
from test_kernels import CASES, calls
digest = hashlib.sha256()
for name in CASES:
    for seed in range(0, 24, 6):
        for kernel, arrays, settings, _ in calls(name, seed):
            tiny = jax.tree.map(lambda a: a * np.float32(1e-19) if a.dtype == "float32" else a, arrays)
            for leaf in jax.tree.leaves([kernel(*arrays, **settings), kernel(*tiny, **settings)]):
                digest.update(np.asarray(leaf).tobytes())
print(digest.hexdigest(), len(os.listdir("/proc/self/task")))
"""
    options = dict(cwd=Path(__file__).parent, text=True, stdout=subprocess.PIPE, check=True)
    runs = (
        subprocess.run([sys.executable, "-c", script], env=os.environ | {"NPROC": count}, **options)
        for count in ("1", "32")
    )
    (one, few), (other, many) = (run.stdout.split() for run in runs)
    assert one == other and int(few) < int(many)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_each_heavy_kernel_of_the_large_workloads_has_tasks_for_32_threads(kernels, tmp_path, monkeypatch):
    """A call is heavy if its arrays have 4 MB. `bench/threads.py` shows how even the tasks are."""
    monkeypatch.syspath_prepend(ROOT / "bench")
    command, threads = runner.build(tmp_path / "runner"), importlib.import_module("threads")
    works = [work for work in threads.WORKLOADS if work.is_large]
    calls = [
        call
        for work in works
        for call in threads.calls_of(work)
        if call.kernel not in ("barrier", "unset", "put_block")
    ]
    heavy = [call for call in calls if sum(like.size for like in [*call.inputs, *call.outputs]) > 2**20]
    tasks = {str(call): max(map(len, call.run(command, [], 32, runner.COUNTED)[1])) for call in heavy}
    assert len(tasks) > 100 and {name: count for name, count in tasks.items() if count < 32} == {}
