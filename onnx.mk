# ONNX targets, for the Makefile to include. docs/onnx.md describes them.

# An installed ONNX Runtime with its headers. By default, conda-forge's is put into the environment.
ONNXRUNTIME ?= $(abspath $(VENV))/onnxruntime
ONNX_LIBRARY := build/onnx/libsparseengine_onnx.$(if $(filter Darwin,$(shell uname)),dylib,so)
OLD_ONNXRUNTIME := $(abspath $(VENV))/onnxruntime-1.20

.PHONY: onnx-library onnx-example test-onnx

onnx-library: | $(ONNXRUNTIME)/include
	cmake -S csrc/onnx -B build/onnx -DCMAKE_PREFIX_PATH="$(ONNXRUNTIME)" --log-level=WARNING
	cmake --build build/onnx --parallel $(JOBS)

onnx-example: | $(ONNXRUNTIME)/include
	cmake -S examples/onnx -B build/label_sweep -DCMAKE_PREFIX_PATH="$(ONNXRUNTIME)" --log-level=WARNING
	cmake --build build/label_sweep

test-onnx: $(VENV)/.built $(VENV)/.extra-test onnx-library onnx-example $(OLD_ONNXRUNTIME)/.installed
	SPARSEENGINE_TEST_ONNX_LIBRARY="$(abspath $(ONNX_LIBRARY))" \
	  SPARSEENGINE_TEST_LABEL_SWEEP="$(abspath build/label_sweep/label_sweep)" \
	  SPARSEENGINE_TEST_OLD_ONNXRUNTIME="$(OLD_ONNXRUNTIME)" $(PYTEST) -m onnx tests/exporting $(ARGS)

$(abspath $(VENV))/onnxruntime/include: | $(PYTHON)
	@command -v micromamba >/dev/null || \
	  { echo "Install micromamba, or pass ONNXRUNTIME=DIR, an installed ONNX Runtime."; exit 1; }
	micromamba create --yes --quiet --prefix "$(@D)" --channel conda-forge "onnxruntime-cpp=1.24.2=*cpu"

# The oldest release that the files are meant for.
$(OLD_ONNXRUNTIME)/.installed: | $(PYTHON)
	$(PYTHON) -m pip install --quiet --no-deps --upgrade --target "$(@D)" onnxruntime==1.20.1
	@touch $@
