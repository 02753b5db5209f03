MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint gpu-check

run: .venv/.installed
	$(BIN)/streamsvc serve $(MODEL) $(ARGS)

test: .venv/.installed
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs and downloads nothing: it uses .venv if that is set up, and otherwise $(PYTHON) as it is.
gpu-check:
	PYTHONPATH=$(CURDIR):$(CURDIR)/kernels:$$PYTHONPATH \
		$(if $(wildcard .venv/.installed),$(BIN)/python,$(PYTHON)) -m loadtest.gpu_check $(ARGS)

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("streamsvc needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
