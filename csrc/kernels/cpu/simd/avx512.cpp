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

const InstructionSet kAvx512 = {"avx512", kKernels<float>, kKernels<double>, kAllRowKernels};

}  // namespace se::simd
#endif
