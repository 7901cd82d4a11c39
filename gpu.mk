# GPU targets, for the Makefile to include.

PYTHON ?= python3

.PHONY: cuda

# Compiles and links the CUDA module in place, for one architecture. Needs nvcc but no card.
cuda:
	SPARSEENGINE_CUDA=1 TORCH_CUDA_ARCH_LIST=9.0 $(PYTHON) setup.py -q build_ext --inplace
