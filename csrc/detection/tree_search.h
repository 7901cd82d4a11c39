// The search of one tree for the best points around one centre.
#pragma once

#include "detection/point_tree.h"
#include "detection/shortlist.h"

namespace se::detection {

// The squared distances that count: 0, and from `inner` up to but not including `outer`.
template <class T>
struct Shell {
  bool bounded;
  T inner, outer;

  SE_HD bool reaches(T distance) const { return !bounded || distance < outer || distance == 0; }
  SE_HD bool holds(T distance) const {
    return reaches(distance) && (distance >= inner || distance == 0);
  }

  // Whether all of a node, whose nearest corner is at `distance`, lies in the hollow.
  template <int D>
  SE_HD bool surrounds(const Node<T, D>& node, const T* centre, T distance) const {
    return distance < inner && distance > 0 && node.squared_distance_to_far_corner(centre) < inner;
  }
};

// Offers `list`, a Shortlist, every point of the shell that it may admit.
template <class T, int D, class List>
SE_HD void search(const PointTree<T, D>& tree, const T* centre, Shell<T> shell, List& list) {
  struct Visit {
    int32_t node;
    T distance;
  };
  Visit stack[kMaxDepth];
  int depth = 0;
  stack[depth++] = {1, tree.nodes[1].squared_distance_to(centre)};
  for (int64_t visits = 0; depth; ++visits) {
    poll_interrupt_every<128>(visits);
    const Visit visit = stack[--depth];
    const int32_t n = visit.node;
    count_steps(1);
    if (!shell.reaches(visit.distance) || !list.admits({visit.distance, tree.nodes[n].first}) ||
        shell.surrounds(tree.nodes[n], centre, visit.distance)) {
      continue;
    }
    if (n >= tree.leaves) {
      count_steps(tree.leaf_end(n) - tree.leaf_begin(n));
      for (int64_t i = tree.leaf_begin(n), end = tree.leaf_end(n); i < end; ++i) {
        const IndexedPoint<T, D>& point = tree.points[i];
        const T distance = squared_distance<D>(point.position, centre);
        if (shell.holds(distance) && list.admits({distance, point.index})) {
          list.insert({distance, point.index});
        }
      }
      continue;
    }
    const Visit left{2 * n, tree.nodes[2 * n].squared_distance_to(centre)};
    const Visit right{2 * n + 1, tree.nodes[2 * n + 1].squared_distance_to(centre)};
    const bool left_first = List::kRanked && left.distance != right.distance
                                ? left.distance < right.distance
                                : tree.nodes[2 * n].first < tree.nodes[2 * n + 1].first;
    stack[depth++] = left_first ? right : left;
    stack[depth++] = left_first ? left : right;
  }
}

}  // namespace se::detection
