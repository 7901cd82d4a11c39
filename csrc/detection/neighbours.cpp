// Nearest neighbours and ball queries. Both keep the k points of lowest rank, where a tie goes to
// the lower index, so their results equal those of a full scan.
#include "detection/kernels.h"
#include "detection/point_tree.h"

namespace se::detection {
namespace {

// The best points so far, in order. Without `ranks`, all ranks are equal.
template <class T>
struct Shortlist {
  int64_t size;
  int32_t* indices;
  T* ranks;
  int64_t filled = 0;

  SE_HD bool precedes(T rank, int32_t index, int64_t place) const {
    return ranks && rank != ranks[place] ? rank < ranks[place] : index < indices[place];
  }

  SE_HD bool admits(T rank, int32_t index) const {
    return filled < size ? index != kNoRow : precedes(rank, index, size - 1);
  }

  SE_HD void insert(T rank, int32_t index) {
    int64_t place = filled < size ? filled++ : size - 1;
    for (; place > 0 && precedes(rank, index, place - 1); --place) {
      indices[place] = indices[place - 1];
      if (ranks) ranks[place] = ranks[place - 1];
    }
    indices[place] = index;
    if (ranks) ranks[place] = rank;
  }
};

// The squared distances that count: 0, and from `inner` up to but not including `outer`.
template <class T>
struct Shell {
  bool bounded;
  T inner, outer;

  SE_HD bool reaches(T distance) const { return !bounded || distance < outer || distance == 0; }
  SE_HD bool holds(T distance) const {
    return reaches(distance) && (distance >= inner || distance == 0);
  }
};

template <class T>
SE_HD void search(const PointTree<T>& tree, const T* centre, Shell<T> shell, Shortlist<T>& list) {
  struct Visit {
    int32_t node;
    T distance;
  };
  Visit stack[32];  // One waiting sibling for each level of a tree over 2^31 points.
  int depth = 0;
  stack[depth++] = {1, tree.nodes[1].squared_distance_to(centre)};
  for (int64_t visits = 0; depth; ++visits) {
    poll_interrupt_every<128>(visits);
    const Visit visit = stack[--depth];
    const int32_t n = visit.node;
    if (!shell.reaches(visit.distance) || !list.admits(visit.distance, tree.nodes[n].first))
      continue;
    if (n >= tree.leaves) {
      for (int64_t i = tree.leaf_begin(n), end = tree.leaf_end(n); i < end; ++i) {
        const IndexedPoint<T>& point = tree.points[i];
        const T distance = squared_distance(point.xyz, centre);
        if (shell.holds(distance) && list.admits(distance, point.index)) {
          list.insert(distance, point.index);
        }
      }
      continue;
    }
    const Visit left{2 * n, tree.nodes[2 * n].squared_distance_to(centre)};
    const Visit right{2 * n + 1, tree.nodes[2 * n + 1].squared_distance_to(centre)};
    const bool left_first = list.ranks && left.distance != right.distance
                                ? left.distance < right.distance
                                : tree.nodes[2 * n].first < tree.nodes[2 * n + 1].first;
    stack[depth++] = left_first ? right : left;
    stack[depth++] = left_first ? left : right;
  }
}

// With `distances`, spare places get index 0 and an infinite distance. Without, they repeat the
// first point found, or are -1 if there is none.
template <class T>
void query(Executor& ex, In points, In centres, Shell<T> shell, Out out, Out distances) {
  const int64_t batch = points.size(0), queries = centres.size(1), size = out.size(2);
  require(centres.size(0) == batch, "points and centres differ in batch size");
  const T* xyz = finite_points<T>(ex, points, "point");
  const T* centre = finite_points<T>(ex, centres, "centre");
  int32_t* indices = out.data<int32_t>("out", {batch, queries, size});
  T* ranks = distances.data_or_null<T>("distances", {batch, queries, size});
  if (batch * queries * size == 0) return;
  const Forest<T> forest = plant(ex, xyz, batch, points.size(1));
  const PointTree<T> trees = forest.trees;
  const auto answer = SE_LAMBDA(int64_t q) {
    Shortlist<T> list{size, indices + q * size, ranks ? ranks + q * size : nullptr};
    search(trees.of_cloud(q / queries), centre + 3 * q, shell, list);
    const int32_t spare = ranks ? 0 : list.filled ? list.indices[0] : -1;
    for (int64_t place = list.filled; place < size; ++place) {
      list.indices[place] = spare;
      if (ranks) list.ranks[place] = T(HUGE_VAL);
    }
  };
  ex.for_each(batch * queries, answer, 512);
}

}  // namespace

void nearest_points(Executor& ex, In points, In centres, Out indices, Out squared_distances) {
  dispatch_real(points.dtype, [&](auto real) {
    query<decltype(real)>(ex, points, centres, {false, 0, 0}, indices, squared_distances);
  });
}

void ball_query(Executor& ex, In points, In centres, double min_radius, double max_radius,
                Out out) {
  dispatch_real(points.dtype, [&](auto real) {
    using T = decltype(real);
    const T inner = T(min_radius), outer = T(max_radius);
    query<T>(ex, points, centres, {true, inner * inner, outer * outer}, out, Tensor{});
  });
}

}  // namespace se::detection
