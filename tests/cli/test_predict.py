"""Training on a table from the command, plots, and `funnet predict`."""

import csv
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

import funnet as fn
from funnet.cli import main
from funnet.datasets.pictures import read_digit
from support import ROOT

OLD = ROOT / "tests" / "fixtures" / "table-models"
RNG = np.random.default_rng(0)
KINDS = ["$\\bad$", "=1+1", "007"] * 40
# The columns' scales are far apart, and one is constant.
ROWS = (np.eye(3)[np.arange(120) % 3] + 0.15 * RNG.normal(size=(120, 3))) * [1e-4, 1, 1e5] + [0, 500, 0]
LINES = [f"{a},{b},{kind},{c},1" for (a, b, c), kind in zip(ROWS, KINDS, strict=True)]


def write(path, lines):
    path.write_text("\n".join(lines) + "\n")
    return path


def command(capsys, *arguments, status=0):
    assert main(list(map(str, arguments))) == status
    return capsys.readouterr()


def answers(capsys, *arguments):
    return list(
        csv.reader(io.StringIO(command(capsys, "predict", *arguments).out, newline=""), delimiter="\t")
    )


@pytest.fixture(scope="module")
def table_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    data = write(folder / "t.csv", ["a,b,kind,c,d", *LINES[1:], LINES[0].replace(KINDS[0], KINDS[1])])
    assert main(["train", "--data", str(data), "--epochs", "20", "--save", str(folder / "model")]) == 0
    return folder / "model"


@pytest.fixture(scope="module")
def digit_model(tmp_path_factory):
    model = tmp_path_factory.mktemp("digits") / "model"
    assert main(["train", "--epochs", "2", "--save", str(model), "--plot", f"{model}.png"]) == 0
    with Image.open(f"{model}.png") as plot:
        assert plot.size == (1000, 560)
    return model


@pytest.mark.slow
def test_rows_are_classified_by_name_or_in_order(table_model, tmp_path, capsys):
    for lines, first in [
        (["a,b,kind,c,d", *LINES], 2),
        (LINES, 1),
        ([f"{a};{b};{c};1" for a, b, c in ROWS], 1),
        (["note,C,d,B,A", *(f"x,{c},1,{b},{a}" for a, b, c in ROWS)], 2),
    ]:
        places, classes, chances = zip(
            *answers(capsys, table_model, write(tmp_path / "new.csv", lines)), strict=True
        )
        assert (list(classes), places[0]) == (["$\\bad$", "'=1+1", "007"] * 40, f"{tmp_path}/new.csv:{first}")
        assert all(1 / 3 < float(chance) <= 1 for chance in chances)
    assert answers(capsys, table_model, write(tmp_path / "one.csv", ["0,500,100000,1"]))[0][1] == "007"


@pytest.mark.slow
def test_no_cell_is_a_formula_and_json_has_the_class_as_it_is(table_model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights, facts = fn.models.restore(table_model)[1], fn.load_metadata(table_model)
    for classes, printed in [
        (["+A1", "-2+3", "@SUM(A1)"], ["'+A1", "'-2+3", "'@SUM(A1)"]),
        (["'=1", '"=1"', "'tis"], ["''=1", '\'"=1"', "'tis"]),
        (["-1", "+", "a=b"], ["-1", "+", "a=b"]),
        (['"big', 'a\tb "c"', "a\nb\rc"], ['"big', 'a\tb "c"', "a\nb\rc"]),
        (["\t=1", "1\xa0kg", "\x1b[2J"], ["'\t=1", "1\xa0kg", "\\x1b[2J"]),
    ]:
        fn.save("model", weights, facts | {"classes": [classes[0], classes[2], classes[1]]})
        write(tmp_path / "=new.csv", ["# Three rows", "a,b,kind,c,d", *LINES[:3]])
        assert [row[:2] for row in answers(capsys, "model", "=new.csv")] == [
            [f"'=new.csv:{line}", text] for line, text in enumerate(printed, start=3)
        ]
        out, err = command(capsys, "predict", "--json", "model", "=new.csv")
        assert [json.loads(line)["class"] for line in out.splitlines()] == classes
        assert err.startswith("funnet: note: in =new.csv, left out") and err.endswith(": line 1\n")


@pytest.mark.slow
def test_the_flags_settle_a_table_s_format(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{at}:{at % 7}.5:{'猫狗'[at // 10]}\n" for at in range(20))
    Path(name := '"a\tb\n.csv').write_bytes(f"1:2:3\n{rows}".encode("gbk"))
    flags = "--header", "--separator", ":", "--encoding", "gbk"
    assert "--keep 1" in command(capsys, "train", "--data", name, *flags, status=2).err
    command(capsys, "train", "--data", name, *flags, "--keep", 1, "--epochs", 1, "--save", "model")
    places, classes, _ = zip(*answers(capsys, "model", name, *flags), strict=True)
    assert places == tuple(f"{name}:{line}" for line in range(2, 22)) and set(classes) <= {"猫", "狗"}


@pytest.mark.slow
@pytest.mark.parametrize("model", sorted(OLD.glob("*.safetensors")), ids=lambda path: path.stem)
def test_a_model_that_a_release_saved_predicts_as_it_did(model, capsys, monkeypatch):
    """Beside each model is the table that it was trained on, and what that release printed for it."""
    monkeypatch.chdir(OLD)
    found = answers(capsys, model, f"{model.stem}.csv")
    printed = [line.split("\t") for line in model.with_suffix(".tsv").read_text("utf-8").splitlines()]
    assert [row[:-1] for row in found] == [row[:-1] for row in printed]
    assert [float(row[-1]) for row in found] == pytest.approx([float(row[-1]) for row in printed], 1e-5, 1e-4)


@pytest.mark.slow
def test_a_bad_file_is_reported_and_the_others_are_classified(table_model, tmp_path, capsys):
    Image.new("L", (9, 9)).save(tmp_path / "p.png")
    bad = {
        write(tmp_path / "few.csv", ["1.5,2"]): "has 2 columns, but the model takes 4",
        write(tmp_path / "named.csv", ["a,b,c,e", "1.5,2,3,4"]): "must have one column named 'd'",
        write(tmp_path / "numbered.csv", ["1,0,500.5,9,1"]): "a column more than the model takes",
        tmp_path / "p.png": "the model was trained on a table",
        tmp_path / "absent": "there is no file",
    }
    out, err = command(
        capsys, "predict", table_model, *bad, write(tmp_path / "good.csv", LINES[:2]), status=2
    )
    assert len(out.splitlines()) == 2
    assert all(cause in line for cause, line in zip(bad.values(), err.splitlines(), strict=True))


@pytest.mark.slow
def test_the_order_of_rows_does_not_matter_and_labels_are_plotted_as_text(tmp_path, capsys):
    noisy = [line.replace(KINDS[1], KINDS[0]) if at % 2 else line for at, line in enumerate(LINES)]
    for name, lines in ("a", noisy), ("b", sorted(noisy, key=lambda line: line.split(",")[2])):
        options = "--epochs", 3, "--save", tmp_path / name, "--plot", tmp_path / "plot.svg"
        assert (
            "96 training and 24 test rows"
            in command(capsys, "train", "--data", write(tmp_path / "t.csv", lines), *options).out
        )
    first, second = (fn.models.restore(tmp_path / name)[1]["classifier"][0]["kernel"] for name in "ab")
    np.testing.assert_array_equal(first, second)
    assert KINDS[0] in (tmp_path / "plot.svg").read_text("utf-8")


@pytest.mark.long
def test_ionosphere(capsys):
    path = Path(os.environ.get("FUNNET_DATA", ""), "ionosphere/ionosphere.data")
    if not path.exists():
        pytest.skip("needs $FUNNET_DATA/ionosphere")
    out = command(capsys, "train", "--data", path).out
    assert "281 training and 70 test rows" in out
    assert float(out.split()[-1].rstrip("%")) > 85.14  # The published figure of logistic regression.


def drawn(digit, size=200, ink=0, paper=255, mode="L"):
    picture = Image.new(mode, (2 * size, size), paper)
    ImageDraw.Draw(picture).text((size // 4, size // 8), str(digit), ink, ImageFont.load_default(size * 0.6))
    return picture


def marked(digit):
    thick = drawn(digit).filter(ImageFilter.MinFilter(11))
    return thick.crop(ImageOps.invert(thick).getbbox())


def photographed(digit):
    light = np.linspace(0.55, 1, 1600)[None] * np.asarray(drawn(digit, 800, 60, 230)) + RNG.normal(
        0, 4, (800, 1600)
    )
    light[700:704, 1400:1404] = 40
    return Image.fromarray(light.clip(0, 255).astype(np.uint8)).convert("RGB")


def test_a_png_may_use_few_of_its_levels_or_only_its_transparency(tmp_path):
    def saved(pixels, **options):
        Image.fromarray(pixels).save(tmp_path / "digit.png", **options)
        return read_digit(tmp_path / "digit.png")

    for picture in drawn(3), marked(8):
        ink = np.asarray(picture) < 128
        plain, black = saved(ink * np.uint8(255)), np.zeros(ink.shape, np.uint8)
        for other in [
            saved(ink * np.uint16(1023)),
            saved(~ink * np.uint16(1023)),
            saved(ink * np.uint8(1)),
            saved(ink + np.uint16(30_000), transparency=30_000),
            saved(np.dstack([black, ink * np.uint8(255)])),
            saved(np.dstack([black, ink * np.uint8(3)])),
            saved(np.dstack([black + 255, ~ink * np.uint8(255)])),
        ]:
            np.testing.assert_allclose(other, plain, atol=1e-5)


@pytest.mark.long
def test_pictures_of_any_size_and_shade_are_classified(digit_model, tmp_path, capsys):
    forms = {
        "dark.png": drawn,
        "light.jpg": lambda digit: ImageOps.invert(drawn(digit, 60)),
        "blue.png": lambda digit: drawn(digit, 1500, "navy", "ivory", "RGB").convert("P"),
        "clear.png": lambda digit: drawn(digit, 90, (0, 0, 0, 255), (0, 0, 0, 0), "RGBA"),
        "clear-white.png": lambda digit: drawn(digit, 90, (255, 255, 255, 255), (255, 255, 255, 0), "RGBA"),
        "deep.png": lambda digit: Image.fromarray(np.asarray(drawn(digit), np.uint16) * 200 + 5000),
        "tight.png": lambda digit: drawn(digit).crop(ImageOps.invert(drawn(digit)).getbbox()),
        "marker.png": marked,
        "desk.jpg": lambda digit: ImageOps.expand(drawn(digit).convert("RGB"), 70, "saddlebrown"),
        "edge.png": lambda digit: ImageOps.expand(drawn(digit), 3, 0),
        "photo.jpg": photographed,
        "turned.jpg": lambda digit: drawn(digit).rotate(90, expand=True),
    }
    exif, files = Image.Exif(), []
    exif[0x0112] = 6
    for name, form in forms.items():
        for digit in 2, 3, 4, 5:
            files.append(tmp_path / f"{digit}-{name}")
            form(digit).save(files[-1], **({"exif": exif} if name == "turned.jpg" else {}))
    assert [answer[:2] for answer in answers(capsys, digit_model, *files)] == [
        [str(f), f.name[0]] for f in files
    ]


@pytest.mark.long
def test_real_digits_are_classified_as_pictures_and_as_rows(digit_model, tmp_path, capsys):
    x, labels = (array[:100] for array in fn.datasets.mnist_sample()[1])
    pixels, files = np.rint(x[..., 0] * 255).astype(np.uint8), [tmp_path / f"{n}.png" for n in range(200)]
    for at, image in enumerate(pixels):
        Image.fromarray(image).save(files[at])
        ImageOps.invert(Image.fromarray(image).resize((300, 300))).save(files[100 + at])
    np.savetxt(tmp_path / "rows.csv", np.column_stack([labels, pixels.reshape(100, -1)]), "%d", ",")
    np.savetxt(tmp_path / "last.csv", np.column_stack([pixels.reshape(100, -1), labels]), "%d", ",")
    found = answers(capsys, digit_model, *files, tmp_path / "rows.csv", tmp_path / "last.csv")
    assert [answer[1:] for answer in found[200:300]] == [answer[1:] for answer in found[300:]]
    found = np.array([int(answer[1]) for answer in found[:300]])
    direct = fn.predict(*fn.models.restore(digit_model), x).argmax(axis=1)
    assert found[200:].tolist() == direct.tolist()
    assert (found[:200].reshape(2, 100) == labels).sum(axis=1).min() >= 95


@pytest.mark.long
def test_a_bad_picture_is_named(digit_model, tmp_path, capsys):
    Image.new("RGB", (50, 50), "white").save(tmp_path / "blank.png")
    drawn(3).save(tmp_path / "other.gif")
    (tmp_path / "cut.png").write_bytes((tmp_path / "blank.png").read_bytes()[:60])
    err = command(capsys, "predict", digit_model, *sorted(tmp_path.iterdir()), status=2).err.splitlines()
    causes = "blank.png shows no digit", "cut.png is damaged", "other.gif is damaged, or is not a PNG or JPEG"
    assert all(cause in line for cause, line in zip(causes, err, strict=True))


@pytest.mark.long
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_ctrl_c_keeps_the_work_and_the_model_that_was_there(tmp_path, capsys, number, status):
    (tmp_path / "model.safetensors").write_text("finished")
    options = [
        "train",
        "--data",
        str(write(tmp_path / "t.csv", LINES)),
        "--checkpoints",
        str(tmp_path / "run"),
    ]
    script = "import signal, runpy; signal.signal(2, signal.default_int_handler); "
    script += "runpy.run_module('funnet', run_name='__main__')"
    arguments = [sys.executable, "-c", script, *options, "--epochs", "100000", "--save", "model.safetensors"]
    with subprocess.Popen(
        arguments, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as child:
        next(line for line in child.stderr if line.startswith("epoch 2/"))
        child.send_signal(number)
        err = child.stderr.read()
    assert child.returncode == status
    assert "The same command carries on" in err
    assert (tmp_path / "model.safetensors").read_text() == "finished"
    assert fn.models.restore(tmp_path / "model.unfinished.safetensors")
    done = fn.load_metadata(tmp_path / "model.unfinished.safetensors")["epochs"]
    err = command(capsys, *options, "--epochs", done + 1).err
    assert [line.split()[:2] for line in err.splitlines()] == [
        ["carrying", "on"],
        ["epoch", f"{done + 1}/{done + 1}"],
    ]
