# Each target does its own set-up, in .venv.
PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal --device $(DEVICE)

.PHONY: demo docs test test-slow lint benchmark gpu-check

demo: .venv/has-demo
	$(BIN)/python -m experiments.demo

# The reference formats its signatures with ruff, which it looks for on the PATH.
docs: .venv/has-docs
	PATH="$(CURDIR)/$(BIN):$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build --strict

test: .venv/has-test
	$(PYTEST) -m "not slow"

test-slow: .venv/has-test
	$(PYTEST) -m slow

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/has-experiments
	$(BIN)/python -m experiments.benchmark --device $(DEVICE)

# A GPU's machine may have no network, so its own Python is used where that has enough.
HAS_ENOUGH := import importlib.util as util, sys; sys.exit(not all(map(util.find_spec, sys.argv[1:])))
ENOUGH := numpy psutil pytest safetensors scipy torch tqdm xxhash
GPU_CHECK := -m experiments.checks.gpu $(if $(filter file,$(origin DEVICE)),,--device $(DEVICE))

gpu-check:
	@if $(PYTHON) -c "$(HAS_ENOUGH)" $(ENOUGH); then $(PYTHON) $(GPU_CHECK); \
	else $(MAKE) .venv/has-test && $(BIN)/python $(GPU_CHECK); fi

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
