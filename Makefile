PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-install lint

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(VENV)/installed
	$(BIN)/deepkernel train configs/digits.toml --out runs/digits --overwrite

test: $(VENV)/installed
	$(BIN)/pytest --numprocesses 2 --quiet -m "not slow"

test-slow: $(VENV)/installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet -m slow

test-install:
	PYTHON=$(PYTHON) .ci/install

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright deepkernel
	$(BIN)/lint-imports
