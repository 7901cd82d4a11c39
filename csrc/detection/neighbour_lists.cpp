// Neighbours as a list of pairs. They are counted first, so each query writes to its own part of
// the list, which needs neither padding nor a sort.
#include "detection/field_kernels.h"
#include "detection/tree_search.h"

#ifndef __CUDACC__
#include "detection/cpu/ball_scan.h"
#endif

namespace se::detection {
namespace {

constexpr int64_t kRanksOnStack = 64;

// How many points are nearer than `beyond`, but at most `most`.
template <int D>
SE_HD int64_t count_within(const PointTree<double, D>& tree, const double* centre, double beyond,
                           int64_t most) {
  if (tree.count == 0 || beyond == HUGE_VAL) return lesser(tree.count, most);
  int32_t stack[kMaxDepth];
  int depth = 0;
  stack[depth++] = 1;
  int64_t found = 0;
  for (int64_t visits = 0; depth && found < most; ++visits) {
    poll_interrupt_every<128>(visits);
    count_steps(1);
    const int32_t n = stack[--depth];
    if (n >= tree.leaves) {
      count_steps(tree.leaf_end(n) - tree.leaf_begin(n));
      for (int64_t i = tree.leaf_begin(n), end = tree.leaf_end(n); i < end; ++i) {
        found += squared_distance<D>(tree.points[i].position, centre) < beyond;
      }
    } else if (tree.nodes[n].squared_distance_to_far_corner(centre) < beyond) {
      found += tree.points_below(n);
    } else {
      for (int32_t child = 2 * n; child <= 2 * n + 1; ++child) {
        stack[depth] = child;
        depth += tree.nodes[child].squared_distance_to(centre) < beyond;
      }
    }
  }
  return lesser(found, most);
}

// The queries by their leaves, which are the keys. Those that follow each other then read the same
// nodes, and a GPU's threads branch alike.
template <int D>
Ordering order_queries(Executor& ex, PointTrees<double, D> trees, const double* centres,
                       const int32_t* items, int64_t count, bool are_the_points) {
  const Ordering order = identity_ordering(ex, count);
  int32_t* rows = order.rows.data;
  uint64_t* keys = order.keys.data;
  if (are_the_points) {
    ex.for_each(
        count,
        SE_LAMBDA(int64_t i) {
          rows[i] = trees.points[i].index;
          const int64_t b = items[rows[i]];
          keys[i] = trees.leaves.start(b) + (i - trees.clouds.start(b)) / trees.leaf_size;
        },
        4);
    return order;
  }
  sort_by(
      ex, order, bits_for(trees.leaves.total), SE_LAMBDA(int64_t q) {
        const PointTree<double, D> tree = trees.of_cloud(items[q]);
        if (tree.count == 0) return uint64_t(trees.leaves.total);
        return uint64_t(trees.leaves.start(items[q]) + tree.leaf_near(centres + D * q));
      });
  return order;
}

template <int D>
struct Queries {
  PointTrees<double, D> trees;
  const double* centres;
  const int32_t* items;
  double beyond;
  int64_t most;
  int64_t* starts;          // First each query's number of pairs, then their running sum.
  int32_t* rows = nullptr;  // By pair.
  double* ranks = nullptr;  // By pair, if a query may have more than kRanksOnStack.

  SE_HD PointTree<double, D> tree_of(int64_t q) const { return trees.of_cloud(items[q]); }
  SE_HD const double* centre(int64_t q) const { return centres + D * q; }
  SE_HD int64_t size(int64_t q) const { return starts[q + 1] - starts[q]; }

  SE_HD void count(int64_t q) const {
    starts[q] = count_within(tree_of(q), centre(q), beyond, most);
  }

  // Returns the squared distance of the last neighbour, or 0.
  SE_HD double find(int64_t q) const {
    if (size(q) == 0) return 0;
    double few_ranks[kRanksOnStack];
    double* own_ranks = size(q) > kRanksOnStack ? ranks + starts[q] : few_ranks;
    Shortlist<double, true> list(size(q), rows + starts[q], own_ranks, kNoRow);
    search(tree_of(q), centre(q), Shell<double>{true, 0, beyond}, list);
    return own_ranks[list.finish() - 1];
  }
};

#ifndef __CUDACC__
// Calls answer(query, scan, state) for each query, with the scan moved to those of the same leaf.
// `state` passes a number on from one call to the next, and is 0 at the start of each run. A query
// that repeats the one before it, as padding does, gets copy(query, that one) instead.
template <int D, class Answer, class Copy>
void for_each_with_scan(Executor& ex, const Queries<D>& queries, const Ordering& order,
                        const Answer& answer, const Copy& copy) {
  constexpr int64_t kRun = 128;
  const int32_t* sorted = order.rows.data;
  const uint64_t* keys = order.keys.data;
  const auto answer_run = [&](int64_t run) {
    BallScan<D> scan;
    double state = 0;
    for (int64_t i = run * kRun, end = lesser(i + kRun, order.count); i < end;) {
      poll_interrupt();
      Node<double, D> zone = Node<double, D>::empty();
      int64_t next = i;
      for (; next < end && keys[next] == keys[i]; ++next) {
        zone.add(queries.centre(sorted[next]), queries.centre(sorted[next]), 0);
      }
      scan.move_to(queries.tree_of(sorted[i]), zone);
      answer(sorted[i], scan, state);
      while (++i < next) {
        const double* centre = queries.centre(sorted[i]);
        if (std::equal(centre, centre + D, queries.centre(sorted[i - 1]))) {
          copy(sorted[i], sorted[i - 1]);
        } else {
          answer(sorted[i], scan, state);
        }
      }
    }
  };
  ex.for_each(ceil_div(order.count, kRun), answer_run, kRun * 256);
}

template <int D>
void count_by_scans(Executor& ex, const Queries<D>& queries, const Ordering& order) {
  const auto count = [&](int64_t q, BallScan<D>& scan, double& last) {
    // Beside a ball with enough points, a search that stops early is quicker.
    const bool scans = last < queries.most && queries.tree_of(q).count;
    const int found =
        scans ? scan.collect(queries.centre(q), queries.beyond, 0, queries.most) : scan.kCrowded;
    if (found == scan.kCrowded) {
      queries.count(q);
    } else {
      queries.starts[q] = found;
    }
    last = double(queries.starts[q]);
  };
  for_each_with_scan(ex, queries, order, count,
                     [&](int64_t q, int64_t twin) { queries.starts[q] = queries.starts[twin]; });
}

// Any ball that holds enough points holds the nearest, so the query before gives a guess at one.
template <int D>
void find_by_scans(Executor& ex, const Queries<D>& queries, const Ordering& order) {
  const auto find = [&](int64_t q, BallScan<D>& scan, double& last) {
    const int64_t size = queries.size(q);
    if (size == 0) return;
    const bool takes_ball = size < queries.most && queries.beyond < HUGE_VAL;
    double guess = takes_ball ? queries.beyond : last * (1.25 + 5.0 / size);
    for (int tries = 0; tries < 3 && guess > 0 && size <= scan.kMaxPoints; ++tries, guess *= 2) {
      const double reach = lesser(guess, queries.beyond);
      const double likely_reach = lesser(2 * guess, queries.beyond);
      const int found = scan.collect(queries.centre(q), reach, likely_reach, 8 * size + 64);
      if (found == scan.kCrowded) break;
      if (found < size) continue;
      last = scan.rank(int(size), queries.rows + queries.starts[q]);
      if (last == scan.kCrowded) break;
      return;
    }
    last = queries.find(q);
  };
  for_each_with_scan(ex, queries, order, find, [&](int64_t q, int64_t twin) {
    std::copy_n(queries.rows + queries.starts[twin], queries.size(q),
                queries.rows + queries.starts[q]);
  });
}
#endif

template <int D>
void count_pairs(Executor& ex, Queries<D> queries, const Ordering& order) {
  const bool is_search = queries.beyond < HUGE_VAL;
#ifndef __CUDACC__
  if (!ex.wide() && is_search) return count_by_scans(ex, queries, order);
#endif
  const int32_t* sorted = order.rows.data;
  ex.for_each(order.count, SE_LAMBDA(int64_t i) { queries.count(is_search ? sorted[i] : i); }, 4);
}

template <int D>
void find_pairs(Executor& ex, Queries<D> queries, const Ordering& order) {
#ifndef __CUDACC__
  if (!ex.wide()) return find_by_scans(ex, queries, order);
#endif
  const int32_t* sorted = order.rows.data;
  ex.for_each(order.count, SE_LAMBDA(int64_t i) { queries.find(sorted[i]); });
}

template <int D>
std::tuple<Buffer<int32_t>, Buffer<int32_t>, Buffer<int64_t>> list_in(Executor& ex,
                                                                      Clouds<double, D> clouds,
                                                                      const Tensor& query_points,
                                                                      const Tensor& query_items,
                                                                      double beyond, int64_t most) {
  const int64_t count =
      checked_rows(query_points ? query_points.size(0) : clouds.parts.total, "queries");
  const double* centres =
      query_points ? query_points.data<double>("queries", {count, D}) : clouds.coordinates;
  const int32_t* items = query_items.data<int32_t>("query_items", {count});
  const Forest<double, D> forest = plant(ex, clouds, leaf_size_for_queries(ex, clouds.parts));
  const Ordering order = order_queries(ex, forest.trees, centres, items, count, !query_points);
  const Buffer<int64_t> starts = ex.allocate<int64_t>(count + 1);
  Queries<D> queries{forest.trees, centres, items, beyond, most, starts.data};

  count_pairs(ex, queries, order);
  ex.exclusive_scan(starts.data, count);
  const int64_t pairs = ex.read(starts.data + count);
  require(pairs < kMaxRows, "the search finds ", pairs, " pairs, and the limit is ", kMaxRows - 1,
          "; ask for fewer neighbours, or use fewer queries at a time");

  const Buffer<int32_t> rows = ex.allocate<int32_t>(pairs), owners = ex.allocate<int32_t>(pairs);
  const Buffer<double> ranks = ex.scratch<double>(most > kRanksOnStack ? pairs : 0);
  queries.rows = rows.data, queries.ranks = ranks.data;
  find_pairs(ex, queries, order);
  int32_t* owner = owners.data;
  const auto write_owners = SE_LAMBDA(int64_t q) {
    for (int64_t p = queries.starts[q], end = queries.starts[q + 1]; p < end; ++p) {
      owner[p] = int32_t(q);
    }
  };
  ex.for_each(count, write_owners, 1 + pairs / greater<int64_t>(count, 1));
  return {rows, owners, starts};
}

}  // namespace

std::tuple<Buffer<int32_t>, Buffer<int32_t>, Buffer<int64_t>> list_neighbours(
    Executor& ex, const Tensor& points, const Tensor& starts, const Tensor& members,
    const Tensor& queries, const Tensor& query_items, double beyond, int64_t most) {
  require(beyond > 0 && most > 0 && most <= kMaxRows, "a search needs a positive reach and count");
  return with_clouds(ex, points, starts, members, [&](auto clouds) {
    return list_in(ex, clouds, queries, query_items, beyond, most);
  });
}

}  // namespace se::detection
