// Finds the points in small balls whose centres lie close together. A search of the tree spends its
// time on mispredicted branches, so this lists the leaves near all the centres once, scans those
// without branches, and sorts what it finds by buckets. It gives up wherever points are crowded.
#pragma once

#include <algorithm>

#include "detection/point_tree.h"

namespace se::detection {

// A *reach* is the least squared distance that lies outside a ball.
template <int D>
class BallScan {
 public:
  static constexpr int kCrowded = -1;
  static constexpr int kMaxPoints = 1024;

  // All centres lie in `zone`, until the next call.
  void move_to(const PointTree<double, D>& tree, const Node<double, D>& zone) {
    tree_ = tree, zone_ = zone, zone_reach_ = 0, leaf_count_ = 0;
  }

  // The number of points in the ball, or kCrowded; never more than `most`. Later balls
  // are expected to stay within `likely_reach`.
  int collect(const double* centre, double reach, double likely_reach, int64_t most) {
    if (leaf_count_ != kCrowded && reach > zone_reach_) list_leaves(greater(reach, likely_reach));
    if (leaf_count_ == kCrowded) return kCrowded;
    double from[D];
    std::copy_n(centre, D, from);
    int found = 0;
    count_steps(leaf_count_);
    for (int first = 0; first < leaf_count_; first += 64) {
      uint64_t touched = 0;
      for (int i = lesser(leaf_count_, first + 64) - 1; i >= first; --i) {
        touched = 2 * touched + (tree_.nodes[leaves_[i]].squared_distance_to(from) < reach);
      }
      while (touched) {
        // The verdicts on four leaves fill a word.
        Found seen[64];
        uint64_t inside = 0;
        int count = 0;
        for (; touched && count + kLeafSize <= 64; touched &= touched - 1) {
          const int32_t leaf = leaves_[first + __builtin_ctzll(touched)];
          const auto* end = tree_.points + tree_.leaf_end(leaf);
          for (const auto* point = tree_.points + tree_.leaf_begin(leaf); point < end; ++point) {
            const double distance = squared_distance<D>(point->position, from);
            seen[count++] = {distance, point->index};
            inside = 2 * inside + (distance < reach);
          }
        }
        count_steps(count);
        for (; inside; inside &= inside - 1) {
          found_[found++] = seen[count - 1 - __builtin_ctzll(inside)];
        }
        if (found > lesser<int64_t>(most, kMaxPoints)) return kCrowded;
      }
    }
    reach_ = reach;
    return found_count_ = found;
  }

  // Writes the `size` nearest of the collected points in order, and returns the squared distance of
  // the last, or kCrowded.
  double rank(int size, int32_t* indices) const {
    // On a surface, squared distances are spread evenly.
    const int buckets = lesser(2 * found_count_, kMaxPoints);
    const double scale = (buckets - 1) / reach_;
    if (scale == HUGE_VAL) return kCrowded;
    int32_t places[kMaxPoints], bucket_of[kMaxPoints], fullest = 0;
    std::fill_n(places, buckets, 0);
    for (int i = 0; i < found_count_; ++i) {
      bucket_of[i] = int32_t(found_[i].distance * scale);
      fullest = greater(fullest, ++places[bucket_of[i]]);
    }
    if (fullest > kMaxBucket) return kCrowded;
    for (int b = 0, total = 0; b < buckets; ++b) places[b] = total += places[b];
    Found sorted[kMaxPoints];
    for (int i = found_count_ - 1; i >= 0; --i) sorted[--places[bucket_of[i]]] = found_[i];
    for (int i = 1, end = lesser(size + fullest - 1, found_count_); i < end; ++i) {
      const Found point = sorted[i];
      int place = i;
      for (; place > 0 && point.precedes(sorted[place - 1]); --place) {
        sorted[place] = sorted[place - 1];
      }
      sorted[place] = point;
    }
    for (int i = 0; i < size; ++i) indices[i] = sorted[i].index;
    return sorted[size - 1].distance;
  }

 private:
  static constexpr int kMaxLeaves = 192, kMaxBucket = 48;

  struct Found {
    double distance;
    int32_t index;

    bool precedes(const Found& o) const {
      return (distance < o.distance) | ((distance == o.distance) & (index < o.index));
    }
  };

  void list_leaves(double reach) {
    zone_reach_ = reach, leaf_count_ = 0;
    int32_t stack[kMaxDepth] = {1};
    for (int depth = 1; depth;) {
      count_steps(1);
      const int32_t n = stack[--depth];
      if (n < tree_.leaves) {
        for (int32_t child = 2 * n; child <= 2 * n + 1; ++child) {
          stack[depth] = child;
          depth += tree_.nodes[child].squared_distance_to(zone_) < reach;
        }
      } else if (leaf_count_ < kMaxLeaves) {
        leaves_[leaf_count_++] = n;
      } else {
        leaf_count_ = kCrowded;
        return;
      }
    }
  }

  PointTree<double, D> tree_;  // Its leaves hold at most kLeafSize points.
  Node<double, D> zone_;
  double zone_reach_, reach_;
  int leaf_count_, found_count_;
  int32_t leaves_[kMaxLeaves];
  Found found_[kMaxPoints + 64];
};

}  // namespace se::detection
