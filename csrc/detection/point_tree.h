// A tree of bounding boxes over each cloud of a batch. Points are sorted along a Hilbert curve and
// cut into leaves; node n has children 2n and 2n + 1, and node 1 is the root.
#pragma once

#include "detection/common.h"

namespace se::detection {

// Every distance goes through here, so that the bound from a box never exceeds that to its points.
template <class T>
SE_HD T squared_length(T x, T y, T z) {
  return x * x + y * y + z * z;
}

template <class T>
SE_HD T squared_distance(const T* a, const T* b) {
  return squared_length(a[0] - b[0], a[1] - b[1], a[2] - b[2]);
}

template <class T>
struct Node {
  T low[3], high[3];
  int32_t first;  // The lowest index of a point below, which settles ties; kNoRow if there is none.

  SE_HD static Node empty() {
    const T far = T(HUGE_VAL);
    return {{far, far, far}, {-far, -far, -far}, kNoRow};
  }

  SE_HD void add(const T* other_low, const T* other_high, int32_t index) {
    for (int axis = 0; axis < 3; ++axis) {
      low[axis] = lesser(low[axis], other_low[axis]);
      high[axis] = greater(high[axis], other_high[axis]);
    }
    first = lesser(first, index);
  }

  SE_HD void add(const Node& other) { add(other.low, other.high, other.first); }

  SE_HD T squared_distance_to(const T* p) const {
    T gap[3];
    for (int a = 0; a < 3; ++a) gap[a] = greater(greater(low[a] - p[a], p[a] - high[a]), T(0));
    return squared_length(gap[0], gap[1], gap[2]);
  }
};

template <class T>
struct IndexedPoint {
  T xyz[3];
  int32_t index;
};

template <class T>
struct PointTree {
  static constexpr int64_t kLeafSize = 16;

  int64_t count, leaves;  // For each cloud; `leaves` is a power of two.
  IndexedPoint<T>* points;
  Node<T>* nodes;

  SE_HD PointTree of_cloud(int64_t b) const {
    return {count, leaves, points + b * count, nodes + b * 2 * leaves};
  }

  SE_HD int64_t leaf_begin(int64_t node) const { return (node - leaves) * kLeafSize; }
  SE_HD int64_t leaf_end(int64_t node) const { return lesser(leaf_begin(node + 1), count); }
};

template <class T>
struct Forest {
  Buffer<IndexedPoint<T>> points;
  Buffer<Node<T>> nodes;
  PointTree<T> trees;
};

// The data of a [B, N, 3] tensor, which must be finite.
template <class T>
const T* finite_points(Executor& ex, const Tensor& tensor, const char* name) {
  const T* xyz = tensor.data<T>(name, {kAny, kAny, 3});
  const int64_t count = tensor.size(1), total = checked_rows(tensor.size(0) * count, "points");
  const int32_t bad = find_first(
      ex, total, SE_LAMBDA(int64_t i) {
        return !(is_finite(xyz[3 * i]) && is_finite(xyz[3 * i + 1]) && is_finite(xyz[3 * i + 2]));
      });
  if (bad != kNoRow) fail(name, " ", bad % count, " of batch item ", bad / count, " is not finite");
  return xyz;
}

// The place of a cell along a Hilbert curve (Skilling, 2004). Unlike a Z-order curve it never
// jumps, so any run of points has a tight box.
SE_HD uint64_t hilbert_key(uint32_t* cell, int bits) {
  uint64_t key = 0, parity = 0;
  for (int bit = bits - 1; bit >= 0; --bit) {
    const uint32_t below = (1u << bit) - 1;
    for (int axis = 0; axis < 3; ++axis) {
      const uint32_t is_set = cell[axis] >> bit & 1;
      const uint32_t swapped = (cell[0] ^ cell[axis]) & below & (is_set - 1);
      cell[0] ^= swapped ^ below * is_set;
      cell[axis] ^= swapped;
      key = key << 1 | (parity ^= is_set);
    }
  }
  return key;
}

// The box around each cloud.
template <class T>
Buffer<Node<T>> enclose(Executor& ex, const T* xyz, int64_t batch, int64_t count) {
  const int64_t parts = 1 + int64_t(std::sqrt(double(count))), run = ceil_div(count, parts);
  const Buffer<Node<T>> buffer = ex.scratch<Node<T>>(batch * (parts + 1));
  Node<T>*whole = buffer.data, *partial = whole + batch;
  const auto enclose_run = SE_LAMBDA(int64_t item) {
    const T* cloud = xyz + item / parts * count * 3;
    Node<T> node = Node<T>::empty();
    for (int64_t i = item % parts * run; i < lesser((item % parts + 1) * run, count); ++i) {
      node.add(cloud + 3 * i, cloud + 3 * i, 0);
    }
    partial[item] = node;
  };
  ex.for_each(batch * parts, enclose_run, run);
  ex.for_each(
      batch, SE_LAMBDA(int64_t b) {
        whole[b] = Node<T>::empty();
        for (int64_t part = 0; part < parts; ++part) whole[b].add(partial[b * parts + part]);
      });
  return buffer;
}

template <class T>
Forest<T> plant(Executor& ex, const T* xyz, int64_t batch, int64_t count) {
  const Buffer<Node<T>> extents = enclose(ex, xyz, batch, count);
  const Node<T>* extent = extents.data;
  const int bits = (64 - bits_for(batch)) / 3;
  const Ordering order = identity_ordering(ex, batch * count);
  sort_by(
      ex, order, 64, SE_LAMBDA(int32_t row) {
        const Node<T>& box = extent[row / count];
        T side = 0;
        for (int a = 0; a < 3; ++a) side = greater(side, box.high[a] - box.low[a]);
        const int64_t last = (int64_t{1} << bits) - 1;
        uint32_t cell[3];
        for (int a = 0; a < 3; ++a) {
          const T place = (xyz[3 * int64_t(row) + a] - box.low[a]) / side * T(last);
          cell[a] = uint32_t(floor_within(place, 0, last));
        }
        return uint64_t(row / count) << 3 * bits | hilbert_key(cell, bits);
      });

  int64_t leaves = 1;
  while (leaves * PointTree<T>::kLeafSize < count) leaves *= 2;
  const Buffer<IndexedPoint<T>> points = ex.scratch<IndexedPoint<T>>(batch * count);
  const Buffer<Node<T>> nodes = ex.scratch<Node<T>>(batch * 2 * leaves);
  const PointTree<T> trees{count, leaves, points.data, nodes.data};
  const int32_t* rows = order.rows.data;
  ex.for_each(
      batch * count, SE_LAMBDA(int64_t i) {
        const T* p = xyz + 3 * int64_t(rows[i]);
        trees.points[i] = {{p[0], p[1], p[2]}, int32_t(rows[i] % count)};
      });
  for (int64_t width = leaves; width >= 1; width /= 2) {
    const auto enclose_children = SE_LAMBDA(int64_t item) {
      const PointTree<T> tree = trees.of_cloud(item / width);
      const int64_t n = width + item % width;
      Node<T> node = Node<T>::empty();
      if (n < tree.leaves) {
        node.add(tree.nodes[2 * n]);
        node.add(tree.nodes[2 * n + 1]);
      } else {
        for (int64_t i = tree.leaf_begin(n); i < tree.leaf_end(n); ++i) {
          node.add(tree.points[i].xyz, tree.points[i].xyz, tree.points[i].index);
        }
      }
      tree.nodes[n] = node;
    };
    ex.for_each(batch * width, enclose_children, 16);
  }
  return {points, nodes, trees};
}

}  // namespace se::detection
