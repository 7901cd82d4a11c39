#include "kernels/reduce.h"

#include "kernels/segments.h"

#ifndef __CUDACC__
#include "kernels/cpu/grouping.h"
#include "kernels/cpu/reduce.h"
#endif

namespace se {
namespace {

// The pairs of each output row, and the rows that they read.
template <class T>
struct GroupedPairs {
  const T* features;
  const int32_t* sources;
  int64_t rows;
  Segments segments;

  GroupedPairs(const Tensor& features, const Tensor& sources, const Tensor& starts,
               const Tensor& members, int64_t pairs, int64_t longest, const Tensor& out)
      : features(features.data<T>("features", {kAny, out.size(1)})),
        sources(sources.data_or_null<int32_t>("sources", {pairs})),
        rows(features.size(0)),
        segments(starts, members, out.size(0), pairs, longest) {}

  // Calls use(pair, load(pair, row)) in list order, for the pairs that read a row. A pair takes
  // three loads in turn, so a GPU thread starts each of them for several pairs at once.
  template <int Width, class Load, class Use>
  SE_HD void visit(const Part& part, const Load& load, const Use& use) const {
    constexpr int kBatch = Run<Width>::kPacked ? 4 : 1;
    for (int64_t place = part.begin; place < part.end; place += kBatch) {
      int64_t pair[kBatch], row[kBatch];
      decltype(load(0, 0)) loaded[kBatch] = {};
      for (int i = 0; i < kBatch; ++i)
        pair[i] = place + i < part.end ? segments.member(place + i) : -1;
      for (int i = 0; i < kBatch; ++i)
        row[i] = !in_range(pair[i], segments.entries) ? -1 : sources ? sources[pair[i]] : pair[i];
      for (int i = 0; i < kBatch; ++i) {
        if (in_range(row[i], rows)) loaded[i] = load(pair[i], row[i]);
      }
      for (int i = 0; i < kBatch; ++i) {
        if (in_range(row[i], rows)) use(pair[i], loaded[i]);
      }
    }
  }
};

template <class T>
struct Sum {
  using A = Accumulator<T>;
  template <int Width>
  using Leaf = Pack<A, Width>;
  using Node = double;
  static constexpr int kHostLeafBits = 6;  // Longer runs of float32 terms lose more than 1e-6.

  GroupedPairs<T> pairs;
  const A* weights;
  int64_t heads, head_width;
  bool mean;
  T* out;

  SE_HD static Node join(Node earlier, Node later) { return earlier + later; }

  template <int Width>
  SE_HD void gather(const Run<Width>& run, const Part& part, Pack<A, Width>& sums) const {
    struct Term {
      typename Run<Width>::template Values<T> values;
      A weight;
    };
    const int64_t first_head = heads == 1 ? 0 : run.first / head_width;
    for (int c = 0; c < run.width(); ++c) sums[c] = 0;
    pairs.template visit<Width>(
        part,
        [&](int64_t pair, int64_t row) {
          return Term{run.load(pairs.features, row),
                      weights ? weights[pair * heads + first_head] : A(1)};
        },
        [&](int64_t pair, const Term& term) {
          if constexpr (Run<Width>::kPacked) {
            for (int c = 0; c < Width; ++c) sums[c] += term.weight * A(term.values[c]);
          } else {  // The host's runs can span several heads.
            const auto values = run.widened(term.values);
            for (int64_t c = 0, head = first_head; c < run.width(); ++head) {
              const A weight = head == first_head ? term.weight : weights[pair * heads + head];
              const int64_t stop =
                  lesser<int64_t>(run.width(), (head + 1) * head_width - run.first);
              for (; c < stop; ++c) sums[c] += weight * values[c];
            }
          }
        });
  }

  template <int Width, class Sums>
  SE_HD void finish(const Run<Width>& run, int64_t segment, const Sums& sums) const {
    using Total = std::decay_t<decltype(sums[0])>;
    const int64_t divisor = mean ? pairs.segments.size(segment) : 1;
    if (divisor > 1) {
      run.store(out, segment, [&](int c) { return A(sums[c] / Total(divisor)); });
    } else {
      run.store(out, segment, [&](int c) { return A(sums[c]); });
    }
  }
};

// Of the terms whose pair won a maximum.
template <class T>
struct SumOfWinners : Sum<T> {
  using A = Accumulator<T>;

  const int32_t* winners;

  template <int Width>
  SE_HD void gather(const Run<Width>& run, const Part& part, Pack<A, Width>& sums) const {
    struct Term {
      typename Run<Width>::template Values<T> values;
      typename Run<Width>::template Values<int32_t> winners;
    };
    const GroupedPairs<T>& pairs = this->pairs;
    // Up to a multiple of 16, as the host's kernel adds whole vectors.
    for (int c = 0; c < lesser(Width, (run.width() + 15) & -16); ++c) sums[c] = 0;
    pairs.template visit<Width>(
        part,
        [&](int64_t, int64_t row) {
          return Term{run.load(pairs.features, row), run.load(winners, row)};
        },
        [&](int64_t pair, const Term& term) {
          if constexpr (Run<Width>::template kHostHalves<T>) {
            return half_kernels<T>().add_winners(term.values, term.winners, run.width(), pair,
                                                 sums.values);
          }
          for (int c = 0, width = run.width(); c < width; ++c) {
            const A value = A(term.values[c]);
            sums[c] += term.winners[c] == int32_t(pair) ? value : A(0);
          }
        });
  }
};

template <class T, int Width>
void sum_rows(Executor& ex, const LaneGrid<Width>& grid, const Sum<T>& sum,
              const int32_t* winners) {
  if (winners) return reduce_segments(ex, sum.pairs.segments, grid, SumOfWinners<T>{sum, winners});
#ifndef __CUDACC__
  if constexpr (Width == kHostRun) {
    const simd::RowSums<T> job{{}, sum.weights, sum.mean};
    if (sum.heads == 1) return reduce_on_host(ex, grid, sum, job, row_kernels<T>().sum_rows);
  }
#endif
  reduce_segments(ex, sum.pairs.segments, grid, sum);
}

template <class T>
struct Maximum {
  using A = Accumulator<T>;
  struct alignas(2 * sizeof(A)) Node {
    A value;
    int32_t pair;
  };
  template <int Width>
  struct Leaf {
    A best[Width];
    int32_t winner[Width];

    SE_HD Node operator[](int c) const { return {best[c], winner[c]}; }
  };
  static constexpr int kHostLeafBits = 9;

  GroupedPairs<T> pairs;
  T* out;
  int32_t* winners;
  A sign;  // -1 for the minimum.

  SE_HD bool beats(A value, A best) const {
    return (sign * value > sign * best) | ((value != value) & (best == best));
  }

  SE_HD Node join(Node earlier, Node later) const {
    const bool wins = (later.pair >= 0) & ((earlier.pair < 0) | beats(later.value, earlier.value));
    return {wins ? later.value : earlier.value, wins ? later.pair : earlier.pair};
  }

  template <int Width>
  SE_HD void gather(const Run<Width>& run, const Part& part, Leaf<Width>& leaf) const {
    leaf = {};
    bool seen = false;
    const int width = run.width();
    pairs.template visit<Width>(
        part, [&](int64_t, int64_t row) { return run.load(pairs.features, row); },
        [&](int64_t pair, const auto& values) {
          if (!seen) {
            for (int c = 0; c < width; ++c) {
              leaf.best[c] = A(values[c]);
              leaf.winner[c] = int32_t(pair);
            }
            seen = true;
            return;
          }
          for (int c = 0; c < width; ++c) {
            const A value = A(values[c]);
            const bool wins = beats(value, leaf.best[c]);
            leaf.winner[c] = wins ? int32_t(pair) : leaf.winner[c];
            leaf.best[c] = wins ? value : leaf.best[c];
          }
        });
    for (int c = 0; !seen && c < width; ++c) leaf.best[c] = 0, leaf.winner[c] = -1;
  }

  template <int Width, class Nodes>
  SE_HD void finish(const Run<Width>& run, int64_t segment, const Nodes& best) const {
    run.store(out, segment, [&](int c) { return best[c].value; });
    run.store(winners, segment, [&](int c) { return best[c].pair; });
  }
};

template <class T, int Width>
void max_rows(Executor& ex, const LaneGrid<Width>& grid, const Maximum<T>& op) {
  if constexpr (Width == kHostRun) {
#ifndef __CUDACC__
    const simd::RowMaxima<T> job{{}, op.winners, op.sign};
    reduce_on_host(ex, grid, op, job, row_kernels<T>().max_rows);
#endif
  } else {
    reduce_segments(ex, op.pairs.segments, grid, op);
  }
}

int64_t head_width(int64_t channels, int64_t heads) {
  require(heads > 0 && channels % heads == 0, heads, " heads do not divide ", channels,
          " channels");
  return channels / heads;
}

// Of two rows in tables [rows, channels].
template <int Width, class T>
SE_HD Accumulator<T> dot(const T* left, int64_t a, const T* right, int64_t b, int64_t channels) {
  using A = Accumulator<T>;
  if constexpr (Run<Width>::template kHostHalves<T>) {
    return half_kernels<T>().dot(left + a * channels, right + b * channels, channels);
  } else {
    // One sum is formed in order, so long runs would gain nothing.
    using Step = Run<Run<Width>::kPacked ? Width : 1>;
    A sum = 0;
    for (Step run{0, 0, channels}; run.first < channels; run.first += run.width()) {
      const auto u = run.load(left, a), v = run.load(right, b);
      for (int c = 0; c < run.width(); ++c) sum += A(u[c]) * A(v[c]);
    }
    return sum;
  }
}

// `grid` covers the channels of one head.
template <class T, int Width>
void dot_rows(Executor& ex, const LaneGrid<Width>& grid, const Tensor& left_features,
              const Tensor& left_index, const Tensor& right_features, const Tensor& right_index,
              const Tensor& output) {
  using A = Accumulator<T>;
  const int64_t pairs = output.size(0), heads = output.size(1), channels = left_features.size(1);
  const int64_t left_count = left_features.size(0), right_count = right_features.size(0);
  const T* left = left_features.data<T>("left", {kAny, channels});
  const T* right = right_features.data<T>("right", {kAny, channels});
  const int32_t* left_rows = left_index.data_or_null<int32_t>("left_rows", {pairs});
  const int32_t* right_rows = right_index.data_or_null<int32_t>("right_rows", {pairs});
  A* out = output.data<A>("out", {pairs, heads});
  ex.for_each(
      pairs * heads,
      SE_LAMBDA(int64_t item) {
        const int64_t pair = item / heads, head = item % heads;
        const int64_t a = left_rows ? left_rows[pair] : pair,
                      b = right_rows ? right_rows[pair] : pair;
        const bool is_pair = in_range(a, left_count) && in_range(b, right_count);
        out[item] = is_pair
                        ? dot<Width>(left, a * heads + head, right, b * heads + head, grid.channels)
                        : 0;
      },
      grid.channels + 1);
}

}  // namespace

std::tuple<Buffer<int64_t>, Buffer<int32_t>> group_pairs(Executor& ex, const Tensor& pair_targets,
                                                         int64_t rows) {
  const int32_t* targets = pair_targets.data<int32_t>("targets", {kAny});
  const int64_t pairs = pair_targets.size(0);
  require(pairs < kMaxRows && in_range(rows, kMaxRows), "a reduction over ", pairs, " pairs into ",
          rows, " rows is beyond the limit of ", kMaxRows - 1);
  const Buffer<int64_t> start_storage = ex.allocate<int64_t>(rows + 1);
  const Buffer<int32_t> member_storage = ex.allocate<int32_t>(pairs);
  int64_t* starts = start_storage.data;
  int32_t* members = member_storage.data;
#ifndef __CUDACC__
  if (!ex.wide()) {
    group_by_counting(ex, targets, pairs, rows, starts, members);
    return {start_storage, member_storage};
  }
#endif
  const Buffer<uint64_t> key_storage = ex.scratch<uint64_t>(pairs);
  uint64_t* keys = key_storage.data;
  ex.for_each(
      pairs, SE_LAMBDA(int64_t pair) {
        keys[pair] = in_range(targets[pair], rows) ? targets[pair] : rows;
        members[pair] = int32_t(pair);
      });
  ex.sort_pairs(keys, members, pairs, 64 - __builtin_clzll(rows | 1));
  ex.for_each(
      rows + 1,
      SE_LAMBDA(int64_t row) {
        starts[row] = partition_point(0, pairs, [&](int64_t i) {
          count_steps(1);
          return keys[i] < uint64_t(row);
        });
      },
      16);
  return {start_storage, member_storage};
}

void gather_sum(Executor& ex, const Tensor& features, const Tensor& sources, const Tensor& starts,
                const Tensor& members, int64_t pairs, int64_t longest, const Tensor& weights,
                const Tensor& winners, bool mean, const Tensor& out) {
  dispatch_features(features.dtype, [&](auto tag) {
    using T = decltype(tag);
    const int64_t channels = out.size(1), heads = weights ? weights.size(1) : 1;
    const Sum<T> sum{{features, sources, starts, members, pairs, longest, out},
                     weights.data_or_null<Accumulator<T>>("weights", {pairs, heads}),
                     heads,
                     head_width(channels, heads),
                     mean,
                     out.data<T>("out", {kAny, channels})};
    const int32_t* won = winners.data_or_null<int32_t>("winners", {sum.pairs.rows, channels});
    dispatch_lanes<T>(ex, channels, sum.head_width, {features.pointer, won, sum.out},
                      [&](auto grid) { sum_rows(ex, grid, sum, won); });
  });
}

void gather_max(Executor& ex, const Tensor& features, const Tensor& sources, const Tensor& starts,
                const Tensor& members, int64_t pairs, int64_t longest, const Tensor& out,
                const Tensor& winners, bool smallest) {
  dispatch_features(features.dtype, [&](auto tag) {
    using T = decltype(tag);
    const int64_t channels = out.size(1);
    const Maximum<T> op{{features, sources, starts, members, pairs, longest, out},
                        out.data<T>("out", {kAny, channels}),
                        winners.data<int32_t>("winners", {out.size(0), channels}),
                        Accumulator<T>(smallest ? -1 : 1)};
    dispatch_lanes<T>(ex, channels, channels, {features.pointer, op.out, op.winners},
                      [&](auto grid) { max_rows(ex, grid, op); });
  });
}

void pair_dot(Executor& ex, const Tensor& left, const Tensor& left_rows, const Tensor& right,
              const Tensor& right_rows, const Tensor& out) {
  dispatch_features(left.dtype, [&](auto tag) {
    using T = decltype(tag);
    const int64_t width = head_width(left.size(1), out.size(1));
    dispatch_lanes<T>(ex, width, width, {left.pointer, right.pointer}, [&](auto grid) {
      dot_rows<T>(ex, grid, left, left_rows, right, right_rows, out);
    });
  });
}

}  // namespace se
