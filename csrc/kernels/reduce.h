// Gather-reduce: each output row combines the input rows that a list of pairs gives it.
//
// Pair p reads row sources[p] (row p if `sources` is None; nothing if it is negative). `starts` and
// `members` group the pairs by output row, as kernels/segments.h describes; no group has more
// than `longest`. Each output element has one writer, and a fixed order of summation.
#pragma once

#include <tuple>

#include "runtime/executor.h"

namespace se {

// `starts` and `members` for pairs whose output rows are `targets`; negative targets are left out.
std::tuple<Buffer<int64_t>, Buffer<int32_t>> group_pairs(Executor& ex, const Tensor& targets,
                                                         int64_t rows);

// out[r, c] = sum over the pairs p of r of weights[p, head of c] * features[sources[p], c],
// divided by the number of those pairs if `mean`.
// With `winners`, a term counts only where winners[sources[p], c] == p.
void gather_sum(Executor& ex, const Tensor& features, const Tensor& sources, const Tensor& starts,
                const Tensor& members, int64_t pairs, int64_t longest, const Tensor& weights,
                const Tensor& winners, bool mean, const Tensor& out);

// The largest term and its pair: the first among equals, NaN before all; 0 and -1 without pairs.
// With `smallest`, the least term.
void gather_max(Executor& ex, const Tensor& features, const Tensor& sources, const Tensor& starts,
                const Tensor& members, int64_t pairs, int64_t longest, const Tensor& out,
                const Tensor& winners, bool smallest);

// out[p, h] = the dot product of left[left_rows[p]] and right[right_rows[p]] over head h.
void pair_dot(Executor& ex, const Tensor& left, const Tensor& left_rows, const Tensor& right,
              const Tensor& right_rows, const Tensor& out);

}  // namespace se
