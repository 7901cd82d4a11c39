// The host's vector paths for gather_max, and for gather_sum where all channels share a weight.
#pragma once

#include "kernels/cpu/row_kernels.h"
#include "kernels/segments.h"

namespace se {

// A reduction of kernels/reduce.cpp, with its leaves gathered by a vector kernel.
template <class Op, class Job>
struct Vectorized : Op {
  static constexpr int kHostLeafBits = 9;  // The sum's kernel cuts them into runs itself.

  Job job;
  void (*kernel)(const Job&, int64_t, int64_t);

  void gather(const Run<kHostRun>& run, const Part& part,
              typename Op::template Leaf<kHostRun>& leaf) const {
    const int64_t starts[] = {part.begin, part.end};
    Job one = job;
    one.features += run.first, one.width = run.width();
    one.starts = starts, one.long_size = INT64_MAX;
    if constexpr (Job::kHasWinners) {
      one.unrounded = leaf.best, one.winners = leaf.winner;
    } else {
      one.unrounded = leaf.values, one.mean = false;
    }
    kernel(one, 0, 1);
  }
};

// `job` needs only the fields that are its own.
template <class Op, class Job>
void reduce_on_host(Executor& ex, const LaneGrid<kHostRun>& grid, const Op& op, Job job,
                    void (*kernel)(const Job&, int64_t, int64_t)) {
  const Segments& segments = op.pairs.segments;
  const SegmentTree tree(ex, segments, Vectorized<Op, Job>::kHostLeafBits);
  job.features = op.pairs.features, job.sources = op.pairs.sources, job.rows = op.pairs.rows;
  job.members = segments.members, job.starts = segments.starts;
  job.pairs = segments.entries, job.length = segments.length, job.long_size = tree.long_size();
  job.channels = job.width = grid.channels, job.out = op.out;
  const int64_t usual_size = lesser(segments.length, tree.long_size()) + 1;
  const int64_t outputs = ceil_div(512, usual_size);
  ex.for_each(
      ceil_div(segments.count, outputs),
      [&](int64_t i) { kernel(job, i * outputs, lesser(segments.count, (i + 1) * outputs)); },
      outputs * usual_size * (grid.channels / 8 + 1));
  reduce_tree(ex, tree, grid, Vectorized<Op, Job>{op, job, kernel}, false);
}

}  // namespace se
