// What the code for one instruction set offers: work on a single block, with no threads, no
// allocation and no library templates. A template shared with other files could otherwise be
// linked in its AVX-512 form and crash an older processor.
#pragma once

#include <cstdint>

#include "kernels/cpu/simd/gemm_jobs.h"
#include "kernels/cpu/simd/row_kernels.h"

namespace se::simd {

using std::uint16_t;
using std::uint32_t;
using std::uint64_t;

struct InstructionSet {
  const char* name;
  const Gemm *f32, *f64, *int8;
  const Gemm* bfloat16;  // Null where widening to float is as fast.
  AllRowKernels rows;
  bool (*quantize_rows)(const Quantization&, int64_t first_row, int64_t end_row);
  double (*multiply_add)(int64_t steps);  // In registers alone. Returns the operations done.
};

extern const InstructionSet kPortable;
#ifdef __aarch64__
extern const Gemm* const kArmDot;
#endif
#ifdef __x86_64__
extern const InstructionSet kAvx2, kAvx512;
// For the extensions of those two. Each is null if the compiler is too old for it.
extern const Gemm *const kAvxVnni, *const kAvx512Vnni, *const kAvx512BFloat16;
#endif

}  // namespace se::simd
