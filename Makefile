PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long lint test-install benchmark

demo: .venv/installed
	$(BIN)/dipaco-peer demo $(ARGS)

test: lint
	$(BIN)/pytest $(ARGS)

test-long: .venv/installed
	$(BIN)/pytest -m long $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-install:
	PYTHON=$(PYTHON) tests/install_check.sh $(ARGS)

benchmark: .venv/installed
	$(BIN)/python -m benchmarks.swarm_vs_train $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
