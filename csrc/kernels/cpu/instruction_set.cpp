#include "kernels/cpu/instruction_set.h"

#include <algorithm>
#include <atomic>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace se {
namespace {

#ifdef __x86_64__
// The compiler's own test needs a support library that not every target has.
unsigned cpuid_word(unsigned leaf, unsigned subleaf, int word) {
  unsigned words[4] = {};
  __get_cpuid_count(leaf, subleaf, &words[0], &words[1], &words[2], &words[3]);
  return words[word];
}

bool has_bits(unsigned word, std::initializer_list<int> bits) {
  return std::all_of(bits.begin(), bits.end(), [=](int bit) { return word >> bit & 1; });
}

// Which registers the system saves when it switches threads.
unsigned saved_registers() {
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

void add_x86_sets(std::vector<simd::InstructionSet>& sets) {
  constexpr int kFma = 12, kXgetbv = 27, kAvx = 28, kF16c = 29;              // In leaf 1.
  constexpr int kBmi = 3, kAvx2 = 5, kF = 16, kDq = 17, kBw = 30, kVl = 31;  // In leaf 7.
  const unsigned newer = cpuid_word(7, 0, 1), newest = cpuid_word(7, 1, 0);
  if (!has_bits(cpuid_word(1, 0, 2), {kFma, kXgetbv, kAvx, kF16c}) ||
      !has_bits(newer, {kBmi, kAvx2}) || !has_bits(saved_registers(), {1, 2})) {
    return;
  }
  const bool has_vnni = has_bits(cpuid_word(7, 0, 2), {11}), has_avx_vnni = has_bits(newest, {4});
  const bool has_bfloat16 = has_bits(newest, {5}),
             is_amd = cpuid_word(0, 0, 1) == signature_AMD_ebx;
  if (has_bits(newer, {kF, kDq, kBw, kVl}) && has_bits(saved_registers(), {5, 6, 7})) {
    simd::InstructionSet extended = simd::kAvx512, plain = simd::kAvx512;
    if (has_vnni && simd::kAvx512Vnni) extended.int8 = simd::kAvx512Vnni;
    // Intel's bfloat16 product has less throughput than widening to float has.
    if (has_bfloat16 && is_amd) extended.bfloat16 = simd::kAvx512BFloat16;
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
#ifdef __aarch64__
    if (has_arm_dot_product()) {
      found->push_back(simd::kPortable);
      found->back().name = "neondot", found->back().int8 = simd::kArmDot;
    }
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
