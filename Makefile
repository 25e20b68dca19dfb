PYTHON ?= python3
# `make test TORCH=2.11.0` runs against that release, in an environment of its own.
TORCH ?=
VENV ?= .venv$(if $(TORCH),-torch$(TORCH))
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --no-compile
# Their own requirements would pin PyTorch and huggingface-hub, and bring in trainers that no test uses.
STACKS := torchtitan==0.3.0 spmd_types==0.2.3 torch_checkpointing==0.1.1 ai2-olmo-core==3.0.0 cached-path
# The CUDA build of PyTorch has an environment of its own, of about 6 GB. It needs no GPU and no driver.
CUDA_VENV ?= .venv-cuda
# The demo's environment holds only recut and its dependencies. Its PyTorch is the one that the dev extra pins.
DEMO_VENV ?= .venv-demo
DEMO_TORCH := torch==2.13.0
PYTEST := -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

# Without cached bytecode, every rank that a test starts would compile PyTorch's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint quick test test-all test-cpu test-cuda benchmark benchmark-cuda gpu-check

demo: $(DEMO_VENV)/.ready
	$(DEMO_VENV)/bin/python -m examples.demo

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(if $(TORCH),,$(BIN)/mypy)

quick: lint
	$(BIN)/python $(PYTEST) -m "not slow"

# Installing and mypy each keep only one core busy, so the two environments are set up side by side.
test test-all:
	$(MAKE) -j 2 lint $(if $(TORCH),,$(CUDA_VENV)/.ready)
	$(MAKE) test-cpu $(if $(TORCH),,test-cuda)

test-cpu: lint
	$(BIN)/python $(PYTEST)

test-cuda: $(CUDA_VENV)/.ready
	$(CUDA_VENV)/bin/python -c "from tests import rig; rig.install()"
	$(CUDA_VENV)/bin/python $(PYTEST) tests/cuda

benchmark: $(VENV)/.ready
	$(BIN)/python -m benchmarks.compare

benchmark-cuda: $(CUDA_VENV)/.ready
	$(CUDA_VENV)/bin/python -m benchmarks.cuda

# This one builds no environment: it runs in that of $(PYTHON), with no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

$(VENV)/.ready: pyproject.toml Makefile
	@echo "Setting up $(VENV); the first time takes a few minutes."
	$(PYTHON) -m venv $(VENV)
	$(PIP) $(if $(TORCH),torch==$(TORCH) --editable ".[test]",--editable ".[dev]")
	$(PIP) --no-deps $(STACKS)
	touch $@

$(DEMO_VENV)/.ready: pyproject.toml Makefile
	@echo "Setting up $(DEMO_VENV); the first time installs PyTorch."
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install --quiet --no-compile $(DEMO_TORCH) --editable .
	touch $@

$(CUDA_VENV)/.ready: pyproject.toml Makefile
	@echo "Setting up $(CUDA_VENV); the first time downloads about 3 GB."
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install --quiet --no-compile --editable ".[rig]"
	touch $@
