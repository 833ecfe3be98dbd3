"""The time and memory that `fn.datasets.table` takes, as ratios to `pandas.read_csv` on the same file.

Each read is in a fresh process that has imported funnet. Its time is given with and without the import of the
libraries that it needs, and its memory is how far all that raises the process's peak. The two readers take
turns, and the best of each one's reads counts. It runs on Linux.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

COLUMNS = 30

# Linux's own count of the peak, since `getrusage` starts from that of the parent process.
SCRIPT = """
import re, sys, time
import funnet as fn
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
path, before, began = sys.argv[1], peak(), time.perf_counter()
import {libraries}
imported = time.perf_counter()
rows = len({call})
ended = time.perf_counter()
print(rows, ended - began, ended - imported, peak() - before)
"""

# How each form differs from the plain one, and what pandas has to be told of it.
FORMS = {
    "plain": ({}, ""),
    "17 digits": (dict(digits="%.17g"), ""),
    "text labels": (dict(labels=("≤50K", ">50K", "other")), ""),
    "quoted labels": (dict(labels=('"a, b"', '"c"', '"d"')), ""),
    "title row": (dict(title="Measurements of 2024\n\n"), "skiprows=2"),
    "decimal commas": (dict(separator=";", mark=","), "sep=';', decimal=','"),
    "CRLF": (dict(end="\r\n"), ""),
    "BOM": (dict(title="\ufeff"), ""),
    "Windows-1252": (dict(labels=("café", "thé", "eau"), encoding="cp1252"), "encoding='cp1252'"),
}


def write(
    path, rows, *, digits="%.6f", labels="012", title="", separator=",", mark=".", end="\n", encoding="utf-8"
):
    rng, pattern = np.random.default_rng(0), separator.join([digits] * COLUMNS)
    with path.open("w", encoding=encoding, newline=end) as file:
        file.write(title + separator.join([*(f"x{at}" for at in range(COLUMNS)), "label"]) + "\n")
        for at, row in enumerate(rng.normal(size=(rows, COLUMNS))):
            file.write((pattern % tuple(row.tolist())).replace(".", mark) + separator + labels[at % 3] + "\n")


def measure(libraries, call, path, rows):
    output = subprocess.check_output(
        [sys.executable, "-c", SCRIPT.format(libraries=libraries, call=call), path]
    )
    read, *costs = map(float, output.split())
    assert read == rows, f"{call} read {read} rows of {rows}"
    return costs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[60_000, 600_000])
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| rows | form | funnet | pandas | time | time without imports | memory |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        for rows in options.rows:
            for form in options.forms:
                changes, told = FORMS[form]
                write(path, rows, **changes)
                calls = (
                    ("pandas", "fn.datasets.table(path).x"),
                    ("pandas", f"pandas.read_csv(path, {told})"),
                )
                runs = [[measure(*call, path, rows) for call in calls] for _ in range(options.repeats)]
                ours, theirs = np.min(runs, axis=0)
                costs = [f"{seconds:.2f} s, {megabytes:,.0f} MB" for seconds, _, megabytes in (ours, theirs)]
                ratios = [f"{ratio:.1f}×" for ratio in ours / theirs]
                print("|", " | ".join([f"{rows:,}", form, *costs, *ratios]), "|", flush=True)
