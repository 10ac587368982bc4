# Each target makes the environment that it needs, from the versions in constraints.txt.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
SEEDS ?= 10000

.PHONY: run test lint bench explore docs pins

run: $(VENV)/.installed  ## train the default experiment
	$(BIN)/p2pfl simulate

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed  ## see docs/performance.md
	$(BIN)/python experiments/benchmarks/peers.py

explore: $(VENV)/.installed-dev  ## the fault explorer
	$(BIN)/python -m tests.explorer --seeds $(SEEDS)

docs: $(VENV)/.installed  ## write docs/settings.md from the code
	$(BIN)/python -m p2pfl.config.reference > docs/settings.md

pins: $(VENV)/.installed-dev  ## pin what is installed now, but leave the choice of CUDA to torch
	$(BIN)/pip freeze --exclude-editable | sed -E 's/\+cpu$$//; /^(cuda-|nvidia-|triton=)/d' > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@
