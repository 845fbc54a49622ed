PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4
NATIVE := $(shell find native -type f)

.PHONY: demo setup test test-slow test-exhaustive lint format

demo: setup
	$(BIN)/python -m pipeline output.overwrite=true

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev,mlx,ray,s3]'
	touch $@

test: setup
	$(PYTEST) --dist loadfile

test-slow: setup
	$(PYTEST) --dist worksteal -m 'slow and not exhaustive and not metal and not cuda'

test-exhaustive: setup
	$(PYTEST) --dist worksteal -m 'exhaustive and not metal and not cuda'

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(filter %.h %.cpp,$(NATIVE))
