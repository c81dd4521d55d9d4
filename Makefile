PYTHON ?= python3
TORCH ?= 2.13.0
NEWEST_TORCH := $(shell sed -n 's/^torch==//p' requirements-ci.txt)
VENV ?= .venv
# Many tests wait for a timeout, so three at a time keep two cores busy.
WORKERS ?= 3
RESULTS ?= gpu-results
LINK ?= nvlink
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := $(BIN)/python -m pytest -q --timeout 600
TORCHRUN := $(BIN)/python -m torch.distributed.run --standalone --nproc-per-node 2
CORE_TESTS := tests/kernels tests/exactness tests/surface tests/faults tests/combinations \
              tests/habits tests/jobs tests/meshes tests/steps tests/sharded tests/diagnosis tests/install/test_newer_torch.py
# The emulator needs a CUDA 13 build of torch.
EMULATED_TORCH ?= $(NEWEST_TORCH)
EMULATED_VENV := .venv-$(EMULATED_TORCH)
EMULATED := PATH="$(abspath $(EMULATED_VENV))/bin:$$PATH" PYTHONPATH=src:tests:. tests/emulator/run
CXX_FILES = $(shell find csrc tests -name '*.h' -o -name '*.cpp')

.PHONY: demo test lint format benchmark benchmark-link benchmark-bytes benchmark-scaling test-torch \
        benchmark-sharded test-cuda-build test-gpu test-install test-libraries soak jobs sanitize \
        build environments demo-emulated test-emulated jobs-emulated benchmark-cards test-all

demo: build
	$(TORCHRUN) examples/finetune.py $(ARGS)

demo-emulated: $(EMULATED_VENV)/.ready-trainer
	$(EMULATED) torchrun --standalone --nproc-per-node 2 examples/finetune.py $(ARGS)

test: build
	$(PYTEST) -n $(WORKERS) $(ARGS)

test-all: build
	$(PYTEST) -n $(WORKERS) -m 'not (soak or install or libraries)' $(ARGS)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q torch==$(TORCH)
	$(BIN)/python -m pip install -q -e '.[test,lint]'
	touch $@

environments: $(READY) $(EMULATED_VENV)/.ready-trainer

build: $(READY)
	$(BIN)/python -m flexreduce build

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	FLEXREDUCE_WERROR=1 $(BIN)/python -m flexreduce build

format: $(READY)
	$(BIN)/ruff check --fix-only -q .
	$(BIN)/ruff format -q .
	@$(BIN)/clang-format -i $(CXX_FILES)

benchmark: build
	$(TORCHRUN) -m benchmarks.run $(ARGS)

benchmark-link: build
	benchmarks/two_hosts.sh $(BIN)/python -m benchmarks.run --tokens 256 --link-gbit 1 $(ARGS)

benchmark-bytes: build
	unshare --net sh -c 'ip link set lo up && $(BIN)/python -m benchmarks.wire_bytes $(ARGS)'

benchmark-sharded: build
	benchmarks/two_hosts.sh $(BIN)/python -m benchmarks.sharded $(ARGS)

# Real cards if the machine has any, in the Python that is already there. Otherwise modelled ones.
ifneq ($(wildcard /dev/nvidiactl),)
benchmark-cards:
	PYTHONPATH=src:tests $(PYTHON) -m benchmarks.step_time $(ARGS)
else
benchmark-cards: $(EMULATED_VENV)/.ready-core
	EMULATOR_CARDS=8 EMULATOR_LINK=$(LINK) $(EMULATED) python -m benchmarks.step_time $(ARGS)
endif

benchmark-scaling: build
	$(BIN)/python -m benchmarks.scaling

# The tests that need no framework, on any torch: make test-torch TORCH=2.11.0 PYTHON=python3.10
test-torch: .venv-$(TORCH)/.ready-core
	FLEXREDUCE_WERROR=1 PYTHONPATH=src .venv-$(TORCH)/bin/python -m flexreduce build
	.venv-$(TORCH)/bin/python -m pytest -q --timeout 600 -n $(WORKERS) $(CORE_TESTS) $(ARGS)

.venv-%/.ready-core: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install -q torch==$* numpy expecttest pytest pytest-timeout pytest-xdist
	touch $@

.PRECIOUS: .venv-%/.ready-core
.venv-%/.ready-trainer: .venv-%/.ready-core
	.venv-$*/bin/python -m pip install -q transformers accelerate
	touch $@

# On a CUDA build of torch, where the CUDA kernel is compiled too. It needs no GPU.
test-cuda-build:
	$(MAKE) test-torch TORCH=$(NEWEST_TORCH) ARGS="-m 'torch_internals and not slow' $(ARGS)"

test-emulated: $(EMULATED_VENV)/.ready-trainer
	EMULATOR_CARDS=8 $(EMULATED) python -m pytest -q --timeout 600 -n $(WORKERS) \
	  tests/emulator tests/streams tests/gpu $(ARGS)

jobs-emulated: $(EMULATED_VENV)/.ready-core
	EMULATOR_CARDS=8 $(EMULATED) python -m jobs.check $(or $(ARGS),0 500)

# Offline, in the Python that is already there, which needs only torch and pytest.
test-gpu:
	tests/gpu/run.sh $(PYTHON) $(RESULTS) $(ARGS)

test-install: build
	$(PYTEST) -m install $(ARGS)

test-libraries: .venv-libraries/.ready-libraries
	.venv-libraries/bin/python -m pytest -q --timeout 600 -m libraries tests/libraries $(ARGS)

.venv-libraries/.ready-libraries: tests/libraries/requirements.txt
	$(PYTHON) -m venv .venv-libraries
	.venv-libraries/bin/python -m pip install -q -r $<
	@# TorchRec installs fbgemm's CUDA build, which needs a driver. This replaces its files.
	.venv-libraries/bin/python -m pip install -q --force-reinstall --no-deps fbgemm-gpu-cpu==1.9.0
	touch $@

soak: build
	$(PYTEST) -m soak $(ARGS)

jobs: build
	PYTHONPATH=tests $(BIN)/python -m jobs.check $(or $(ARGS),0 2000)

sanitize: build
	$(PYTEST) -m sanitizers $(ARGS)
