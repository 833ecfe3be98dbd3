"""`native(net)` is `net` in all but speed and rounding, and the library uses it where it can."""

import ctypes
import functools
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
from cases import normal, tied
from funnet.cli import main
from funnet.ops import native as library
from funnet.trainer import chunks
from funnet.trainer.devices import Devices
from funnet.trainer.passes import Recipe, one_pass
from funnet.validation.guarded import cast_floats
from support import (
    KEY,
    MODES,
    arguments,
    assert_identical,
    assert_same,
    by_autodiff,
    by_hand,
    fan,
    scale,
    stack,
)
from table import CASES, CODE_PATHS
from table_padded import padded

TRAINING, LOSS = MODES["training"], fn.softmax_cross_entropy()
BLOCK = fn.conv2d(9, 3, padding="same", bias=False) >> fn.batch_norm() >> fn.relu() >> fn.conv2d(9, 1)
NETWORKS = {
    "conv, relu, pool": (fn.conv2d(5, 3) >> fn.relu() >> fn.max_pool2d(2), normal(3, 9, 8, 9)),
    "conv, pool, relu": (fn.conv2d(5, 2) >> fn.max_pool2d((3, 2)) >> fn.relu(), tied(2, 9, 8, 2)),
    "named, with dropout": (
        fn.connect(
            z=fn.conv1d(4, 2), a=fn.max_pool1d(4), m=fn.dropout(0.5), b=fn.dense(3), c=fn.dropout(0.3)
        ),
        normal(3, 14, 17),
    ),
    "pool that overlaps": (fn.conv2d(3, 2) >> fn.relu() >> fn.max_pool2d(3, 2, 1), normal(2, 7, 8, 2)),
    "norm before a branch": (
        fn.batch_norm() >> fn.relu() >> fn.residual(BLOCK) >> fn.batch_norm() >> fn.batch_norm(),
        normal(3, 4, 5, 9),
    ),
    "depthwise, group norm and transposed": (
        fn.conv2d(6, 3, 2, "same", groups=6)
        >> fn.group_norm(2)
        >> fn.silu()
        >> fn.conv_transpose2d(5, 4, 2, 1)
        >> fn.batch_norm()
        >> fn.silu()
        >> fn.group_norm(5)
        >> fn.relu(),
        normal(3, 6, 5, 6),
    ),
    "stacked and frozen": (
        fn.repeat(BLOCK, 2) >> fn.frozen(BLOCK) >> fn.recompute(BLOCK),
        normal(2, 4, 3, 9),
    ),
    "sequences": (
        fn.bidirectional(fn.gru(3), fn.lstm(5)) >> fn.layer_norm() >> fn.attention(2, True) >> fn.rms_norm(),
        normal(2, 7, 3),
    ),
    "bare norms": (
        fn.batch_norm(scale=False, bias=False) >> fn.relu() >> fn.rms_norm(scale=False) >> fn.upsample1d(2),
        normal(2, 7, 5),
    ),
    "a stack of Llama's attention": (
        fn.repeat(fn.attention(4, True, kv_heads=2, head_features=6, rotary=10.0, dropout=0.2), 2),
        padded(normal, 4),
    ),
    "padded": (
        fn.conv1d(6, 2) >> fn.relu() >> fn.batch_norm() >> fn.relu() >> fn.rnn(4) >> fn.attention(2),
        padded(normal, 4),
    ),
}


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    monkeypatch.delenv("FUNNET_NATIVE", raising=False)
    if library.choice().instruction_set is None:
        pytest.skip(f"there are no kernels, since {library.choice().reason}")


def kernels_in(function, *args):
    return re.findall(r'kernel = "(\w+)"', jax.jit(function).lower(*args).as_text())


def has_a_kernel(layer):
    kinds = "dense conv1d conv2d max_pool1d max_pool2d avg_pool2d batch_norm layer_norm rms_norm"
    return layer.name in (
        *kinds.split(),
        "rnn",
        "lstm",
        "gru",
        "attention",
        "group_norm",
        "conv_transpose2d",
        "silu",
    )


def well_conditioned(name):
    """Just before a norm, a gradient is what is left of large terms that cancel."""
    net, draw = NETWORKS[name]
    if name == "norm before a branch":
        net = net[0] >> net[1] >> net[2] >> fn.tanh() >> net[3] >> fn.tanh() >> net[4]
    return net, draw


def everything(net, mode):
    def run(weights, x, dy):
        y, cache = net.forward(weights, x, mode)
        return y, net.backward(weights, cache, dy), fn.update_state(weights, cache)

    return jax.jit(run)


def assert_close(found, expected):
    """To float32's rounding, which goes by the largest entry of each array, or by 1."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        np.testing.assert_allclose(a, e, rtol=0, atol=2e-5 * np.nanmax(np.abs(e), initial=1))


@pytest.mark.parametrize("name", NETWORKS)
def test_results_and_state_are_those_of_the_network(name):
    net, draw = NETWORKS[name]
    args = arguments(net, draw, gain=0.5)
    assert kernels_in(by_hand(fn.native(net), TRAINING), *args)
    for mode in MODES.values() if "norm" in name else [TRAINING]:
        assert_close(everything(fn.native(net), mode)(*args), everything(net, mode)(*args))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CODE_PATHS if has_a_kernel(CASES[name].layer)])
def test_each_row_of_the_table_that_has_a_kernel_is_the_vjp_of_its_oracle(name):
    layer, oracle, draw, gain = CASES[name]
    args, run = arguments(layer, draw, gain=gain), by_hand(fn.native(layer), TRAINING)
    assert_close(jax.jit(run)(*args), jax.jit(by_autodiff(oracle, TRAINING))(*args))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["conv, relu, pool", "norm before a branch", "sequences"])
def test_vmap_grad_and_second_derivatives(name):
    net, draw = well_conditioned(name)
    weights, x, dy = arguments(net, draw, gain=0.5)

    def transformed(net):
        def penalty(weights):
            return sum((leaf**2).sum() for leaf in jax.tree.leaves(by_hand(net, TRAINING)(weights, x, dy)[1]))

        each = jax.vmap(by_hand(net, TRAINING), (None, 0, None))(weights, jnp.stack([x, -2 * x]), dy)
        return each, by_autodiff(net, TRAINING)(weights, x, dy), jax.grad(penalty)(weights)

    for found, expected in zip(
        *(jax.jit(transformed, static_argnums=0)(n) for n in (fn.native(net), net)), strict=True
    ):
        assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["conv, relu, pool", "sequences"])
def test_check_passes(name):
    net, draw = NETWORKS[name]
    report = fn.check(fn.native(net), arguments(net, draw)[1])
    assert report.faults == () and report.layers == len(fn.summary(net, arguments(net, draw)[1]).rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["conv, relu, pool", "named, with dropout", "norm before a branch", "sequences"]
)
def test_nan_reaches_the_same_places(name):
    net, draw = NETWORKS[name]
    leaves, structure = jax.tree.flatten(arguments(net, draw, gain=0.5))
    runs = everything(fn.native(net), TRAINING), everything(net, TRAINING)
    for at, leaf in enumerate(leaves):
        spoiled = leaf.ravel().at[leaf.size // 2].set(jnp.nan).reshape(leaf.shape)
        args = jax.tree.unflatten(structure, [*leaves[:at], spoiled, *leaves[at + 1 :]])
        found, expected = (jax.tree.map(np.isnan, run(*args)) for run in runs)
        if name.startswith(("conv", "named")) and leaf.ndim > 2 and at < len(leaves) - 2:
            # XLA also multiplies a NaN tap by the zeros around dy, so its dx has NaN at the borders as well.
            (y, (dx, grads), state), theirs = found, expected[1][0]
            assert dx.any() and (dx <= theirs).all()
            found = y, (theirs, grads), state
        assert_identical(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["conv, relu, pool", "norm before a branch", "sequences"])
def test_backward_uses_the_weights_that_it_is_given(name):
    net, draw = well_conditioned(name)
    (weights, x, dy), others = arguments(net, draw, gain=0.5), arguments(net, draw, seed=1, gain=0.5)[0]

    def run(net, *args):
        return jax.jit(lambda w, others, x, dy: net.backward(others, net.forward(w, x, TRAINING)[1], dy))(
            *args
        )

    with jax.enable_x64(True):  # In float32, XLA's long sums round more than the kernels' do.
        exact = jax.tree.map(np.float32, run(net, *jax.tree.map(np.float64, (weights, others, x, dy))))
    assert_close(run(fn.native(net), weights, others, x, dy), exact)


def test_neighbours_are_fused_and_the_first_input_gradient_is_dropped():
    net, x = fn.models.build("paper-cnn"), jnp.zeros((2, 28, 28, 1))
    weights, step = jax.eval_shape(net.init, KEY, x), fn.backprop(fn.native(net), LOSS)
    found = kernels_in(lambda weights: step(weights, x, jnp.zeros(2, int), TRAINING).grads, weights)
    assert [found.count(name) for name in ("convolution", "convolution_input_gradient", "barrier")] == [
        2,
        1,
        0,
    ]


def test_a_stack_s_kernels_and_caches_are_read_in_place_and_never_copied():
    gated = fn.wire(lambda x, f: x * f(x), f=fn.dense(7) >> fn.dense(5))
    net, x = fn.native(fn.repeat(fn.residual(gated), 3)), jnp.zeros((2, 5))
    program = jax.jit(by_hand(net, TRAINING)).lower(jax.eval_shape(net.init, KEY, x), x, x).as_text()
    assert program.count('kernel = "dense"') == program.count('"dense_input_gradient"') == 2
    assert not re.search(r"dynamic_slice.*-> tensor<1x(5x7|7x5|2x7)xf32>", program)


def test_a_batch_norm_s_output_is_not_kept():
    x = jnp.ones((2, 4, 3, 9))
    weights = jax.eval_shape(BLOCK.init, KEY, x)

    def images(weights):
        cache = fn.native(BLOCK).forward(weights, x, TRAINING)[1]
        return list({id(leaf): leaf for leaf in jax.tree.leaves(cache) if leaf.shape == x.shape}.values())

    assert len(jax.eval_shape(images, weights)) == 2  # The inputs of the first convolution and of the norm.


def test_weights_paths_and_reports_are_those_of_the_network():
    net = fn.conv2d(2, 2) >> fn.relu() >> (BLOCK[1] >> fn.relu()).replace(name="block")
    fast, x = fn.native(net), jnp.ones((2, 3, 3, 1))
    assert_identical(fast.init(KEY, x), net.init(KEY, x))
    assert repr(fn.summary(fast, x)) == repr(fn.summary(net, x))
    assert repr(fast >> fn.tanh()) == repr(net >> fn.tanh()) and fast[0].settings == net[0].settings
    args = arguments(net, normal(2, 3, 3, 1))
    assert kernels_in(by_hand(fn.native(fast), TRAINING), *args) == kernels_in(by_hand(fast, TRAINING), *args)


DENSE = fn.dense(4)
EDITED = {
    "another init": DENSE.replace(init=lambda key, x: DENSE.init(key, x)),
    "another backward": DENSE.replace(backward=lambda w, cache, dy: DENSE.backward(w, cache, 2 * dy)),
    "a rule": fn.swap_backward(DENSE, lambda weights, seen, dy: seen.backward(weights, 2 * dy), path=""),
    "a user's combinator": fan(a=DENSE),
    "a user's scan": stack(DENSE, 2),
    "a layer that calls one": fn.Layer(*DENSE),
}


@pytest.mark.parametrize("name", EDITED)
def test_built_ins_get_the_kernels_however_they_are_wrapped(name):
    net = fn.connect(EDITED[name], scale())
    fast, args = fn.native(net), arguments(net, normal(2, 4))
    found = kernels_in(by_hand(fast, TRAINING), *args)
    assert sorted(found) == ["dense", "dense_input_gradient", "dense_weight_gradients"]
    assert_close(everything(fast, TRAINING)(*args), everything(net, TRAINING)(*args))


def transposed(weights, x, dy):
    """The backward of a linear layer."""
    [dx] = jax.linear_transpose(lambda x: LINEAR(weights, x), x)(dy)
    return dx, jax.linear_transpose(lambda weights: LINEAR(weights, x), weights)(dy)[0]


LINEAR = fn.dense(4, bias=False)
TRANSPOSING = {
    "a layer": fn.Layer(LINEAR.init, lambda weights, x, mode: (LINEAR(weights, x), x), transposed),
    "a rule": fn.swap_backward(
        LINEAR,
        lambda weights, seen, dy: (
            jax.linear_transpose(lambda x: seen.forward(weights, x, seen.mode)[0], seen.x)(dy)[0],
            seen.backward(weights, dy)[1],
        ),
        path="",
    ),
}


@pytest.mark.parametrize("name", TRANSPOSING)
def test_a_user_s_code_may_transpose_a_built_in(name):
    weights, x, dy = arguments(LINEAR, normal(2, 4))
    _, (dx, grads), _ = everything(fn.native(TRANSPOSING[name]), TRAINING)(weights, x, dy)
    assert_close((dx, grads), (dy @ weights["kernel"].T, {"kernel": x.T @ dy}))


def test_vmap_does_not_call_a_kernel_for_each_element():
    weights, x, dy = arguments(DENSE, normal(2, 4))
    each = jax.vmap(by_hand(fn.native(DENSE), TRAINING), (None, 0, 0))
    assert kernels_in(each, weights, jnp.stack([x, x]), jnp.stack([dy, dy])) == []


def test_a_combinator_whose_rebuild_is_wrong_still_computes_what_it_did():
    net = fan(a=DENSE).replace(rebuild=lambda parts: fan(a=parts["a"] >> fn.tanh()))
    args = arguments(net, normal(2, 4))
    assert_close(everything(fn.native(net), TRAINING)(*args), everything(net, TRAINING)(*args))


def test_float64_stays_on_xla(float64):
    net = NETWORKS["norm before a branch"][0]
    x = jax.ShapeDtypeStruct((2, 3, 3, 9), "float64")
    assert kernels_in(by_hand(fn.native(net), TRAINING), jax.eval_shape(net.init, KEY, x), x, x) == []


def test_in_bfloat16_nothing_is_rounded_between_two_kernels_and_a_user_s_code_sees_that_dtype():
    seen, x = [], jnp.ones((2, 4, 3, 9))
    spy = fn.activation(lambda x: seen.append(x.dtype) or x, jnp.ones_like)
    net = fn.residual(BLOCK) >> fn.relu() >> fn.global_avg_pool() >> spy
    recipe = Recipe(net, LOSS, None, compute_dtype=jnp.bfloat16, kernels=library.choice().instruction_set)
    weights, seen[:] = jax.eval_shape(net.init, KEY, x), []
    step = jax.jit(lambda weights, x: one_pass(recipe, weights, (x, jnp.zeros(2, int)), TRAINING)[0].means)
    assert "bf16[2,4,3,9]" not in step.lower(weights, x).compile().as_text()
    assert set(seen) == {jnp.dtype("bfloat16")}


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_in_bfloat16_results_are_at_least_about_as_exact_as_xla_s(name):
    net, draw = NETWORKS[name]
    rounded = cast_floats(arguments(net, draw, gain=0.5), jnp.bfloat16)
    exact = everything(net, TRAINING)(*cast_floats(rounded, jnp.float32))
    ours, theirs = (everything(each, TRAINING)(*rounded) for each in (fn.native(net), net))
    assert jax.tree.map(jnp.result_type, ours) == jax.tree.map(jnp.result_type, theirs)
    errors = [
        optax.tree.norm(jax.tree.map(lambda a, b: np.float32(a) - b, side, exact)) for side in (ours, theirs)
    ]
    assert errors[0] < 2 * errors[1]


@pytest.mark.parametrize("dtype", [pytest.param("bfloat16", marks=pytest.mark.slow), None])
def test_a_stack_s_large_caches_are_written_by_the_kernels_and_each_is_kept_once(dtype):
    net = fn.repeat(fn.residual(fn.layer_norm() >> fn.attention(2, True)), 3) >> fn.dense(4)
    x, labels = np.random.default_rng(0).standard_normal((2, 64, 128), np.float32), np.zeros((2, 64), int)
    weights = net.init(KEY, x)

    def step(kernels):
        recipe = Recipe(net, LOSS, None, compute_dtype=dtype if kernels else None, kernels=kernels)
        return lambda weights: one_pass(recipe, weights, (x, labels), TRAINING)[0].means.grads

    fast = step(library.choice().instruction_set)
    found, expected = jax.jit(fast)(weights), jax.jit(step(None))(weights)
    assert optax.tree.norm(optax.tree.sub(found, expected)) < (2e-2 if dtype else 1e-5) * optax.tree.norm(
        expected
    )
    # The inputs of the norm and of attention, q, k, v and what they mix, and the gradients of four kernels.
    assert kernels_in(fast, weights).count("unset") == 6 + 4


def test_the_network_that_was_built_stays_pure_xla_and_a_native_one_exports_with_any_batch():
    net, x = fn.dense(3) >> fn.relu(), jnp.ones((2, 4))
    weights, fast = net.init(KEY, x), fn.native(net)
    fn.predict(net, weights, x)
    assert kernels_in(net, weights, x) == kernels_in(fn.automatic(fast), weights, x) == []
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), x.dtype)
    assert_same(jax.export.export(jax.jit(fast))(weights, like).call(weights, x), net(weights, x), 1e-6)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_arrays_stay_on_xla(kind):
    net, x = fn.dense(3) >> fn.relu(), jnp.ones((4, 4))
    mesh = jax.make_mesh((4,), ("data",), axis_types=(kind,))
    assert (
        kernels_in(
            fn.native(net), net.init(KEY, x), jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
        )
        == []
    )


def test_errors_are_those_of_the_network():
    def failing(weights, cache, dy):
        raise ValueError("on purpose")

    net = fn.identity().replace(backward=failing) >> fn.conv2d(2, 3) >> fn.relu() >> fn.max_pool2d(2)
    weights, x = jax.eval_shape(net.init, KEY, jnp.ones((1, 6, 6, 1))), jnp.ones((1, 6, 6, 1))
    dy = jnp.ones((1, 2, 2, 2))
    mistakes = [
        (weights, x[0], dy),
        (weights, x[:, :3], dy),
        (weights, x.astype(int), dy),
        (weights, jnp.ones((1, 6, 6, 2)), dy),
        ((*weights[:2], weights[1], ()), x, dy),
        (weights[:3], x, dy),
        (weights, x, dy[0]),
        (weights, x, dy),
    ]

    def message(net, args):
        with pytest.raises(fn.LayerError) as caught:
            jax.eval_shape(by_hand(net, TRAINING), *args)
        return str(caught.value)

    messages = [message(net, args) for args in mistakes]
    assert [message(fn.native(net), args) for args in mistakes] == messages and len(set(messages)) == 8


def problem(count=50):
    rng, net = np.random.default_rng(0), fn.conv1d(3, 2) >> fn.relu() >> fn.flatten() >> fn.dense(2)
    data = rng.standard_normal((count, 5, 3), np.float32), rng.integers(2, size=count)
    recipe = dict(loss=LOSS, optimizer=optax.adam(0.01), batch_size=8, key=KEY)
    return net, net.init(KEY, data[0]), data, recipe


@pytest.fixture
def called(monkeypatch):
    """The names of the libraries that programs have been traced for."""
    targets, ffi_call = set(), jax.ffi.ffi_call
    monkeypatch.setattr(jax.ffi, "ffi_call", lambda to, *a, **k: targets.add(to) or ffi_call(to, *a, **k))
    return targets


@pytest.mark.slow
def test_train_and_evaluation_follow_the_variable(called, monkeypatch):
    (net, weights, data, recipe), results = problem(16), []
    uses = [
        lambda: fn.train(net, weights, data, **recipe, epochs=1).weights,
        lambda: fn.predict(net, weights, data[0][:3]),
        lambda: np.float32(fn.accuracy(net, weights, (data[0][:5], data[1][:5]))),
        lambda: np.float32(fn.mean_loss(net, weights, (data[0][:7], data[1][:7]), LOSS)),
    ]
    for value, expected in ("0", set()), ("portable", {"funnet_portable"}):
        monkeypatch.setenv("FUNNET_NATIVE", value)
        assert (fn.native(net) is net) == (value == "0")
        for use in uses:
            called.clear()
            results.append(use())
            assert called == expected
    assert_same(results[:4], results[4:], 1e-5)


@pytest.mark.slow
def test_a_large_array_is_read_in_place_with_the_same_bits_and_resumes_to_them(monkeypatch):
    net, weights, (x, labels), recipe = problem()
    copied = fn.train(net, weights, (x, labels), **recipe, epochs=2)
    monkeypatch.setattr(chunks, "_MOST_BYTES", 400)
    room = np.empty(x.size + 16, np.float32)
    for offset in 0, 5:  # At most one of the two is aligned.
        moved = room[offset : offset + x.size].reshape(x.shape)
        moved[:] = x
        half = fn.train(net, weights, (moved, labels), **recipe, epochs=1)
        run = fn.train(net, weights, (moved, labels), **recipe, epochs=2, resume=half)
        assert_identical(run.weights, copied.weights)
    monkeypatch.setenv("FUNNET_NATIVE", "0")  # A GPU reads it so too, with the plain definition.
    monkeypatch.setattr(Devices, "room", lambda *args: 1e6)
    assert_same(fn.train(net, weights, (moved, labels), **recipe, epochs=2).weights, copied.weights, 1e-5)
    monkeypatch.delenv("FUNNET_NATIVE")
    moved[20] = np.nan
    with pytest.raises(fn.Diverged, match="NaN"):
        fn.train(net, weights, (moved, labels), **recipe, epochs=1)


def test_compare_has_a_third_side_for_the_layers_with_kernels():
    comparison = fn.compare(fn.dense(3) >> fn.tanh(), jnp.ones((2, 4)), rounds=1)
    assert [row.native is not None for row in comparison.rows] == [True, True, False]
    assert comparison.rows[1].native.kept_bytes == 32 and "native kernels" in repr(comparison)


def test_a_bad_value_of_the_variable_is_refused(monkeypatch):
    monkeypatch.setenv("FUNNET_NATIVE", "off")
    with pytest.raises(
        ValueError, match="FUNNET_NATIVE must be 0, 1 or one of portable, avx2, avx512, not 'off'"
    ):
        fn.native(fn.relu())


def no_such_file(name):
    raise FileNotFoundError(name)


@pytest.mark.parametrize(
    ("load", "said"),
    [
        (library._library, r"native \((portable|avx2|avx512)\)"),
        (no_such_file, "XLA's, .* they were not built; .*install funnet again"),
        (lambda name: ctypes.CDLL(__file__), "XLA's, .* they do not suit this machine or JAX"),
    ],
)
@pytest.mark.filterwarnings("ignore:funnet runs on XLA")
def test_the_command_says_which_path_runs_and_why(load, said, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(library, "_library", load)
    monkeypatch.setattr(library, "_choice", library._choice.__wrapped__)
    monkeypatch.setattr(fn, "train", lambda *args, **options: pytest.fail("far enough"))
    (table := tmp_path / "table.csv").write_text("x,label\n" + "1.5,a\n2.5,b\n" * 10)
    with pytest.raises(pytest.fail.Exception, match="far enough"):
        main(["train", "--data", str(table)])
    assert re.search(f"^Kernels: {said}", capsys.readouterr().out, re.MULTILINE)


def test_kernels_that_cannot_load_warn_once(monkeypatch):
    monkeypatch.setattr(library, "_library", lambda name: ctypes.CDLL(__file__))
    monkeypatch.setattr(library, "_choice", functools.cache(library._choice.__wrapped__))
    with pytest.warns(RuntimeWarning, match="do not suit this machine.*install funnet again") as caught:
        assert fn.native(DENSE) is fn.native(DENSE) is DENSE
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("system", "compiler", "advice"),
    [
        ("linux", None, "; install GCC or Clang"),
        ("linux", "c++", "; install funnet again"),
        ("darwin", "c++", "xcode-select"),
        ("win32", None, "cannot be built on Windows"),
    ],
)
def test_the_advice_on_missing_kernels_suits_the_system(system, compiler, advice, monkeypatch):
    monkeypatch.setattr(library, "_library", no_such_file)
    monkeypatch.setattr(library, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(library.shutil, "which", lambda name: compiler)
    assert advice in library._choice.__wrapped__("").reason
