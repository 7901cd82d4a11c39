// Builds the trees of point_tree.h. Among equal coordinates the lower index goes left, which lets a
// search pass over the duplicates that it does not need.
#include "detection/point_tree.h"

#include <utility>

#ifndef __CUDACC__
#include "detection/cpu/select.h"
#endif

namespace se::detection {
namespace {

template <class T, int D>
SE_HD Node<T, D> enclose(const IndexedPoint<T, D>* begin, const IndexedPoint<T, D>* end) {
  Node<T, D> node = Node<T, D>::empty();
  for (; begin < end; ++begin) node.add(begin->position, begin->position, begin->index);
  return node;
}

// The places of a node's points; those of its right child begin at `middle`.
struct Range {
  int64_t begin, middle, end;

  SE_HD bool splits() const { return middle < end; }
};

// The points of the nodes of one level.
struct Ranges {
  Level level;
  Parts clouds;
  int64_t leaf_size;

  SE_HD int64_t span() const { return leaf_size << level.height; }

  SE_HD Range around(int64_t cloud, int64_t leaf) const {
    const int64_t begin = clouds.start(cloud) + (leaf >> level.height) * span();
    const int64_t end = lesser(begin + span(), clouds.start(cloud + 1));
    return {begin, lesser(begin + span() / 2, end), end};
  }

  SE_HD Range of_slot(int64_t slot) const {
    const int64_t leaf = slot << level.height, cloud = level.leaves.holder(leaf);
    if (level.leaves.size(cloud) >> level.height == 0) return {0, 0, 0};
    return around(cloud, leaf - level.leaves.start(cloud));
  }

  SE_HD int64_t leaf_at(int64_t cloud, int64_t place) const {
    return (place - clouds.start(cloud)) / leaf_size;
  }
};

template <class T, int D>
Ranges ranges_at(const PointTrees<T, D>& trees, int height) {
  return {{trees.leaves, height}, trees.clouds, trees.leaf_size};
}

int top_height(const Parts& leaves) { return bits_for(leaves.longest) - 1; }

#ifndef __CUDACC__
template <class T, int D>
void split_by_selection(Executor& ex, PointTrees<T, D> trees) {
  using Point = IndexedPoint<T, D>;
  for (int height = top_height(trees.leaves); height > 0; --height) {
    const Ranges ranges = ranges_at(trees, height);
    const auto split = [=](int64_t slot) {
      const auto [begin, middle, end] = ranges.of_slot(slot);
      if (middle == end) return;
      Point* points = trees.points;
      const int axis = enclose(points + begin, points + end).widest_axis();
      select_nth(points + begin, points + middle, points + end,
                 [axis](const Point& a, const Point& b) {
                   return (a.position[axis] < b.position[axis]) |
                          ((a.position[axis] == b.position[axis]) & (a.index < b.index));
                 });
    };
    ex.for_each(ranges.level.slots(), split, 8 * ranges.span());
  }
}
#endif

// Each node's points, by their places in `clouds`, in one sorted list for each axis.
template <class T, int D>
struct SortedLists {
  Clouds<T, D> clouds;
  int32_t* points;  // [D, total]

  SE_HD int32_t at(int axis, int64_t i) const { return points[axis * clouds.parts.total + i]; }
  SE_HD T coordinate(int64_t point, int axis) const { return clouds.at(point)[axis]; }
};

// Where a node is split: the first point of its right child, along `axis`.
template <class T>
struct Pivot {
  T value;
  int32_t point;
  int axis;
};

// Splits the nodes of one level, and keeps the lists sorted within each child.
template <class T, int D>
void split_lists(Executor& ex, SortedLists<T, D> lists, Ranges ranges, Pivot<T>* pivots,
                 int64_t* lefts, int32_t* next) {
  const int64_t total = ranges.clouds.total;
  ex.for_each(
      ranges.level.slots(), SE_LAMBDA(int64_t slot) {
        const Range range = ranges.of_slot(slot);
        if (!range.splits()) return;
        Node<T, D> box;
        for (int a = 0; a < D; ++a) {
          box.low[a] = lists.coordinate(lists.at(a, range.begin), a);
          box.high[a] = lists.coordinate(lists.at(a, range.end - 1), a);
        }
        const int axis = box.widest_axis();
        const int32_t point = lists.at(axis, range.middle);
        pivots[slot] = {lists.coordinate(point, axis), point, axis};
      });
  ex.for_each(
      D * total, SE_LAMBDA(int64_t i) {
        const int64_t cloud = ranges.clouds.holder(i % total);
        const int64_t leaf = ranges.leaf_at(cloud, i % total);
        lefts[i] = 1;
        if (!ranges.around(cloud, leaf).splits()) return;
        const Pivot<T> pivot = pivots[ranges.level.slot_above(cloud, leaf)];
        const T value = lists.coordinate(lists.points[i], pivot.axis);
        lefts[i] = value < pivot.value || (value == pivot.value && lists.points[i] < pivot.point);
      });
  ex.exclusive_scan(lefts, D * total);
  ex.for_each(
      D * total, SE_LAMBDA(int64_t i) {
        const int64_t place = i % total, list = i - place, cloud = ranges.clouds.holder(place);
        const Range range = ranges.around(cloud, ranges.leaf_at(cloud, place));
        const int64_t before = lefts[i] - lefts[list + range.begin];
        const int64_t to = lefts[i + 1] > lefts[i] ? range.begin + before
                                                   : range.middle + place - range.begin - before;
        next[list + to] = lists.points[i];
      });
}

// The result begins with the places of the points, in the order of the leaves.
template <class T, int D>
Buffer<int32_t> split_by_scans(Executor& ex, Clouds<T, D> clouds, PointTrees<T, D> trees) {
  const int64_t total = clouds.parts.total;
  Buffer<int32_t> lists = ex.scratch<int32_t>(D * total), spare = ex.scratch<int32_t>(D * total);
  for (int axis = 0; axis < D; ++axis) {
    const Ordering order = identity_ordering(ex, total);
    sort_by(
        ex, order, 8 * sizeof(T),
        SE_LAMBDA(int64_t place) { return uint64_t(sort_key(clouds.at(place)[axis])); });
    if (clouds.parts.count > 1) {
      sort_by(
          ex, order, bits_for(clouds.parts.count - 1),
          SE_LAMBDA(int64_t place) { return uint64_t(clouds.parts.holder(place)); });
    }
    const int32_t* sorted = order.rows.data;
    int32_t* list = lists.data + axis * total;
    ex.for_each(total, SE_LAMBDA(int64_t i) { list[i] = sorted[i]; });
  }
  const Buffer<Pivot<T>> pivots = ex.scratch<Pivot<T>>(trees.leaves.total);
  const Buffer<int64_t> lefts = ex.scratch<int64_t>(D * total + 1);
  for (int height = top_height(trees.leaves); height > 0; --height) {
    split_lists(ex, SortedLists<T, D>{clouds, lists.data}, ranges_at(trees, height), pivots.data,
                lefts.data, spare.data);
    std::swap(lists, spare);
  }
  return lists;
}

SE_HD int64_t leaves_for(int64_t points, int64_t leaf_size) {
  int64_t leaves = 1;
  while (leaves * leaf_size < points) leaves *= 2;
  return leaves;
}

// `starts` receives the storage of the result, if it needs any.
Parts count_leaves(Executor& ex, Parts clouds, int64_t leaf_size, Buffer<int64_t>& starts) {
  const int64_t most = leaves_for(clouds.longest, leaf_size);
  if (!clouds.starts) return Parts::equal(clouds.count, most);
  starts = ex.scratch<int64_t>(clouds.count + 1);
  int64_t* counts = starts.data;
  ex.for_each(
      clouds.count, SE_LAMBDA(int64_t b) {
        counts[b] = clouds.size(b) ? leaves_for(clouds.size(b), leaf_size) : 0;
      });
  ex.exclusive_scan(counts, clouds.count);
  return {clouds.count, ex.read(counts + clouds.count), most, counts};
}

}  // namespace

template <class T, int D>
Forest<T, D> plant(Executor& ex, const Clouds<T, D>& clouds, int64_t leaf_size) {
  Buffer<int64_t> leaf_starts;
  const Parts leaves = count_leaves(ex, clouds.parts, leaf_size, leaf_starts);
  const Buffer<IndexedPoint<T, D>> points = ex.scratch<IndexedPoint<T, D>>(clouds.parts.total);
  const Buffer<Node<T, D>> nodes = ex.scratch<Node<T, D>>(2 * leaves.total);
  const PointTrees<T, D> trees{clouds.parts, leaves, leaf_size, points.data, nodes.data};

  const Buffer<int32_t> order =
      ex.wide() && leaves.longest > 1 ? split_by_scans(ex, clouds, trees) : Buffer<int32_t>{};
  const int32_t* places = order.data;
  ex.for_each(
      clouds.parts.total, SE_LAMBDA(int64_t i) {
        const int64_t place = places ? places[i] : i;
        for (int a = 0; a < D; ++a) trees.points[i].position[a] = clouds.at(place)[a];
        trees.points[i].index = clouds.index_at(place);
      });
#ifndef __CUDACC__
  if (!ex.wide()) split_by_selection(ex, trees);
#endif

  for (int height = 0; height <= top_height(leaves); ++height) {
    const Level level{leaves, height};
    const auto enclose_children = SE_LAMBDA(int64_t slot) {
      const Level::Slot at = level[slot];
      const PointTree<T, D> tree = trees.of_cloud(at.cloud);
      const int64_t n = at.node;
      if (n >= tree.leaves) {
        const int64_t end = tree.leaf_end(n);
        tree.nodes[n] = enclose(tree.points + lesser(tree.leaf_begin(n), end), tree.points + end);
      } else if (n) {
        Node<T, D> node = tree.nodes[2 * n];
        node.add(tree.nodes[2 * n + 1]);
        tree.nodes[n] = node;
      }
    };
    ex.for_each(level.slots(), enclose_children, 16);
  }
  return {leaf_starts, points, nodes, trees};
}

template Forest<float, kFewAxes> plant(Executor&, const Clouds<float, kFewAxes>&, int64_t);
template Forest<double, kFewAxes> plant(Executor&, const Clouds<double, kFewAxes>&, int64_t);
template Forest<double, kManyAxes> plant(Executor&, const Clouds<double, kManyAxes>&, int64_t);

}  // namespace se::detection
