"""Tables as people and spreadsheets save them."""

import gzip
import re
import subprocess
import sys
import tracemalloc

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
    "title with a comma": "Drinks, hot and cold\n" + CLEAN,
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
    "only dashes for units": "".join([LINES[0], "-,-,-,\n", *LINES[1:]]),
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
    "arff": "% Drinks, 15 of them\n@relation drinks\n"
    + "% More.\n" * 400
    + "".join(f"@ATTRIBUTE '{name}' real\n" for name in NAMES[:3])
    + "@attribute kind {café, 'tea, green', water}\n\n@data\n"
    + written(header=None).replace('"', "'")
    + "%\n",
    "runs of spaces, then a tab": written(
        "   ", header=None, cells=lambda at, row: [*row[:3], f'\t"{row[3]}"']
    ).replace("   \t", "\t"),
    "names of groups above the header": "Size,,Others,\n" + CLEAN,
    "comments above": "# Exported: 2024, in May\n# Source: the kitchen\n" + CLEAN,
    "all in quotes": written(
        cells=lambda at, row: [f'"{cell}"' if "," not in cell else cell for cell in row]
    ),
    "an accent of its own": CLEAN.replace("1111,café", "1111,cafe\u0301"),
    "a label of two lines": CLEAN.replace("tea, green", "tea,\r\ngreen"),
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
    assert read("a,class\n1.5,$5\n2.5,€5\n3.5,£10\n").classes == ("$5", "€5", "£10")
    assert read("a,class\n1.5,5%\n2.5,(5)\n3.5,-5\n", label=2).labels.tolist() == [2, 0, 1]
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
def test_what_comes_late_in_a_long_file_counts_as_if_it_came_first(read, encoding):
    content = ("1;2;tea\n" * 40_000 + "1,500;2;café\n2,5;1.000;café\n").encode(encoding)
    with pytest.raises(ValueError, match="line 40001, column 1 has '1,500', which could be a fraction"):
        read(content)
    table = read(content, decimal=",")
    assert (table.classes, table.x[-2:].tolist()) == (("café", "tea"), [[1.5, 2], [2.5, 1000]])


def test_a_file_that_keeps_its_size_when_decoded_is_still_decoded(read):
    assert read("1.5,café\r\n2.5,thé\r\n".encode("cp1252")).classes == ("café", "thé")


def test_real_numbers_are_those_that_python_reads(read):
    numbers = np.random.default_rng(0).normal(size=(500, 3)) * [1, 1e-20, 1e20]
    cells = [[repr(a), f"{b:.30f}", f"{c:.0f}"] for a, b, c in numbers.tolist()]
    table = read("".join(",".join([*row, "ab"[at % 2]]) + "\n" for at, row in enumerate(cells)))
    np.testing.assert_array_equal(table.x, np.float32([list(map(float, row)) for row in cells]))


def test_whatever_is_left_out_is_told(read):
    assert (read(CLEAN).skipped, read(CLEAN).notes) == ((), ())
    table = read(
        "".join(["Drinks\n\n", LINES[0], "cm,cm,g,\n", *LINES[1:4], "# Day two\n", *LINES, "By us\n"])
    )
    assert (len(table.x), table.skipped) == (18, (1, 4, 8, 9, 25))
    assert table.notes == ("left out as titles, units, notes or repeated headers: 5 lines (1, 4, 8, 9, 25)",)
    assert len(read(f"a,class\n1.5,{2**53}\n2.5,{2**53 + 1}\n", label="class").classes) == 2
    assert read(FORMS["id in the middle"]).ignored == ("column 2 (id)",)


def test_a_text_that_may_be_a_feature_is_asked_about(read):
    rows = "".join(f"{'MF'[at % 2]},{at}.5,{at % 3}\n" for at in range(12))
    with pytest.raises(ValueError, match="it could be column 1 or column 3"):
        read(rows)
    table = read(rows, label=3, text=True)
    assert (table.classes, table.categories, table.notes) == (("0", "1", "2"), (("F", "M"), ()), ())


def labelled(words, before=0):
    return (
        "size,kind\n" + "0.5,plain\n" * before + "".join(f"{at}.5,{word}\n" for at, word in enumerate(words))
    )


@pytest.mark.parametrize("before", [0, 20_000])
@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        *(("gbk", words) for words in ("猫 狗", "男 女", "A类 B类")),
        *(("shift_jis", words) for words in ("猫 犬", "はい いいえ", "ﾈｺ ｲﾇ")),
        *(("big5", words) for words in ("貓 狗", "是 否", "男 女")),
        ("euc_kr", "남 여"),
        ("utf-16-le", "cat dog"),
        ("cp1252", "crème thé"),  # In Central Europe, these bytes are `crčme`.
        *(("cp1251", words) for words in ("кот пёс", "м ж", "да нет")),
        ("koi8_r", "кот пёс"),
        ("cp1253", "γάτα σκύλος"),
        *(("cp1250", words) for words in ("kočka pes", "żółty biały", "Győr Pécs", "koń kot", "pisică cal")),
        *(("cp1250", words) for words in ("město ves", "dobře zle", "muž dítě", "Petrović Horvat")),
        ("cp1254", "kadın erkek"),  # noqa: RUF001
        *(("mac_roman", words) for words in ("café thé", "grün weiß", "niño niña", "Köln Bonn", "blå rød")),
    ],
)
def test_another_encoding_is_asked_for_and_then_read(read, encoding, words, before):
    content = labelled(words.split(), before).encode(encoding)
    with pytest.raises(ValueError, match=re.escape("(encoding=, --encoding)")):
        read(content)
    assert set(read(content, encoding=encoding).classes) - {"plain"} == set(words.split())


@pytest.mark.parametrize(
    "words",
    [
        "café|Île-de-France|Noël|français|grün|weiß|Größe|Köln|Österreich|süß|Äpfel|Jyväskylä|Malmö|blå",
        "niño|España|Bogotá|sí|città|€5|20 °C|µg",
    ],
)
def test_western_text_in_windows_1252_is_read(read, words):
    table = read(labelled(words.split("|")).encode("cp1252"))
    assert [table.classes[label] for label in table.labels] == words.split("|")


NOISE = np.random.default_rng(0).normal(size=(40, 2)).round(3)


def beside(values, name="n", labels="a" * 20 + "b" * 20):
    rows = (f"{value},{a},{b},{label}\n" for value, (a, b), label in zip(values, NOISE, labels, strict=True))
    return (f"{name},u,v,kind\n" if name else "") + "".join(rows)


@pytest.mark.parametrize("name", ["specimen", ""])
@pytest.mark.parametrize(
    "counter",
    [
        range(1, 41),
        range(1001, 1041),
        range(900, 700, -5),
        np.cumsum(np.arange(40) % 3 + 1),
        np.arange(40) // 2,
        np.arange(40) / 10,
        [*range(2001, 2021), *range(1001, 1021)],
    ],
)
def test_a_count_of_sorted_rows_is_no_feature_unless_it_is_kept(read, counter, name):
    with pytest.raises(ValueError, match=r"would give the labels away.*ignore=\[1\].*--keep 1"):
        read(beside(counter, name))
    np.testing.assert_array_equal(read(beside(counter, name), ignore=[1]).x, np.float32(NOISE))
    np.testing.assert_array_equal(read(beside(counter, name), keep=[1]).x[:, 0], np.float32(counter))
    assert read(beside(counter, name, "ab" * 20)).x.shape == (40, 3)


def test_a_count_gives_the_labels_away_in_any_order_and_in_a_regression(read):
    order = np.random.default_rng(0).permutation(40)
    for content, options in [
        (beside(order, labels=np.where(order < 20, "a", "b")), {}),
        (beside(range(40), labels=np.sort(NOISE[:, 0])), dict(label="kind", regression=True)),
    ]:
        with pytest.raises(ValueError, match="would give the labels away"):
            read(content, **options)
    with pytest.raises(ValueError, match="is no category"):
        read(beside([f"S{at:03}" for at in range(40)]), label="kind", text=True)
    assert read(beside(np.sort(NOISE[:, 0]))).x.shape == (40, 3)


def test_a_column_is_left_out_only_if_it_has_ids(read):
    for values in NOISE[:, 0], np.arange(40) ** 2 * 37 % 1009:
        assert read(beside(values, "index", "ab" * 20)).columns == ("index", "u", "v")
    assert read(beside(NOISE[:, 0], "id")).columns == ("id", "u", "v")
    assert read(beside(range(40), "index")).ignored == ("column 1 (index)",)
    assert read(beside(range(40), "id"), keep="id").columns == ("id", "u", "v")


@pytest.mark.parametrize(
    "values",
    [
        1_700_000_000 + 3 * np.arange(40),
        [0, *(1_700_000_000.25 + np.arange(39))],
        [20150101 + 10_000 * (at // 4) + at % 4 for at in range(40)],
        [10**20 + at for at in range(40)],
        1000 + np.arange(40) / 10**6,
        np.arange(1, 41) * 1e-50,
    ],
)
def test_what_float32_would_blur_is_refused_unless_it_is_kept(read, values):
    content = beside(values, labels="01" * 20)
    for options in dict(label="kind"), dict(label="n", regression=True):
        with pytest.raises(ValueError, match=r"column 1 \(n\) runs from .* subtract an offset.*keep=\[1\]"):
            read(content, **options)
    assert read(content, keep=["n"]).x[:, 0].tolist() == np.float32(list(map(float, values))).tolist()


@pytest.mark.parametrize(
    "values",
    [
        np.rint(np.exp(17 + 2 * NOISE[:, 0])),
        [*(30_000_000 + 10**6 * np.arange(38)), 30_000_001, 1_411_778_724],
        -74.006 + NOISE[:, 0] / 50,
        [0.1 + 0.2, *[0.3] * 39],
        [1_700_000_001] * 40,
    ],
)
def test_amounts_and_measurements_with_many_digits_are_read(read, values):
    np.testing.assert_array_equal(read(beside(values, labels="ab" * 20)).x[:, 0], np.float32(values))


@pytest.mark.parametrize(
    ("top", "labels"),
    [
        ("400,410,420,kind", "ab"),
        ("2019,2020,2021,2022", "01"),
        ("532,405,850,980", "01"),
        ("0,1,2,0", "ab"),
        ("0,1,2,0", "01"),
    ],
)
def test_a_header_of_numbers_is_asked_about(read, top, labels):
    content = f"{top}\n" + beside(NOISE[::-1, 0], "", labels * 20)
    with pytest.raises(ValueError, match="header=True or header=False, --header or --no-header"):
        read(content, label=4)
    assert read(content, label=4, header=True).columns == tuple(top.split(",")[:3])
    assert [len(read(content, label=4, header=header).x) for header in (True, False)] == [40, 41]


def test_a_first_row_of_words_is_asked_about_if_some_come_again(read):
    for content, rows in (
        ("3+,male,yes\n" + "0,male,no\n1,female,yes\n2,female,no\n3+,female,no\n3+,male,yes\n" * 5, 26),
        ("link,sex,spam\n" + "yes,male,spam\nno,female,ham\nyes,female,ham\nno,male,spam\n" * 5, 21),
    ):
        with pytest.raises(ValueError, match="could be a header or a row of data"):
            read(content, label=3, text=True)
        assert len(read(content, label=3, text=True, header=False).x) == rows
    assert len(read(content, label="spam", text=True).x) == 20


def test_what_numpy_and_pandas_write_is_read(read):
    rows = "1.5 2.5 0\n3.5 1.5 1\n2.5 0.5 0\n"
    assert read("# a b y\n" + rows).columns == ("a", "b")
    assert read("# measured in the lab\n" + rows).columns == read("# my data\n" + rows).columns == ("", "")
    assert read(",a,kind\n0,1.5,x\n1,2.5,y\n0,3.5,x\n").columns == ("a",)


def test_a_class_may_be_spelled_like_a_gap(read):
    with pytest.raises(ValueError, match=re.escape("unless you take that for a class (keep=[2], --keep 2)")):
        read("a,region\n1.5,NA\n2.5,EU\n")
    assert read("a,region\n1.5,NA\n2.5,EU\n", keep="region").classes == ("EU", "NA")


def test_a_row_that_equals_a_header_of_numbers_is_kept(read):
    table = read("0,1,2\n5.5,3,1\n0,1,2\n4,4,2\n", label=3)
    assert (table.columns, table.x.tolist()) == (("0", "1"), [[5.5, 3], [0, 1], [4, 4]])
    with pytest.raises(ValueError, match="could be a header or a row of data"):
        read("0,1,2\n5,3,1\n0,1,2\n4,4,2\n", label=3)
    table = read("0,1,2\n5,3,1\n0,1,2\n4,4,2\n", label=3, header=True)
    assert (table.x.tolist(), table.skipped) == ([[5, 3], [0, 1], [4, 4]], ())


def test_a_cell_may_span_lines_and_the_lines_are_still_counted(read):
    content = 'a,notes,kind\n1.5,"one,\n\n# two ""2""\n",cat\n2.5,5" nail,dog\n{},,cat\n'
    assert read(content.format(3), ignore="notes").x.tolist() == [[1.5], [2.5], [3]]
    with pytest.raises(ValueError, match=re.escape("line 7, column 1 (a) has 'x'")):
        read(content.format("x"), ignore="notes", label="kind")


def test_runs_of_spaces_and_a_tab_before_a_quoted_name(read):
    content = '18.0   8   307.0      3504.\t"chevy malibu"\n15.0   6   ?    3693.\t"buick 320"\n' * 2
    table = read(content, label=1, regression=True, ignore=[5], gaps="keep")
    np.testing.assert_array_equal(table.x, [[8, 307, 3504], [6, np.nan, 3693]] * 2)
    assert read("Room 1\t1.5\nRoom 2\t2.5\nRoom 1\t3.5\n").classes == ("Room 1", "Room 2")


def test_a_small_file_takes_little_memory(read):
    read(CLEAN)
    tracemalloc.start()
    try:
        assert len(read(CLEAN).x) == len(read(FORMS["gzip"]).x) == 15
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
@pytest.mark.parametrize(
    ("size", "room", "cause"), [(12e8, 15e8, "the limit is"), (1e9, 1e9, "the memory that is free")]
)
def test_a_huge_file_is_refused_when_memory_is_short(tmp_path, size, room, cause):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(int(size))
    script = f"import funnet, resource; resource.setrlimit(resource.RLIMIT_AS, ({room:.0f},) * 2); "
    command = [sys.executable, "-c", script + "funnet.datasets.table('t.csv')"]
    last = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr.splitlines()[-1]
    assert last.startswith("ValueError") and cause in last


def test_what_is_ambiguous_can_be_stated(read):
    both_ends = "a,b,c\n1,0.5,0\n0,1.5,0\n1,2.5,1\n"
    assert [read(both_ends, label=label).labels.tolist() for label in ("A", 3, "3")] == [
        [1, 0, 1],
        [0, 0, 1],
        [0, 0, 1],
    ]
    assert [read("1,234;a\n2,345;b\n", decimal=mark).x[0, 0] for mark in ".,"] == [1234, np.float32(1.234)]
    assert read("1.5:a\n2.5:b\n", separator=":").x.tolist() == [[1.5], [2.5]]
    assert read("1 2\t0.5\n3 4\t1.5\n", separator="tab").classes == ("1 2", "3 4")
    assert len(read(written(header=["400", "410", "420", "drink"]), label="drink").x) == 15


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (LINES[0], "has no rows of data"),
        ("preis\tart\n2.569\ta\n850\tb\n", "has '2.569', which could be a fraction or thousands"),
        ('a,k,note\n1.5,x,ok\n2.5,y,"\n3.5,x,"\n4.5,y,ok\n', "is a quote left open?"),
        ("Drinks, hot, cold, and others\n" + CLEAN, "line 2, column 1 (Drinks) has 'width'"),
        ("cat,1,,,\n" + "dog,1,2,3,4.5\ncat,2,3,4,5.5\n" * 3, "line 1, column 3 is empty"),
        (written(header=None) * 30 + "1,2,3,water,5\n", "line 451, has 5 of the table's 4 cells"),
        (CLEAN.replace("-1.5,2.5", "-1.5,"), "line 4, column 2 (depth) is empty"),
        (written(header=None).replace("-4.0,0.5", ","), "line 1, column 1 is empty"),
        (
            CLEAN.replace("-4.0,0.5,1000", "NA,NA,NA"),
            "line 2, column 1 (width) has 'NA', so the row has a gap",
        ),
        (CLEAN.replace("1074", "1O74"), "line 4, column 3 (mass) has '1O74', which is not a number"),
        (CLEAN.replace("1074", "1e99"), "too large for float32"),
        (CLEAN.replace("1074,water", "1074,"), "line 4, column 4 (kind) is empty, so the row has no label"),
        (CLEAN.replace("1074,water", "1074,NA"), "has 'NA', so the row has no label"),
        (CLEAN.replace("1074,water", "1074,Water"), "spell a class one way"),
        (CLEAN.replace("1074,water", "1074,water,7"), "line 4, has 5 of the table's 4 cells"),
        (CLEAN[:-9], "line 16, has 3 of the table's 4 cells"),
        (CLEAN[:-3], "line 16, column 4 (kind) has 'wat'; unless the file is cut short"),
        (CLEAN + "71.25,22.5,,Total\n", "line 17, has totals"),
        ("a,class\n1.5,7\n2.5,007\n3.5,9\n", "has '7', and another row '007'; spell a class one way"),
        ("day;a\n01.02;1,234\n02.02;2,345\n", "has '1,234', which could be a fraction or thousands"),
        ("a,b\n1.5,2,x\n3.5,4,y\n5.5,6,x\n", "line 2, has 3 of the table's 2 cells"),
        ("400,410,425\n700,30,0\n20,910,1\n", "could be a header or a row of data"),
        ("a,kind\n$5,cat\n€5,dog\n", "column 1 (a) mixes currencies"),
        ('a,kind\n1,cat\n2,"\n3,dog\n4,"\n', "is a quote left open? (a cell of line 3 has"),
        (
            CLEAN.replace("-1.5", '"-1,5"'),
            "line 4, column 1 (width) has '-1,5', which is not a number; use one decimal mark",
        ),
        ("1,234;a\n2,345;b\n", "line 1, column 1 has '1,234', which could be a fraction or thousands"),
        ("a,b,c\n1,0.5,0\n0,1.5,0\n1,2.5,1\n", "it could be column 1 (a) or column 3 (c)"),
        ("rooms,area,price\n1,20.5,100.5\n2,41.5,200.5\n", "the column of labels is not evident"),
        ("class,age,survived\n1,2.5,0\n3,4.5,1\n", "it could be column 1 (class) or column 3 (survived)"),
        ("age,sex,target\n40,M,0\n51,F,1\n", "(sex) has 'M', which is not a number; encode text"),
        ("a,class,notes\n1.5,0,fine\n2.5,1,odd\n", "it could be column 2 (class) or column 3 (notes)"),
        (CLEAN + "71.25,22.5,18885,Summe\n", "line 17, has totals"),
        (CLEAN.replace("1407,water", '1407,"water'), "is a quote left open? (a cell of line 13 has"),
        (CLEAN.replace("-4.0,0.5,1000", ",,"), "line 2, column 1 (width) is empty"),
        ("0.5,1.5\n2.5,3.5\n", "the column of labels is not evident"),
        ("1,a\n2,a\n", "two classes are needed"),
        (gzip.compress(CLEAN.encode())[:-9], "truncated gzip"),
        ("<!DOCTYPE html>\n<html>1,2</html>", "is a web page"),
        (b"PK\x03\x04....", "save its table as CSV"),
        (b"1,a\n2,b\0\n", "line 2 has a zero byte"),
        (PEOPLE + "Total,1035,15\n", "line 32, has totals"),
        (PEOPLE + "Summe,1035,15\n", "line 32, has totals"),
        (PEOPLE + ",1035,15\n", "line 32, has totals"),
        (PEOPLE + "Mean,34.5,1\n", "line 32, has totals"),
        (PEOPLE.replace("\n9,", "\nSubtotal,188,4\n9,"), "line 10, has totals"),
        (re.sub(r"(?m)^\w+,", "", PEOPLE + "Total,1035,15\n"), "line 32, has totals"),
        ("label,a,b\ncat,1,2\nbig cat,,\ndog,3,4\ncat,5,6\n", "line 3, column 2 (a) is empty"),
        ("label,a,b\nbig cat,,\ncat,1,2\ndog,3,4\ncat,5,6\n", "line 2, column 2 (a) is empty"),
        ("label,a,b\nbig cat,1,2\ndog,3,4\ndog,5,6\nbig cat,,\n", "line 5, column 2 (a) is empty"),
        ("label,a,b\nbig cat,1,2\ndog,3,4\ndog,5,6\nbig cat\n", "line 5, has 1 of the table's 3 cells"),
        (CLEAN.replace("1074,water", "1074,water."), "spell a class one way"),
        (CLEAN.replace("1074,water", "1074,wa\u200bter"), "spell a class one way"),
        ("a,b,kind\n" + "1.5 mm,2,cat\n2.5 mm,3,dog\n" * 9, "it could be column 1 (a) or column 3 (kind)"),
        ("@relation r\n@attribute a real\n@data\n{0 1.5}\n", "is a sparse ARFF file"),
        ("長さ,種類\n1.5、2,猫\n".encode("shift_jis"), "save it as UTF-8"),
        (b"PAR1\x15\x04", "save its table as CSV"),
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
    monkeypatch.setattr("funnet.datasets.binary.MOST_BYTES", 100)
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


def test_a_plain_pair_is_split_as_in_the_first_release():
    held = fn.datasets.hold_out((np.arange(40.0).reshape(20, 2), np.arange(20) % 2))[1][0]
    assert held[:, 0].tolist() == [10, 0, 6, 8]


def test_any_tree_of_arrays_is_split_by_rows():
    words, rows = fn.Padded.stack([[at] * (1 + at % 3) for at in range(20)]), np.arange(20)
    train, test = fn.datasets.hold_out((words, rows % 2))
    assert sorted([*train[0].values[:, 0], *test[0].values[:, 0]]) == rows.tolist()
    assert np.bincount(test[1]).tolist() == [2, 2] and test[1].tolist() == (test[0].values[:, 0] % 2).tolist()
    assert test[0].mask.sum(axis=1).tolist() == (1 + test[0].values[:, 0] % 3).tolist()
    x, targets = fn.datasets.hold_out(({"pair": (rows, -rows)}, words))[1]
    assert len(targets.mask) == 4
    assert x["pair"][0].tolist() == (-x["pair"][1]).tolist() == targets.values[:, 0].tolist()
    assert_identical(
        fn.datasets.hold_out((list(words.values), list(rows % 2))),
        fn.datasets.hold_out((words.values, rows % 2)),
    )
    with pytest.raises(ValueError, match=re.escape("x has shape (20,), (19,) and the labels (20,)")):
        fn.datasets.hold_out(((rows, rows[1:]), rows % 2))


def test_the_arrays_of_other_libraries_are_split_unless_they_hide_values():
    import pandas

    frame = pandas.DataFrame({"a": np.arange(20.0), "kind": ["cat", "dog"] * 10})
    x, labels = fn.datasets.hold_out((frame[["a"]], frame["kind"]))[1]
    assert labels.tolist() == [["cat", "dog"][int(a) % 2] for a in x[:, 0]]
    with pytest.raises(ValueError, match="masked"):
        fn.datasets.hold_out((np.ma.masked_less(np.arange(20), 3), np.arange(20) % 2))
    with pytest.raises(ValueError, match="different orders"):
        fn.datasets.hold_out((frame[["a"]], frame["kind"][::-1]))


@pytest.mark.slow
def test_a_file_that_pandas_reads_in_pieces_is_read_whole(read):
    rows = [f"{at % 977}.25,{at % 13}.5,{'ab'[at >= 500_000]}\n" for at in range(800_000)]
    rows[700_000] = "5%,1.5,c\n"
    table = read("Title\nu,v,kind\n" + "".join(rows) + "\n" * 300_000 + "The end\n")
    assert (np.bincount(table.labels).tolist(), table.skipped) == ([500_000, 299_999, 1], (1, 1_100_003))
    np.testing.assert_array_equal(table.x[[699_999, 700_000]], np.float32([[467.25, 1.5], [0.05, 1.5]]))
