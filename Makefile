PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint setup

demo: setup
	[ "$$($(BIN)/python -c 'import torch; print(torch.cuda.device_count())')" -ge 2 ] || export CUDA_VISIBLE_DEVICES=; \
	$(BIN)/swaprt launch --nproc 2 examples/finetune_gpt2.py

test: lint
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
