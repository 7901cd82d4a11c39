#include "kernels/cpu/instruction_set.h"

#include <atomic>

#include "runtime/common.h"

namespace se {
namespace {

std::vector<const simd::InstructionSet*> supported() {
  std::vector<const simd::InstructionSet*> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
    sets.push_back(&simd::kAvx512);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("f16c") && __builtin_cpu_supports("bmi")) {
    sets.push_back(&simd::kAvx2);
  }
#endif
  sets.push_back(&simd::kPortable);
  return sets;
}

std::atomic<const simd::InstructionSet*> chosen{supported().front()};

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const simd::InstructionSet* set : supported()) names.push_back(set->name);
  return names;
}

void use_instruction_set(const std::string& name) {
  std::string choices;
  for (const simd::InstructionSet* set : supported()) {
    if (name == set->name) return void(chosen = set);
    choices += std::string(choices.empty() ? "" : ", ") + set->name;
  }
  fail("this processor has no instruction set '", name, "'; it has ", choices);
}

const simd::InstructionSet& instruction_set() { return *chosen; }

}  // namespace se
