#include "kernels/cpu/instruction_set.h"

#include <atomic>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace se {
namespace {

#ifdef __x86_64__
// For the extensions that older compilers have no name for.
bool cpuid_bit(unsigned leaf, unsigned subleaf, int word, int bit) {
  unsigned words[4] = {};
  __get_cpuid_count(leaf, subleaf, &words[0], &words[1], &words[2], &words[3]);
  return words[word] >> bit & 1;
}

void add_x86_sets(std::vector<simd::InstructionSet>& sets) {
  __builtin_cpu_init();
  const bool has_f16c = cpuid_bit(1, 0, 2, 29), has_vnni = cpuid_bit(7, 0, 2, 11);
  const bool has_avx_vnni = cpuid_bit(7, 1, 0, 4), has_bfloat16 = cpuid_bit(7, 1, 0, 5);
  if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __builtin_cpu_supports("bmi") && has_f16c)) {
    return;
  }
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
    simd::InstructionSet extended = simd::kAvx512, plain = simd::kAvx512;
    if (has_vnni && simd::kAvx512Vnni) extended.int8 = simd::kAvx512Vnni;
    // Intel's bfloat16 product has less throughput than widening to float has.
    if (has_bfloat16 && __builtin_cpu_is("amd")) extended.bfloat16 = simd::kAvx512BFloat16;
    sets.push_back(extended);
    plain.name = "avx512bw";
    if (plain.int8 != extended.int8 || extended.bfloat16) sets.push_back(plain);
  }
  if (has_avx_vnni && simd::kAvxVnni) {
    sets.push_back(simd::kAvx2);
    sets.back().name = "avxvnni", sets.back().int8 = simd::kAvxVnni;
  }
  sets.push_back(simd::kAvx2);
}
#endif

const std::vector<simd::InstructionSet>& supported() {
  static const auto* const sets = [] {  // Never freed: a daemon thread may outlive the program.
    auto* found = new std::vector<simd::InstructionSet>;
#ifdef __x86_64__
    add_x86_sets(*found);
#endif
    found->push_back(simd::kPortable);
    return found;
  }();
  return *sets;
}

std::atomic<const simd::InstructionSet*> chosen{&supported().front()};

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const simd::InstructionSet& set : supported()) names.push_back(set.name);
  return names;
}

void use_instruction_set(const std::string& name) {
  std::string choices;
  for (const simd::InstructionSet& set : supported()) {
    if (name == set.name) return void(chosen = &set);
    choices += std::string(choices.empty() ? "" : ", ") + set.name;
  }
  fail("this processor has no instruction set '", name, "'; it has ", choices);
}

const simd::InstructionSet& instruction_set() { return *chosen; }

double multiply_add(Executor& ex, int64_t steps) {
  std::atomic<double> each{0};
  parallel_for(ex.threads(), ex.threads(),
               [&](int64_t, int) { each = instruction_set().multiply_add(steps); });
  return each * ex.threads();
}

}  // namespace se
