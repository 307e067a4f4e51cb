PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo quick test lint install

demo: install
	$(BIN)/mmcot-ds demo

# Lint, and the tests that start no other process and are not slow.
quick: lint
	$(BIN)/pytest -n 2 --dist worksteal -q -m 'not ranks and not slow'

# Compiled first, or each of the many ranks would compile them again wherever Python is told to write no bytecode.
test: lint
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
