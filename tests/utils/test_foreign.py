"""Tensors, data frames and masked arrays as inputs. A stand-in for PyTorch runs where it is not installed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import funnet as fn
from support import KEY, assert_identical
from table import CASES

X = np.random.default_rng(0).normal(size=(5, 3))
NET = fn.residual(fn.dense(3) >> fn.tanh()) >> fn.dense(2)


class Frame:
    """As a data frame, it has a shape and no dtype."""

    columns = ()

    def __init__(self, values):
        self._values, self.shape, self.ndim = values, values.shape, values.ndim

    def __array__(self, dtype=None, copy=None):
        return self._values

    def __repr__(self):
        return f"every row: {self._values}"


class Tensor:
    """As a tensor that requires a gradient, it has a dtype of its own, and must be detached to be read."""

    dtype = "a dtype that JAX does not know"

    def __init__(self, values, is_detached=False):
        self._values, self._is_detached, self.shape = values, is_detached, values.shape

    def detach(self):
        return Tensor(self._values, is_detached=True)

    def cpu(self):
        return self

    def __array__(self, dtype=None, copy=None):
        if not self._is_detached:
            raise RuntimeError("detach it first")
        return self._values


@pytest.fixture(params=["Frame", "Tensor", "pandas", "torch"])
def foreign(request):
    if request.param == "pandas":
        return lambda values: pd.DataFrame(values) if values.ndim == 2 else pd.Series(values)
    if request.param == "torch":
        torch = pytest.importorskip("torch")
        return lambda values: torch.tensor(values, requires_grad=values.dtype.kind == "f")
    return {"Frame": Frame, "Tensor": Tensor}[request.param]


@pytest.mark.slow
@pytest.mark.parametrize("name", {case.layer.name: name for name, case in CASES.items()}.values())
def test_every_layer_s_init_takes_them(name):
    layer, x = CASES[name].layer, CASES[name].draw(np.random.default_rng(0))
    for kind in Frame, Tensor:
        found = jax.eval_shape(lambda kind=kind: layer.init(KEY, jax.tree.map(kind, x)))
        assert found == jax.eval_shape(layer.init, KEY, x)


@pytest.mark.parametrize("net", [fn.dense(2), fn.residual(fn.dense(3)), NET], ids=repr)
def test_they_give_the_weights_and_outputs_that_their_values_give(net, foreign):
    weights = net.init(KEY, foreign(X))
    assert_identical((weights, net(weights, foreign(X))), (net.init(KEY, X), net(weights, X)))


@pytest.mark.slow
def test_the_reports_take_them(foreign):
    x, labels, weights, loss = foreign(X), np.arange(5) % 2, NET.init(KEY, X), fn.softmax_cross_entropy()
    assert fn.summary(NET, x) == fn.summary(NET, X)
    assert fn.diagram(NET, x).dot == fn.diagram(NET, X).dot
    assert fn.check(NET, x).ok and fn.check(loss, (x, foreign(labels))).ok
    assert [row.name for row in fn.compare(fn.tanh(), x, rounds=1).rows] == ["tanh"]
    assert_identical(
        fn.probe(NET, weights, x, loss=loss, target=foreign(labels)),
        fn.probe(NET, weights, X, loss=loss, target=labels),
    )


def test_init_does_not_read_an_array_that_tells_its_dtype():
    class OnDisk:
        shape, dtype = (10**9, 3), np.dtype("float32")

        def __array__(self, dtype=None, copy=None):
            raise MemoryError

    assert_identical(NET.init(KEY, OnDisk()), NET.init(KEY, X))


@pytest.mark.parametrize("net", [fn.dense(2), NET], ids=repr)
def test_a_frame_of_text_is_refused_without_its_rows(net):
    with pytest.raises(fn.LayerError, match=r"^Frame\(1, 2\) must hold numbers .* leave out any text"):
        net.init(KEY, Frame(np.array([[1.5, "cat"]], object)))


X32, Y, SQUARES = X.astype(np.float32), np.arange(5, dtype=np.float32), fn.sum_of_squares()
LINE, WEIGHTS = fn.dense(1), {"kernel": np.ones((3, 1), np.float32), "bias": np.zeros(1, np.float32)}
ERRORS = X.sum(axis=1) - Y
MEAN_LOSS = np.mean(ERRORS**2) / 2
OWN = fn.Layer(lambda key, x: (), lambda weights, x, mode: (jnp.sum(x, axis=1), ()), lambda *args: None)


def train(data, **options):
    recipe = dict(loss=SQUARES, optimizer=optax.sgd(0.0), batch_size=5, epochs=1, key=KEY)
    return fn.train(LINE, WEIGHTS, data, **recipe, **options).history[0]


# Each gives the mean loss of `LINE`.
ON_PAIRS = {
    "rmse": lambda x, y: fn.rmse(LINE, WEIGHTS, (x, y)) ** 2 / 2,
    "mean_loss": lambda x, y: fn.mean_loss(LINE, WEIGHTS, [(x, y)], SQUARES),
    "backprop": lambda x, y: fn.backprop(LINE, SQUARES)(WEIGHTS, x, y, fn.INFERENCE).loss,
    "each": lambda x, y: fn.backprop(LINE, SQUARES, per_example=True)(
        WEIGHTS, x, y, fn.INFERENCE
    ).loss.mean(),
    "statistics": lambda x, y: fn.statistics(LINE, SQUARES)(WEIGHTS, x, y, fn.INFERENCE).loss,
    "train": lambda x, y: train((x, y)).loss,
    "stream": lambda x, y: train([(X32, Y), (x, y)]).loss,
    "validation": lambda x, y: train((X32, Y), validation=(x, y)).validation_loss,
}
# Each gives the sums of the rows.
ON_INPUTS = {
    "call": lambda x: LINE(WEIGHTS, x),
    "under jit": lambda x: jax.jit(lambda weights: LINE(weights, x))(WEIGHTS),
    "own layer": lambda x: OWN((), x),
    "lift": lambda x: fn.lift(lambda x: x.sum(axis=1)).forward((), x, fn.INFERENCE)[0],
    "as_function": lambda x: fn.as_function(LINE)(WEIGHTS, x),
    "predict": lambda x: fn.predict(LINE, WEIGHTS, x),
    "weights": lambda x: fn.predict(fn.dense(3, bias=False), {"kernel": x}, np.eye(5)).sum(axis=1),
    "dy": lambda dy: (
        fn.relu().backward((), fn.relu().forward((), np.ones((5, 3)), fn.INFERENCE)[1], dy)[0].sum(axis=1)
    ),
    "stack": lambda x: fn.Padded.stack([x]).values.sum(axis=2),
}


def nullable(values):
    return (pd.DataFrame if values.ndim == 2 else pd.Series)(values).astype("Float32")


def masked_with_a_gap(values):
    return np.ma.masked_equal(np.where(values == values.max(), -9999, values), -9999)


def nullable_with_a_gap(values):
    return nullable(np.where(values == values.max(), np.nan, values))


WHOLE = [np.ma.masked_invalid, nullable, lambda values: values.astype(values.dtype.newbyteorder())]
WITH_A_GAP = [masked_with_a_gap, nullable_with_a_gap]


@pytest.mark.slow
@pytest.mark.parametrize("use", ON_PAIRS.values(), ids=ON_PAIRS)
def test_hidden_values_in_data_are_refused_and_whole_arrays_work(use):
    for kind in WHOLE:
        assert use(kind(X32), kind(Y)) == pytest.approx(MEAN_LOSS, rel=1e-5)
    for kind in WITH_A_GAP:
        for pair in (kind(X32), Y), (X32, kind(Y)):
            with pytest.raises(fn.LayerError, match="masked or missing values"):
                use(*pair)


@pytest.mark.parametrize("use", ON_INPUTS.values(), ids=ON_INPUTS)
def test_hidden_values_in_one_array_are_refused_and_whole_arrays_work(use):
    for kind in WHOLE:
        np.testing.assert_allclose(np.ravel(use(kind(X32))), X.sum(axis=1), atol=1e-6)
    for kind in WITH_A_GAP:
        with pytest.raises(fn.LayerError, match="masked or missing values"):
            use(kind(X32))


@pytest.mark.parametrize("net", [LINE, NET, fn.wire(lambda x, line: line(x), line=LINE)], ids=repr)
def test_init_takes_any_byte_order_and_reads_no_mask(net):
    for x in X32.astype(">f4"), X.astype(">f8"), masked_with_a_gap(X32):
        assert_identical(net.init(KEY, x), net.init(KEY, X32))


def test_save_takes_any_byte_order_and_no_hidden_value(tmp_path):
    fn.save(tmp_path / "w", {"w": X32.astype(">f4")})
    np.testing.assert_array_equal(fn.load(tmp_path / "w")["w"], X32)
    with pytest.raises(fn.LayerError, match="masked"):
        fn.save(tmp_path / "w", {"w": masked_with_a_gap(X32)})


def test_padded_takes_a_masked_array_that_hides_only_padding():
    values = np.ma.masked_equal([[[1.0], [3], [-9999]]], -9999)
    assert fn.global_avg_pool()((), fn.Padded(values, ~values.mask[..., 0])).tolist() == [[2]]
    with pytest.raises(fn.LayerError, match="masked"):
        fn.global_avg_pool()((), fn.Padded(values, np.ones((1, 3), bool)))
    with pytest.raises(fn.LayerError, match="masked"):
        fn.Padded.stack([list(values[0])])


@pytest.mark.slow
@pytest.mark.parametrize("use", ON_PAIRS.values(), ids=ON_PAIRS)
def test_rows_are_not_paired_against_their_index(use):
    x, y, order = pd.DataFrame(X32, index=list("abcde")), pd.Series(Y, index=list("abcde")), [3, 1, 4, 0, 2]
    with pytest.raises(fn.LayerError, match="same index in different orders"):
        use(x, y.iloc[order])
    for pair in (x.iloc[order], y.iloc[order]), (x.reset_index(drop=True), y):
        assert use(*pair) == pytest.approx(MEAN_LOSS, rel=1e-5)


@pytest.mark.parametrize("index", [[1, 0], [True, False], [1.0, 0.0], pd.CategoricalIndex([1, 0], [1, 0])])
def test_class_weights_go_by_their_index(index):
    loss = fn.softmax_cross_entropy(class_weights=pd.Series([5.0, 1.0], index=index))
    np.testing.assert_allclose(loss((), (np.zeros((2, 2)), np.arange(2))), np.log(2) * np.array([1, 5]), 1e-6)


@pytest.mark.parametrize(
    "weights",
    [*(pd.Series([5, 1], index) for index in (["b", "a"], [1, 2], [0, 0])), np.ma.masked_equal([5, 1], 5)],
)
def test_class_weights_that_leave_a_class_in_doubt_are_refused(weights):
    with pytest.raises(ValueError, match=r"must be the classes 0 to 1|masked"):
        fn.softmax_cross_entropy(class_weights=weights)
