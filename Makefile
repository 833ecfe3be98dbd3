PYTHON ?= python3
VENV ?= .venv
# Versions to hold pip to, such as jax==0.10.2.
PINS ?=
BIN := $(VENV)/bin
# The C library keeps the memory that XLA frees, which spares the tests many page faults.
PYTEST := MALLOC_MMAP_THRESHOLD_=1073741824 MALLOC_TRIM_THRESHOLD_=1073741824 $(BIN)/pytest -n 2 --dist worksteal

.PHONY: train test test-slow test-long test-all lint docs pictures wheel bench gpu pretrained

train: $(VENV)/.runtime
	@$(BIN)/funnet train $(ARGS)

test: $(VENV)/.test
	$(PYTEST) -m 'not slow and not long' $(ARGS)

test-slow: $(VENV)/.test
	$(PYTEST) -m slow $(ARGS)

test-long: $(VENV)/.test
	$(PYTEST) -m long $(ARGS)

test-all: $(VENV)/.test
	$(PYTEST) $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

pictures: $(VENV)/.plots
	$(BIN)/python scripts/draw_pictures.py

wheel: $(VENV)/.wheel
	rm -rf dist
	$(BIN)/python -m build --quiet
	PYTHON=$(abspath $(BIN))/python scripts/try_install.sh "$(CURDIR)"/dist/*.whl

bench: $(VENV)/.bench
	$(BIN)/python bench/speed.py $(ARGS)

# The layers' tests and the paper's two tables, on an NVIDIA card. The tests need float32 products, not TF32.
gpu: $(VENV)/.test $(VENV)/.bench $(VENV)/.cuda
	$(BIN)/python -c 'import jax, sys; sys.exit(jax.default_backend() != "gpu" and "JAX sees no GPU")'
	JAX_DEFAULT_MATMUL_PRECISION=highest XLA_PYTHON_CLIENT_PREALLOCATE=false \
		$(BIN)/pytest -n 4 tests/test_table.py tests/test_train.py -k '(test_backward_is_the_vjp and not other) or test_train'
	$(BIN)/python bench/speed.py --paper --rounds 3 --out build/gpu

pretrained: $(VENV)/.pretrained
	$(BIN)/python examples/pretrained/against_pytorch.py

# Each stamp in the environment records one install, which a change to pyproject.toml repeats.
$(VENV)/.runtime: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "funnet needs Python 3.11 or later: set PYTHON=")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -e . $(PINS)
	@touch $@

$(addprefix $(VENV)/.,test lint docs plots wheel bench cuda pretrained): $(VENV)/.%: $(VENV)/.runtime
	$(BIN)/pip install --quiet -e '.[$*]' $(PINS)
	@touch $@
