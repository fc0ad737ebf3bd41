VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
# One process a core, with one torch thread each. The tests of a file share fixtures, so they stay together.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile $(ARGS)
IS_NEW_ENOUGH = -c 'import sys; sys.exit(sys.version_info < tuple(map(int, "$(VERSION)".split("."))))' 2>/dev/null

.PHONY: demo test lint install install-dev venv
.DELETE_ON_ERROR:

demo: install
	$(BIN)/apt-bench generate --model resnet50 --limit 4
	$(BIN)/apt-bench eval --model resnet18 --model resnet50
	$(BIN)/apt-bench leaderboard

test: install-dev
	$(PYTEST)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed
install-dev: .venv/.installed-dev

venv: | $(BIN)/python
	@$(BIN)/python $(IS_NEW_ENOUGH) || { echo ".venv has a Python older than $(VERSION). Delete .venv and run make again." >&2; exit 1; }

$(BIN)/python:
	@$(PYTHON) $(IS_NEW_ENOUGH) || { echo "apt-bench needs Python $(VERSION), and $(PYTHON) is missing or older. Install it, or name it: make PYTHON=/path/to/python$(VERSION)" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | venv
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.installed-dev: pyproject.toml | venv
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ .venv/.installed
