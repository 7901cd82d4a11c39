// 128-bit vectors, which the compiler turns into SSE2, NEON or whatever the target has.
#include "kernels/cpu/simd/kernels.h"

namespace se::simd {
namespace {

constexpr int kVectorBytes = 16;
#ifdef __aarch64__
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

#include "kernels/cpu/simd/body.h"

}  // namespace

const InstructionSet kPortable = {"portable", kKernels<float>, kKernels<double>, kAllRowKernels};

}  // namespace se::simd
