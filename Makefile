PYTHON ?= python3
VENV ?= .venv
# Versions to hold pip to, such as jax==0.10.2.
PINS ?=
BIN := $(VENV)/bin
# The C library keeps the memory that XLA frees, which spares the tests many page faults.
PYTEST := MALLOC_MMAP_THRESHOLD_=1073741824 MALLOC_TRIM_THRESHOLD_=1073741824 $(BIN)/pytest -n 2 --dist worksteal

.PHONY: train course test test-slow test-long test-all test-default-flags test-sanitized test-threads test-arm lint docs pictures wheel bench gpu pretrained figures

train: $(VENV)/.runtime
	@$(BIN)/funnet train $(ARGS)

course: $(VENV)/.course
	$(BIN)/python scripts/course.py notebooks
	$(BIN)/jupyter lab notebooks $(ARGS)

test: $(VENV)/.test
	$(PYTEST) -m 'not slow and not long' $(ARGS)

test-slow: $(VENV)/.test
	$(PYTEST) -m slow $(ARGS)

test-long: $(VENV)/.test
	$(PYTEST) -m long $(ARGS)

test-all: $(VENV)/.test
	$(PYTEST) $(ARGS)

# The layers' code paths against their definitions, and the kernels against XLA, compiled as a user's programs are.
test-default-flags: $(VENV)/.test
	FUNNET_TEST_DEFAULT_FLAGS=1 $(PYTEST) tests/layers/test_table.py::test_backward_is_the_vjp \
		tests/transforms/test_native.py::test_results_and_state_are_those_of_the_network \
		-k 'native or not slow' $(ARGS)

# The kernels' tests, on a build with the address and undefined-behaviour sanitisers, in which a warning is an error.
test-sanitized: $(VENV)/.test $(VENV)/.sanitized
	PATH="$(abspath $(BIN)):$$PATH" cmake -S csrc -B $(VENV)/sanitized -G Ninja --log-level WARNING \
		-DFUNNET_SANITIZE=ON -DFUNNET_STRICT=ON -DPython_EXECUTABLE=$(abspath $(BIN))/python
	$(BIN)/cmake --build $(VENV)/sanitized
	FUNNET_TEST_BUILD=$(abspath $(VENV))/sanitized ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0:quarantine_size_mb=8 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/pytest --capture=sys -k 'gives_what_its_definition or not slow' tests/ops/test_kernels.py $(ARGS)

# Each kernel against its definition, outside XLA and on seven threads: with ThreadSanitizer, and on an emulated Arm.
ON_A_RUNNER = $(PYTEST) -m 'not slow' tests/ops/test_kernels.py::test_a_kernel_gives_what_its_definition_does $(ARGS)
test-threads: $(VENV)/.test
	$(BIN)/python tests/runner.py $(VENV)/runner-threads $(CXX) -O1 -g1 -fsanitize=thread
	FUNNET_TEST_RUNNER="setarch -R $(VENV)/runner-threads" $(ON_A_RUNNER)

# It needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm: $(VENV)/.test
	$(BIN)/python tests/runner.py $(VENV)/runner-arm aarch64-linux-gnu-g++ -O3 -Wall -Wextra -Werror -static
	FUNNET_TEST_RUNNER="qemu-aarch64 $(VENV)/runner-arm" $(ON_A_RUNNER)

lint: $(VENV)/.lint
	$(BIN)/clang-format --dry-run --Werror csrc/*.cc csrc/*.h tests/*.cc
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.docs
	$(BIN)/python scripts/build_manual.py

pictures: $(VENV)/.test
	$(BIN)/python scripts/draw_pictures.py
	$(BIN)/python scripts/solve_course.py

wheel: $(VENV)/.wheel
	rm -rf dist
	$(BIN)/python -m build --quiet
	PYTHON=$(abspath $(BIN))/python scripts/try_install.sh "$(CURDIR)"/dist/*.whl "$(CURDIR)"/dist/*.tar.gz

bench: $(VENV)/.bench
	$(BIN)/python bench/speed.py $(ARGS)

gpu: $(VENV)/.bench $(VENV)/.cuda
	$(BIN)/python bench/gpu.py $(ARGS)

pretrained: $(VENV)/.pretrained
	$(BIN)/python examples/pretrained/against_pytorch.py
	$(BIN)/python examples/pretrained/finetune.py
	$(BIN)/python bench/llama.py $(ARGS)

figures: $(VENV)/.bench $(VENV)/.pretrained
	$(BIN)/python bench/figures.py $(ARGS)

# Each stamp in the environment records one install, which a change to pyproject.toml or the kernels repeats.
$(VENV)/.runtime: pyproject.toml $(wildcard csrc/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "funnet needs Python 3.11 or later: set PYTHON=")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -e . $(PINS)
	@touch $@

# An extra's packages are named one by one, since installing '.[extra]' would build the kernels again.
EXTRA := import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["optional-dependencies"][sys.argv[1]], sep="\n")
$(addprefix $(VENV)/.,course test sanitized lint docs wheel bench cuda pretrained): $(VENV)/.%: $(VENV)/.runtime
	$(BIN)/python -c '$(EXTRA)' $* <pyproject.toml >$@.txt
	$(BIN)/pip install --quiet -r $@.txt $(PINS)
	@touch $@
