# A front door to CMake. Everything is built in build/.
BUILD ?= build
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
MAKEFLAGS += --no-print-directory

# The Python targets make their own environment, unless given one: make test PYTHON=/some/bin/python
VENV = $(abspath $(BUILD))/venv
PYTHON = $(VENV)/bin/python
export PYTHONPATH = $(abspath $(BUILD))/python
export ORT_DISABLE_TELEMETRY = 1

.PHONY: all venv python lint test test-c test-python test-avx2 bench demo wheel clean

all:
	@cmake -S . -B $(BUILD) $(CMAKE_FLAGS)
	@cmake --build $(BUILD) --parallel $(JOBS)

demo:
	@cmake -S . -B $(BUILD) $(CMAKE_FLAGS)
	@cmake --build $(BUILD) --parallel $(JOBS) --target demo
	$(BUILD)/bin/demo $(BUILD)/lib/libtenon_cpu.so

venv: $(if $(filter $(VENV)/%,$(PYTHON)),$(VENV)/installed)

$(VENV)/installed: pyproject.toml
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet 'pip>=25.1'
	$(PYTHON) -m pip install --quiet --no-compile --group test --group lint
	@touch $@

# Also stages the package in $(BUILD)/python.
python: venv
	@$(MAKE) all CMAKE_FLAGS="$(CMAKE_FLAGS) -DTENON_PYTHON=ON -DPython_EXECUTABLE=$(PYTHON)"

sources = $(shell git ls-files --cached --others --exclude-standard $(1))
lint: python
	clang-format --dry-run --Werror $(call sources,'*.c' '*.h' '*.cu')
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy
	echo $(call sources,'*.c') | xargs -n 1 -P $(JOBS) clang-tidy --quiet -p $(BUILD)

test: test-c test-python

test-python: python
	$(PYTHON) -m pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder $(PYTEST_FLAGS)

# What a host accepts, and how it rounds, depends on the CPU. These tests compare with the hosts' own kernels.
AVX2_TESTS = arrays jax_conv onnx_operators torch_conv torch_hooks torch_ops
test-avx2: python
	ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 XLA_FLAGS=--xla_cpu_max_isa=AVX2 \
	TENON_MAX_ISA=avx2 $(PYTHON) -m pytest --numprocesses $(JOBS) --dist loadfile $(AVX2_TESTS:%=tests/hosts/test_%.py)

test-c: all
	ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure

# Everything takes about half an hour and rewrites docs/performance.md. For a part: make bench ARGS=--help
bench: python
	$(if $(filter $(VENV)/%,$(PYTHON)),$(PYTHON) -m pip install --quiet --no-compile --group test --group bench)
	PYTHONPATH=tests $(PYTHON) -m bench --build $(BUILD) $(ARGS)

# auditwheel checks which systems the wheel runs on, and gives it that manylinux tag.
SOURCE ?= .
DIST ?= dist
WHEELS = $(abspath $(BUILD))/wheels
wheel:
	python3 -m venv --clear $(WHEELS)
	$(WHEELS)/bin/pip install --quiet auditwheel patchelf
	$(WHEELS)/bin/pip wheel --no-deps --wheel-dir $(WHEELS) $(SOURCE)
	PATH=$(WHEELS)/bin:$$PATH auditwheel repair --wheel-dir $(DIST) $(WHEELS)/*.whl

clean:
	rm -rf $(BUILD)
