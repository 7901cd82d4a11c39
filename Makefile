# `make demo` and `make test` set up .venv by themselves. ARGS passes options on.
SYSTEM_PYTHON ?= python3
VENV ?= .venv
PYTHON := $(VENV)/bin/python
INSTALL := $(PYTHON) -m pip install --quiet --constraint constraints.txt
# Two processes share the tests, so idle OpenMP threads must not spin. ARGS="-n 0" uses one.
PYTEST := OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -q -n 2 --dist worksteal
NATIVE_SOURCES := $(shell find csrc -type f ! -name CMakeLists.txt | sort)
FORMATTED_SOURCES := $(NATIVE_SOURCES) $(wildcard tests/native/*.cpp tests/native/*.h examples/onnx/*.cpp)

# The CUDA module takes minutes to compile and is of no use without a card.
ifeq ($(shell nvidia-smi -L 2>/dev/null | grep -c GPU),0)
export SPARSEENGINE_CUDA ?= 0
endif

.PHONY: demo test test-slow test-foreign native-test lint format bench sanitize wheels cross-compile clean

demo: $(VENV)/.built
	$(PYTHON) -m sparseengine train $(ARGS)

test: $(VENV)/.built $(VENV)/.extra-test
	$(PYTEST) -m "not slow and not onnx and not large" $(ARGS)

test-slow: $(VENV)/.built $(VENV)/.extra-test
	$(PYTEST) -m "slow and not large" $(ARGS)

# On a made-up device, which takes the paths of a GPU and refuses tensors left on the CPU.
test-foreign: $(VENV)/.built $(VENV)/.extra-test
	$(PYTEST) --device foreign $(ARGS)

# tests/native links csrc without its bindings, which shows that the rest needs no Python.
NATIVE_BUILD ?= build/native
NATIVE_FLAGS ?= -O1
NATIVE_TESTS := $(patsubst %.cpp,$(NATIVE_BUILD)/%,$(wildcard tests/native/*.cpp))
NATIVE_OBJECTS := $(patsubst %.cpp,$(NATIVE_BUILD)/%.o,\
  $(filter-out csrc/bindings/% csrc/onnx/%,$(filter %.cpp,$(NATIVE_SOURCES))))
JOBS ?= $(or $(MAX_JOBS),$(shell getconf _NPROCESSORS_ONLN))

native-test:
	@$(MAKE) --no-print-directory --silent --jobs=$(JOBS) $(NATIVE_TESTS)
	@set -e; for program in $(NATIVE_TESTS); do echo $$program; $$program; done

$(NATIVE_TESTS): %: %.o $(NATIVE_OBJECTS)
	$(CXX) $(NATIVE_FLAGS) -pthread $^ -o $@

# As in setup.py, only these files are compiled for a wider instruction set.
ifneq ($(filter x86_64 amd64,$(shell uname -m)),)
$(NATIVE_BUILD)/%/avx2.o: ISA_FLAGS := -mavx2 -mfma -mf16c -mbmi
$(NATIVE_BUILD)/%/avx512.o: ISA_FLAGS := -mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma -mbmi
endif
$(NATIVE_BUILD)/%.o: %.cpp Makefile
	@mkdir -p $(@D)
	$(CXX) -std=c++17 -Icsrc -ffp-contract=off -MMD -MP $(NATIVE_FLAGS) $(ISA_FLAGS) -c $< -o $@

-include $(NATIVE_OBJECTS:.o=.d) $(NATIVE_TESTS:=.d)

lint: $(VENV)/.extra-lint $(VENV)/.extra-test
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	@echo clang-format csrc && $(VENV)/bin/clang-format --dry-run --Werror $(FORMATTED_SOURCES)

format: $(VENV)/.extra-lint
	$(PYTHON) -m ruff format .
	$(VENV)/bin/clang-format -i $(FORMATTED_SOURCES)

bench: $(VENV)/.built
	$(PYTHON) -m benchmarks $(addprefix --onnx-library ,$(wildcard $(ONNX_LIBRARY))) $(ARGS)

# The native tests under ASan and UBSan (GCC on Linux), in a copy so that the usual build stays.
SANITIZED ?= tests/core tests/ops tests/test_fusion.py
GUARDED_PYTHON = PYTHONPATH=$$PWD:$$PWD/tests \
  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=256 \
  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
  $(abspath $(VENV))/bin/python
sanitize: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.build-tools
	rm -rf build/sanitize && mkdir -p build/sanitize
	cp -r csrc sparseengine tests examples benchmarks *.py pyproject.toml README.md LICENSE build/sanitize
	cd build/sanitize && SPARSEENGINE_SANITIZE=1 SPARSEENGINE_CUDA=0 \
	  $(abspath $(VENV))/bin/python setup.py -q build_ext --inplace
	cd build/sanitize && $(GUARDED_PYTHON) -m pytest -q --capture=sys $(SANITIZED) $(ARGS)
	cd build/sanitize && $(GUARDED_PYTHON) -c "from core import fuzz; fuzz.main()"

# For every platform, into dist/. It needs micromamba, nvcc and LLVM's tools; see docs/installing.md.
wheels: $(VENV)/.extra-wheels $(VENV)/.build-tools
	$(PYTHON) tools/wheels.py $(ARGS)

cross-compile: $(VENV)/.extra-wheels $(VENV)/.build-tools
	$(PYTHON) tools/wheels.py --compile-only --platforms arm windows macos
	@# On Arm itself GCC builds it, whose assembler is stricter.
	aarch64-linux-gnu-g++ -std=c++17 -Icsrc -O1 -c csrc/kernels/cpu/simd/portable.cpp -o /dev/null

clean:
	rm -rf build *.egg-info sparseengine/*.so $(VENV)/.built

$(PYTHON):
	$(SYSTEM_PYTHON) -m venv $(VENV)

$(VENV)/.built: $(NATIVE_SOURCES) setup.py pyproject.toml constraints.txt | $(PYTHON)
	@echo "Installing into $(VENV) and compiling the native module; this takes a minute or two."
	$(INSTALL) --editable ".[examples]"
	@touch $@

# For running setup.py outside pip's build environment.
$(VENV)/.build-tools: constraints.txt | $(PYTHON)
	$(INSTALL) pybind11 "setuptools>=77"
	@touch $@

# The packages of one extra. Naming the extra itself would compile the native module again.
$(VENV)/.extra-%: pyproject.toml constraints.txt | $(VENV)/.built
	@$(PYTHON) -c "from importlib.metadata import requires; \
	  print(*(r.replace('extra == \"$*\"', 'python_version > \"3\"') for r in requires('sparseengine') \
	    if 'extra == \"$*\"' in r and not r.startswith('sparseengine')), sep='\n')" > $@.txt
	$(INSTALL) --requirement $@.txt
	@touch $@

-include gpu.mk onnx.mk
