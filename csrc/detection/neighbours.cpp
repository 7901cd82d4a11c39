// Nearest neighbours and ball queries. Both keep the k points of lowest rank, where a tie goes to
// the lower index, so their results equal those of a full scan.
#include "detection/kernels.h"
#include "detection/tree_search.h"

namespace se::detection {
namespace {

// With kRanked, spare places get index 0 and an infinite distance. Without, they repeat the first
// point found, or are -1 if there is none.
template <class T, bool kRanked>
void query(Executor& ex, In points, In centres, Shell<T> shell, Out out, Out distances) {
  const int64_t batch = points.size(0), queries = centres.size(1), size = out.size(2);
  require(centres.size(0) == batch, "points and centres differ in batch size");
  const T* xyz = finite_points<T>(ex, points, "point");
  const T* centre = finite_points<T>(ex, centres, "centre");
  int32_t* indices = out.data<int32_t>("out", {batch, queries, size});
  T* ranks = kRanked ? distances.data<T>("distances", {batch, queries, size}) : nullptr;
  if (batch * queries * size == 0) return;
  const Clouds<T, 3> clouds{xyz, Parts::equal(batch, points.size(1)), nullptr};
  const Forest<T, 3> forest = plant(ex, clouds, leaf_size_for_queries(ex, clouds.parts));
  const PointTrees<T, 3> trees = forest.trees;

  // Queries that follow each other then read the same nodes, and a GPU's threads branch alike.
  const Ordering order = identity_ordering(ex, batch * queries);
  if (trees.leaves.longest > 1) {
    sort_by(
        ex, order, bits_for(trees.leaves.total - 1), SE_LAMBDA(int64_t q) {
          const int64_t b = q / queries;
          return uint64_t(trees.leaves.start(b) + trees.of_cloud(b).leaf_near(centre + 3 * q));
        });
  }
  const int32_t* sorted = order.rows.data;
  // Returns the next centre's `limit`. In a crowded ball most of the search goes into points that
  // lower indices displace later, so it first tries a little beyond those of the ball before.
  const auto answer = SE_LAMBDA(int64_t q, int32_t limit) {
    int64_t found;
    for (;; limit = kNoRow) {
      T* own_ranks = kRanked ? ranks + q * size : nullptr;
      Shortlist<T, kRanked> list(size, indices + q * size, own_ranks, limit);
      search(trees.of_cloud(q / queries), centre + 3 * q, shell, list);
      found = list.finish();
      if (found == size || limit >= trees.clouds.longest) break;
    }
    const int32_t spare = kRanked ? 0 : found ? indices[q * size] : -1;
    for (int64_t place = q * size + found; place < (q + 1) * size; ++place) {
      indices[place] = spare;
      if (kRanked) ranks[place] = T(HUGE_VAL);
    }
    if (kRanked || found < size) return kNoRow;
    const int32_t* last = indices + (q + 1) * size - 1;
    const int64_t last_quarter = *last - last[-(size / 4)];
    return int32_t(lesser<int64_t>(*last + 4 * last_quarter + 1, kNoRow));
  };
  // Within a run, a repeated centre, such as padding, copies the answer before it.
  const int64_t run = ex.wide() ? 1 : 16;
  const auto answer_run = SE_LAMBDA(int64_t item) {
    int32_t limit = kNoRow;
    for (int64_t i = item * run; i < lesser((item + 1) * run, batch * queries); ++i) {
      const int64_t q = sorted[i], last = sorted[greater(i - 1, item * run)];
      bool repeats = q != last && q / queries == last / queries;
      for (int a = 0; a < 3; ++a) repeats &= centre[3 * q + a] == centre[3 * last + a];
      if (!repeats) limit = answer(q, limit);
      for (int64_t place = 0; repeats && place < size; ++place) {
        indices[q * size + place] = indices[last * size + place];
        if (kRanked) ranks[q * size + place] = ranks[last * size + place];
      }
    }
  };
  ex.for_each(ceil_div(batch * queries, run), answer_run, run * (512 + 16 * size));
}

}  // namespace

void nearest_points(Executor& ex, In points, In centres, Out indices, Out squared_distances) {
  dispatch_real(points.dtype, [&](auto real) {
    query<decltype(real), true>(ex, points, centres, {false, 0, 0}, indices, squared_distances);
  });
}

void ball_query(Executor& ex, In points, In centres, double min_radius, double max_radius,
                Out out) {
  dispatch_real(points.dtype, [&](auto real) {
    using T = decltype(real);
    const T inner = T(min_radius), outer = T(max_radius);
    query<T, false>(ex, points, centres, {true, inner * inner, outer * outer}, out, Tensor{});
  });
}

}  // namespace se::detection
