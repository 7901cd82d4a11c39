// Furthest point sampling. Each point remembers its distance to the nearest one chosen.
#include "detection/kernels.h"
#include "detection/point_tree.h"

namespace se::detection {
namespace {

template <class T>
struct Furthest {
  T distance;
  int32_t index;

  SE_HD static Furthest none() { return {T(-1), kNoRow}; }

  SE_HD void offer(Furthest o) {
    if (o.distance > distance || (o.distance == distance && o.index < index)) *this = o;
  }
};

template <class T>
SE_HD Furthest<T> furthest_of(const Furthest<T>* entries, int64_t count) {
  Furthest<T> best = Furthest<T>::none();
  for (int64_t i = 0; i < count; ++i) best.offer(entries[i]);
  return best;
}

// Every step updates every point, and reduces in three stages of `fan` entries each.
template <class T>
void sample_in_parallel(Executor& ex, const T* xyz, int64_t batch, int64_t count, int64_t samples,
                        T* distances, int32_t* chosen) {
  const int64_t fan = int64_t(std::ceil(std::cbrt(double(count)))), parts = fan * fan;
  const Buffer<Furthest<T>> buffer = ex.scratch<Furthest<T>>(batch * (parts + fan));
  Furthest<T>*fine = buffer.data, *coarse = fine + batch * parts;
  fill(ex, coarse, batch * fan, Furthest<T>{0, 0});
  for (int64_t step = 0; step < samples; ++step) {
    const auto update = SE_LAMBDA(int64_t item) {
      const int64_t b = item / parts, latest = furthest_of(coarse + b * fan, fan).index;
      if (item % parts == 0) chosen[b * samples + step] = int32_t(latest);
      const T* cloud = xyz + b * count * 3;
      Furthest<T> best = Furthest<T>::none();
      for (int64_t i = item % parts; i < count; i += parts) {
        T& distance = distances[b * count + i];
        distance = lesser(distance, squared_distance(cloud + 3 * i, cloud + 3 * latest));
        best.offer({distance, int32_t(i)});
      }
      fine[item] = best;
    };
    ex.for_each(batch * parts, update, 8 * fan);
    ex.for_each(
        batch * fan, SE_LAMBDA(int64_t i) { coarse[i] = furthest_of(fine + i * fan, fan); });
  }
}

#ifndef __CUDACC__
// A new point changes nothing in a box that is further from it than the box's furthest point.
template <class T>
void update_subtree(const PointTree<T>& tree, int64_t n, const T* latest, T* distances,
                    Furthest<T>* furthest) {
  if (tree.nodes[n].squared_distance_to(latest) >= furthest[n].distance) return;
  if (n < tree.leaves) {
    update_subtree(tree, 2 * n, latest, distances, furthest);
    update_subtree(tree, 2 * n + 1, latest, distances, furthest);
    furthest[n] = furthest_of(furthest + 2 * n, 2);
    return;
  }
  Furthest<T> best = Furthest<T>::none();
  for (int64_t i = tree.leaf_begin(n), end = tree.leaf_end(n); i < end; ++i) {
    distances[i] = lesser(distances[i], squared_distance(tree.points[i].xyz, latest));
    best.offer({distances[i], tree.points[i].index});
  }
  furthest[n] = best;
}

template <class T>
void sample_on_trees(Executor& ex, const T* xyz, int64_t batch, int64_t count, int64_t samples,
                     T* distances, int32_t* chosen) {
  const Forest<T> forest = plant(ex, xyz, batch, count);
  const auto sample_cloud = [&](int64_t b) {
    const PointTree<T> tree = forest.trees.of_cloud(b);
    std::vector<Furthest<T>> furthest(2 * tree.leaves, Furthest<T>::none());
    for (int64_t n = 1; n < 2 * tree.leaves; ++n) {
      if (tree.nodes[n].first != kNoRow) furthest[n] = {T(HUGE_VAL), tree.nodes[n].first};
    }
    for (int64_t step = 0; step < samples; ++step) {
      poll_interrupt_every<4>(step);
      const int32_t latest = chosen[b * samples + step] = furthest[1].index;
      update_subtree(tree, 1, xyz + (b * count + latest) * 3, distances + b * count,
                     furthest.data());
    }
  };
  ex.for_each(batch, sample_cloud, count + 64 * samples);
}
#endif

template <class T>
void sample(Executor& ex, In points, Out out) {
  const T* xyz = finite_points<T>(ex, points, "point");
  const int64_t batch = points.size(0), count = points.size(1), samples = out.size(1);
  int32_t* chosen = out.data<int32_t>("out", {batch, samples});
  if (batch * samples == 0) return;
  require(count > 0, "cannot sample ", samples, " points from an empty cloud");
  const Buffer<T> distances = ex.scratch<T>(batch * count);
  fill(ex, distances.data, distances.size, T(HUGE_VAL));
#ifndef __CUDACC__
  if (!ex.wide()) return sample_on_trees(ex, xyz, batch, count, samples, distances.data, chosen);
#endif
  sample_in_parallel(ex, xyz, batch, count, samples, distances.data, chosen);
}

}  // namespace

void furthest_point_sample(Executor& ex, In points, Out out) {
  dispatch_real(points.dtype, [&](auto real) { sample<decltype(real)>(ex, points, out); });
}

}  // namespace se::detection
