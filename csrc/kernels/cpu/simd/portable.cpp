// 128-bit vectors, which the compiler turns into SSE2, NEON or whatever the target has.
#ifdef __SSE2__
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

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

const InstructionSet kPortable = named("portable");
#ifdef __aarch64__
const Gemm* const kArmDot = &kGemm<ArmDotProducts>;
#endif

}  // namespace se::simd
