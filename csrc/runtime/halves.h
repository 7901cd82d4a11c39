// The half types. They convert to and from float, rounding to the nearest value and ties to even.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace se {

#ifdef __CUDACC__
using Float16 = __half;
using BFloat16 = __nv_bfloat16;
#else
// Each conversion is a call, so loops that must be quick use kernels/cpu/simd/halves.h instead.
struct Float16 {
  std::uint16_t bits;

  Float16() = default;
  explicit Float16(float value);
  explicit operator float() const;
};

struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float value);
  explicit operator float() const;
};
#endif

}  // namespace se
