PYTHON ?= python3
# Which PyTorch to install, for example TORCH='torch==2.13.0'. The default is the newest.
TORCH ?= torch
VENV := .venv
BIN := $(VENV)/bin
OLDEST_TRITON := $(VENV)/oldest-triton
RESULTS ?= build/benchmarks.json
# OpenMP threads that spin would take the cores of the other workers.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: run test lint bench report

run: $(VENV)/installed
	$(BIN)/fewbits compare

# Every kernel is compiled with the oldest Triton. The rest of the Triton tests are sampled, to keep this to 20 minutes.
test: lint $(OLDEST_TRITON)/installed
	$(PYTEST) -m 'not alone' --compile-one-in 16 --interpret-one-in 5 --keep-every-function
	$(BIN)/pytest -m alone
	PYTHONPATH=$(OLDEST_TRITON) $(PYTEST) -m triton --interpret-one-in 16

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks $(RESULTS)

# Rewrites the tables and the chart in docs/ from benchmarks/results/.
report: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.report

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed tests/oracles.txt
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps --requirement tests/oracles.txt
	touch $@

# The interpreter of Triton 3.6 cannot run a loop under NumPy 2.4.
$(OLDEST_TRITON)/installed: $(VENV)/installed-dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(OLDEST_TRITON) 'triton==3.6.*' 'numpy<2.4'
	touch $@
