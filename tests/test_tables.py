"""Tables as people and spreadsheets save them."""

import gzip
import re

import numpy as np
import pytest

import funnet as fn
from support import assert_identical

VALUES = [[round(1.25 * i - 4, 2), i % 3 + 0.5, 1000 + 37 * i] for i in range(15)]
KINDS = [["café", "tea, green", "water"][i % 3] for i in range(15)]
NAMES = ["width", "depth", "mass", "kind"]


def written(separator=",", number=str, header=NAMES, end="\n", cells=lambda at, row: row):
    def line(row):
        return separator.join(f'"{cell}"' if separator in cell else cell for cell in row) + end

    rows = [
        cells(at, [*map(number, row), kind]) for at, (row, kind) in enumerate(zip(VALUES, KINDS, strict=True))
    ]
    return "".join(map(line, [header, *rows] if header else rows))


def comma(value):
    return str(value).replace(".", ",")


CLEAN = written()
LINES = CLEAN.splitlines(keepends=True)
FORMS = {
    "clean": CLEAN,
    "no header": written(header=None),
    "numbered header": written(header=list("0123")),
    "commented header": "# " + CLEAN,
    "units below the header": "".join([LINES[0], "cm,cm,g,\n", *LINES[1:]]),
    "header twice": "".join([*LINES[:6], LINES[0], *LINES[6:]]),
    "semicolons and decimal commas": written(";", comma),
    "the same with no header": written(";", comma, None),
    "quoted decimal commas": written(",", comma),
    "thousands": written(",", lambda value: f"{value:,}"),
    "european thousands": written(";", lambda value: f"{value:,}".translate(str.maketrans(",.", ".,"))),
    "exponents": written(",", lambda value: f"{value:.6E}"),
    "typeset minus": CLEAN.replace("-", "−"),
    "currency": written(",", lambda value: f"${value}" if value > 0 else f"(${-value})"),
    "tabs": written("\t"),
    "bars": written("|"),
    "aligned": written(" ", lambda value: f"{value}").replace(" ", "   "),
    "spaces after commas": written(", ").replace("water", "water "),
    "separator line": "sep=;\n" + written(";"),
    "crlf": written(end="\r\n"),
    "cr": written(end="\r"),
    "no last newline": CLEAN[:-1],
    "blank rows": "\n" + written(end="\n\n,,,\n"),
    "trailing separators": written(end=",\n"),
    "empty first column": written(header=["", *NAMES], cells=lambda at, row: ["", *row]),
    "title": "Drinks of 2024\n\n" + CLEAN,
    "padded titles": "Drinks,,,\nRows:,15,,\n,,,\n" + CLEAN,
    "title with commas": "Drinks, hot, cold, and others\n" + CLEAN,
    "title and no header": "Drinks\n" + written(header=None),
    "markdown fence": f"```csv\n{CLEAN}```\n",
    "note below": CLEAN + "\nMeasured in the kitchen\n",
    "index of pandas": written(header=["", *NAMES], cells=lambda at, row: [str(at), *row]),
    "row names of R": written(cells=lambda at, row: [f"r{at}", *row]),
    "ids": written(header=["Id", *NAMES], cells=lambda at, row: [str(100 + at), *row]),
    "named ids": written(header=["DrinkId", *NAMES], cells=lambda at, row: [str(at), *row]),
    "label first": written(header=[NAMES[3], *NAMES[:3]], cells=lambda at, row: [row[3], *row[:3]]),
    "utf-8 mark": written(header=None).encode("utf-8-sig"),
    "utf-16": written("\t", end="\r\n").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return fn.datasets.table(tmp_path / "t.csv", **options)

    return read


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_table(read, form):
    table = read(FORMS[form])
    np.testing.assert_array_equal(table.x, np.array(VALUES, np.float32), strict=True)
    assert [table.classes[label] for label in table.labels] == KINDS
    assert table.columns in (tuple(NAMES[:3]), ("",) * 3, tuple("012"))


def test_labels_stay_text_and_numbers_sort_as_numbers(read):
    assert read("a,class\n1.5,10\n2.5,007\n3.5,9\n4.5,10.0\n").classes == ("007", "9", "10")
    assert read("1,2,3.5\n2,3,4.5\n1,4,5.5\n").labels.tolist() == [0, 1, 0]
    assert read("50%,TRUE,=1+1\n5%,FALSE,None\n").x.tolist() == [[0.5, 1], [np.float32(0.05), 0]]
    assert (
        read("x,y,cluster\n1,2,0\n3,4,1\n1,4,1\n", label="cluster").columns
        == read("x,y,c\n1,2,a\n3,4,b\n").columns
    )
    assert read("# 1,0.5\n# 2,1.5\n# 1,2.5\n").labels.tolist() == [0, 1, 0]
    assert read("1,=1+1\n2,None\n").classes == ("=1+1", "None")


def test_what_is_ambiguous_can_be_stated(read):
    both_ends = "a,b,c\n1,0.5,0\n0,1.5,0\n1,2.5,1\n"
    assert [read(both_ends, label=label).labels.tolist() for label in ("A", 3, "3")] == [
        [1, 0, 1],
        [0, 0, 1],
        [0, 0, 1],
    ]
    assert [read("1,234;a\n2,345;b\n", decimal=mark).x[0, 0] for mark in ".,"] == [1234, np.float32(1.234)]
    assert len(read(written(header=["400", "410", "420", "drink"]), label="drink").x) == 15


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (LINES[0], "has no rows of numbers"),
        (CLEAN.replace("-1.5,2.5", "-1.5,"), "line 4, column 2 (depth) is empty"),
        (written(header=None).replace("-4.0,0.5", ","), "line 1, column 1 is empty"),
        (
            CLEAN.replace("-4.0,0.5,1000", "NA,NA,NA"),
            "line 2, column 1 (width) has 'NA', which is not a number",
        ),
        (CLEAN.replace("1074", "1O74"), "line 4, column 3 (mass) has '1O74', which is not a number"),
        (CLEAN.replace("1074", "1e99"), "too large for float32"),
        (CLEAN.replace("1074,water", "1074,"), "line 4, column 4 (kind) has no label"),
        (CLEAN.replace("1074,water", "1074,NA"), "line 4, column 4 (kind) has no label"),
        (CLEAN.replace("1074,water", "1074,Water"), "spell a class one way"),
        (CLEAN.replace("1074,water", "1074,water,7"), "line 4, has 5 of the table's 4 cells"),
        (CLEAN[:-9], "line 16, has 3 of the table's 4 cells; is the file cut short?"),
        (CLEAN[:-3], "line 16, column 4 (kind) has the only label 'wat'"),
        (CLEAN + "1,2,3,Total\n", "the only label 'Total'"),
        (written(header=["400", "410", "420", "drink"]), "line 1, column 4 has the only label 'drink'"),
        (CLEAN.replace("-1.5", '"-1,5"'), "line 4, column 1 (width) has '-1,5'; use one decimal mark"),
        ("1,234;a\n2,345;b\n", "line 1, column 1 has '1,234', which could be a fraction or thousands"),
        ("a,b,c\n1,0.5,0\n0,1.5,0\n1,2.5,1\n", "it could be column 1 (a) or column 3 (c)"),
        ("rooms,area,price\n1,20.5,100.5\n2,41.5,200.5\n", "the column of labels is not evident"),
        ("class,age,survived\n1,2.5,0\n3,4.5,1\n", "it could be column 1 (class) or column 3 (survived)"),
        ("age,sex,target\n40,M,0\n51,F,1\n", "it could be column 2 (sex) or column 3 (target)"),
        ("a,class,notes\n1.5,0,fine\n2.5,1,odd\n", "it could be column 2 (class) or column 3 (notes)"),
        (CLEAN + "71.25,22.5,18885,Summe\n", "the only label 'Summe'"),
        (CLEAN.replace("1407,water", '1407,"water'), "line 13, cannot be read; is a quote left open?"),
        (CLEAN.replace("-4.0,0.5,1000", ",,"), "line 2, column 1 (width) is empty"),
        ("0.5,1.5\n2.5,3.5\n", "the column of labels is not evident"),
        ("1,a\n2,a\n", "two classes are needed"),
        (gzip.compress(CLEAN.encode())[:-9], "truncated gzip"),
        ("<!DOCTYPE html>\n<html>1,2</html>", "is a web page"),
        (b"PK\x03\x04....", "save its table as CSV"),
        (bytes(range(256)), "is not a text table"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_table_is_named_with_the_place(read, content, cause):
    with pytest.raises(ValueError, match=re.escape(cause)) as caught:
        read(content)
    assert "t.csv" in str(caught.value)


def test_a_bad_label_column_and_the_limit(read, monkeypatch):
    with pytest.raises(
        ValueError, match="no columns named 'sort'; give a number from 1 to 4, or one of width"
    ):
        read(CLEAN, label="sort")
    with pytest.raises(ValueError, match="labels must be text or whole numbers"):
        read(CLEAN, label="depth")
    monkeypatch.setattr("funnet.datasets.text.MOST_BYTES", 100)
    with pytest.raises(ValueError, match="the limit is 100 bytes"):
        read(FORMS["gzip"])


def test_the_held_out_part_is_stratified_and_ignores_the_order_of_rows():
    x, labels = np.arange(122.0).reshape(61, 2), np.repeat([0, 1, 2], [50, 10, 1])
    (kept, _), (held, held_labels) = split = fn.datasets.hold_out((x, labels))
    assert np.bincount(held_labels).tolist() == [10, 2]
    assert sorted([*kept[:, 0], *held[:, 0]]) == x[:, 0].tolist()
    assert held_labels.tolist() == labels[held[:, 0].astype(int) // 2].tolist()
    order = np.random.default_rng(0).permutation(61)
    assert_identical(fn.datasets.hold_out((x[order], labels[order])), split)
    assert set(fn.datasets.hold_out((x, labels), seed=1)[1][0][:, 0]) != set(held[:, 0])
    with pytest.raises(ValueError, match="too few"):
        fn.datasets.hold_out((x[:2], labels[:2]))
