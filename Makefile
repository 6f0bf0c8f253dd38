# Each target installs its own dependencies. Select the interpreter with PYTHON=PATH.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal
# Only the importers' tests use PyTorch, so it and its CUDA libraries stay out of site-packages.
# It is pinned here because constraints.txt also applies to the benchmarks' older PyTorch.
TORCH_VERSION := 2.16.0
TORCH_DIRECTORY := $(VENV)/torch
TORCH_STAMP := $(TORCH_DIRECTORY)/.installed-$(TORCH_VERSION)
ZOO_GAMES := Berzerk Bowling Boxing Breakout ChopperCommand Freeway Gopher Pong
STUDIES ?= comparison control report-fast comparison-sources comparison-kernels comparison-towers
# The tests start many processes, which share the bytecode of the modules that they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint test learning zoo results

demo: $(VENV)/.installed
	$(BIN)/jaxtransfer demo --out runs/demo

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# PyTorch installs in parallel with the main environment and the linters, which use one core.
test:
	$(MAKE) --no-print-directory --jobs=2 lint $(TORCH_STAMP)
	JAXTRANSFER_REQUIRE_TORCH=1 PYTHONPATH="$(abspath $(TORCH_DIRECTORY))" $(PYTEST) tests/importers
	$(PYTEST) --ignore=tests/importers

learning: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 -m slow -rP

zoo: $(VENV)/.installed
	for game in $(ZOO_GAMES); do \
	  $(BIN)/jaxtransfer train $$game --steps 1e6 --set agent.decay_steps=5e5 --out runs/zoo/$$game && \
	  cp runs/zoo/$$game/model.safetensors jaxtransfer/zoo/$$game.safetensors || exit 1; \
	done

# The studies use one output directory, so identical runs are trained only once.
results: $(VENV)/.installed
	for study in $(STUDIES); do \
	  $(BIN)/jaxtransfer sweep configs/studies/$$study.toml --out runs/results && \
	  $(BIN)/jaxtransfer report runs/results && mkdir -p results/$$study && \
	  (cd runs/results/report_files && cp curves.csv distances.csv $(CURDIR)/results/$$study) || exit 1; \
	done
	$(BIN)/python benchmarks/transfer_figures.py

$(BIN)/pip:
	@command -v $(PYTHON) >/dev/null || { echo "$(PYTHON) was not found. Install it, or set PYTHON=PATH." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@ $(VENV)/.installed

# The tests import a small part of PyTorch, so bytecode compilation and a 3 GB cache are skipped.
$(TORCH_STAMP): | $(BIN)/pip
	rm -rf $(TORCH_DIRECTORY)
	$(BIN)/pip install --quiet --no-compile --no-cache-dir --no-warn-conflicts \
	  --target $(TORCH_DIRECTORY) torch==$(TORCH_VERSION)
	touch $@
