PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint install install-dev

demo: install
	$(BIN)/apt-bench generate --model resnet50 --limit 4
	$(BIN)/apt-bench eval --model resnet18 --model resnet50
	$(BIN)/apt-bench leaderboard

test: install-dev
	$(BIN)/pytest -q

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed
install-dev: .venv/.installed-dev

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ .venv/.installed
