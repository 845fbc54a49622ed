PYTHON ?= python3
BIN := .venv/bin
PYTEST := pytest --numprocesses auto --maxprocesses 4
NATIVE := $(shell find native -type f)
EVERY_EXTRA := '.[dev,mlx,ray,s3,vision]'
OLDEST_PYTHON := $(shell sed -n 's/^requires-python = ">=\([0-9.]*\).*/\1/p' pyproject.toml)

# Takes a Python, and what to do if it is too old. Every Python must be able to parse this.
require_python = $(1) -c 'import platform, sys; sys.version_info >= tuple(map(int, "$(OLDEST_PYTHON)".split("."))) or \
	sys.exit("Prefold needs Python $(OLDEST_PYTHON) or later, and $(1) is %s. $(2)" % platform.python_version())'

.PHONY: demo setup test test-slow test-exhaustive test-lowest test-newest lint format

demo: setup
	$(BIN)/python -m pipeline output.overwrite=true

setup: .venv/installed

$(BIN)/pip build/lowest/bin/pip build/newest/bin/pip: %/bin/pip:
	@$(call require_python,$(PYTHON),Name a newer one: make PYTHON=python$(OLDEST_PYTHON))
	$(PYTHON) -m venv $*

.venv/installed: pyproject.toml constraints.txt $(NATIVE) | $(BIN)/pip
	@$(call require_python,$(BIN)/python,Delete .venv and run make again.)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev,mlx,ray,s3]'
	touch $@

test: setup
	$(BIN)/$(PYTEST) --dist loadfile

test-slow: setup
	$(BIN)/$(PYTEST) --dist worksteal -m 'slow and not exhaustive and not metal and not cuda'

test-exhaustive: setup
	$(BIN)/$(PYTEST) --dist worksteal -m 'exhaustive and not metal and not cuda'

test-lowest test-newest: test-%: build/%/installed
	build/$*/bin/$(PYTEST) --dist loadfile

# pip is too slow at finding the test tools that fit a set of old versions.
build/lowest/bin/uv build/newest/bin/uv: %/bin/uv: | %/bin/pip
	$*/bin/pip install uv

# Each `name>=version` as `name==version`.
build/lowest.txt: pyproject.toml
	mkdir -p build
	grep -oE '"[a-z0-9.-]+(\[[a-z]+\])?>=[0-9.]+' $< | sed -E 's/"//; s/(\[.*\])?>=/==/' > $@

build/lowest/installed: build/lowest.txt $(NATIVE) | build/lowest/bin/uv
	$(@D)/bin/uv pip install --python $(@D) --constraints $< --build-constraints $< \
		--reinstall-package prefold --editable $(EVERY_EXTRA)
	touch $@

.PHONY: build/newest/installed # a new release changes no file here
build/newest/installed: | build/newest/bin/uv
	$(@D)/bin/uv pip install --python $(@D) --upgrade --reinstall-package prefold --editable $(EVERY_EXTRA)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(filter %.h %.cpp,$(NATIVE))

# It installs nothing, so that it works with no network: it runs in .venv if that is there, unless PYTHON is given.
.PHONY: gpu-check
gpu-check:
	$(or $(and $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)
