PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: install lock quickstart test test-slow lint gpu-check

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Resolves every dependency to its latest release, for all platforms and all supported versions of Python.
# vLLM pins torch, NumPy and FastAPI to older releases, so the gpu extra has its own lock.
COMPILE := .venv-lock/bin/uv pip compile pyproject.toml --quiet --upgrade --universal --no-annotate \
	--python .venv-lock/bin/python --python-version 3.12 --custom-compile-command 'make lock' --extra dev

lock:
	$(PYTHON) -m venv .venv-lock
	.venv-lock/bin/pip install --quiet --upgrade uv
	$(COMPILE) --output-file constraints.txt
	$(COMPILE) --extra gpu --output-file constraints-gpu.txt

quickstart: install
	$(BIN)/marl train quickstart cluster.gpus=0 $(ARGS)

# The tests start hundreds of processes, and under PYTHONDONTWRITEBYTECODE each would compile the source again.
test: OPTIONS = -m 'not slow' --numprocesses=2 --dist=loadfile --no-loadscope-reorder
# One at a time: a Ray node that does not start within 15 s is lost, which happens if two clusters share 2 cores.
test-slow: OPTIONS = -m slow
test test-slow: install
	$(BIN)/python -m compileall -q actors benchmarks cluster learners marl serve tests
	$(BIN)/pytest $(OPTIONS) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# In the environment at hand, which must have vLLM: it brings its own torch, so it cannot share .venv.
gpu-check: PYTHON = python3
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)
