// The run-time choice among the vector kernels.
#pragma once

#include <string>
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

}  // namespace se
