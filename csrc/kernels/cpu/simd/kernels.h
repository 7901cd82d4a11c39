// What the code for one instruction set offers: work on a single block, with no threads, no
// allocation and no library templates. A template shared with other files could otherwise be
// linked in its AVX-512 form and crash an older processor.
#pragma once

#include <cstdint>

#include "kernels/cpu/simd/gemm_jobs.h"

namespace se::simd {

using std::uint16_t;
using std::uint32_t;
using std::uint64_t;

// The half types as they are stored. halves.h reads them into vectors of float.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// As gather_sum in kernels/reduce.h, with one weight per pair. Any of the lists may be null.
template <class T>
struct RowSums {
  const T *features, *weights;
  const int32_t *sources, *members;
  const int64_t* starts;
  int64_t rows, channels, width;     // The first `width` channels are summed.
  int64_t pairs, length, long_size;  // Outputs with `long_size` pairs or more are left out.
  bool mean;
  T* out;
};

template <class T>
struct Kernels {
  int lanes;
  const Gemm* gemm;
  void (*sum_rows)(const RowSums<T>&, int64_t first_output, int64_t end_output);
};

struct InstructionSet {
  const char* name;
  Kernels<float> f32;
  Kernels<double> f64;
  const Gemm *int8, *bfloat16;  // The second is null where widening to float is as fast.
  bool (*quantize_rows)(const Quantization&, int64_t first_row, int64_t end_row);
  double (*multiply_add)(int64_t steps);  // In registers alone. Returns the operations done.
};

extern const InstructionSet kPortable;
#ifdef __x86_64__
extern const InstructionSet kAvx2, kAvx512;
// For the extensions of those two. Each is null if the compiler is too old for it.
extern const Gemm *const kAvxVnni, *const kAvx512Vnni, *const kAvx512BFloat16;
#endif

}  // namespace se::simd
