// Connected components of a list of edges, or of the points within a distance of each other.
#include "detection/disjoint_sets.h"
#include "detection/field_kernels.h"
#include "detection/point_tree.h"

namespace se::detection {
namespace {

SE_HD int lowest_bit(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __ffs(bits) - 1;
#else
  return __builtin_ctz(bits);
#endif
}

void number_sets(Executor& ex, DisjointSets sets, int64_t rows, int64_t* out) {
  const Buffer<int32_t> storage = ex.scratch<int32_t>(rows + 1);
  int32_t* numbers = storage.data;
  ex.for_each(rows, SE_LAMBDA(int64_t row) { numbers[row] = sets.is_root(row); });
  ex.exclusive_scan(numbers, rows);
  ex.for_each(
      rows,
      SE_LAMBDA(int64_t row) {
        out[row] = sets.is_left_out(row) ? -1 : numbers[sets.root(int32_t(row))];
      },
      4);
}

// Joins the neighbours in one tree, from the leaves up. A node is *whole* if all its points are
// known to be in one set. One neighbour in it is then as good as all of them, so a dense cluster is
// not compared in pairs. Two that miss each other narrowly along a wide front nearly are.
template <int D>
struct Linker {
  using Point = IndexedPoint<double, D>;

  PointTree<double, D> tree;
  bool* whole;  // By node.
  DisjointSets sets;
  double beyond;

  SE_HD bool is_empty(int64_t n) const { return tree.nodes[n].first == kNoRow; }

  // Joins `point` to its neighbours at the places from `begin` to `end`, all in one leaf.
  SE_HD bool join_to_points(const Point& point, int64_t begin, int64_t end,
                            bool one_will_do) const {
    static_assert(kLeafSize <= 32, "a bit for each point");
    count_steps(end - begin);
    uint32_t near = 0;  // Found without branches, which could not be predicted.
    for (int64_t i = begin; i < end; ++i) {
      near |= uint32_t(squared_distance<D>(tree.points[i].position, point.position) < beyond)
              << (i - begin);
    }
    int32_t own = point.index;
    for (uint32_t rest = near; rest; rest = one_will_do ? 0 : rest & (rest - 1)) {
      own = sets.join(own, tree.points[begin + lowest_bit(rest)].index);
    }
    return near != 0;
  }

  SE_HD void join_within_leaf(int64_t leaf) const {
    const Node<double, D>& box = tree.nodes[leaf];
    const bool all_near = squared_distance<D>(box.low, box.high) < beyond;
    for (int64_t i = tree.leaf_begin(leaf), end = tree.leaf_end(leaf); i < end; ++i) {
      if (all_near) {
        sets.join(tree.points[i].index, box.first);
      } else {
        join_to_points(tree.points[i], tree.leaf_begin(leaf), i, false);
      }
    }
  }

  // Marks a leaf by its points, and any other node by its children.
  SE_HD void mark(int64_t n) const {
    bool joined = true;
    if (n >= tree.leaves) {
      for (int64_t i = tree.leaf_begin(n), end = tree.leaf_end(n); joined && i < end; ++i) {
        joined = sets.are_joined(tree.points[i].index, tree.nodes[n].first);
      }
    } else {
      joined = whole[2 * n] && whole[2 * n + 1] &&
               (is_empty(2 * n + 1) ||
                sets.are_joined(tree.nodes[2 * n].first, tree.nodes[2 * n + 1].first));
    }
    whole[n] = joined;
  }

  // Returns whether the point is now in the set of the whole node `top`.
  SE_HD bool join_to_whole(const Point& point, int32_t top) const {
    count_steps(1);
    if (tree.nodes[top].squared_distance_to(point.position) >= beyond) return false;
    if (sets.are_joined(point.index, tree.nodes[top].first)) return true;
    int32_t stack[kMaxDepth];
    int depth = 0;
    stack[depth++] = top;
    for (int64_t visits = 0; depth; ++visits) {
      poll_interrupt_every<128>(visits);
      count_steps(1);
      const int32_t n = stack[--depth];
      if (n >= tree.leaves) {
        if (join_to_points(point, tree.leaf_begin(n), tree.leaf_end(n), true)) return true;
        continue;
      }
      const double left = tree.nodes[2 * n].squared_distance_to(point.position);
      const double right = tree.nodes[2 * n + 1].squared_distance_to(point.position);
      const int32_t nearer = 2 * n + (right < left);
      if (greater(left, right) < beyond) stack[depth++] = nearer ^ 1;
      if (lesser(left, right) < beyond) stack[depth++] = nearer;
    }
    return false;
  }

  SE_HD void join_leaf_to(int64_t leaf, int32_t top) const {
    const Node<double, D>& box = tree.nodes[leaf];
    const int64_t begin = tree.leaf_begin(leaf), end = tree.leaf_end(leaf);
    int32_t stack[kMaxDepth];
    int depth = 0;
    stack[depth++] = top;
    for (int64_t visits = 0; depth; ++visits) {
      poll_interrupt_every<128>(visits);
      count_steps(1);
      const int32_t n = stack[--depth];
      if (tree.nodes[n].squared_distance_to(box) >= beyond) continue;
      if (whole[n]) {
        for (int64_t i = begin; i < end; ++i) {
          if (join_to_whole(tree.points[i], n) && whole[leaf]) break;
        }
      } else if (n < tree.leaves) {
        stack[depth++] = 2 * n + 1;
        stack[depth++] = 2 * n;
      } else {
        for (int64_t i = begin; i < end; ++i) {
          if (tree.nodes[n].squared_distance_to(tree.points[i].position) >= beyond) continue;
          join_to_points(tree.points[i], tree.leaf_begin(n), tree.leaf_end(n), false);
        }
      }
    }
  }
};

template <int D>
struct Linkers {
  PointTrees<double, D> trees;
  bool* whole;
  DisjointSets sets;
  double beyond;

  SE_HD Linker<D> of_cloud(int64_t b) const {
    return {trees.of_cloud(b), whole + 2 * trees.leaves.start(b), sets, beyond};
  }
};

template <int D>
void join_neighbours(Executor& ex, Clouds<double, D> clouds, double beyond, int32_t* parents) {
  ex.for_each(
      clouds.parts.total, SE_LAMBDA(int64_t i) { parents[clouds.rows[i]] = clouds.rows[i]; });
  const Forest<double, D> forest = plant(ex, clouds);
  const Level leaves{forest.trees.leaves, 0};
  const Buffer<bool> whole = ex.scratch<bool>(2 * leaves.slots());
  const Linkers<D> linkers{forest.trees, whole.data, DisjointSets(parents), beyond};
  const auto join_within_leaf = SE_LAMBDA(int64_t slot) {
    const Level::Slot leaf = leaves[slot];
    linkers.of_cloud(leaf.cloud).join_within_leaf(leaf.node);
  };
  ex.for_each(leaves.slots(), join_within_leaf, 256);
  // Each round joins the two children of the nodes one level higher.
  for (int height = 0; leaves.leaves.longest >> height > 1; ++height) {
    const Level level{leaves.leaves, height};
    const auto mark = SE_LAMBDA(int64_t slot) {
      const Level::Slot at = level[slot];
      if (at.node) linkers.of_cloud(at.cloud).mark(at.node);
    };
    ex.for_each(level.slots(), mark, 32);
    const auto join_to_sibling = SE_LAMBDA(int64_t slot) {
      const Level::Slot leaf = leaves[slot];
      const int32_t above = int32_t(leaf.node >> height);
      if (above <= 1 || above % 2 == 0) return;
      linkers.of_cloud(leaf.cloud).join_leaf_to(leaf.node, above - 1);
    };
    ex.for_each(leaves.slots(), join_to_sibling, 64);
  }
}

}  // namespace

void components_of_edges(Executor& ex, const Tensor& edge_inputs, const Tensor& edge_outputs,
                         const Tensor& row_labels, int64_t ignored, const Tensor& out) {
  const int64_t rows = checked_rows(out.size(0), "rows"), edges = edge_inputs.size(0);
  const int32_t* inputs = edge_inputs.data<int32_t>("inputs", {edges});
  const int32_t* outputs = edge_outputs.data<int32_t>("outputs", {edges});
  const int64_t* labels = row_labels.data_or_null<int64_t>("labels", {rows});
  const Buffer<int32_t> storage = ex.scratch<int32_t>(rows);
  int32_t* parents = storage.data;
  ex.for_each(
      rows, SE_LAMBDA(int64_t row) {
        parents[row] = labels && labels[row] == ignored ? DisjointSets::kLeftOut : int32_t(row);
      });
  const DisjointSets sets(parents);
  const auto join_ends = SE_LAMBDA(int64_t edge) {
    const int32_t a = inputs[edge], b = outputs[edge];
    if (a == b || lesser(a, b) < 0 || greater(a, b) >= rows) return;
    if (!labels || (labels[a] == labels[b] && labels[a] != ignored)) sets.join(a, b);
  };
  ex.for_each(edges, join_ends, 8);
  number_sets(ex, sets, rows, out.data<int64_t>("out", {rows}));
}

void components_of_points(Executor& ex, const Tensor& points, const Tensor& starts,
                          const Tensor& members, double beyond, const Tensor& out) {
  require(beyond > 0, "a search needs a positive reach");
  const int64_t rows = points.size(0);
  int64_t* numbers = out.data<int64_t>("out", {rows});
  const Buffer<int32_t> parents = ex.scratch<int32_t>(rows);
  fill(ex, parents.data, rows, int32_t{DisjointSets::kLeftOut});
  with_clouds(ex, points, starts, members,
              [&](auto clouds) { join_neighbours(ex, clouds, beyond, parents.data); });
  number_sets(ex, DisjointSets(parents.data), rows, numbers);
}

}  // namespace se::detection
