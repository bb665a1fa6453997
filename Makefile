PYTHON_VERSION := $(shell cat .python-version)
# By running it, since a version manager's shim can be on the PATH without its interpreter.
PYTHON ?= $(shell python$(PYTHON_VERSION) -c '' 2>/dev/null \
	&& echo python$(PYTHON_VERSION) || echo python3)
BIN := .venv/bin
PIP := $(BIN)/python -m pip
PIP_INSTALL = $(PIP) install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable

.PHONY: demo native test pytest test-slow lint format bench gpu-report check-python

demo: .venv/.installed
	$(BIN)/boxrt generate "a red ball on a white background" --scene examples/end_box.json \
		--model shapes --seed 7 --show-boxes --scale 4 -o demo.mp4

native: .venv/.installed
	cmake -B build/native -DCMAKE_PREFIX_PATH="$$($(BIN)/python -c \
		'import torch; print(torch.utils.cmake_prefix_path)')"
	cmake --build build/native --parallel

# Side by side, since mypy uses one core.
test: .venv/.installed-dev
	$(MAKE) --no-print-directory --jobs=2 lint pytest

# The tests run a make of their own, which must not inherit the job count.
pytest: .venv/.installed-dev
	MAKEFLAGS= $(BIN)/pytest -n auto --dist loadgroup

test-slow: .venv/.installed-dev
	$(BIN)/pytest -m slow -rP

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

format: .venv/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: .venv/.installed
	$(BIN)/python bench/latency.py

gpu-report: .venv/.installed-test
	$(BIN)/python bench/gpu_report.py

# The interpreter of .venv, or the one that would create it.
VENV_VERSION = $(shell $(or $(wildcard $(BIN)/python),$(PYTHON)) -c \
	'import sys; print(*sys.version_info[:2], sep=".")')

check-python:
	@: $(if $(filter $(PYTHON_VERSION),$(VENV_VERSION)),,$(error The tests need Python \
		$(PYTHON_VERSION), because ONNX Runtime, Ray and TensorRT have no build for \
		$(VENV_VERSION). Put python$(PYTHON_VERSION) on the PATH and delete .venv))

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP_INSTALL) .
	touch $@

.venv/.installed-test: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP_INSTALL) '.[test]'
	touch $@ .venv/.installed

.venv/.installed-dev: pyproject.toml constraints.txt | check-python $(BIN)/python
	$(PIP_INSTALL) '.[dev]'
	touch $@ .venv/.installed-test .venv/.installed
