PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
# Some of the pinned versions do not exist for Python 3.10, which gets the newest that do.
IS_OLD = $(filter 3.10.%,$(shell $(BIN)/python --version))
INSTALL = $(PIP) install --quiet $(if $(IS_OLD),torch==2.13.0,--constraint constraints.txt)

.PHONY: demo test lint opencv bench

## Record Pong into runs/demo, replacing the last demo, and sample a batch from it.
demo: .venv/.installed-atari
	@$(MAKE) --no-print-directory opencv
	rm -rf runs/demo
	$(BIN)/gymreplay record pong output=runs/demo
	$(BIN)/gymreplay info runs/demo

## Run the tests. Choose some with, for example, make test ARGS="tests/runs -k policy".
test: .venv/.installed-dev
	@$(MAKE) --no-print-directory opencv
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

## Check style, formatting and types.
lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

# .venv/.installed-EXTRA stands for the project installed with that extra.
.venv/.installed-%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing gymreplay[$*] into .venv; the first time, this takes a few minutes."
	$(INSTALL) --editable ".[$*]"
	touch $@

# opencv-python cannot load without libGL. The two wheels share a folder, so remove both first.
opencv:
	@$(BIN)/python -c "import cv2" 2>/dev/null || { \
		echo "OpenCV does not load here; installing its headless wheel instead."; \
		$(PIP) uninstall --quiet --yes opencv-python opencv-python-headless && \
		$(INSTALL) opencv-python-headless; }

## Run the benchmarks, or some with ARGS="states atari". The peers pin older packages than the
## tests use, so they get an environment of their own.
bench: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

.venv-bench/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet torch==2.13.0 --editable ".[bench]"
	touch $@
