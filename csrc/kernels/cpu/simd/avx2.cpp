#ifdef __x86_64__
#include <immintrin.h>

#include "kernels/cpu/simd/kernels.h"

namespace se::simd {
namespace {

constexpr int kVectorBytes = 32;
constexpr int kRegisters = 16;

#include "kernels/cpu/simd/body.h"

}  // namespace

const InstructionSet kAvx2 = {"avx2", kKernels<float>, kKernels<double>, kAllRowKernels};

}  // namespace se::simd
#endif
