"""`step_through`: what its page holds, and what a real browser shows of it."""

import base64
import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from support import KEY, rows, scale

HOSTILE = "</script><img src=x onerror=alert(1)> \"' &lt; $data <!--"
FLAGS = (
    "--disable-background-networking --disable-component-update --disable-sync --disable-quic --no-first-run"
)


def view_of(net, x, **options):
    weights = net.init(KEY, x)
    dy = None if "loss" in options else jax.tree.map(jnp.ones_like, net(weights, x))
    return fn.step_through(net, weights, x, dy, **options)


def data_of(view):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', view.html)[1])


def stored(view, step):
    """The arrays of one step, by name."""
    data = data_of(view)
    groups = data["steps"][step]["groups"]
    return {name: data["arrays"][at] for group in groups for name, at in group["arrays"]}


def values(array):
    dtype = "<f4" if array["isNarrow"] else "<f8"
    return np.frombuffer(base64.b64decode(array["values"]), dtype).reshape(array["counts"])


@pytest.fixture(scope="module")
def worked():
    """A view of a small network, and the arrays of each of its steps as NumPy computes them."""
    rng = np.random.default_rng(0)
    x, k0, b0, k2, b2 = (rng.normal(size=s).astype(np.float32) for s in [(4, 3), (3, 5), 5, (5, 2), 2])
    target = np.array([0, 1, 1, 0])
    h = x @ k0 + b0
    a = np.maximum(h, 0)
    y = a @ k2 + b2
    p = np.exp(y) / np.exp(y).sum(1, keepdims=True)
    losses, dy = -np.log(p[range(4), target]), (p - np.eye(2)[target]) / 4
    da = dy @ k2.T
    dh = da * (h > 0)
    first = {"x": x, "y": h, "weights/kernel": k0, "weights/bias": b0, "cache (same values as x)": x}
    last = {"x": a, "y": y, "weights/kernel": k2, "weights/bias": b2, "cache (same values as x)": a}
    given = {
        "y": y,
        "target": target,
        "cache/prediction (same values as y)": y,
        "cache/target (same values as target)": target,
    }
    steps = [
        *(first, {"x": h, "y": a, "cache": h > 0}, last),
        given | {"losses": losses, "mean": losses.mean()},
        given | {"dy": dy},
        last | {"dy": dy, "dx": da, "grads/kernel": a.T @ dy, "grads/bias": dy.sum(0)},
        {"x": h, "y": a, "dy": da, "dx": dh, "cache": h > 0},
        first | {"dy": dh, "dx": dh @ k0.T, "grads/kernel": x.T @ dh, "grads/bias": dh.sum(0)},
    ]
    net, weights = (
        fn.dense(5) >> fn.relu() >> fn.dense(2),
        (dict(kernel=k0, bias=b0), (), dict(kernel=k2, bias=b2)),
    )
    return fn.step_through(net, weights, x, loss=fn.softmax_cross_entropy(), target=target), steps


def test_each_step_holds_its_values(worked):
    view, steps = worked
    assert len(data_of(view)["steps"]) == len(steps)
    for at, expected in enumerate(steps):
        assert stored(view, at).keys() == expected.keys()
        for name, array in stored(view, at).items():
            np.testing.assert_allclose(values(array), expected[name], rtol=1e-4, atol=1e-6)


def test_the_text_and_the_file(worked, tmp_path):
    view, _ = worked
    assert " ".join(repr(view).splitlines()[7].split()) == "7 backward 1 relu dy (4, 5) dx (4, 5)"
    view.save(tmp_path / "steps.html")
    assert (tmp_path / "steps.html").read_text("utf-8") == view.html
    with pytest.raises(ValueError, match=r"must end in \.html"):
        view.save(tmp_path / "weights.safetensors")


def test_bad_arguments_are_refused():
    x = jnp.ones((2, 3))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: fn.step_through(fn.relu(), (), x, x))(x)
    with pytest.raises(ValueError, match="both loss= and target="):
        fn.step_through(fn.relu(), (), x, target=x)
    with pytest.raises(fn.LayerError, match=r"pass dy, .* or pass loss= and target="):
        fn.step_through(fn.relu(), (), x)


@pytest.mark.slow
def test_the_sentences_say_where_each_value_came_from():
    net = fn.connect(a=fn.dense(3) >> fn.tanh(), b=fn.residual(fn.sigmoid() >> fn.dense(3)), c=fn.gelu())
    steps = data_of(view_of(net, jax.random.normal(KEY, (2, 3))))["steps"]
    assert [(step["title"].split()[1], re.split("[,.]", step["sentence"])[0]) for step in steps] == [
        ("a/0", "This x is the network's input"),
        ("a/1", "This x is the y of layer a/0 (dense)"),
        ("b/0", "This x is the x of layer b (residual)"),
        ("b/1", "This x is the y of layer b/0 (sigmoid)"),
        ("b", "This x is the y of layer a/1 (tanh)"),
        ("c", "This x is the y of layer b (residual)"),
        ("c", "This dy is the one that you gave"),
        ("b/1", "This dy is the dy of layer b (residual)"),
        ("b/0", "This dy is the dx of layer b/1 (dense)"),
        ("b", "This dy is the dx of layer c (gelu)"),
        ("a/1", "This dy is the dx of layer b (residual)"),
        ("a/0", "This dy is the dx of layer a/1 (tanh)"),
    ]


def test_the_text_and_the_page_say_where_a_nan_came_from():
    x = np.ones((2, 3), np.float32)
    view = view_of(fn.relu(), x, loss=fn.softmax_cross_entropy(), target=np.array([0, 5]))
    made, hint = data_of(view)["notes"]
    assert made == "The first NaN is made by the loss (softmax_cross_entropy), going forward."
    assert hint.startswith("The target holds 5.") and f"{made}\n{hint}" in repr(view)
    assert "The given x holds NaN." in repr(view_of(fn.tanh(), x * np.nan))


def told(net, field="sentence", **options):
    """The sentences of each step, or another field, by its direction and title."""
    steps = data_of(view_of(net, jax.random.normal(KEY, (2, 3)), **options))["steps"]
    return {f"{step['direction']} {step['title']}": step[field] for step in steps}


@pytest.mark.slow
def test_a_formula_is_shown_only_for_the_function_that_it_describes():
    net = fn.connect(fn.residual(fn.tanh()), fn.sigmoid(), fn.relu(), scale(), fn.guarded(scale()))
    net = fn.swap_backward(net, lambda weights, seen, dy: (dy, ()), name="sigmoid")
    found = told(fn.tap(net, lambda weights, seen, dy: dy, name="relu"), "formula")
    assert found["backward layer 0 (residual)"] == "dx = dy + layer.backward(dy)"
    assert found["forward layer 1 (sigmoid)"] == "y = 1 / (1 + exp(-x))"
    assert found["backward layer 1 (sigmoid)"] == ""
    assert found["backward layer 2 (relu)"] == "dx = dy * (x > 0)"
    for path in 3, 4:
        assert found[f"forward layer {path} (scale)"].startswith("def forward(weights, x, mode):\n    return")
        assert found[f"backward layer {path} (scale)"].startswith("def backward(weights, x, dy):")


@pytest.mark.slow
def test_a_step_shows_the_cache_that_its_own_layer_keeps():
    x = np.random.default_rng(0).normal(size=(2, 3)).astype(np.float32)

    def cache_of(net, step):
        arrays = stored(view_of(net, x), step)
        return {name: values(array) for name, array in arrays.items() if name.startswith("cache")}

    norm = cache_of(fn.layer_norm(), 0)
    assert set(norm) == {"cache/x (same values as x)", "cache/mean", "cache/inverse"}
    np.testing.assert_allclose(norm["cache/inverse"][:, 0], 1 / np.sqrt(x.var(1) + 1e-5), rtol=1e-5)
    assert list(cache_of(fn.tanh(), 1)) == ["cache (same values as y)"]
    assert not cache_of(fn.residual(fn.tanh()), 1) and not cache_of(fn.repeat(fn.tanh(), 2), 2)
    assert list(cache_of(fn.recompute(fn.tanh()), 1)) == ["cache/0 (same values as x)"]
    assert told(fn.tanh())["forward the whole network (tanh)"].endswith("holds 1 array, of 24 bytes.")


@pytest.mark.slow
def test_the_sentences_tell_of_dropout_and_of_state():
    net = fn.connect(fn.dropout(0.5), fn.frozen(fn.dropout(0.5)), fn.batch_norm(), fn.dense(2))
    found = told(net, mode=fn.training(KEY))
    assert "sets a random share of x to zero" in found["forward layer 0 (dropout)"]
    assert "drops nothing" in found["forward layer 1 (dropout)"]
    assert "keeps state in weights/mean and weights/var" in found["forward layer 2 (batch_norm)"]
    assert "zeros for grads/mean and grads/var" in found["backward layer 2 (batch_norm)"]
    assert "state" not in found["forward layer 3 (dense)"] + found["backward layer 3 (dense)"]


@pytest.mark.slow
def test_a_combinator_shows_the_weights_and_sums_that_its_parts_do_not():
    def twice(x, shared, once):
        return once(shared(shared(x))) * fn.graph.parameter("gain", 2.0)

    net, x = fn.wire(twice, shared=fn.dense(3), once=fn.dense(3)), jax.random.normal(KEY, (2, 3))
    found = stored(view_of(net, x), -1)
    expected = jax.grad(lambda weights: net(weights, x).sum())(net.init(KEY, x))
    assert [name for name in found if "grads" in name] == [
        "grads/gain",
        "grads/shared/bias",
        "grads/shared/kernel",
    ]
    np.testing.assert_allclose(values(found["grads/shared/kernel"]), expected["shared"]["kernel"], rtol=1e-4)


@pytest.mark.slow
def test_the_loss_step_has_the_penalties_and_the_mode_is_used():
    net = fn.dropout(0.5) >> fn.penalty(lambda x: (x**2).sum(-1), name="size")
    x = np.ones((2, 8), np.float32)
    weights, mode = net.init(KEY, x), fn.training(KEY)
    y = np.asarray(net(weights, x, mode))
    found = stored(fn.step_through(net, weights, x, mode=mode, loss=fn.absolute_error(), target=0 * x), 2)
    assert not y.all() and np.array_equal(values(found["y"]), y)
    assert values(found["penalties/size"]) == pytest.approx((y**2).sum(1).mean())
    assert values(found["mean"]) == pytest.approx(values(found["losses"]).mean() + (y**2).sum(1).mean())


@pytest.mark.slow
def test_large_arrays_and_long_passes_are_cut():
    x = np.random.default_rng(0).normal(size=(10, 200, 50, 20)).astype(np.float32)
    view = view_of(fn.tanh() >> fn.sigmoid() >> fn.relu(), x)
    array = stored(view, 0)["x"]
    kept = tuple(
        slice(0, n * stride, stride) for n, stride in zip(array["counts"], array["strides"], strict=True)
    )
    assert len(view.html) < 3_500_000 and np.array_equal(values(array), x[kept])
    assert array["range"] == [x.min(), x.max()] and array["counts"][0] == 8

    data = data_of(view_of(fn.repeat(fn.tanh(), 400), np.ones((1, 2), np.float32)))
    assert len(data["layers"]) == 300 and "101 of the 401 calls are left out" in data["notes"][0]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=FLAGS.split())


@pytest.fixture
def opened(browser, tmp_path):
    """Opens HTML from a file. Afterwards, it must have raised no error and loaded nothing else."""
    page, faults, path = browser.new_page(), [], tmp_path / "page.html"
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))

    def open_html(text):
        path.write_text(text, "utf-8")
        page.goto(path.as_uri())
        return page

    yield open_html
    page.close()
    assert faults == []


def shown(page):
    """The text of each array's cells, by its name."""
    texts = "(figure, tag) => [...figure.querySelectorAll(tag)].map(each => each.textContent)"
    script = f"figures => figures.map(figure => ['b', 'td'].map(tag => ({texts})(figure, tag)))"
    return {name: cells for (name,), cells in page.locator("figure").evaluate_all(script)}


@pytest.mark.slow
def test_a_browser_shows_the_numbers_of_each_step(worked, opened):
    view, steps = worked
    page = opened(view.html)
    forward, backward = (
        "y = x @ kernel + bias",
        "dx = dy @ kernel.T\ndkernel = x.T @ dy\ndbias = sum(dy, axis=0)",
    )
    formulas = [forward, "y = maximum(x, 0)", forward, "losses = -sum(t * log(softmax(z)))"]
    assert page.inner_text("#mode") == "At inference"
    formulas += ["dz = dlosses * (softmax(z)", backward, "dx = dy * (x > 0)", backward]
    for at, expected in enumerate(steps):
        assert page.inner_text("#count") == f"Step {at + 1} of 8"
        assert page.inner_text("#direction") == ("↓ Forward" if at < 4 else "↑ Backward")
        assert page.inner_text("[aria-current=true] b") == ["dense", "relu", "dense", "loss"][min(at, 7 - at)]
        assert page.inner_text("#formula").startswith(formulas[at])
        assert page.inner_text(".cache h2").lower() == "its cache holds"
        assert shown(page).keys() == expected.keys()
        for name, cells in shown(page).items():  # They have three digits.
            np.testing.assert_allclose(list(map(float, cells)), np.ravel(expected[name]), rtol=5.1e-3)
        page.click("#next", force=True)

    def after(action, what):
        action(what)
        return int(page.inner_text("#count").split()[1])

    keys = "ArrowLeft", "Home", "ArrowLeft", "ArrowRight", "End"
    assert [after(page.keyboard.press, key) for key in keys] == [7, 1, 1, 2, 8]
    targets = "#previous", "nav :nth-child(3 of button)", "nav :nth-child(3 of button)", "#first", "#last"
    assert [after(page.click, target) for target in targets] == [7, 6, 3, 1, 8]


@pytest.mark.slow
def test_hovering_over_a_heat_map_gives_the_chosen_examples_value(opened):
    x = np.random.default_rng(0).normal(size=(3, 20, 150, 2)).astype(np.float32)
    page = opened(view_of(fn.tanh(), x).html)
    page.click("#examples button:text('2')")
    canvas = page.locator(".gives canvas").nth(1)
    box = canvas.bounding_box()
    canvas.hover(position={"x": box["width"] / 2, "y": box["height"] / 2})
    index, value = re.fullmatch(r"y(\[.*\]) = (.*)", page.inner_text("#tip")).groups()
    example, row, column, channel = json.loads(index)
    assert (example, channel) == (2, 1) and abs(row - 10) <= 1 and abs(column - 75) <= 3
    assert float(value) == pytest.approx(np.tanh(x[example, row, column, channel]), rel=1e-5)
    assert "Cut to 1 in 2 along axis 2." in page.inner_text(".gives")

    pixels = "canvas => [...canvas.getContext('2d').getImageData(0, 0, 75, 20).data]"
    red, _, blue, _ = np.reshape(canvas.evaluate(pixels), (20, 75, 4)).transpose(2, 0, 1)
    is_clear = abs(x[2, :, ::2, 1]) > 0.05
    assert np.array_equal((red > blue)[is_clear], (x[2, :, ::2, 1] > 0)[is_clear])


@pytest.mark.slow
def test_views_in_one_notebook_move_apart_and_names_stay_text(worked, opened):
    hostile = view_of(
        fn.identity().replace(name=HOSTILE, formula=(HOSTILE, "")), {HOSTILE: np.ones((1, 2), np.float32)}
    )
    page = opened(f"<meta charset=utf-8>{worked[0]._repr_html_()}{hostile._repr_html_()}")
    first, second = (page.frame_locator("iframe").nth(at) for at in range(2))
    first.locator("#next").click()
    page.keyboard.press("ArrowRight")
    assert [each.locator("#count").inner_text() for each in (first, second)] == ["Step 3 of 8", "Step 1 of 2"]
    assert second.locator("nav b").text_content() == HOSTILE and not second.locator("img").count()
    assert second.locator("#formula").text_content() == HOSTILE
    assert second.locator("figure b").first.text_content() == f"x/{HOSTILE}"


ONES = np.ones((2, 3), np.float32)
ODD_CASES = {
    "not finite": (fn.identity(), np.array([[np.nan, np.inf, -np.inf, 1e-30]]), ["NaN", "∞", "-∞", "1e-30"]),
    "bfloat16": (fn.dense(2), jnp.array([[0.5, -3]], jnp.bfloat16), ["0.5", "-3"]),
    "a scalar": (fn.identity(), np.float32(1.25), ["1.25"]),
    "no example": (fn.tanh(), ONES[:0], []),
    "no feature": (fn.tanh(), ONES[:, :0], []),
    "five axes": (fn.tanh(), ONES.reshape(1, 1, 1, 2, 3), ["1"] * 6),
    "large ids": (fn.identity() >> fn.lift(jnp.float32), np.array([2**24 + 1]), ["16777217"]),
    "padded ids": (fn.embedding(9, 2) >> fn.gru(2), fn.Padded.stack([[7, 8], [5]]), ["7", "8", "5", "·"]),
    "a pair": (fn.branch(fn.relu(), fn.frozen(fn.batch_norm())) >> fn.add(), ONES, ["1"] * 6),
    "vmap": (rows(fn.tanh() >> fn.relu()), ONES, ["1"] * 3),
    "an empty chain": (fn.connect(), ONES, ["1"] * 6),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ODD_CASES)
def test_odd_values_show_on_a_narrow_screen(name, opened):
    net, x, cells = ODD_CASES[name]
    view = view_of(net, x)
    page = opened(view.html)
    page.set_viewport_size({"width": 360, "height": 640})
    assert shown(page)["x"] == cells
    for _ in data_of(view)["steps"]:
        assert page.evaluate(
            "[document.body, document.querySelector('main')].every(e => e.scrollWidth <= 360)"
        )
        page.keyboard.press("ArrowRight")
    assert page.inner_text("#direction") == "↑ Backward"
