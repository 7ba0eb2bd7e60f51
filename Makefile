PYTHON ?= python3
BIN = .venv/bin
# Compiling every installed module takes minutes, so Python caches those that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick lint reference

demo: .venv/.installed
	$(BIN)/fedseal demo

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-quick: .venv/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m "not slow"

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/.installed-dev
	$(BIN)/python scripts/reference.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@ .venv/.installed
