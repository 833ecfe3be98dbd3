"""A seeded sample of `bench/checkers.py`: no wrong pass, no false alarm, and no untrue cause."""

import importlib
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize(("kind", "count"), [("NumPy", 45), ("PyTorch", 18), ("JAX", 12)])
def test_a_sample_of_mutants(kind, count, monkeypatch, float64):
    if kind == "PyTorch":
        pytest.importorskip("torch")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    bench = importlib.import_module("checkers")
    right = {code.function: code for code in bench.unchanged()}
    with bench.jax.numpy_rank_promotion("allow"):
        cases = [(code, precision) for code, precision, counts in bench.sample(count, seed=count) if counts]
        reports = [bench.by_funnet(kind, *case) for case in cases]
        assert [case for case, report in zip(cases, reports, strict=True) if not report.faults] == []
        grades = [bench.graded(*case, report) for case, report in zip(cases, reports, strict=True)]
        assert "untrue" not in grades and grades.count("no cause") <= len(cases) / 10
        for code, precision in cases[: count // 2]:
            bench.by_funnet(kind, right[code.function], precision).assert_ok()
