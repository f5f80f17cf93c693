PYTHON ?= python3
VENV ?= .venv
LIBRARIES_VENV ?= .venv-libraries
GPU_VENV ?= .venv-gpu
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt
PYTEST := -n 2 --dist worksteal

# Packages are installed without bytecode. If Python could not keep what it compiles, each of the
# tests' many processes would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench bench-xla bench-gpu conformance conformance-gpu snapshots patches test-versions test-libraries

demo: $(VENV)/.core
	$(BIN)/python -m lazytpu demo

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PYTEST) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.training $(ARGS)

# PyTorch/XLA is tied to one torch release, so it gets an environment of its own.
bench-xla:
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/pip install --quiet torch==2.9.0 torch_xla==2.9.0 numpy

conformance: $(VENV)/.dev
	$(BIN)/python -m conformance $(ARGS)

# XLA's GPU compiler takes about 4 GB, so it gets an environment of its own. It needs no GPU.
bench-gpu: $(GPU_VENV)/.installed
	$(GPU_VENV)/bin/python -m benchmarks.gpu $(ARGS)

conformance-gpu: $(GPU_VENV)/.installed
	$(GPU_VENV)/bin/python -m conformance.gpu $(ARGS)

$(GPU_VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/pip install --quiet --disable-pip-version-check --no-compile \
		--constraint constraints.txt --editable '.[cuda,test]'
	touch $@

snapshots: $(VENV)/.dev
	$(BIN)/python -m snapshots $(ARGS)

patches: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m scripts.patches $(ARGS)

test-versions:
	OMP_NUM_THREADS=1 scripts/test-versions $(PYTEST) $(ARGS)

# These libraries are too large for CI, and torchvision needs the CUDA build of torch.
test-libraries: $(LIBRARIES_VENV)/.installed
	OMP_NUM_THREADS=1 $(LIBRARIES_VENV)/bin/python -m pytest tests/libraries $(ARGS)

$(LIBRARIES_VENV)/.installed: pyproject.toml tests/libraries/requirements.txt
	$(PYTHON) -m venv $(LIBRARIES_VENV)
	$(LIBRARIES_VENV)/bin/pip install --quiet --disable-pip-version-check --no-compile \
		--requirement tests/libraries/requirements.txt --editable .
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	@scripts/install-libtpu $(BIN)/python --constraint constraints.txt
	touch $@ $(VENV)/.core
