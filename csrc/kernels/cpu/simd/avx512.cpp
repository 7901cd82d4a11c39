#ifdef __x86_64__
#include <immintrin.h>

#define SE_MASKED_LOADS

#include "kernels/cpu/simd/kernels.h"

namespace se::simd {
namespace {

constexpr int kVectorBytes = 64;
constexpr int kRegisters = 32;

#include "kernels/cpu/simd/body.h"

}  // namespace

const InstructionSet kAvx512 = named("avx512");

#if __GNUC__ >= 10 || __clang_major__ >= 9
const Gemm* const kAvx512Vnni = &kGemm<VnniProducts>;
const Gemm* const kAvx512BFloat16 = &kGemm<BFloat16Products>;
#else
const Gemm *const kAvx512Vnni = nullptr, *const kAvx512BFloat16 = nullptr;
#endif

}  // namespace se::simd
#endif
