# Every target sets up what it needs in $(VENV). docs/install.md lists them.
PYTHON ?= python3
VENV ?= .venv
CUDA ?= 13
PYTEST_ARGS ?= -n auto --maxprocesses 4 --dist loadfile
BENCH_ARGS ?= all

PY := $(VENV)/bin/python
KERNEL := CMakeLists.txt $(shell find src/gramfit/_kernels -name '*.[ch]pp' -o -name '*.h')

.PHONY: demo test lint bench gpu dev
.NOTPARALLEL:

demo: $(VENV)/built
	$(PY) -m bench demo --out bench-results/demo.json

test: $(VENV)/built $(VENV)/extra-test
	$(PY) -m pytest $(PYTEST_ARGS)

lint: $(VENV)/extra-test $(VENV)/extra-lint
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

bench: $(VENV)/built $(VENV)/extra-bench
	$(PY) -m bench $(BENCH_ARGS) --out bench-results/latest.json
	$(PY) -m bench report bench-results/latest.json

# The benchmark's JSON records the card and a hash of the kernel sources.
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
gpu: $(VENV)/built $(VENV)/extra-test $(VENV)/extra-cuda$(CUDA)
	$(PY) -m pytest --backend cupy --junitxml bench-results/gpu-tests.xml
	$(PY) -m bench gpu --backend cupy --out bench-results/gpu.json
	$(PY) -m bench report bench-results/gpu.json

dev: $(VENV)/built $(VENV)/extra-dev

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("gramfit needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

# An editable install: changes to Python files take effect at once, and the kernel's when rebuilt.
$(VENV)/built: pyproject.toml $(KERNEL) | $(VENV)/pyvenv.cfg
	$(PY) -m pip install --editable .
	touch $@

# Asking pip for ".[extra]" would compile the kernel again, so only the extra's packages are named.
$(VENV)/extra-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(PY) .ci/requirements.py $* > $@.txt
	$(PY) -m pip install --requirement $@.txt
	touch $@
