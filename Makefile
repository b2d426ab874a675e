PYTHON ?= python3
BIN := .venv/bin

# What a GPU machine with torch, NumPy and pandas may lack, or have in another version.
# The second list comes without its dependencies.
CARRIED := click cloudpickle msgpack msgspec psutil pytest pytest-timeout pyzmq rich safetensors setuptools transformers
TRAINING := accelerate bitsandbytes datasets diffusers dill multiprocess peft trl
WHEELS := --quiet --dest wheels --constraint constraints.txt --only-binary=:all: --python-version 3.12 \
	--platform manylinux_2_28_x86_64 --platform manylinux_2_24_x86_64 --platform manylinux2014_x86_64
ON_A_GPU := PYTHONPATH=$(CURDIR)/build/gpu HF_HUB_OFFLINE=1 $(PYTHON)

# Setup compiles only the modules that get imported, which saves over a minute if Python may keep the result.
unexport PYTHONDONTWRITEBYTECODE

FAKE := .venv-fake-gpus
FAKE_PACKAGES = $(shell $(FAKE)/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

.PHONY: demo test test-all test-gpu test-fake-gpus bench-gpu carried wheels lint setup fake-gpus

demo: setup
	$(BIN)/swaprt launch --nproc 2 --share-gpus examples/finetune_gpt2.py

test: lint
	$(BIN)/pytest

test-all: lint fake-gpus .venv-oldest/installed
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev,sweeps]'
	$(BIN)/python tests/suite.py all $(PARTS)

test-fake-gpus: setup fake-gpus
	$(BIN)/python tests/suite.py fake-gpus

# These need no network, and install nothing outside build/.
test-gpu: carried
	$(ON_A_GPU) tests/suite.py gpu $(PARTS)

bench-gpu: carried
	$(ON_A_GPU) benchmarks/gpu.py

carried:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile $(if $(wildcard wheels/*.whl),--find-links wheels,--no-build-isolation) \
		--upgrade --target build/gpu . $(wildcard wheels/*.whl)
	$(PYTHON) -m compileall -qq -j 0 build/gpu

wheels: setup
	rm -rf wheels
	$(BIN)/pip download $(WHEELS) $(CARRIED)
	$(BIN)/pip download $(WHEELS) --no-deps $(TRAINING)
	rm wheels/numpy-*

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

.venv-oldest/installed: pyproject.toml tests/oldest.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --requirement tests/oldest.txt --editable .
	touch $@

fake-gpus: $(FAKE)/stub/libcuda.so.1

$(FAKE)/installed: pyproject.toml tests/fake_gpus/requirements.txt
	$(PYTHON) -m venv $(FAKE)
	$(FAKE)/bin/pip install --quiet --no-compile --upgrade --requirement tests/fake_gpus/requirements.txt --editable .
	touch $@

$(FAKE)/stub/libcuda.so.1: $(FAKE)/installed $(wildcard tests/fake_gpus/stub/*)
	mkdir -p $(@D)
	$(CXX) -std=c++20 -O1 -Wall -shared -fPIC -Wl,-soname,$(@F) -o $@ $(filter %.cpp,$^) \
		$(addprefix -isystem ,$(wildcard $(FAKE_PACKAGES)/nvidia/*/include) $(FAKE_PACKAGES)/triton/backends/nvidia/include)
	ln -sf $(@F) $(@D)/libnvidia-ml.so.1
	ln -sfn $(CURDIR)/tests/fake_gpus $(FAKE_PACKAGES)/fake_gpus
	echo 'import fake_gpus.startup' > $(FAKE_PACKAGES)/fake_gpus.pth
