PYTHON ?= python3
BIN := .venv/bin
# Swarm tests mostly wait, so three workers suit two cores. With the cores full, more threads only add overhead.
PYTEST := OMP_NUM_THREADS=1 RAYON_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist worksteal
# Compiling only what is imported makes the install a minute shorter, but needs the cache.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest test-long simulate mutate fuzz lint test-install benchmark quality gpu

demo: .venv/installed
	$(BIN)/dipaco-peer demo $(ARGS)

test: lint pytest

pytest: .venv/installed
	$(PYTEST) $(ARGS)

# Exports must load there too.
.venv/transformers-4: | .venv/installed
	$(BIN)/pip install --quiet --target $@ 'transformers<5'

.venv/lm-eval: | .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --target $@ lm-eval

test-long: .venv/installed .venv/transformers-4 .venv/lm-eval
	LM_EVAL=$(CURDIR)/.venv/lm-eval TRANSFORMERS_4=$(CURDIR)/.venv/transformers-4 $(PYTEST) -m long $(ARGS)

simulate: .venv/installed
	$(BIN)/python -m tests.support.simulator $(or $(ARGS),0 10000)

mutate: .venv/installed
	$(BIN)/python -m tests.support.mutations $(ARGS)

fuzz: .venv/installed
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[fuzz]'
	$(BIN)/python -m tests.support.fuzz $(or $(ARGS),-max_total_time=600)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-install:
	PYTHON=$(PYTHON) tests/install_check.sh $(ARGS)

benchmark: .venv/installed
	$(BIN)/python -m benchmarks.$(or $(NAME),swarm.swarm_vs_train) $(ARGS)

# A machine without a network can't make .venv, so GPU_PYTHON may name a Python that has the packages.
gpu: $(if $(GPU_PYTHON),,.venv/installed)
	$(or $(GPU_PYTHON),$(BIN)/python) -m benchmarks.gpu $(ARGS)

quality: .venv/installed
	$(BIN)/python -m benchmarks.quality $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
