#ifdef __x86_64__
#include <immintrin.h>

#include "kernels/cpu/simd/kernels.h"

namespace se::simd {
namespace {

constexpr int kVectorBytes = 32;
constexpr int kRegisters = 16;

#include "kernels/cpu/simd/body.h"

}  // namespace

const InstructionSet kAvx2 = named("avx2");

#if __GNUC__ >= 11 || __clang_major__ >= 12
const Gemm* const kAvxVnni = &kGemm<VnniProducts>;
#else
const Gemm* const kAvxVnni = nullptr;
#endif

}  // namespace se::simd
#endif
