PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# Only the modules that are used get compiled, at their first import. So they must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs oldest package upstream bench learning

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/mkdocs build

# Laid over the usual environment. RL Zoo needs the newest SB3, so its tests are left out.
oldest: $(VENV)/.dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/oldest/site-packages --requirement constraints-oldest.txt
	PYTHONPATH=$(abspath $(VENV))/oldest/site-packages $(BIN)/pytest --numprocesses 2 --ignore tests/zoo

package: $(VENV)/.dev
	$(BIN)/python tests/installed.py

# SB3's and sb3-contrib's own tests, with our PPO, A2C, TRPO and DQN in place of theirs.
upstream: $(VENV)/.dev
	$(BIN)/pip download --quiet --constraint constraints.txt --no-deps --no-binary :all: --dest $(VENV)/upstream stable_baselines3 sb3_contrib
	cd $(VENV)/upstream && for file in *.tar.gz; do tar xf $$file $${file%.tar.gz}/tests && (cd $${file%.tar.gz} && \
		OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/tests/upstream $(abspath $(BIN))/pytest -c /dev/null --rootdir . -p swap --numprocesses 2 tests) || exit 1; done

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/speed.py $(ONLY)
	$(if $(ONLY),,$(BIN)/python benchmarks/scale.py && $(BIN)/python benchmarks/soak.py)

learning: $(VENV)/.bench
	$(BIN)/python benchmarks/learning.py $(ONLY)

$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(PIP) --editable '.[dev]'
	touch $@

# bettermdptools pins an old NumPy and Gymnasium, though it runs on the current ones.
$(VENV)/.bench: $(VENV)/.base
	$(PIP) --editable '.[bench]'
	$(PIP) --no-deps bettermdptools
	touch $@
