// The host's vector path for gather_sum, where all channels share a weight.
#pragma once

#include "kernels/cpu/row_kernels.h"
#include "kernels/segments.h"

namespace se {

// The reduction `Sum`, with its leaves gathered by the vector kernel.
template <class Sum, class T>
struct VectorSum : Sum {
  static constexpr int kHostLeafBits = 9;  // The kernel cuts them into runs itself.

  simd::RowSums<T> job;
  void (*sum_rows)(const simd::RowSums<T>&, int64_t, int64_t);

  void gather(const Run<kHostRun>& run, const Part& part,
              Pack<Accumulator<T>, kHostRun>& leaf) const {
    const int64_t starts[] = {part.begin, part.end};
    simd::RowSums<T> one = job;
    one.features += run.first, one.width = run.width();
    one.starts = starts, one.long_size = INT64_MAX;
    one.mean = false, one.unrounded = leaf.values;
    sum_rows(one, 0, 1);
  }
};

template <class T, class Sum>
void sum_on_host(Executor& ex, const LaneGrid<kHostRun>& grid, const Sum& sum) {
  const Segments& segments = sum.pairs.segments;
  const SegmentTree tree(ex, segments, VectorSum<Sum, T>::kHostLeafBits);
  const simd::RowSums<T> job{
      sum.pairs.features, sum.weights,   sum.pairs.sources, segments.members, segments.starts,
      sum.pairs.rows,     grid.channels, grid.channels,     segments.entries, segments.length,
      tree.long_size(),   sum.mean,      sum.out,           nullptr};
  const auto sum_rows = row_kernels<T>().sum_rows;
  const int64_t usual_size = lesser(segments.length, tree.long_size()) + 1;
  const int64_t outputs = ceil_div(128, usual_size);
  ex.for_each(
      ceil_div(segments.count, outputs),
      [&](int64_t i) { sum_rows(job, i * outputs, lesser(segments.count, (i + 1) * outputs)); },
      outputs * usual_size * (grid.channels / 8 + 1));
  reduce_tree(ex, tree, grid, VectorSum<Sum, T>{sum, job, sum_rows}, false);
}

}  // namespace se
