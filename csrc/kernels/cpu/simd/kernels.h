// What the code for one instruction set offers: work on a single block, with no threads, no
// allocation and no library templates. A template shared with other files could otherwise be
// linked in its AVX-512 form and crash an older processor.
#pragma once

#include <cstdint>

#include "kernels/cpu/simd/row_kernels.h"

namespace se::simd {

using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;

// coords/neighbours.h describes the pairs. An order maps ranks to rows, and may be null.
struct PairLists {
  const int32_t *inputs, *outputs;
  const int64_t* starts;
  const int32_t *input_order, *output_order;
  int64_t volume, input_rows, output_rows;
};

// A group's output channels are padded to whole vectors and cut into panels of near-equal width.
// A depthwise layer counts as one group of depth 1 whose inputs are as wide as its outputs.
struct Channels {
  int64_t groups, depth, width;  // Per group: input and output channels.
  int64_t vectors, panels;       // Per group.
  int64_t input_stride;
  bool depthwise;
};

template <class T>
struct Convolution {
  PairLists pairs;
  Channels channels;
  const T* features;
  const T* weights;  // Packed as [volume, groups, panels, depth, panel width], or as given.
  bool packed;
  const T *bias, *norm, *residual;  // May be null. `norm` is the centres, scales and shifts.
  bool activate;
  T negative_slope;
  T* out;
};

// A range of output ranks, and of panels counted through all groups.
template <class T>
struct ConvolutionBlock {
  int64_t begin, end, first_panel, end_panel;
  int64_t* cursors;  // Per offset: the first pair at or after `begin`. Moved on to `end`.
  T* sums;           // [end - begin, sum_stride]
  int64_t sum_stride;
  const T** sources;  // Each holds end - begin + kMaxTileRows pointers.
  T** targets;
};

template <class T>
struct WeightGradient {
  PairLists pairs;
  Channels channels;
  const T *features, *grad;
};

// Ranges of output ranks, of offsets and of each group's input channels.
template <class T>
struct GradientBlock {
  int64_t end, first_offset, end_offset, first_channel, end_channel;
  int64_t* cursors;
  T* sums;            // [volume, depth, groups, padded width], added to.
  T *inputs, *grads;  // Room for kChunkPairs rows each.
  int64_t input_stride;
};

constexpr int kMaxTileRows = 8;
constexpr int kChunkPairs = 96;

// The functions return false if a pair or an order points outside the tensors.
template <class T>
struct Kernels {
  int lanes, max_vectors;
  bool (*convolve)(const Convolution<T>&, const ConvolutionBlock<T>&);
  bool (*add_weight_gradient)(const WeightGradient<T>&, const GradientBlock<T>&);
};

struct InstructionSet {
  const char* name;
  Kernels<float> f32;
  Kernels<double> f64;
  AllRowKernels rows;
};

extern const InstructionSet kPortable;
#ifdef __x86_64__
extern const InstructionSet kAvx2, kAvx512;
#endif

}  // namespace se::simd
