# A 6.2 GB download, which takes about 7 GB of memory.
MODEL ?= HuggingFaceTB/SmolLM3-3B
SMALL_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint model-check gpu-check

SERVE = $(BIN)/streamsvc serve $(MODEL) $(ARGS)

# With the default model, a shell waits for the server, to name a smaller model if it exits with status 1.
# Ctrl-C reaches the server from the terminal. make sends SIGTERM to the shell alone, which passes it on.
# It is bash, since dash can't stop a background job from ignoring Ctrl-C.
run: SHELL := bash
run: .venv/.installed
ifeq ($(origin MODEL),file)
	$(info $(SERVE))
	@(trap - INT; exec $(SERVE)) & server=$$!; \
	trap '' INT; \
	trap 'kill $$server; wait $$server; exit' TERM; \
	wait $$server; status=$$?; \
	if [ $$status -eq 1 ]; then \
		echo "If $(MODEL) can't be fetched or doesn't fit, try a 270 MB model:" >&2; \
		echo "make run MODEL=$(SMALL_MODEL)" >&2; \
	fi; \
	exit $$status
else
	$(SERVE)
endif

model-check: .venv/.installed
	$(BIN)/python -m loadtest.model_check $(MODEL) $(ARGS)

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
		$(if $(wildcard .venv/.installed),$(BIN)/python,$(PYTHON)) -m loadtest.benchmarks.gpu_check $(ARGS)

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("streamsvc needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
