// Neighbours and components in batches of clouds of different sizes, for sparseengine.functional.
//
// `points`, `starts` and `members` are as `with_clouds` in clouds.h takes them, and the points are
// finite. `beyond` is the least squared distance at which two points are not neighbours.
#pragma once

#include <tuple>

#include "runtime/executor.h"

namespace se::detection {

// The `most` nearest rows to each query, in the cloud that `query_items` gives it. Without
// `queries`, each point is one. Returns the row and the query of each pair, by query and then
// nearest first, and where each query's pairs start.
std::tuple<Buffer<int32_t>, Buffer<int32_t>, Buffer<int64_t>> list_neighbours(
    Executor& ex, const Tensor& points, const Tensor& starts, const Tensor& members,
    const Tensor& queries, const Tensor& query_items, double beyond, int64_t most);

// Distinct rows; those of cloud b are at sample_starts[b] to sample_starts[b + 1].
Buffer<int32_t> sample_furthest(Executor& ex, const Tensor& points, const Tensor& starts,
                                const Tensor& members, const Tensor& sample_starts);

// In both, `out` is int64 [rows]. Components are numbered in the order of their lowest rows, and a
// row that is left out gets -1.

// An edge counts if both ends are rows, of one label. Rows labelled `ignored` are left out.
void components_of_edges(Executor& ex, const Tensor& inputs, const Tensor& outputs,
                         const Tensor& labels, int64_t ignored, const Tensor& out);

// Rows that are in no cloud are left out.
void components_of_points(Executor& ex, const Tensor& points, const Tensor& starts,
                          const Tensor& members, double beyond, const Tensor& out);

}  // namespace se::detection
