PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint bench gpu pretrained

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

# The layers' tests and the paper's two tables, on an NVIDIA card. The tests need float32 products, not TF32.
gpu: .venv/.test .venv/.bench .venv/.cuda
	$(BIN)/python -c 'import jax, sys; sys.exit(jax.default_backend() != "gpu" and "JAX sees no GPU")'
	JAX_DEFAULT_MATMUL_PRECISION=highest XLA_PYTHON_CLIENT_PREALLOCATE=false \
		$(BIN)/pytest -n 4 tests/test_table.py tests/test_train.py -k 'jitted_apart-training or test_train'
	$(BIN)/python bench/speed.py --paper --rounds 3 --out build/gpu

pretrained: .venv/.pretrained
	$(BIN)/python examples/pretrained/against_pytorch.py

# Each stamp in .venv records one install, which a change to pyproject.toml repeats.
.venv/.runtime: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "funnet needs Python 3.11 or later: set PYTHON=")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e .
	@touch $@

.venv/.test .venv/.lint .venv/.bench .venv/.cuda .venv/.pretrained: .venv/.%: .venv/.runtime
	$(BIN)/pip install --quiet -e '.[$*]'
	@touch $@
