PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 8 --disable-warnings --durations 10

# pip compiles nothing ahead, which halves its time, so Python must be free to keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-all lint docs notebook gpu-wheels gpu-check

demo: $(VENV)/.installed
	$(BIN)/curri demo --all_methods

test: $(VENV)/.installed
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.installed
	$(PYTEST) -m slow

test-all: $(VENV)/.installed
	$(PYTEST) $(TESTS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 DISABLE_MKDOCS_2_WARNING=true $(BIN)/mkdocs build --strict

notebook: $(VENV)/.docs
	PATH=$(abspath $(BIN)):$$PATH $(BIN)/jupyter execute integration_examples/quickstart.ipynb

# Here, with a network. INSTALLED is a file with what `pip list` prints on the machine that has the GPU.
gpu-wheels: $(VENV)/.installed
	$(BIN)/python -m benchmarks.gpu_check --download $(or $(INSTALLED),$(error set INSTALLED)) $(ARGS)

# There, with that machine's own Python and PyTorch.
gpu-check:
	$(if $(wildcard wheels/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target build/site wheels/*.whl)
	PYTHONPATH=$(CURDIR)/build/site:$$PYTHONPATH $(PYTHON) -m benchmarks.gpu_check $(ARGS)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile -c constraints.txt torch
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".[test,lint]"
	touch $@

$(VENV)/.docs: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".[docs]"
	touch $@
