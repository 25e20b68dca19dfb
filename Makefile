PYTHON ?= python3
# `make test TORCH=2.11.0` runs against that release, in an environment of its own.
TORCH ?=
VENV ?= .venv$(if $(TORCH),-torch$(TORCH))
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --no-compile
# Their own requirements would pin PyTorch and huggingface-hub, and bring in trainers that no test uses.
STACKS := torchtitan==0.3.0 spmd_types==0.2.3 torch_checkpointing==0.1.1 ai2-olmo-core==3.0.0 cached-path

# Without cached bytecode, every rank that a test starts would compile PyTorch's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all benchmark

demo: $(VENV)/.ready
	$(BIN)/python -m examples.demo

test test-all: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(if $(TORCH),,$(BIN)/mypy)
	$(BIN)/pytest -q -n 2 --dist loadfile $(if $(filter test,$@),-m "not slow")

benchmark: $(VENV)/.ready
	$(BIN)/python -m benchmarks.compare

$(VENV)/.ready: pyproject.toml Makefile
	@echo "Setting up $(VENV); the first time takes a few minutes."
	$(PYTHON) -m venv $(VENV)
	$(PIP) $(if $(TORCH),torch==$(TORCH) --editable ".[test]",--editable ".[dev]")
	$(PIP) --no-deps $(STACKS)
	touch $@
