# PYTHON names the interpreter that makes .venv. Under pyenv, .python-version makes `python3` the right one.
PYTHON ?= $(shell for p in python3.12 python3.13 python3.14 python3; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
# CUDA 13 wheels need driver 580 or newer.
DRIVER = $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -oE '^[0-9]+' | head -n 1)
EXTRAS = dev$(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo ,cuda || echo ,cuda12))
PYTEST = $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

.PHONY: setup demo lint test test-full test-wan test-gpus

setup: .venv/installed

.venv/installed: pyproject.toml requirements.txt
	@test -x $(BIN)/python || test -n "$(PYTHON)" || { \
		echo "sparsereel needs Python 3.12 or newer, and none is on the PATH." >&2; \
		echo "Install one (with pyenv: pyenv install 3.12), or run: make PYTHON=/path/to/python3.12" >&2; exit 1; }
	test -x $(BIN)/pip || $(or $(PYTHON),$(BIN)/python) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[$(EXTRAS)]"
	@# As pip would, but on every core. Some packages hold files that are not meant to compile.
	$(BIN)/python -W ignore -m compileall -qq -j0 .venv/lib || true
	touch $@

demo: setup
	$(BIN)/sparsereel train --config=demo --workdir=runs/demo
	$(BIN)/sparsereel sample --workdir=runs/demo --out=runs/demo/sample.mp4 \
		--prompt="Two lit office towers seen from below against a dark blue night sky."

# mypy and import-linter follow folders, not package-dir, so they read a copy laid out as the wheel is.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint
	cp -R src/sparsereel pallas_kernels build/lint/
	cp -R experiments launch build/lint/sparsereel/
	cd build/lint && ../../$(BIN)/mypy --config-file=../../pyproject.toml --cache-dir=../../.mypy_cache sparsereel pallas_kernels
	cd build/lint && ../../$(BIN)/lint-imports --config=../../pyproject.toml --no-cache

# On a CPU, optimising these small programs takes far longer than running them.
test: lint .venv-cuda/installed
	$(if $(DRIVER),,JAX_DISABLE_MOST_OPTIMIZATIONS=1) $(PYTEST) -m "not slow and not torch"

test-full: lint .venv-cuda/installed
	$(PYTEST) -m "not torch"

# Checks that processes that talk through NCCL give one GPU's results. They share a GPU if they must.
# With two GPUs or more it also checks one process on them all, and times a step on one and on all.
test-gpus: GPUS = $(shell $(BIN)/python -c 'import jax; print(jax.device_count("gpu"))' 2>/dev/null || echo 0)
test-gpus: setup
	@test $(GPUS) -ge 1 || { echo "make test-gpus needs a GPU, and JAX finds none." >&2; exit 1; }
	$(BIN)/python -m pytest tests/launch/test_nccl.py
	test $(GPUS) -eq 1 || $(BIN)/python -m pytest tests/parallel
	test $(GPUS) -eq 1 || for context in 1 $(GPUS); do $(BIN)/sparsereel bench step --arms=dsv,dense \
		--config.sparsity.dropped_keys=pooled --config.mesh.context=$$context || exit; done

# Some tests compile for GPUs that are not there. That takes XLA's CUDA plugin and ptxas, but none of CUDA's libraries.
# They get a folder of their own, since a plugin with no libraries would make JAX log an error in every command.
.venv-cuda/installed: .venv/installed
	rm -rf .venv-cuda && mkdir .venv-cuda
	test "$$(uname)" != Linux || $(BIN)/python -c 'import jax_plugins' 2>/dev/null || \
		$(BIN)/pip install --quiet --no-compile --target .venv-cuda nvidia-cuda-nvcc nvidia-nvvm \
		jax-cuda13-plugin==$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)')
	touch $@

# Against real diffusers. Torch gets an environment of its own, unless SPARSEREEL_TORCH_PYTHON names one.
test-wan: TORCH_PYTHON = $(or $(SPARSEREEL_TORCH_PYTHON),$(CURDIR)/.venv-torch/bin/python)
test-wan: setup $(if $(SPARSEREEL_TORCH_PYTHON),,.venv-torch/installed)
	SPARSEREEL_TORCH_PYTHON=$(TORCH_PYTHON) $(PYTEST) -m torch
	PYTHONPATH=$$($(TORCH_PYTHON) -c 'import sysconfig; print(sysconfig.get_path("purelib"))') $(PYTEST) tests/pytorch

.venv-torch/installed: requirements-wan.txt
	test -x .venv-torch/bin/pip || $(PYTHON) -m venv .venv-torch
	.venv-torch/bin/pip install --quiet --requirement requirements-wan.txt $(if $(findstring cuda12,$(EXTRAS)),'torch<2.11')
	touch $@
