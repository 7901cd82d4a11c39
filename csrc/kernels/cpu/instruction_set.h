// The run-time choice among the vector kernels.
#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "kernels/cpu/simd/kernels.h"
#include "runtime/executor.h"

namespace se {

// Those that this processor can run, fastest first.
std::vector<std::string> instruction_sets();
void use_instruction_set(const std::string& name);
const simd::InstructionSet& instruction_set();

// Keeps the multipliers of all threads busy, from registers. Returns the operations done.
double multiply_add(Executor& ex, int64_t steps);

template <class T>
const simd::Kernels<T>& simd_kernels() {
  if constexpr (std::is_same_v<T, float>)
    return instruction_set().f32;
  else
    return instruction_set().f64;
}

}  // namespace se
