PYTHON ?= python3
BIN := .venv/bin

# What a GPU machine with torch and transformers may still lack
CARRIED := click msgpack msgspec psutil pytest pytest-timeout pyzmq rich safetensors setuptools

# Setup compiles only the modules that get imported, which saves over a minute if Python may keep the result.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-gpu wheels lint setup

demo: setup
	$(BIN)/swaprt launch --nproc 2 --share-gpus examples/finetune_gpt2.py

test: lint
	$(BIN)/pytest

test-all: lint
	$(BIN)/pytest -m ''

# Needs no network, and installs nothing outside build/.
test-gpu:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --find-links wheels --upgrade --target build/gpu . wheels/*.whl
	PYTHONPATH=$(CURDIR)/build/gpu HF_HUB_OFFLINE=1 $(PYTHON) -m pytest -m gpu -rs

wheels: setup
	rm -rf wheels
	$(BIN)/pip download --quiet --dest wheels --only-binary=:all: --python-version 3.12 \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 $(CARRIED)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -c 'import swaprt.pipeline, torch._dynamo'
	touch $@
