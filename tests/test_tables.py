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
PEOPLE = "id,age,target\n" + "".join(f"{at + 1},{20 + at},{at % 2}\n" for at in range(30))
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
    "dashes among the units": "".join([LINES[0], "-,-,g,-\n", *LINES[1:]]),
    "en dash for minus": CLEAN.replace("-", "\N{EN DASH}"),
    "typeset minus in exponents": written(",", lambda value: f"{value * 10:.1f}e-1").replace("-", "−"),
    "id in the middle": written(
        header=[NAMES[0], "id", *NAMES[1:]], cells=lambda at, row: [row[0], str(7 * at), *row[1:]]
    ),
    "long ids": written(header=["id", *NAMES], cells=lambda at, row: [str(10**17 + at), *row]),
    "ragged ends": "".join(line[:-1] + "," * (at % 3) + "\n" for at, line in enumerate(LINES)),
    "padded note below": CLEAN + "Source: the kitchen,,,\n",
    "header of two lines": CLEAN.replace("kind", '"the\nkind"'),
    "joined with marks": "\ufeff" + "".join([*LINES[:6], "\ufeff", LINES[0], *LINES[6:]]),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "arff": "% Drinks, 15 of them\n@relation drinks\n"
    + "% More.\n" * 400
    + "".join(f"@ATTRIBUTE '{name}' real\n" for name in NAMES[:3])
    + "@attribute kind {café, 'tea, green', water}\n\n@data\n"
    + written(header=None).replace('"', "'")
    + "%\n",
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return fn.datasets.table(tmp_path / "t.csv", **options)

    return read


@pytest.mark.parametrize("block", [8192, 4])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_table(read, monkeypatch, form, block):
    monkeypatch.setattr("funnet.datasets.cells._BLOCK", block)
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("labels", [(">50K", "≤50K"), ("18−25", "26−40"), ("−1", "1"), ("狗", "猫")])
def test_labels_keep_their_characters(read, labels, encoding):
    rows = "".join(f"{at}.5,{labels[at % 2]}\n" for at in range(8))
    assert read(f"age,income\n{rows}".encode(encoding)).classes == labels


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_what_comes_late_in_a_long_file_is_read_as_if_it_came_first(read, encoding):
    table = read(("1;2;tea\n" * 40_000 + "1,5;2;café\n2,5;1.000;café\n").encode(encoding))
    assert (table.classes, table.x[-2:].tolist()) == (("café", "tea"), [[1.5, 2], [2.5, 1000]])


def test_real_numbers_are_those_that_python_reads(read):
    numbers = np.random.default_rng(0).normal(size=(500, 3)) * [1, 1e-20, 1e20]
    cells = [[repr(a), f"{b:.30f}", f"{c:.0f}"] for a, b, c in numbers.tolist()]
    table = read("".join(",".join([*row, "ab"[at % 2]]) + "\n" for at, row in enumerate(cells)))
    np.testing.assert_array_equal(table.x, np.float32([list(map(float, row)) for row in cells]))


def test_whatever_is_left_out_or_merged_is_told(read):
    assert (read(CLEAN).skipped, read(CLEAN).notes) == ((), ())
    table = read(
        "".join(["Drinks\n\n", LINES[0], "cm,cm,g,\n", *LINES[1:4], "# Day two\n", *LINES, "By us\n"])
    )
    assert (len(table.x), table.skipped) == (18, (1, 4, 8, 9, 25))
    assert table.notes == ("left out as titles, units, notes or repeated headers: 5 lines (1, 4, 8, 9, 25)",)
    assert read("a,class\n1.5,7\n2.5,007\n3.5,9\n").notes == ("the labels '7' and '007' are one class",)
    assert len(read(f"a,class\n1.5,{2**53}\n2.5,{2**53 + 1}\n", label="class").classes) == 2
    assert "save it as UTF-8" in read("a,b\n1.5,猫\n2.5,狗\n".encode("gbk")).notes[0]
    assert read(FORMS["id in the middle"]).ignored == ("column 2 (id)",)


def test_a_text_that_may_be_a_feature_is_told_and_can_be_one(read):
    rows = "".join(f"{'MF'[at % 2]},{at}.5,{at % 3}\n" for at in range(12))
    assert "(--label 3 --text)" in read(rows).notes[0]
    table = read(rows, label=3, text=True)
    assert (table.classes, table.categories, table.notes) == (("0", "1", "2"), (("F", "M"), ()), ())


@pytest.mark.parametrize("header", ["", "n,size,kind\n"])
def test_a_count_of_sorted_rows_is_a_leak(read, header):
    rows = [f"{at + 1},{at % 7}.5," for at in range(20)]
    by_class = header + "".join(f"{row}{'ab'[at // 10]}\n" for at, row in enumerate(rows))
    with pytest.warns(UserWarning, match=r"counts the rows, which are sorted by class.*\(--ignore 1\)"):
        read(by_class)
    assert read(by_class, ignore=[1]).x[:, 0].tolist() == [at % 7 + 0.5 for at in range(20)]
    assert read(header + "".join(f"{row}{'ab'[at % 2]}\n" for at, row in enumerate(rows))).x.shape == (20, 2)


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
        (PEOPLE + "Total,1035,15\n", "line 32, has totals"),
        (PEOPLE + "Summe,1035,15\n", "line 32, has totals"),
        (PEOPLE + ",1035,15\n", "line 32, has totals"),
        (PEOPLE + "Mean,34.5,1\n", "line 32, has totals"),
        (PEOPLE.replace("\n9,", "\nSubtotal,188,4\n9,"), "line 10, has totals"),
        (re.sub(r"(?m)^\w+,", "", PEOPLE + "Total,1035,15\n"), "line 32, has totals"),
        ("".join([*LINES[:5], "1,2,3,Total\n", *LINES[5:]]), "line 6, column 4 (kind) has the only label"),
        ("kind,a,b\ncat,1,2\nbig cat,,\ndog,3,4\ncat,5,6\n", "line 3, column 2 (a) is empty"),
        ("kind,a,b\nbig cat,,\ncat,1,2\ndog,3,4\ncat,5,6\n", "line 2, column 2 (a) is empty"),
        ("kind,a,b\nbig cat,1,2\ndog,3,4\ndog,5,6\nbig cat,,\n", "line 5, column 2 (a) is empty"),
        ("kind,a,b\nbig cat,1,2\ndog,3,4\ndog,5,6\nbig cat\n", "line 5, has 1 of the table's 3 cells"),
        (CLEAN.replace("1074,water", "1074,water."), "spell a class one way"),
        (CLEAN.replace("1111,café", "1111,cafe\u0301"), "spell a class one way"),
        (CLEAN.replace("1074,water", "1074,wa\u200bter"), "spell a class one way"),
        ("a,b,kind\n" + "1.5 mm,2,cat\n2.5 mm,3,dog\n" * 9, "it could be column 1 (a) or column 3 (kind)"),
        ("@relation r\n@attribute a real\n@data\n{0 1.5}\n", "is a sparse ARFF file"),
        ("長さ,種類\n1.5、2,猫\n".encode("shift_jis"), "save it as UTF-8"),
        (b"PAR1\x15\x04", "save its table as CSV"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) and "\n" not in value else "",
)
@pytest.mark.parametrize("block", [8192, 4])
def test_a_bad_table_is_named_with_the_place(read, monkeypatch, content, cause, block):
    monkeypatch.setattr("funnet.datasets.cells._BLOCK", block)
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
    with pytest.raises(ValueError, match="one array with a row for each example, not a Padded"):
        fn.datasets.hold_out((fn.Padded.stack([[1, 2], [3]]), labels[:2]))
