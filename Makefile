PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-install test-floors test-defaults lint

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@

demo: $(VENV)/installed
	$(BIN)/deepkernel train configs/digits.toml --out runs/digits --overwrite

test: $(VENV)/installed
	$(BIN)/pytest --numprocesses 2 --quiet -m "not slow"

test-slow: $(VENV)/installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet -m slow
	$(BIN)/pytest --numprocesses 2 --quiet -m "rounding and not slow" --optimized

test-defaults: $(VENV)/installed
	$(BIN)/pytest --numprocesses 2 --quiet --full-defaults --optimized -k every_check_of_scikit_learn

test-install:
	PYTHON=$(PYTHON) .ci/install

test-floors:
	$(PYTHON) -m venv .venv-floors
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' pyproject.toml > .venv-floors/floors.txt
	PIP_CONSTRAINT=.venv-floors/floors.txt $(MAKE) test VENV=.venv-floors

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright deepkernel
	$(BIN)/lint-imports
