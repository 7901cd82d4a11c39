// What the host hands to the vector kernels of a convolution and its weight gradient.
//
// Those multiply words: one float, one double, two bfloat16 or four 8-bit integers, of consecutive
// input channels. A sum is as large as a word. "Real" is double for doubles, and otherwise float.
#pragma once

#include <cstdint>

namespace se::simd {

using std::int32_t;
using std::int64_t;

// How rows lie in memory.
enum class Storage { kReal, kFloat16, kBFloat16 };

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
  int64_t groups, depth, width;    // Per group: input and output channels.
  int64_t words, vectors, panels;  // Per group: words of input, and vectors of output.
  int64_t panel_step;              // Panels start at multiples of so many vectors.
  bool depthwise;
};

// The first vector of a panel within its group.
static inline int64_t panel_start(const Channels& channels, int64_t panel) {
  if (panel == channels.panels) return channels.vectors;
  const int64_t step = channels.panel_step;
  return panel * ((channels.vectors + step - 1) / step) / channels.panels * step;
}

// Weights [depth, width] with rows `stride` apart, to be packed as words [words, vectors * lanes].
struct WeightPanel {
  const void* from;
  Storage storage;
  int64_t stride, depth, width, vectors;
  void* to;
  int32_t* column_sums;  // For integers: [vectors * lanes], to fill in.
};

// What is done to each sum, in this order. Any pointer but `out` may be null.
struct Epilogue {
  const float* scale;       // For integer sums.
  const void *bias, *norm;  // Real. `norm` is the centres, scales and shifts.
  const void* residual;
  bool activate;
  double negative_slope;
  void* out;
};

struct Convolution {
  PairLists pairs;
  Channels channels;
  Storage storage;  // Of the residual and the output, and of features that are not integers.
  const char* features;
  int64_t row_bytes;
  const void* weights;  // Packed as [volume, groups, panels, words, panel width], or as given.
  bool packed;
  bool skip_zeros;
  bool fetch_weights;          // Whether they are too large to stay in the second-level cache.
  const int32_t* column_sums;  // For integers: [volume, groups, padded width].
  const bool* faint;           // For integers: of each input row. May be null.
  int32_t zero_point;
  Epilogue epilogue;
};

constexpr int kRowsAhead = 32;
// So many words of input are one slice: two would be too brief for a tile.
constexpr int kWholeDepth = 96;

// A range of output ranks, and of panels counted through all groups.
struct ConvolutionBlock {
  int64_t begin, end, first_panel, end_panel;
  int64_t* cursors;  // Per offset: the first pair at or after `begin`. Moved on to `end`.
  void* sums;        // [end - begin, sum_stride]
  int64_t sum_stride;
  const char** sources;  // Each holds end - begin + kRowsAhead pointers.
  char** targets;
  void* slice;  // Room for [kWholeDepth, panel width], to skip zeros with weights as given.
};

struct WeightGradient {
  PairLists pairs;
  Channels channels;
  Storage storage;
  const char *features, *grad;
  int64_t input_bytes, grad_bytes;  // Of a row.
  bool skip_zeros;
};

// A weight gradient gathers input channels in strips of this many, which whole tiles cover.
constexpr int kStripChannels = 48;

// Ranges of output ranks, of offsets and of each group's input channels.
struct GradientBlock {
  int64_t end, first_offset, end_offset, first_channel, end_channel;
  int64_t* cursors;
  void* sums;    // Real [volume, depth, groups, padded width], added to.
  void* inputs;  // Room for words [strips, slice, kStripChannels],
  void* grads;   // for [slice, panel width],
  void* masks;   // and for 64 bits for each channel of the strips.
};

// out[row, group, c] = clamp(round(features[row, group, c] * factors[group, c]) + zero_point)
struct Quantization {
  const void* features;
  Storage storage;
  int64_t groups, depth, words;
  const float* factors;
  int32_t zero_point;
  std::uint8_t* out;  // [rows, groups, 4 * words]
  bool* faint;        // [rows], if not null: see is_faint in operands.h. `words` is then even.
};

// The kernels for one kind of word.
struct Gemm {
  int lanes, word_bytes, word_channels;
  int tile_vectors, panel_vectors, slice;  // tile.h explains these.
  bool skips_zeros, has_faint_form;
  // False if a weight is not finite, or for integers if a pair of them is too large.
  bool (*pack)(const WeightPanel&);
  // False if a pair or an order points outside the tensors. Integers have no gradient.
  bool (*convolve)(const Convolution&, const ConvolutionBlock&);
  bool (*add_weight_gradient)(const WeightGradient&, const GradientBlock&);
};

}  // namespace se::simd
