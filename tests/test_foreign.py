"""Tensors and data frames as inputs. Stand-ins run everywhere, and PyTorch and pandas where installed."""

import jax
import numpy as np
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
        pandas = pytest.importorskip("pandas")
        return lambda values: pandas.DataFrame(values) if values.ndim == 2 else pandas.Series(values)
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
