"""`save` and `load`."""

import errno
import json
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import funnet as fn
from support import KEY, ROOT, assert_identical, counter

X = jnp.ones((1, 3))
NET = fn.connect(encoder=fn.dense(4) >> fn.relu() >> counter(), encoder2=fn.dense(2))
DTYPES = ["bfloat16", "float16", "float32", "float64", "complex64", "complex128", "bool", "int4", "uint4"]
DTYPES += [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES += ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu", "float4_e2m1fn"]


@pytest.fixture
def file(tmp_path):
    fn.save(tmp_path / "net.safetensors", NET.init(KEY, X))
    return tmp_path / "net.safetensors"


def test_the_file_is_plain_safetensors_keyed_by_path(file):
    names = {"encoder/0/kernel", "encoder/0/bias", "encoder/2/seen", "encoder2/kernel", "encoder2/bias"}
    assert set(safetensors.numpy.load_file(file)) == names
    assert_identical(fn.load(file, jax.eval_shape(NET.init, KEY, X)), NET.init(KEY, X))
    assert fn.load_metadata(file) == {}


def test_one_part_can_be_loaded(file):
    weights = NET.init(KEY, X)
    assert_identical(fn.load(file, weights["encoder"], part="encoder"), weights["encoder"])
    assert_identical(fn.load(file, weights["encoder"][0], part="encoder/0"), weights["encoder"][0])
    with pytest.raises(ValueError, match="no weights under 'decoder'"):
        fn.load(file, weights["encoder"], part="decoder")


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_bit_survives(file, dtype, float64):
    values = {"bool": 2, "int4": 16, "uint4": 16, "float4_e2m1fn": 16}.get(dtype, 256)
    bits = (
        np.random.default_rng(0)
        .integers(values, size=4800, dtype=np.uint8)
        .view(jnp.dtype(dtype))
        .reshape(20, -1)
    )
    weights = {"transposed": bits.T, "scalar": bits[0, 0], "empty": bits[:0]}
    fn.save(file, weights)
    for name, loaded in fn.load(file, weights).items():
        saved = weights[name]
        assert (loaded.dtype, loaded.shape, np.asarray(loaded).tobytes()) == (
            saved.dtype,
            saved.shape,
            saved.tobytes(),
        )


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_random_keys_survive(file, impl):
    keys = jax.random.split(jax.random.key(3, impl=impl), 2)
    fn.save(file, {"keys": keys, "swapped": np.arange(3, dtype=">i4")})
    loaded = fn.load(file, {"keys": keys, "swapped": np.zeros(3)})
    assert (loaded["keys"] == keys).all()
    assert loaded["swapped"].tolist() == [0, 1, 2]


def test_float64_is_not_silently_rounded(file):
    fn.save(file, {"w": np.ones(2)})
    with pytest.raises(ValueError, match="float64, which needs jax_enable_x64"):
        fn.load(file, {"w": np.ones(2)})


def test_metadata_keeps_its_types_and_its_text(file):
    metadata = {"note": '"007", ü\n', "zip": "007", "epochs": 3, "funnet.format": [1.5, None, {"a": True}]}
    fn.save(file, (), metadata | {"accuracy": jnp.float32(0.5)})
    assert fn.load_metadata(file) == metadata | {"accuracy": 0.5}
    assert fn.load(file, ()) == ()


def test_the_weights_of_another_network_are_named(file):
    other = fn.connect(encoder=fn.dense(5, bias=False), encoder2=fn.dense(2))
    with pytest.raises(ValueError, match="another network") as caught:
        fn.load(file, other.init(KEY, X))
    faults = (
        "encoder/kernel is missing",
        "encoder/2/seen is extra",
        "encoder2/kernel has shape (4, 2) instead of (5, 2)",
    )
    assert all(fault in str(caught.value) for fault in (str(file), *faults))


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-3], lambda b: b[:20], lambda b: b"", lambda b: b"<html>not found</html>"]
)
def test_a_damaged_file_is_named(file, damage):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=re.escape(f"{file} is damaged")):
        fn.load(file, NET.init(KEY, X))


def test_a_missing_file_or_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no file .*absent"):
        fn.load(tmp_path / "absent", ())
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        fn.save(tmp_path / "absent" / "net", ())
    with pytest.raises(IsADirectoryError, match="name a file"):
        fn.save(tmp_path, ())


def test_a_newer_format_is_refused(file):
    safetensors.numpy.save_file({}, file, {"funnet.format": "2"})
    with pytest.raises(ValueError, match=r"format 2.*upgrade funnet"):
        fn.load(file, ())


def test_a_failed_save_keeps_the_old_file(file, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = file.read_bytes()
    with pytest.raises(TypeError, match="JSON values"):
        fn.save(file, (), {"net": NET})
    with pytest.raises(TypeError, match="must be arrays"):
        fn.save(file, {"net": NET})
    with pytest.raises(ValueError, match="share the path 'a/b'"):
        fn.save(file, {"a/b": X, "a": {"b": X}})
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=r"No space.*net\.safetensors"):
        fn.save(file, ())
    assert (list(file.parent.iterdir()), file.read_bytes()) == ([file], before)


def test_format_1_always_opens():
    path = ROOT / "tests" / "fixtures" / "format-1.safetensors"
    layer = {"kernel": jnp.array([[1.0, 2], [3, 4]]), "bias": jnp.array([0.5, -1], jnp.bfloat16)}
    expected = {"body": (layer, (), {"mean": fn.State(jnp.array([7.0]))})}
    assert_identical(fn.load(path, jax.tree.map(jnp.zeros_like, expected)), expected)
    assert fn.load_metadata(path) == {"note": "ü", "epochs": 3}


def test_restore_needs_a_file_that_names_its_model(file):
    with pytest.raises(ValueError, match="does not name a built-in model"):
        fn.models.restore(file)
    with pytest.raises(ValueError, match="no model 'vgg'; the models are cnn, paper-mlp, paper-cnn"):
        fn.models.build("vgg")


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        (
            "cnn",
            {
                "features/0": (5, 5, 1, 32),
                "features/3": (3, 3, 32, 64),
                "classifier/1": (1600, 256),
                "classifier/4": (256, 10),
            },
        ),
        ("paper-mlp", {"1": (784, 256), "2": (256, 256), "3": (256, 10)}),
        ("paper-cnn", {"0": (5, 5, 1, 32), "3": (3, 3, 32, 64), "7": (1600, 1024), "8": (1024, 10)}),
    ],
)
def test_a_models_name_keeps_its_weights_paths(tmp_path, name, kernels):
    tensors = {f"{path}/kernel": np.ones(shape, np.float32) for path, shape in kernels.items()}
    tensors |= {f"{path}/bias": np.ones(shape[-1], np.float32) for path, shape in kernels.items()}
    fn.save(tmp_path / "model", tensors, {"model": name, "input_shape": [28, 28, 1]})
    assert len(jax.tree.leaves(fn.models.restore(tmp_path / "model")[1])) == len(tensors)


def test_a_folder_is_not_a_file(tmp_path):
    with pytest.raises(IsADirectoryError, match="is a folder"):
        fn.load(tmp_path, ())


def test_without_like_the_arrays_come_by_path(file):
    weights = {"a": {"w": np.ones(2), "keys": jax.random.split(KEY)}, "ab": (jnp.ones(3, "int4"),)}
    fn.save(file, weights)
    arrays = fn.load(file)
    assert {name: array.dtype for name, array in arrays.items()} == {
        "a/w": np.float64,
        "a/keys": KEY.dtype,
        "ab/0": jnp.int4,
    }
    assert arrays["ab/0"].tolist() == [1, 1, 1] and (arrays["a/keys"] == weights["a"]["keys"]).all()
    assert sorted(fn.load(file, part="a")) == ["keys", "w"]
    with pytest.raises(ValueError, match="no weights under 'b'"):
        fn.load(file, part="b")
    with pytest.raises(ValueError, match="strict=False needs like"):
        fn.load(file, strict=False)


def write_foreign(path, dtype, content, shape):
    """A file as PyTorch writes one, with an int64 before the tensor under test."""
    header = {
        "__metadata__": {"format": "pt"},
        "model.steps": {"dtype": "I64", "shape": [], "data_offsets": [0, 8]},
        "model.weight": {"dtype": dtype, "shape": shape, "data_offsets": [8, 8 + len(content)]},
    }
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + (2**40).to_bytes(8, "little") + content)


@pytest.mark.parametrize(
    ("dtype", "content", "values"),
    [
        ("BF16", "803f20c0", [1, -2.5]),
        ("F8_E4M3", "38fe", [1, -448]),
        ("F8_E4M3FNUZ", "40ff", [1, -240]),
        ("F8_E5M2", "3cfc", [1, -np.inf]),
        ("F8_E5M2FNUZ", "40ff", [1, -57344]),
        ("F8_E8M0", "7f82", [1, 8]),
    ],
)
def test_the_narrow_floats_of_other_libraries_are_read(file, dtype, content, values):
    write_foreign(file, dtype, bytes.fromhex(content), [1, 2])
    arrays, (taken, _) = fn.load(file), fn.load(file, {"model.weight": np.zeros((1, 2))}, strict=False)
    assert arrays["model.steps"] == 2**40
    for weight in arrays["model.weight"], taken["model.weight"]:
        assert (np.asarray(weight, float).tolist(), weight.nbytes) == ([values], len(content) // 2)


def test_packed_floats_are_refused_by_name(file):
    write_foreign(file, "F4", b"\x21", [2])
    with pytest.raises(ValueError, match=r"model\.weight in .* is F4"):
        fn.load(file)


def test_what_matches_is_taken_and_the_rest_is_listed(file):
    saved, like = NET.init(KEY, X), {"encoder2": {"kernel": X, "bias": X[0, :2]}, "new": fn.State(X)}
    weights, unmatched = fn.load(file, like, strict=False)
    assert_identical(weights, like | {"encoder2": {"kernel": X, "bias": saved["encoder2"]["bias"]}})
    assert unmatched and unmatched.missing == ("new",)
    assert unmatched.unused == ("encoder/0/bias", "encoder/0/kernel", "encoder/2/seen")
    assert unmatched.wrong_shape == {"encoder2/kernel": ((4, 2), (1, 3))}

    zeros = jax.tree.map(jnp.zeros_like, saved["encoder"])
    weights, unmatched = fn.load(file, zeros, part="encoder", strict=False)
    assert_identical(weights, saved["encoder"])
    assert not unmatched


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o400], ids=oct)
def test_a_replaced_file_keeps_its_mode_and_its_draft_is_no_more_open(file, monkeypatch, mode):
    drafts = []
    monkeypatch.setattr("os.fsync", lambda descriptor: drafts.append(os.fstat(descriptor).st_mode & 0o777))
    file.chmod(mode)
    fn.save(file, X)
    assert (file.stat().st_mode & 0o777, drafts[0] & ~mode) == (mode, 0)


def test_a_new_file_has_the_usual_mode(file):
    (other := file.with_name("other")).touch()
    assert file.stat().st_mode == other.stat().st_mode


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner_and_group(file):
    os.chown(file, 1234, 5678)
    fn.save(file, X)
    assert (file.stat().st_uid, file.stat().st_gid) == (1234, 5678)


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ({"__metadata__": X}, "'__metadata__', which safetensors reserves"),
        ({"": {"__metadata__": fn.State(X)}}, "'__metadata__', which safetensors reserves"),
        ({"a": [X], "a/0": X}, "share the path 'a/0'"),
        ({"": {"a": X}, "a": X}, "share the path 'a'"),
        ({"caf\udce9": X}, "not valid Unicode"),
    ],
)
def test_a_path_that_could_not_be_loaded_is_refused(file, weights, cause):
    before = file.read_bytes()
    with pytest.raises(ValueError, match=cause):
        fn.save(file, weights)
    assert (list(file.parent.iterdir()), file.read_bytes()) == ([file], before)


def test_metadata_that_could_not_be_loaded_is_refused(file):
    with pytest.raises(ValueError, match="safetensors allows 100,000,000"):
        fn.save(file, (), {"text": "a" * 10**8})
    assert fn.load_metadata(file) == {}


def test_any_other_path_survives(file):
    weights = {"a": {"__metadata__": X}, 'ü"\\\n\0😀': 2 * X, "dtype": 3 * X}
    fn.save(file, weights)
    assert_identical(fn.load(file, weights), weights)


def test_the_library_reads_every_dtype_that_it_has_and_finds_it_aligned(file):
    weights = {name: np.arange(3).astype(name) for name in DTYPES if name in DTYPES[:5] or "int" in name}
    weights = {name: value for name, value in weights.items() if not name.endswith("int4")}
    fn.save(file, weights)
    assert_identical(safetensors.numpy.load_file(file), weights)
    content = file.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    table = json.loads(content[8:start])
    assert all((start + table[name]["data_offsets"][0]) % w.itemsize == 0 for name, w in weights.items())


def test_only_a_file_of_weights_is_replaced(tmp_path):
    path, weights = tmp_path / "test.csv", {"w": np.arange(3, dtype=np.float32)}
    for content in b"a,b\n1,2\n", b"12345678{}", b"x":
        path.write_bytes(content)
        with pytest.raises(FileExistsError, match="not one of weights, and would be lost"):
            fn.save(path, weights)
        assert path.read_bytes() == content
    path.write_bytes(b"")  # As tempfile leaves it.
    fn.save(path, {"old": np.ones(9, np.float32)})
    (damaged := tmp_path / "model.safetensors").write_bytes(path.read_bytes()[:-5])
    for old in path, damaged:
        fn.save(old, weights)
        assert fn.load(old)["w"].tolist() == [0, 1, 2]
