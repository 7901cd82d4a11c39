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

template <class T>
simd::Channels channel_layout(const simd::Kernels<T>& kernels, int64_t groups, int64_t depth,
                              int64_t width) {
  if (groups > 1 && depth == 1 && width == 1) {
    return {1, 1, groups, ceil_div(groups, kernels.lanes), 1, groups, true};
  }
  const int64_t vectors = ceil_div(width, kernels.lanes);
  return {groups,         depth, width, vectors, ceil_div(vectors, kernels.max_vectors),
          groups * depth, false};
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
                       channels.vectors * (channels.depth + 4);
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
