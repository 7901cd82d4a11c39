// What every source file needs to compile both for the host and for a GPU.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>

#ifdef __CUDACC__
#define SE_HD __host__ __device__ inline
// Bodies run on the device alone. One that the host could call too would be copied to the heap at
// every launch, through function pointers that nvcc keeps per source file.
#define SE_LAMBDA [=] __device__
#else
#define SE_HD inline
#define SE_LAMBDA [=]
#endif

namespace se {

using std::int32_t;
using std::int64_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

// Rows are numbered in int32; everything addressed through them is int64.
constexpr int64_t kMaxRows = INT32_MAX;

// For bad arguments, which front ends tell from other failures by the exception's type.
template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

template <class T>
SE_HD T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SE_HD T greater(T a, T b) {
  return a < b ? b : a;
}

SE_HD int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }

// The first index in [begin, end) at which `is_before` is false, for a predicate that is monotone.
template <class Predicate>
SE_HD int64_t partition_point(int64_t begin, int64_t end, const Predicate& is_before) {
  while (begin < end) {
    const int64_t middle = begin + (end - begin) / 2;
    if (is_before(middle)) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

// An integer minimum, whose result cannot depend on the order of the calls.
SE_HD void atomic_min(int32_t* target, int32_t value) {
#ifdef __CUDA_ARCH__
  if (value < *static_cast<volatile int32_t*>(target)) atomicMin(target, value);
#else
  int32_t seen = __atomic_load_n(target, __ATOMIC_RELAXED);
  while (value < seen && !__atomic_compare_exchange_n(target, &seen, value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
#endif
}

}  // namespace se
