// What the convolution and its weight gradient share: checked pair lists and the channel layout.
#pragma once

#include "kernels/cpu/instruction_set.h"
#include "runtime/executor.h"

namespace se {

constexpr const char* kBadMap = "the kernel map does not fit these tensors";

inline simd::PairLists pair_lists(const Tensor& inputs, const Tensor& outputs, const Tensor& starts,
                                  const Tensor& input_order, const Tensor& output_order,
                                  int64_t volume, int64_t input_rows, int64_t output_rows) {
  const int64_t capacity = inputs.size(0);
  const simd::PairLists pairs{inputs.data<int32_t>("inputs", {capacity}),
                              outputs.data<int32_t>("outputs", {capacity}),
                              starts.data<int64_t>("starts", {volume + 1}),
                              input_order.data_or_null<int32_t>("input_order", {input_rows}),
                              output_order.data_or_null<int32_t>("output_order", {output_rows}),
                              volume,
                              input_rows,
                              output_rows};
  require(pairs.starts[0] == 0 && pairs.starts[volume] <= capacity &&
              std::is_sorted(pairs.starts, pairs.starts + volume + 1),
          kBadMap);
  return pairs;
}

// Points each offset in [first, end) at its first pair whose output rank is at least `rank`.
inline void seek(const simd::PairLists& pairs, int64_t first, int64_t end, int64_t rank,
                 int64_t* cursors) {
  for (int64_t offset = first; offset < end; ++offset) {
    // An offset has at most one pair per rank, which narrows the search.
    const int64_t begin = pairs.starts[offset],
                  stop = lesser(pairs.starts[offset + 1], begin + rank);
    cursors[offset] =
        partition_point(begin, stop, [&](int64_t i) { return pairs.outputs[i] < rank; });
  }
}

inline simd::Storage storage_of(DType dtype) {
  if (dtype == DType::kFloat16) return simd::Storage::kFloat16;
  if (dtype == DType::kBFloat16) return simd::Storage::kBFloat16;
  require(dtype == DType::kFloat32 || dtype == DType::kFloat64,
          "expected floating-point features, got ", kDTypeNames[int(dtype)]);
  return simd::Storage::kReal;
}

inline DType real_of(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

inline bool is_depthwise(int64_t groups, int64_t depth, int64_t width) {
  return groups > 1 && depth == 1 && width == 1;
}

inline const simd::Gemm& gemm_for(DType dtype, int64_t depth) {
  const simd::InstructionSet& set = instruction_set();
  if (dtype == DType::kBFloat16 && set.bfloat16 && depth % 2 == 0) return *set.bfloat16;
  return dtype == DType::kFloat64 ? *set.f64 : *set.f32;
}

inline simd::Channels channel_layout(const simd::Gemm& gemm, int64_t groups, int64_t depth,
                                     int64_t width) {
  if (gemm.word_channels == 1 && is_depthwise(groups, depth, width)) {
    return {1, 1, groups, 1, ceil_div(groups, gemm.lanes), 1, 1, true};
  }
  const int64_t words = ceil_div(depth, gemm.word_channels), vectors = ceil_div(width, gemm.lanes);
  const int64_t step = gemm.tile_vectors == 2 ? 2 : 1;  // A tile of one vector is slow.
  return {groups, depth, width, words, vectors, ceil_div(vectors, gemm.panel_vectors), step, false};
}

// The share of values that are not zero, in some rows from all over the tensor.
template <class Bits>
double sampled_density(const Bits* values, int64_t rows, int64_t channels) {
  const int64_t samples = lesser<int64_t>(rows, 48);
  int64_t nonzero = 0;
  for (int64_t sample = 0; sample < samples; ++sample) {
    const Bits* row = values + (2 * sample + 1) * rows / (2 * samples) * channels;
    for (int64_t c = 0; c < channels; ++c) nonzero += Bits(row[c] << 1) != 0;
  }
  return double(nonzero) / greater<int64_t>(1, samples * channels);
}

// The choice affects speed alone; see simd/tile.h.
inline bool skipping_pays(const simd::Gemm& gemm, const simd::Channels& channels,
                          const Tensor& features) {
  if (!gemm.skips_zeros || channels.depth < 16) return false;
  // A step of the skipping loop also loads its value, and cannot be shorter than a sum's latency.
  const double vectors = double(channels.vectors) / channels.panels;
  const double cost = greater(vectors + 2, 6.5) / vectors;
  const int64_t rows = features.size(0), width = features.size(1);
  const double density =
      features.dtype == DType::kFloat32
          ? sampled_density(static_cast<const uint32_t*>(features.pointer), rows, width)
          : sampled_density(static_cast<const uint16_t*>(features.pointer), rows, width);
  return density * cost < 1;
}

// A row length in elements that is an odd number of cache lines, so rows spread over all cache
// sets.
template <class T>
int64_t odd_stride(int64_t elements) {
  constexpr int64_t kLine = 64 / sizeof(T);
  return (ceil_div(elements, kLine) | 1) * kLine;
}

// Small layers stay on one thread: waking another costs more than it saves.
inline int useful_threads(const Executor& ex, const simd::PairLists& pairs,
                          const simd::Channels& channels) {
  const double steps = double(pairs.starts[pairs.volume] + pairs.output_rows) * channels.groups *
                       channels.vectors * (channels.words + 4);
  return steps < 40000 ? 1 : ex.threads();
}

// One array per worker, each starting on a cache line of its own.
template <class T>
class PerWorker {
 public:
  PerWorker(Executor& ex, int workers, int64_t count)
      : stride_(odd_stride<T>(count)), storage_(ex.scratch<T>(workers * stride_)) {}

  T* operator[](int worker) const { return storage_.data + worker * stride_; }

 private:
  int64_t stride_;
  Buffer<T> storage_;
};

}  // namespace se
