// The vector kernels for norms and reductions, from the instruction set in use.
#pragma once

#include "kernels/cpu/instruction_set.h"

namespace se {

template <class T>
const simd::RowKernels<T>& row_kernels() {
  return instruction_set().rows;
}

template <class T>
const simd::HalfKernels<T>& half_kernels() {
  return instruction_set().rows;
}

}  // namespace se
