"""Regression: its scores, its tables and splits, and `funnet train --regression`."""

import re
from pathlib import Path

import numpy as np
import pytest

import funnet as fn
from funnet.cli import main
from support import KEY, assert_identical

SAME, RNG = fn.identity(), np.random.default_rng(0)
X = (RNG.normal(size=(150, 2)) * [1e-3, 50] + [0, 1000]).astype(np.float32)
SIGNAL = 1e3 * X[:, 0] + (X[:, 1] - 1000) / 50
PRICES = np.rint(250_000 + 40_000 * SIGNAL)


def write(path, rows, header="a,price,b"):
    lines = [",".join(map(str, row)) for row in rows]
    path.write_text("\n".join([header, *lines] if header else lines) + "\n")
    return str(path)


def rows_of(targets):
    return [(a, target, b) for (a, b), target in zip(X, targets, strict=True)]


@pytest.mark.parametrize("shapes", [((4,), (4,)), ((4, 1), (4,)), ((4,), (4, 1))])
@pytest.mark.parametrize("batch_size", [1, 3, 256])
def test_the_scores_by_hand(shapes, batch_size):
    """The squared errors add up to 9, and the squared distances from the mean to 20."""
    data = tuple(map(np.reshape, ([1.0, 5, 4, 9], [1, 3, 5, 7]), shapes))
    assert fn.rmse(SAME, (), data, batch_size=batch_size) == 1.5
    assert fn.r_squared(SAME, (), data, batch_size=batch_size) == pytest.approx(1 - 9 / 20)


def test_each_output_has_its_own_variance_and_padding_is_left_out():
    t, mask = RNG.normal(size=(5, 4, 2)) * [1, 100] + [50, 0], RNG.random((5, 4)) < 0.7
    y, mask[0] = (t + RNG.normal(size=t.shape)).astype(np.float32), False
    errors, data = (y - t)[mask] ** 2, (y, fn.Padded(np.where(mask[..., None], t, np.nan), mask))
    assert fn.rmse(SAME, (), data, batch_size=1) == pytest.approx(errors.mean() ** 0.5)
    each = 1 - errors.mean(0) / t[mask].var(0)
    assert fn.r_squared(SAME, (), data, batch_size=1) == pytest.approx(each.mean())


def test_a_large_offset_costs_the_variance_no_digits():
    assert fn.r_squared(SAME, (), (np.full(2, 2.0**40), 2.0**40 + np.array([-1.0, 1]))) == 0


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ((X[:3, 0], np.full(3, 0.1)), "a target that varies"),
        ((X, np.zeros(150, int)), "prediction's shape (150, 2); for class labels, use accuracy"),
        ((X, X * np.nan), "a target is NaN"),
        (((X, X), X), "must be one array"),
        ((X, fn.Padded(X, np.zeros(X.shape, bool))), "nothing to count"),
        ([(X, X), (X[:, :1], X[:, :1])], "one batch has 2 outputs on its last axis, and another 1"),
    ],
)
def test_what_has_no_score_is_refused(data, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        fn.r_squared(SAME, (), data)


@pytest.mark.parametrize(
    ("targets", "options"),
    [
        (np.arange(442.0) % 214, {}),
        (np.arange(442.0) % 140 / 8, {}),
        (np.maximum(np.arange(442.0) - 400, 0), {}),
        (np.arange(884.0).reshape(442, 2) / 3, {}),
        (np.arange(442) % 214, {"stratify": False}),
    ],
)
def test_a_fifth_of_the_rows_is_held_out_whatever_their_order(targets, options):
    x, order = np.arange(442)[:, None], RNG.permutation(442)
    (kept, _), (held, held_targets) = split = fn.datasets.hold_out((x, targets), **options)
    assert len(held) == 88 and sorted([*kept[:, 0], *held[:, 0]]) == list(range(442))
    assert np.array_equal(held_targets, targets[held[:, 0]]) and held_targets.any()
    assert_identical(fn.datasets.hold_out((x[order], targets[order]), **options), split)


@pytest.mark.parametrize("classes", [2, 30])
def test_classes_written_as_floats_are_still_classes(classes):
    labels = np.arange(150) % classes
    held = [fn.datasets.hold_out((X, labels.astype(dtype)))[1][0] for dtype in (int, float)]
    assert np.array_equal(*held)


def test_a_table_s_targets_are_read_as_its_features_are(tmp_path):
    (tmp_path / "t.csv").write_text("id;price;rooms\n7;1.250,50 €;2\n8;(3);1\n9;5%;3\n")
    table = fn.datasets.table(tmp_path / "t.csv", label="price", regression=True)
    np.testing.assert_array_equal(table.labels, np.float32([1250.5, -3, 0.05]), strict=True)
    assert (table.x.tolist(), table.classes, table.columns) == ([[2], [1], [3]], (), ("rooms",))


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ("5,7,", "line 6, column 3 (price) is empty"),
        ("5,7,high", "column 3 (price) has 'high', which is not a number; regression takes only numbers"),
        ("Summe,10,101", "line 6, has totals"),
        ("Average,2.5,25.25", "line 6, has totals"),
    ],
)
def test_a_row_without_a_target_of_its_own_is_refused(tmp_path, last, cause):
    (tmp_path / "t.csv").write_text(f"id,rooms,price\n1,1,10.5\n2,2,20.5\n3,3,30\n4,4,40\n{last}\n")
    with pytest.raises(ValueError, match=re.escape(cause)):
        fn.datasets.table(tmp_path / "t.csv", label="price", regression=True)


def test_the_scaling_is_refused_what_does_not_fit():
    weights = fn.models.build("table-regressor").init(KEY, X)
    for arguments, cause in [
        ((weights, X), "needs the targets"),
        ((weights, X, X), "the targets must have the shape (rows, 1)"),
        ((weights, X[:, :1], PRICES), "x must have the shape (rows, 2)"),
        ((weights, X, PRICES * np.nan), "the targets must be finite"),
        ((weights, X, 1_700_000_000 + 3 * np.arange(150)), "float32 would blur column 0 of the targets"),
        ((weights["regressor"], X), "takes the weights of the model"),
    ]:
        with pytest.raises(ValueError, match=re.escape(cause)):
            fn.models.fitted_scaling(*arguments)


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (
            rows_of(PRICES),
            "--label price",
            "150 different numbers in 150 rows; to predict its value add --regression",
        ),
        (rows_of(SIGNAL), "--label price", "ask for regression (regression=True, --regression)"),
        (rows_of(PRICES), "--regression", "the column to predict (label=, --label)"),
        (rows_of(PRICES), "--regression --model table-mlp", "table-mlp is not for regression"),
        (rows_of(PRICES), "--regression --data sample", "regression is for a table"),
        (rows_of(0 * PRICES), "--regression --label price", "is 0 in every training row"),
        (rows_of(PRICES)[:5], "--regression --label price", "in every test row (1 of 5)"),
    ],
)
def test_the_command_refuses_in_one_line(tmp_path, capsys, rows, options, cause):
    assert main(["train", "--data", write(tmp_path / "t.csv", rows), *options.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.slow
def test_many_numbered_classes_are_asked_about_and_can_be_learned(tmp_path, capsys):
    data = write(tmp_path / "t.csv", rows_of(np.arange(150) % 30))
    arguments = ["train", "--data", data, "--label", "price", "--epochs", "1"]
    assert main(arguments) == 2 and "add --model table-mlp" in capsys.readouterr().err
    assert main([*arguments, "--model", "table-mlp"]) == 0 and "Test accuracy" in capsys.readouterr().out


@pytest.mark.slow
def test_a_saved_model_answers_in_the_target_s_units(tmp_path, capsys):
    data, model, plot = write(tmp_path / "t.csv", rows_of(PRICES)), str(tmp_path / "m"), tmp_path / "p.svg"
    options = ["--regression", "--label", "price", "--epochs", "30", "--save", model, "--plot", str(plot)]
    assert main(["train", "--data", data, *options]) == 0
    *_, printed_rmse, printed_r_squared = capsys.readouterr().out.splitlines()
    assert "in the units of column 2 (price)" in plot.read_text("utf-8")

    (net, weights), facts = fn.models.restore(model), fn.load_metadata(model)
    x, prices = fn.datasets.hold_out((X, PRICES))[1]
    squared = np.mean((fn.predict(net, weights, x)[:, 0] - prices) ** 2)
    assert (printed_rmse, printed_r_squared) == (
        f"Test RMSE: {squared**0.5:.6g}",
        f"Test R²: {1 - squared / prices.var():.4f}",
    )
    assert facts["test_rmse"] == pytest.approx(squared**0.5) and facts["test_r_squared"] > 0.98

    for header, rows in [
        ("b,a", X[:, ::-1]),
        ("", X),
        ("a,price,b", rows_of([""] * 150)),
        ("", rows_of(PRICES)),
    ]:
        assert main(["predict", model, write(tmp_path / "new.csv", rows, header)]) == 0
        out, err = capsys.readouterr()
        answers = [float(line.split("\t")[1]) for line in out.splitlines()]
        np.testing.assert_allclose(answers, fn.predict(net, weights, X)[:, 0], rtol=1e-6)
        assert not err
    totalled = write(tmp_path / "new.csv", [(1, 0, 9), (2, 0, 7), ("Total", 0, 16)], "id,a,b")
    assert main(["predict", model, totalled]) == 2
    assert "line 4, has totals" in capsys.readouterr().err


@pytest.mark.slow
def test_the_units_and_the_backward_do_not_change_what_is_learned(tmp_path, capsys):
    def learned(unit, *options):
        data, model = write(tmp_path / "t.csv", rows_of(SIGNAL * unit)), str(tmp_path / "m")
        options = "--regression", "--label", "2", "--epochs", "3", "--save", model, *options
        assert main(["train", "--data", data, *options]) == 0
        return fn.predict(*fn.models.restore(model), X) / unit

    for other in learned(1e-9), learned(1e12, "--backward", "auto"):
        np.testing.assert_allclose(other, learned(1), atol=1e-4)


@pytest.mark.slow
def test_the_command_keeps_to_one_target_in_a_folder_and_spares_other_files(tmp_path, capsys):
    data, other = (write(tmp_path / name, rows_of(PRICES)) for name in ("t.csv", "test.csv"))
    first = Path(data).read_text().split(",")[0]

    def train(label, epochs, *more):
        options = ["--label", label, "--epochs", epochs, "--checkpoints", str(tmp_path / "run"), *more]
        return main(["train", "--data", data, "--regression", *options]), capsys.readouterr().err

    assert train("price", "1")[0] == 0
    status, err = train(first, "1", "--save", str(tmp_path / "model"))
    assert status == 2 and "data's target differs" in err and not (tmp_path / "model").exists()
    status, err = train("price", "2", "--save", other)
    assert status == 2 and "not one of weights" in err and Path(other).read_text() == Path(data).read_text()
    status, err = train("price", "2")
    assert status == 0 and "carrying on from the checkpoint" in err and "epoch 1/" not in err
