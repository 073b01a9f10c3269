PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint bench

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[test,lint]'
	touch $@

.venv/peers: .venv/installed
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	touch $@

demo: setup
	$(BIN)/python examples/resnet_demo.py

test: setup
	$(BIN)/python -m pytest --quiet --numprocesses=auto --maxprocesses=4 -rs

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/peers
	$(BIN)/python tools/race.py --chart docs/race.svg
	$(BIN)/python -m tools.race_bits
	$(BIN)/python -m tools.race_generate
	$(BIN)/python -m tools.race_export
