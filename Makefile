PYTHON ?= python3
# Which PyTorch to install, for example TORCH='torch==2.13.0'. The default is the newest.
TORCH ?= torch
VENV := .venv
BIN := $(VENV)/bin
OLDEST_TORCH := 2.11.0
OLDEST_TRITON := 3.6.0
NEWEST_TRITON := 3.9.0
IN_GLUON := tests/kernels/hopper tests/kernels/mma_sync
SERVING := $(VENV)/vllm
# Runs a command with no other network. Set it to nothing where namespaces are not allowed.
ONLY_LOOPBACK ?= unshare --net --map-root-user sh -c 'ip link set lo up && exec "$$@"' -
OLDER_GPUS ?= sm80 sm86 sm89
KERNELS ?= all
RESULTS ?= build/benchmarks.json
# OpenMP threads that spin would take the cores of the other workers.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: run test test-versions test-without-triton test-vllm test-older-gpus digests lint bench report

run: $(VENV)/installed
	$(BIN)/fewbits compare

# Cases are sampled, to keep this to 20 minutes. Every Hopper kernel is compiled and held to its digest.
test: lint $(VENV)/triton-$(OLDEST_TRITON)/installed
	$(PYTEST) -m 'not alone' --compile-one-in 32 --interpret-one-in 8 --others-one-in 2
	$(BIN)/pytest -m alone
	PYTHONPATH=$(VENV)/triton-$(OLDEST_TRITON) $(PYTEST) -m triton $(IN_GLUON)

# Compiles all other kernels with the oldest Triton. Then samples every test on the newest Triton and the oldest PyTorch.
test-versions: $(VENV)/triton-$(OLDEST_TRITON)/installed $(VENV)/triton-$(NEWEST_TRITON)/installed
	PYTHONPATH=$(VENV)/triton-$(OLDEST_TRITON) $(PYTEST) -m triton $(IN_GLUON:%=--ignore %) --interpret-one-in 24
	PYTHONPATH=$(VENV)/triton-$(NEWEST_TRITON) $(PYTEST) -m triton --compile-one-in 32 --interpret-one-in 64
	$(MAKE) VENV=$(VENV)/oldest-torch TORCH='torch==$(OLDEST_TORCH)' test-without-triton

test-without-triton: $(VENV)/installed-dev
	$(PYTEST) -m 'not triton and not hub' --others-one-in 8

# The plugin in the real vLLM, on the CPU.
test-vllm: $(SERVING)/installed
	$(SERVING)/bin/hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' --include '*.safetensors'
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(ONLY_LOOPBACK) $(SERVING)/bin/pytest -n 2 --dist loadfile tests/serving

# On a Hopper: the GPU suite as each older card would plan and compile it, in PTX that the driver assembles.
test-older-gpus: $(VENV)/installed-dev
	for gpu in $(OLDER_GPUS); do $(PYTEST) --as-target $$gpu -m 'gpu and not alone' || exit; done

# On a Hopper: tests the kernels, and if all pass records their machine code, to which `make test` holds them.
digests: $(VENV)/triton-$(OLDEST_TRITON)/installed
	PYTHONPATH=$(VENV)/triton-$(OLDEST_TRITON) $(PYTEST) --record-digests $(KERNELS)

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
$(VENV)/triton-%/installed: $(VENV)/installed-dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) 'triton==$*' 'numpy<2.4'
	touch $@

# vLLM's official wheel, without the libraries that need a GPU.
$(SERVING)/installed: pyproject.toml tests/serving/requirements.py
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --no-deps 'vllm==0.36.*'
	$(@D)/bin/python tests/serving/requirements.py > $(@D)/requirements.txt
	$(@D)/bin/pip install --quiet --no-compile --no-warn-conflicts --requirement $(@D)/requirements.txt \
		'torch==2.13.0' 'triton<3.10' pytest pytest-xdist --editable '.[models]'
	touch $@
