PYTHON ?= python3
# The release that the saved notebooks ran on, or the newest tested one on a Python for which that has no build.
TORCH ?= 'torch==2.13.0; python_version < "3.15"' 'torch==2.16.0; python_version >= "3.15"'
# Where torch comes from, if not from pip's own index. The README names the one with the much smaller CPU build.
TORCH_INDEX ?=
BIN := .venv/bin
# Written last, so that a failed or interrupted set-up is redone by the next call.
READY := .venv/.ready
# What Colab pins, and what those versions need.
COLAB := ipython==7.34.0 ipykernel==6.17.1 ipywidgets==7.7.1 backcall decorator ipython_genutils nest_asyncio pickleshare
# Much of a test is one process that starts or waits.
SIDE_BY_SIDE := --numprocesses 2 --dist worksteal
NBVAL := --nbval-lax --nbval-current-env --nbval-cell-timeout 300

.PHONY: setup lab lint test test-package test-slow test-notebooks test-notebooks-spawn test-lessons test-frameworks
.PHONY: test-browser test-gpu endurance bench notebooks exercises

setup: $(READY)

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "labkit needs Python 3.11 or later: make PYTHON=python3.12")'
	rm -f $(READY)
	$(PYTHON) -m venv .venv
	@echo 'Installing torch. On Linux its CUDA build is a download of about 3 GB; the README names a smaller one.'
	$(BIN)/python -m pip install $(if $(TORCH_INDEX),--index-url '$(TORCH_INDEX)') $(TORCH)
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $(READY)

lab: setup
	$(BIN)/python -m labkit lab notebooks

lint: setup
	$(BIN)/python -m ruff check .
	$(BIN)/python -m mypy

test: test-notebooks test-package

build/colab: $(READY)
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $@ $(COLAB)
	touch $@

test-package: build/colab
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) -m 'not slow'

test-slow: setup
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) -m slow

test-notebooks: setup
	$(BIN)/python -m pytest $(NBVAL) notebooks

# The course as it runs on a Mac, where each rank is a fresh interpreter.
test-notebooks-spawn: setup
	LABKIT_START_METHOD=spawn $(BIN)/python -m pytest $(NBVAL) notebooks

# Every lesson with other constants, and every cell a second time.
test-lessons: setup
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) tests/lessons/sweep.py

# The real accelerate, Lightning and transformers.
test-frameworks: setup
	$(BIN)/python -m pip install --editable '.[frameworks]'
	$(BIN)/python -m pytest tests/frameworks

notebooks: setup
	$(BIN)/python tools/execute_notebooks.py notebooks/*.ipynb notebooks/solutions/*.ipynb

exercises: setup
	$(BIN)/python tools/make_exercises.py

test-gpu: setup
	$(BIN)/python -m pytest -m gpu -rs tests/gpu

test-browser: setup
	@command -v chromium || command -v chromium-browser || command -v google-chrome || \
		{ echo 'Chromium is missing. On Debian: apt-get install chromium'; exit 1; }
	$(BIN)/python -m pip install --quiet 'playwright>=1.45'
	$(BIN)/python -m pytest tests/browser

endurance: setup
	$(BIN)/python -m pytest tests/endurance
	for round in 1 2 3 4 5; do $(BIN)/python -m pytest -q $(NBVAL) notebooks || exit 1; done
	taskset -c 0 $(BIN)/python -m pytest -q $(NBVAL) notebooks

bench: setup
	$(BIN)/python benchmarks/run_all.py
