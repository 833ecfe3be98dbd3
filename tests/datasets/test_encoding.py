"""Tables with text features and gaps, from the file to a saved model's answers."""

import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import funnet as fn
from funnet.cli import main
from support import KEY

NAN = np.nan
PETS = """name,colour,mass,legs,kind
Ada,red,1.5,4,cat
Bo,blue,NA,4,dog
Cy,,2.5,3,cat
Di,None,7,4,dog
Ed,green,100,,cat
Flo,red,3,4,
"""


@pytest.fixture
def file(tmp_path):
    def file(content, name="t.csv"):
        (tmp_path / name).write_text(content)
        return str(tmp_path / name)

    return file


@pytest.fixture
def pets(file):
    return fn.datasets.table(file(PETS), label="kind", ignore=["name"], text=True, gaps="keep")


def test_texts_are_numbered_and_gaps_are_kept_or_dropped(pets, file):
    assert pets.categories == (("None", "blue", "green", "red"), (), ())
    np.testing.assert_array_equal(pets.x, [[3, 1.5, 4], [1, NAN, 4], [NAN, 2.5, 3], [0, 7, 4], [2, 100, NAN]])
    assert (pets.labels.tolist(), pets.skipped) == ([0, 1, 0, 1, 0], (7,))
    dropped = fn.datasets.table(file(PETS), label="kind", ignore=[1, "legs"], text=True, gaps="drop")
    assert (dropped.x[:, 1].tolist(), dropped.labels.tolist()) == ([1.5, 7, 100], [0, 1, 0])
    assert dropped.notes == ("left out for gaps: 3 lines (3, 4, 7)",)


def test_a_class_whose_rows_are_all_dropped_is_no_class(file):
    table = fn.datasets.table(file("label,a,b\ncat,1,2\nbig cats,,\ndog,3,\ncat,5,6\n"), gaps="keep")
    assert (table.classes, table.labels.tolist(), table.skipped) == (("cat", "dog"), [0, 1, 0], (3,))
    assert "no row of the class 'big cats' is left" in table.notes


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("header", [[], [["cap", "smell", "kind"]]])
def test_a_table_may_be_all_text(file, separator, header):
    rows = [["flat", "sweet", "good"], ["round", "very foul", "bad"], ["flat", "very foul", "bad"]] * 3
    table = fn.datasets.table(file("\n".join(map(separator.join, header + rows))), label=3, text=True)
    assert (table.x.tolist(), table.labels.tolist()) == ([[0, 0], [1, 1], [0, 1]] * 3, [1, 0, 0] * 3)


def test_the_encoding_is_learned_from_the_training_rows_alone(pets):
    """The two rows that are held out have a colour, a large mass and a gap that the others lack."""
    encoding = fn.datasets.fit_encoding(pets, pets.x[:3])
    assert encoding(pets.x).tolist() == [
        # blue, red, no colour, mass, no mass, legs
        [0, 1, 0, 1.5, 0, 4],
        [1, 0, 0, 2, 1, 4],
        [0, 0, 1, 2.5, 0, 3],
        [0, 0, 0, 7, 0, 4],
        [0, 0, 0, 100, 0, 4],
    ]
    assert not re.search("green|None", json.dumps(encoding.metadata))
    with pytest.raises(ValueError, match="the feature mass has no value in any training row"):
        fn.datasets.fit_encoding(pets, pets.x[1:2])
    with pytest.raises(ValueError, match=r"with the shape \(rows, 3\), not \(5, 6\)"):
        encoding(encoding(pets.x))


@pytest.mark.parametrize(
    "rows",
    [
        "legs,mass,colour\n4,,red\n2,9,\n",
        "Gus,red,,4\nHal,,9,2\n",
        "Gus,red,,4,cat\nHal,,9,2,dog\n",
    ],
)
def test_new_rows_are_encoded_as_the_training_rows_were(pets, file, rows):
    metadata = fn.datasets.fit_encoding(pets, pets.x[:3]).metadata | {"classes": pets.classes}
    x = fn.datasets.read_features(file(rows, "new.csv"), json.loads(json.dumps(metadata)))
    assert x.tolist() == [[0, 1, 0, 2, 1, 4], [0, 0, 1, 9, 0, 2]]


def test_what_training_never_saw_is_answered_with_a_warning(pets, file):
    metadata = fn.datasets.fit_encoding(pets, pets.x[:3]).metadata
    with pytest.warns(UserWarning) as caught:
        x = fn.datasets.read_features(
            file("colour,mass,legs\npink,1,\nrose,2,4\nRED.,2,4\n", "new.csv"), metadata
        )
    assert x.tolist() == [[0, 0, 0, 1, 0, 4], [0, 0, 0, 2, 0, 4], [0, 1, 0, 2, 0, 4]]
    unseen, gap = (str(warning.message) for warning in caught)
    assert re.search(r"line 2, column 1 \(colour\) has 'pink'; .* likewise in line 3", unseen)
    assert re.search(r"line 2, column 3 \(legs\) is empty; .* the median, 4", gap)


NAMED = "full name,age,label\n" + "".join(f"Person {at},{at}.5,{at % 2}\n" for at in range(30))


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (PETS, dict(label="kind"), "'Ada', which is not a number; encode text features (text=True, --text)"),
        (PETS, dict(label="kind", text=True), "line 3, column 3 (mass) has 'NA'"),
        (PETS, dict(text=True), "the column of labels is not evident"),
        (PETS, dict(label="kind", ignore="kind"), "has the labels, so it cannot be left out"),
        (PETS, dict(ignore=["nmae"]), "no columns named 'nmae'"),
        (PETS, dict(gaps="fill"), "gaps must be 'refuse', 'drop' or 'keep'"),
        (PETS[:-3], dict(label="kind", text=True, gaps="drop"), "line 7, has 4 of the table's 5 cells"),
        (PETS.replace("2.5", "2.S"), dict(label=5, text=True, gaps="keep"), "'2.S', which is not a number"),
        (PETS + "Total,,114,19,\n", dict(label=5, text=True, gaps="keep"), "line 8, has totals"),
        ("a,b,kind\n1,,cat\n,2,dog\n", dict(gaps="drop"), "every row has a gap"),
        (NAMED, dict(text=True), "30 different texts in 30 rows; a text that is different in nearly every"),
        (NAMED, dict(text=True), "leave it out (ignore=[1], --ignore 1)"),
        (PETS.replace("blue", "Red"), dict(label=5, text=True, gaps="keep"), "spell a category one way"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_doubt_is_refused_with_the_option_that_settles_it(file, content, options, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        fn.datasets.table(file(content), **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("always:.*training saw no")
def test_the_command_stores_the_encoding_and_predict_applies_it(file, tmp_path, capsys):
    colours, sizes = ["red", "green", "blue"] * 40, np.random.default_rng(0).normal(size=120).round(4)
    sizes[::7] = NAN
    kinds = ["ripe" if colour == "red" else "raw" for colour in colours]
    rows = "".join(f"Fruit {at},{colours[at]},{sizes[at]},{kinds[at]}\n" for at in range(120))
    data, model = file(f"Fruit\nname,colour,size,kind\n{rows}"), str(tmp_path / "model")
    options = ["--label", "kind", "--ignore", "name", "--text", "--gaps", "fill", "--epochs", "20"]
    assert main(["train", "--data", data, *options, "--save", model]) == 0
    out = capsys.readouterr().out
    assert "Text, in colour: blue, green, red" in out and "repeated headers: line 1" in out

    table = fn.datasets.table(data, label="kind", ignore=["name"], text=True, gaps="keep")
    median = np.nanmedian(fn.datasets.hold_out((table.x, table.labels))[0][0][:, 1])
    assert fn.load_metadata(model)["encoding"][1]["fill"] == median != np.nanmedian(table.x[:, 1])

    assert main(["predict", model, data, file("size,colour\n,red\n1,pink\n", "new.csv")]) == 0
    out, err = capsys.readouterr()
    answers = [line.split("\t")[1] for line in out.splitlines()]
    assert (answers[:121], len(answers)) == ([*kinds, "ripe"], 122)
    assert "new.csv, line 3, column 2 (colour) has 'pink'" in err


def test_no_new_row_is_taken_for_a_header_or_for_totals(file):
    number, text = {"fill": 5, "marks_gaps": True}, {"categories": ["a", "b"], "marks_gaps": False}
    x = fn.datasets.read_features(file("1,,2\n3,4,5\n"), {"columns": [""] * 3, "encoding": [number] * 3})
    assert x[:, ::2].tolist() == [[1, 5, 2], [3, 4, 5]]
    x = fn.datasets.read_features(file("a,a\nb,b\n"), {"columns": [""] * 2, "encoding": [text] * 2})
    assert x.tolist() == [[1, 0, 1, 0], [0, 1, 0, 1]]
    assert len(fn.datasets.read_features(file("0,0\n0,1\n1,0\n1,1\n"), {"columns": [""] * 2})) == 4


def test_a_model_of_the_first_release_finds_its_columns_and_refuses_a_gap(file):
    metadata = {"columns": ["a", "id"], "label_at": 1, "classes": ["cat", "dog"]}
    for rows in "id,kind,a\n7,cat,1.5\n8,dog,2\n", "1.5,cat,7\n2,dog,8\n":
        assert fn.datasets.read_features(Path(file(rows)), metadata).tolist() == [[1.5, 7], [2, 8]]
    with pytest.raises(ValueError, match=re.escape("line 3, column 1 (a) is empty; fill it in")):
        fn.datasets.read_features(file("a,id\n1.5,7\n,8\n"), metadata)


@pytest.mark.parametrize(
    "labels", [("<=50K.", ">50K."), ("?", ""), ("new", "Total"), ("0", "1"), ("-1", "-1")]
)
@pytest.mark.parametrize("header", ["", "a,b,income\n"])
def test_the_labels_of_new_rows_are_not_read(file, header, labels):
    metadata = {"columns": ["a", "b"], "label_at": 2, "classes": ["<=50K", ">50K"]}
    rows = header + "39, 7.5, {}\n25, 1.5, {}\n".format(*labels)
    assert fn.datasets.read_features(file(rows), metadata).tolist() == [[39, 7.5], [25, 1.5]]


@pytest.mark.parametrize("facts", [{"classes": ["a", "b"], "whole_range": [0, 1]}, {"whole_range": None}])
def test_ids_in_place_of_the_labels_do_not_shift_the_features(file, facts):
    with pytest.raises(ValueError, match="column 3, where training had the labels, may be a feature"):
        fn.datasets.read_features(
            file("4017,7,40\n2,5,9\n93,8,2\n"), {"columns": ["", ""], "label_at": 2} | facts
        )


def test_an_older_regression_may_have_a_first_feature_that_counts(file):
    with pytest.warns(UserWarning, match="column 3 is taken for the target"):
        x = fn.datasets.read_features(file("1,7,40\n2,5,9\n3,8,2\n"), {"columns": ["", ""], "label_at": 2})
    assert x.tolist() == [[1, 7], [2, 5], [3, 8]]


def test_a_column_of_ids_that_was_kept_is_a_feature_of_new_rows_too(file):
    path = file(",a,label\n0,1.5,1\n1,2.5,0\n2,0.5,1\n")
    table = fn.datasets.table(path, keep=[1])
    metadata = fn.datasets.fit_encoding(table, table.x).metadata
    assert fn.datasets.read_features(path, metadata).tolist() == [[0, 1.5], [1, 2.5], [2, 0.5]]


def test_names_that_differ_only_in_case_are_told_apart_and_the_format_can_be_given(file):
    assert fn.datasets.read_features(file("T,t\n1,2\n"), {"columns": ["t", "T"]}).tolist() == [[2, 1]]
    Path(path := file("")).write_bytes("猫:7\n1:2\n".encode("gbk"))
    form = dict(header=True, separator=":", encoding="gbk")
    assert fn.datasets.read_features(path, {"columns": ["7", "猫"]}, **form).tolist() == [[2, 1]]


def test_hidden_values_are_neither_encoded_nor_scaled(pets):
    hidden = np.ma.masked_greater(np.nan_to_num(pets.x), 50)
    weights = fn.models.build("table-mlp", 2).init(KEY, pets.x)
    for use in (
        partial(fn.datasets.fit_encoding, pets),
        fn.datasets.fit_encoding(pets, pets.x),
        partial(fn.models.fitted_scaling, weights),
    ):
        with pytest.raises(ValueError, match="masked"):
            use(hidden)


@pytest.mark.parametrize("name", ["Subtotal", "{} Total"])
def test_subtotals_are_refused_but_a_category_named_total_is_not(tmp_path, name):
    lines = ["city,area,price"]
    for at, city in enumerate(["Oslo", "Bergen", "Bodo"], 1):
        lines += [f"{city},{n * at},{n + 0.5}" for n in range(1, 5)] + [f"{name.format(city)},{10 * at},12"]
    (path := tmp_path / "sales.csv").write_text("\n".join(lines))
    with pytest.raises(ValueError, match="line 6, has totals"):
        fn.datasets.table(path, label="price", regression=True, text=True)
    path.write_text("\n".join(lines).replace(",12", ",3"))
    assert len(fn.datasets.table(path, label="price", regression=True, text=True).x) == 15


def test_a_category_is_known_however_its_accent_is_coded(tmp_path):
    rows = [f"{city},{n},{n % 3}" for n, city in enumerate(["K\u00f6ln", "Bonn"] * 6)]
    (path := tmp_path / "t.csv").write_text("\n".join(["city,days,label", *rows]), "utf-8")
    table = fn.datasets.table(path, text=True)
    metadata = fn.datasets.fit_encoding(table, table.x).metadata
    path.write_text("city,days\nKo\u0308ln,4\n", "utf-8")
    assert fn.datasets.read_features(path, metadata).tolist() == [[0, 1, 4]]


def test_new_rows_keep_to_the_model_s_own_header_and_to_their_numbers(file):
    years, area = {"columns": ["2019", "2020", "2021"]}, {"columns": ["area"], "label_at": 1}
    assert fn.datasets.read_features(file("2021,2020,2019\n1,2,3\n"), years).tolist() == [[3, 2, 1]]
    assert len(fn.datasets.read_features(file("2019,2020,2021\n1,1,1\n2,2,2\n3,3,3\n"), years)) == 3
    assert fn.datasets.read_features(file("area\n120,5\n"), area, decimal=",").tolist() == [[120.5]]
    with pytest.raises(ValueError, match="line 2, has 2 of the table's 1 cells"):
        fn.datasets.read_features(file("area\n120,5\n130,5\n"), area)
