// A k-d tree over each cloud of a batch; node n has children 2n and 2n + 1, and node 1 is the root.
// A node is split by the rank of its points along its widest axis, so outliers and duplicates
// cannot unbalance it.
#pragma once

#include "detection/clouds.h"

namespace se::detection {

// Every distance goes through here, so that the bound from a box never exceeds that to its points.
template <int D, class Gap>
SE_HD auto squared_length(const Gap& gap_on) {
  auto gap = gap_on(0), sum = gap * gap;
  for (int axis = 1; axis < D; ++axis) {
    gap = gap_on(axis);
    sum += gap * gap;
  }
  return sum;
}

template <int D, class T>
SE_HD T squared_distance(const T* a, const T* b) {
  return squared_length<D>([&](int axis) { return a[axis] - b[axis]; });
}

template <class T, int D>
struct Node {
  T low[D], high[D];
  int32_t first;  // The lowest index of a point below, which settles ties; kNoRow if there is none.

  SE_HD static Node empty() {
    Node node;
    for (int a = 0; a < D; ++a) node.low[a] = T(HUGE_VAL), node.high[a] = -T(HUGE_VAL);
    node.first = kNoRow;
    return node;
  }

  SE_HD void add(const T* other_low, const T* other_high, int32_t index) {
    for (int axis = 0; axis < D; ++axis) {
      low[axis] = lesser(low[axis], other_low[axis]);
      high[axis] = greater(high[axis], other_high[axis]);
    }
    first = lesser(first, index);
  }

  SE_HD void add(const Node& other) { add(other.low, other.high, other.first); }

  // Neither of these squares max(gap, 0), of which compilers make a branch.
  SE_HD T squared_distance_to(const T* p) const {
    return squared_length<D>([&](int a) { return lesser(greater(p[a], low[a]), high[a]) - p[a]; });
  }

  SE_HD T squared_distance_to(const Node& other) const {
    return squared_length<D>([&](int a) {
      const T later_start = greater(low[a], other.low[a]);
      return later_start - lesser(later_start, lesser(high[a], other.high[a]));
    });
  }

  SE_HD T squared_distance_to_far_corner(const T* p) const {
    return squared_length<D>([&](int a) { return greater(high[a] - p[a], p[a] - low[a]); });
  }

  SE_HD int widest_axis() const {
    int axis = 0;
    T widest = high[0] - low[0];
    for (int a = 1; a < D; ++a) {
      axis = high[a] - low[a] > widest ? a : axis;
      widest = greater(widest, high[a] - low[a]);
    }
    return axis;
  }
};

template <class T, int D>
struct IndexedPoint {
  T position[D];
  int32_t index;
};

constexpr int kMaxDepth = 32;  // One waiting sibling for each level of a tree over 2^31 points.

template <class T, int D>
struct PointTree {
  int64_t count, leaves, leaf_size;  // `leaves` is a power of two, or 0 for a cloud with no tree.
  IndexedPoint<T, D>* points;
  Node<T, D>* nodes;

  SE_HD int64_t leaf_begin(int64_t node) const { return (node - leaves) * leaf_size; }
  SE_HD int64_t leaf_end(int64_t node) const { return lesser(leaf_begin(node + 1), count); }

  SE_HD int64_t points_below(int64_t node) const {
    int64_t last = node;
    while (node < leaves) node = 2 * node, last = 2 * last + 1;
    return greater<int64_t>(leaf_end(last) - leaf_begin(node), 0);
  }

  // The number of a leaf near `p`, from 0.
  SE_HD int64_t leaf_near(const T* p) const {
    int64_t n = 1;
    while (n < leaves) {
      const int axis = nodes[n].widest_axis();
      n = 2 * n + (p[axis] >= nodes[2 * n + 1].low[axis]);
    }
    return n - leaves;
  }
};

// The trees of all clouds, one after another.
template <class T, int D>
struct PointTrees {
  Parts clouds, leaves;
  int64_t leaf_size;
  IndexedPoint<T, D>* points;
  Node<T, D>* nodes;

  SE_HD PointTree<T, D> of_cloud(int64_t b) const {
    return {clouds.size(b), leaves.size(b), leaf_size, points + clouds.start(b),
            nodes + 2 * leaves.start(b)};
  }
};

// The nodes that lie `height` levels above the leaves, in all trees. With the leaves of all trees
// numbered through, each such node covers one multiple of 2^height, which gives it its *slot*.
struct Level {
  struct Slot {
    int64_t cloud, node;  // The node is 0 if the slot falls on a tree that is not so high.
  };

  Parts leaves;
  int height;

  SE_HD int64_t slots() const { return ceil_div(leaves.total, int64_t{1} << height); }

  SE_HD Slot operator[](int64_t slot) const {
    const int64_t leaf = slot << height, b = leaves.holder(leaf);
    const int64_t width = leaves.size(b) >> height;
    return {b, width + ((leaf - leaves.start(b)) >> height)};
  }

  // Of the node above a cloud's leaf, which counts from 0.
  SE_HD int64_t slot_above(int64_t cloud, int64_t leaf) const {
    return ceil_div(leaves.start(cloud), int64_t{1} << height) + (leaf >> height);
  }
};

template <class T, int D>
struct Forest {
  Buffer<int64_t> leaf_starts;
  Buffer<IndexedPoint<T, D>> points;
  Buffer<Node<T, D>> nodes;
  PointTrees<T, D> trees;
};

template <int D, class T>
SE_HD bool is_finite_point(const T* p) {
  bool finite = true;
  for (int axis = 0; axis < D; ++axis) finite &= is_finite(p[axis]);
  return finite;
}

// `bad` is a row of a [B, `count`, 3] tensor, or kNoRow.
inline void refuse_point(int32_t bad, int64_t count, const char* name) {
  if (bad != kNoRow) fail(name, " ", bad % count, " of batch item ", bad / count, " is not finite");
}

// The data of a [B, N, 3] tensor, which must be finite.
template <class T>
const T* finite_points(Executor& ex, const Tensor& tensor, const char* name) {
  const T* xyz = tensor.data<T>(name, {kAny, kAny, 3});
  const int64_t count = tensor.size(1), total = checked_rows(tensor.size(0) * count, "points");
  const auto is_bad = SE_LAMBDA(int64_t i) { return !is_finite_point<3>(xyz + 3 * i); };
  refuse_point(find_first(ex, total, is_bad), count, name);
  return xyz;
}

constexpr int64_t kLeafSize = 16;

// For a search with one work item for each query. A GPU scans a small cloud for every query sooner
// than it launches the kernels of one sort.
inline int64_t leaf_size_for_queries(const Executor& ex, const Parts& clouds) {
  constexpr int64_t kWideScanSize = 2048;
  return ex.wide() && clouds.longest <= kWideScanSize ? kWideScanSize : kLeafSize;
}

// For float on kFewAxes, and for double on kFewAxes or kManyAxes. Among clouds of different sizes,
// an empty one gets no tree.
template <class T, int D>
Forest<T, D> plant(Executor& ex, const Clouds<T, D>& clouds, int64_t leaf_size = kLeafSize);

}  // namespace se::detection
