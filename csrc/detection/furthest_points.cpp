// Furthest point sampling. Each point remembers its distance to the nearest one chosen.
#include "detection/field_kernels.h"
#include "detection/kernels.h"
#include "detection/point_tree.h"

namespace se::detection {
namespace {

template <class T>
struct Furthest {
  T distance;
  int32_t index;

  SE_HD static Furthest none() { return {T(-1), kNoRow}; }

  SE_HD Furthest or_further(Furthest o) const {
    return o.distance > distance || (o.distance == distance && o.index < index) ? o : *this;
  }
};

// With kDistinct a chosen point gets the distance -1, so that even its duplicates come before it.
template <bool kDistinct, int D, class T>
SE_HD T distance_from_chosen(const T* point, const T* chosen, bool is_chosen) {
  return kDistinct && is_chosen ? T(-1) : squared_distance<D>(point, chosen);
}

// One block samples a whole cloud, and checks it too, so the call is a single launch. Every step
// updates every point; a thread keeps its points, and so shares no distance with another.
// `bad` receives the first place in each cloud that is not finite, or kNoRow.
template <bool kDistinct, class T, int D>
void sample_in_blocks(Executor& ex, Clouds<T, D> clouds, Parts samples, T* distances,
                      int32_t* chosen, int32_t* bad) {
  const auto sample_cloud = SE_LAMBDA(int64_t b, Block block) {
    const int64_t begin = clouds.parts.start(b), count = clouds.parts.size(b);
    T* __restrict__ nearest = distances + begin;
    const auto start = [&](int thread) {
      int32_t first = kNoRow;
      for (int64_t i = thread; i < count; i += Block::kThreads) {
        nearest[i] = T(HUGE_VAL);
        if (!is_finite_point<D>(clouds.at(begin + i))) first = lesser(first, int32_t(begin + i));
      }
      return first;
    };
    const int32_t own_bad = block.reduce(start, [](int32_t x, int32_t y) { return lesser(x, y); });
    if (block.leads()) bad[b] = own_bad;
    if (own_bad != kNoRow) return;
    int64_t latest = 0;
    for (int64_t step = samples.start(b), end = samples.start(b + 1); step < end; ++step) {
      if (block.leads()) chosen[step] = clouds.index_at(begin + latest);
      T from[D];
      for (int a = 0; a < D; ++a) from[a] = clouds.at(begin + latest)[a];
      const auto update = [&](int thread) {
        Furthest<T> best = Furthest<T>::none();
        for (int64_t i = thread; i < count; i += Block::kThreads) {
          const T before = nearest[i];
          const T distance =
              distance_from_chosen<kDistinct, D>(clouds.at(begin + i), from, i == latest);
          if (distance < before) nearest[i] = distance;
          best = best.or_further({lesser(before, distance), int32_t(i)});
        }
        return best;
      };
      const auto join = [](Furthest<T> x, Furthest<T> y) { return x.or_further(y); };
      latest = block.reduce(update, join).index;
    }
  };
  ex.for_each_block(clouds.parts.count, sample_cloud);
}

#ifndef __CUDACC__
// A new point changes nothing in a box that is further from it than the box's furthest point.
template <bool kDistinct, class T, int D>
void update_subtree(const PointTree<T, D>& tree, int64_t n, const T* latest, int32_t latest_index,
                    T* distances, Furthest<T>* furthest) {
  count_steps(1);
  const bool holds_latest = kDistinct && furthest[n].index == latest_index;
  if (!holds_latest && tree.nodes[n].squared_distance_to(latest) >= furthest[n].distance) return;
  if (n < tree.leaves) {
    update_subtree<kDistinct>(tree, 2 * n, latest, latest_index, distances, furthest);
    update_subtree<kDistinct>(tree, 2 * n + 1, latest, latest_index, distances, furthest);
    furthest[n] = furthest[2 * n].or_further(furthest[2 * n + 1]);
    return;
  }
  count_steps(tree.leaf_end(n) - tree.leaf_begin(n));
  Furthest<T> best = Furthest<T>::none();
  for (int64_t i = tree.leaf_begin(n), end = tree.leaf_end(n); i < end; ++i) {
    const IndexedPoint<T, D>& point = tree.points[i];
    const bool is_latest = point.index == latest_index;
    distances[i] =
        lesser(distances[i], distance_from_chosen<kDistinct, D>(point.position, latest, is_latest));
    best = best.or_further({distances[i], point.index});
  }
  furthest[n] = best;
}

template <bool kDistinct, class T, int D>
void sample_on_trees(Executor& ex, Clouds<T, D> clouds, Parts samples, T* distances,
                     int32_t* chosen) {
  if (samples.total == 0) return;
  fill(ex, distances, clouds.parts.total, T(HUGE_VAL));
  const Forest<T, D> forest = plant(ex, clouds);
  const auto sample_cloud = [&](int64_t b) {
    const PointTree<T, D> tree = forest.trees.of_cloud(b);
    std::vector<Furthest<T>> furthest(2 * tree.leaves, Furthest<T>::none());
    for (int64_t n = 1; n < 2 * tree.leaves; ++n) {
      if (tree.nodes[n].first != kNoRow) furthest[n] = {T(HUGE_VAL), tree.nodes[n].first};
    }
    for (int64_t step = samples.start(b), end = samples.start(b + 1); step < end; ++step) {
      poll_interrupt_every<4>(step);
      const int32_t latest = chosen[step] = furthest[1].index;
      update_subtree<kDistinct>(tree, 1, clouds.with_index(b, latest), latest,
                                distances + clouds.parts.start(b), furthest.data());
    }
  };
  ex.for_each(clouds.parts.count, sample_cloud, clouds.parts.longest + 64 * samples.longest);
}
#endif

template <class T>
void sample_equal_clouds(Executor& ex, In points, Out out) {
  const T* xyz = points.data<T>("points", {kAny, kAny, 3});
  const int64_t batch = points.size(0), count = points.size(1);
  const Clouds<T, 3> clouds{xyz, Parts::equal(batch, count), nullptr};
  const Parts samples = Parts::equal(batch, out.size(1));
  int32_t* chosen = out.data<int32_t>("out", {batch, samples.longest});
  if (batch == 0) return;
  require(count > 0 || samples.longest == 0, "cannot sample ", samples.longest,
          " points from an empty cloud");
  const Buffer<T> distances = ex.scratch<T>(checked_rows(batch * count, "points"));
#ifndef __CUDACC__
  if (!ex.wide()) {
    finite_points<T>(ex, points, "point");
    return sample_on_trees<false>(ex, clouds, samples, distances.data, chosen);
  }
#endif
  const Buffer<int32_t> bad = ex.scratch<int32_t>(batch);
  sample_in_blocks<false>(ex, clouds, samples, distances.data, chosen, bad.data);
  for (const int32_t row : ex.read(bad.data, batch)) refuse_point(row, count, "point");
}

template <int D>
Buffer<int32_t> sample_listed_clouds(Executor& ex, Clouds<double, D> clouds, In sample_starts) {
  const int64_t batch = clouds.parts.count;
  const int64_t* starts = sample_starts.data<int64_t>("sample_starts", {batch + 1});
  const Parts samples = Parts::listed(ex.read(starts, batch + 1), starts);
  const auto is_short = SE_LAMBDA(int64_t b) { return clouds.parts.size(b) < samples.size(b); };
  require(find_first(ex, batch, is_short) == kNoRow, "a cloud has fewer points than samples");
  const Buffer<int32_t> chosen = ex.allocate<int32_t>(samples.total);
  const Buffer<double> distances = ex.scratch<double>(clouds.parts.total);
#ifndef __CUDACC__
  if (!ex.wide()) {
    sample_on_trees<true>(ex, clouds, samples, distances.data, chosen.data);
    return chosen;
  }
#endif
  const Buffer<int32_t> unread = ex.scratch<int32_t>(batch);  // The caller has checked the points.
  sample_in_blocks<true>(ex, clouds, samples, distances.data, chosen.data, unread.data);
  return chosen;
}

}  // namespace

void furthest_point_sample(Executor& ex, In points, Out out) {
  dispatch_real(points.dtype,
                [&](auto real) { sample_equal_clouds<decltype(real)>(ex, points, out); });
}

Buffer<int32_t> sample_furthest(Executor& ex, In points, In starts, In members, In sample_starts) {
  return with_clouds(ex, points, starts, members,
                     [&](auto clouds) { return sample_listed_clouds(ex, clouds, sample_starts); });
}

}  // namespace se::detection
