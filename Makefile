PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint bench pretrained

train: .venv/.runtime
	@$(BIN)/funnet train $(ARGS)

test: .venv/.test
	$(BIN)/pytest -n 2 $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.bench
	$(BIN)/python bench/speed.py $(ARGS)
	$(BIN)/python bench/twin.py
	$(BIN)/python bench/depth.py

pretrained: .venv/.pretrained
	$(BIN)/python examples/pretrained/against_pytorch.py

# Each stamp in .venv records one install, which a change to pyproject.toml repeats.
.venv/.runtime: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "funnet needs Python 3.11 or later: set PYTHON=")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e .
	@touch $@

.venv/.test .venv/.lint .venv/.bench .venv/.pretrained: .venv/.%: .venv/.runtime
	$(BIN)/pip install --quiet -e '.[$*]'
	@touch $@
