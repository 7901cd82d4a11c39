// Reduces the segments of a list, whose lengths may be very uneven and known only to the device.
//
// A short segment is one work item's. A long one is cut into leaves, whose results are joined in a
// tree. At a level whose nodes span 2^bits entries, a segment of n entries has n >> bits nodes of
// near-equal size. It also covers at least that many multiples of 2^bits in the list, so each node
// takes one of those as its slot. A launch over all slots thus reaches every node, with no count,
// scan or wait. The tree depends on the segment's length alone, which keeps results repeatable.
//
// A reduction `op` has:
//
//   Node                             one channel's result for one or more leaves
//   Leaf<Width>                      a run's results for one leaf; leaf[c] converts to a Node
//   kHostLeafBits                    the host's leaves span at least 2^this entries
//   gather(run, part, leaf)          fills `leaf` from the entries of `part`
//   join(earlier, later)             of two Nodes
//   finish(run, segment, results)    writes the output from a whole segment's Leaf, or its Nodes
#pragma once

#include "kernels/lanes.h"

namespace se {

struct Segments {
  const int64_t* starts;   // [count + 1]; null if all segments have the same length.
  const int32_t* members;  // The list; null for 0, 1, 2, ...
  int64_t count, entries, length;
  int64_t longest;  // No segment is longer. A tight bound saves launches.

  Segments(const Tensor& starts, const Tensor& members, int64_t count, int64_t entries,
           int64_t longest = kMaxRows)
      : starts(starts.data_or_null<int64_t>("starts", {count + 1})),
        members(members.data_or_null<int32_t>("members", {entries})),
        count(count),
        entries(entries),
        length(count ? entries / count : 0),
        longest(starts && count ? lesser(longest, entries) : length) {}

  SE_HD int64_t start(int64_t segment) const {
    return starts ? greater<int64_t>(0, lesser(starts[segment], entries)) : segment * length;
  }
  SE_HD int64_t size(int64_t segment) const { return start(segment + 1) - start(segment); }
  SE_HD int64_t member(int64_t place) const { return members ? members[place] : place; }

  // The segment that holds a place of the list, or `count` if none does.
  SE_HD int64_t holder(int64_t place) const {
    return partition_point(0, count, [&](int64_t segment) {
      count_steps(1);
      return start(segment + 1) <= place;
    });
  }
};

// The entries, or the nodes, from `begin` to `end`; all belong to one segment.
struct Part {
  int64_t segment, begin, end;
};

// Level 0 holds the leaves. A segment has nodes at a level only if it has two or more there.
struct SegmentTree {
  static constexpr int kLeafBits = 6, kFanBits = 6;

  Segments segments;
  int leaf_bits, levels = 0;

  SegmentTree(Executor& ex, const Segments& segments, int host_leaf_bits)
      : segments(segments), leaf_bits(ex.wide() ? kLeafBits : host_leaf_bits) {
    int64_t longest = segments.longest;
    const int64_t* starts = segments.starts;
    if (!ex.wide() && starts && longest >> leaf_bits >= 2) {  // The host can look without waiting.
      uint64_t sizes = 0;  // Only the highest bit of the largest matters.
      for (int64_t i = 0; i < segments.count; ++i) sizes |= uint64_t(starts[i + 1]) - starts[i];
      longest = lesser<uint64_t>(longest, sizes);
    }
    while (longest >> bits(levels) >= 2) ++levels;
  }

  SE_HD int bits(int level) const { return leaf_bits + level * kFanBits; }
  // Segments of this many entries or more have leaves.
  SE_HD int64_t long_size() const { return levels ? int64_t{2} << leaf_bits : INT64_MAX; }

  // The first slot at or after a place of the list.
  SE_HD int64_t slot_from(int64_t place, int level) const {
    return (place + (int64_t{1} << bits(level)) - 1) >> bits(level);
  }
  SE_HD int64_t slots(int level) const {
    return level < levels ? slot_from(segments.entries, level) : 0;
  }
  // Nodes are stored level after level.
  SE_HD int64_t nodes_below(int level) const {
    int64_t total = 0;
    for (int lower = 0; lower < level; ++lower) total += slots(lower);
    return total;
  }

  // A segment's nodes at a level, or at level -1 its entries.
  SE_HD Part row_of(int64_t segment, int level) const {
    const int64_t start = segments.start(segment), end = segments.start(segment + 1);
    if (level < 0) return {segment, start, end};
    const int64_t first = nodes_below(level) + slot_from(start, level);
    return {segment, first, first + ((end - start) >> bits(level))};
  }

  // What the node in a slot joins; empty if the slot is not used.
  SE_HD Part children(int64_t slot, int level) const {
    const int64_t segment = segments.holder(slot << bits(level));
    if (segment == segments.count) return {};
    const int64_t nodes = segments.size(segment) >> bits(level);
    const int64_t node = slot - slot_from(segments.start(segment), level);
    if (nodes < 2 || !in_range(node, nodes)) return {};
    const Part below = row_of(segment, level - 1);
    const int64_t size = below.end - below.begin;
    return {segment, below.begin + size * node / nodes, below.begin + size * (node + 1) / nodes};
  }

  // Each long segment is found once among the segments or the leaves' slots, whichever are fewer.
  SE_HD int64_t candidates() const { return lesser(segments.count, slots(0)); }

  // A candidate's highest nodes; empty unless it stands for a long segment.
  SE_HD Part top(int64_t candidate) const {
    int64_t segment = candidate;
    if (segments.count > slots(0)) {
      segment = segments.holder(candidate << leaf_bits);
      if (segment == segments.count || slot_from(segments.start(segment), 0) != candidate)
        return {};
    }
    int level = levels - 1;
    while (level >= 0 && segments.size(segment) >> bits(level) < 2) --level;
    return level < 0 ? Part{} : row_of(segment, level);
  }
};

// Rows `begin` to `end` of the grid, in which the leaves' slots come before the segments.
template <class Op, int Width>
void gather_parts(Executor& ex, const SegmentTree& tree, const LaneGrid<Width>& grid, const Op& op,
                  typename Op::Node* nodes, int64_t begin, int64_t end, int64_t usual_size) {
  const int64_t leaves = tree.slots(0);
  ex.for_each((end - begin) * grid.runs,
              SE_LAMBDA(int64_t item) {
                const Run<Width> run = grid[item];
                const int64_t row = begin + run.row;
                const bool is_leaf = row < leaves;
                const Part part = is_leaf ? tree.children(row, 0) : tree.row_of(row - leaves, -1);
                if (is_leaf ? part.begin == part.end : part.end - part.begin >= tree.long_size())
                  return;
                count_steps(part.end - part.begin);
                typename Op::template Leaf<Width> leaf;
                op.gather(run, part, leaf);
                if (is_leaf) {
                  run.store(nodes, row, [&](int c) { return leaf[c]; });
                } else {
                  op.finish(run, part.segment, leaf);
                }
              },
              (usual_size + 1) * grid.cost());
}

template <class Op, int Width>
SE_HD void join_nodes(const Op& op, const Run<Width>& run, const typename Op::Node* nodes,
                      const Part& part, typename Op::Node* total) {
  count_steps(part.end - part.begin);
  const auto first = run.load(nodes, part.begin);
  for (int c = 0; c < run.width(); ++c) total[c] = first[c];
  // Each node is loaded a batch ahead of its use, so a GPU thread has that many loads under way.
  constexpr int kBatch = Run<Width>::kPacked ? 16 : 1;
  const auto load = [&](int64_t node) { return run.load(nodes, lesser(node, part.end - 1)); };
  decltype(load(0)) next[kBatch];
  for (int i = 0; i < kBatch; ++i) next[i] = load(part.begin + 1 + i);
  for (int64_t node = part.begin + 1; node < part.end; node += kBatch) {
    for (int i = 0; i < kBatch; ++i) {
      for (int c = 0; node + i < part.end && c < run.width(); ++c)
        total[c] = op.join(total[c], next[i][c]);
      next[i] = load(node + kBatch + i);
    }
  }
}

// From the leaves to the outputs of the long segments.
template <class Op, int Width>
void join_leaves(Executor& ex, const SegmentTree& tree, const LaneGrid<Width>& grid, const Op& op,
                 typename Op::Node* nodes) {
  const int64_t cost = grid.cost() << SegmentTree::kFanBits;
  for (int level = 1; level < tree.levels; ++level) {
    ex.for_each(
        tree.slots(level) * grid.runs,
        SE_LAMBDA(int64_t item) {
          const Run<Width> run = grid[item];
          const Part part = tree.children(run.row, level);
          if (part.begin == part.end) return;
          typename Op::Node total[Width];
          join_nodes(op, run, nodes, part, total);
          run.store(nodes, tree.nodes_below(level) + run.row, [&](int c) { return total[c]; });
        },
        cost);
  }
  ex.for_each(
      tree.candidates() * grid.runs,
      SE_LAMBDA(int64_t item) {
        const Run<Width> run = grid[item];
        const Part part = tree.top(run.row);
        if (part.begin == part.end) return;
        typename Op::Node total[Width];
        join_nodes(op, run, nodes, part, total);
        op.finish(run, part.segment, total);
      },
      cost);
}

// Without `short_ones`, the outputs of the segments below tree.long_size() are left to the caller.
template <class Op, int Width>
void reduce_tree(Executor& ex, const SegmentTree& tree, const LaneGrid<Width>& grid, const Op& op,
                 bool short_ones) {
  const auto nodes = ex.scratch<typename Op::Node>(tree.nodes_below(tree.levels) * grid.channels);
  const int64_t leaves = tree.slots(0), end = leaves + (short_ones ? tree.segments.count : 0);
  const int64_t leaf_size = int64_t{1} << tree.leaf_bits;
  // A GPU takes both kinds in one launch. The host's threads share each kind evenly.
  const int64_t split = ex.wide() ? end : leaves;
  gather_parts(ex, tree, grid, op, nodes.data, 0, split, leaf_size);
  gather_parts(ex, tree, grid, op, nodes.data, split, end, lesser(tree.segments.length, leaf_size));
  // Nodes are few, and 8 or 16 bytes each, so a GPU thread takes one channel.
  join_leaves(ex, tree, LaneGrid<Run<Width>::kPacked ? 1 : Width>(grid.channels), op, nodes.data);
}

template <class Op, int Width>
void reduce_segments(Executor& ex, const Segments& segments, const LaneGrid<Width>& grid,
                     const Op& op) {
  reduce_tree(ex, SegmentTree(ex, segments, Op::kHostLeafBits), grid, op, true);
}

}  // namespace se
