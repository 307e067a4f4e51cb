PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The tests load exports in this older transformers, which lies outside the environment's own packages.
export MMCOT_TRANSFORMERS_4 := $(abspath $(VENV))/transformers-4

.PHONY: demo quick test lint install

demo: install
	$(BIN)/mmcot-ds demo

# Lint, and the tests that start no other process and are not slow.
quick: lint
	$(BIN)/pytest -n 2 --dist worksteal -q -m 'not ranks and not slow'

# Compiled first, or each of the many ranks would compile them again wherever Python is told to write no bytecode.
test: lint $(VENV)/.transformers-4
	$(BIN)/python -m compileall -q mmcot_ds tests
	$(BIN)/pytest -n 2 --dist worksteal -q

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

install: $(VENV)/.installed

# torch goes first, because DeepSpeed's build looks for it.
$(VENV)/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(VENV)/.transformers-4: $(VENV)/.installed
	$(BIN)/pip install --quiet --upgrade --no-deps --target '$(MMCOT_TRANSFORMERS_4)' \
		transformers==4.57.6 tokenizers==0.22.2 huggingface_hub==0.36.2
	touch $@
