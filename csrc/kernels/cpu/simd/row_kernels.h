// What the code for one instruction set offers to norms and reductions. The rules of kernels.h
// hold here too. T is the type of the features, and sums are formed in Wide<T>.
#pragma once

#include <cstdint>
#include <type_traits>

#include "runtime/halves.h"

namespace se::simd {

using std::int32_t;
using std::int64_t;

template <class T>
using Wide = std::conditional_t<sizeof(T) == 2, float, T>;

// The pairs of a reduction, as in kernels/reduce.h. Any of the lists may be null.
template <class T>
struct GatheredRows {
  const T* features;
  const int32_t *sources, *members;
  const int64_t* starts;
  int64_t rows, channels, width;     // The first `width` channels are reduced.
  int64_t pairs, length, long_size;  // Outputs with `long_size` pairs or more are left out.
  T* out;
  Wide<T>* unrounded;  // If not null, it takes the one output instead, in whole vectors.
};

template <class T>
struct RowSums : GatheredRows<T> {
  static constexpr bool kHasWinners = false;
  const Wide<T>* weights;  // One per pair; may be null.
  bool mean;
};

template <class T>
struct RowMaxima : GatheredRows<T> {
  static constexpr bool kHasWinners = true;
  int32_t* winners;
  Wide<T> sign;  // -1 for minima.
};

// Each row's coefficients, as in kernels/normalize.cpp.
template <class A>
struct NormLines {
  const A* table;        // [count, 4, channels]: the centres, factors, shifts and scales.
  const int32_t* items;  // Each row's segment; may be null.
  int64_t count, channels;
};

template <class T>
struct NormForward {
  NormLines<Wide<T>> lines;
  const T *x, *residual;  // The second may be null.
  bool relu;
  T* out;
};

template <class T>
struct NormBackward {
  NormLines<Wide<T>> lines;
  const T *grad, *gate, *x;  // `gate` and `gated` may be null.
  T *out, *gated;
};

// Two sums for each of `width` channels, over places `begin` to `end` of a list of rows.
template <class T>
struct ColumnSums {
  const int32_t* members;  // Null for 0, 1, 2, ...
  int64_t begin, end, rows, channels, width;
  const T* x;
  const Wide<T>* centre;
  Wide<T>*first, *second;  // These three have room for whole vectors.
};

template <class T>
struct RowKernels {
  void (*sum_rows)(const RowSums<T>&, int64_t first_output, int64_t end_output);
  void (*max_rows)(const RowMaxima<T>&, int64_t first_output, int64_t end_output);
  void (*normalize)(const NormForward<T>&, int64_t first_row, int64_t end_row);
  void (*normalize_backward)(const NormBackward<T>&, int64_t first_row, int64_t end_row);
  // Of x - centre, and of its square.
  void (*sum_distances)(const ColumnSums<T>&);
  // Of g and of g * (x - centre), where g is `grad`, or 0 if there is a gate and it is <= 0.
  void (*sum_gradients)(const ColumnSums<T>&, const T* grad, const T* gate);
};

// Steps over `width` values of one row, for the loops that the compiler vectorises only in float
// and double. Arrays of float have room for whole vectors.
template <class T>
struct HalfKernels {
  void (*widen)(const T* from, int64_t width, float* to);
  void (*narrow)(const float* from, int64_t width, T* to);
  float (*dot)(const T* left, const T* right, int64_t width);
  void (*add_winners)(const T* values, const int32_t* winners, int64_t width, int32_t pair,
                      float* sums);
};

// Converts to the table for any one type.
struct AllRowKernels : RowKernels<float>,
                       RowKernels<double>,
                       RowKernels<Float16>,
                       RowKernels<BFloat16>,
                       HalfKernels<Float16>,
                       HalfKernels<BFloat16> {};

}  // namespace se::simd
