#include "kernels/reduce.h"

#include "kernels/lanes.h"

#ifndef __CUDACC__
#include "kernels/cpu/sum.h"
#endif

namespace se {
namespace {

template <class T>
struct Gather {
  const T* features;
  const int32_t* sources;
  int64_t rows;
  LaneGrid grid;
  Segments segments;

  Gather(const Tensor& features, const Tensor& sources, const Tensor& starts, const Tensor& members,
         int64_t pairs, const Tensor& out)
      : features(features.data<T>("features", {kAny, out.size(1)})),
        sources(sources.data_or_null<int32_t>("sources", {pairs})),
        rows(features.size(0)),
        grid(out.size(1)),
        segments(starts, members, out.size(0), pairs) {}

  // The row that a pair reads, or -1.
  SE_HD int64_t source(int64_t pair) const {
    if (!in_range(pair, segments.entries)) return -1;
    const int64_t row = sources ? sources[pair] : pair;
    return in_range(row, rows) ? row : -1;
  }
  int64_t items() const { return segments.count * segments.parts * grid.runs; }
  int64_t cost() const { return segments.part_cost() * grid.cost(); }
  int64_t partial_size() const {
    return segments.parts > 1 ? segments.count * segments.parts * grid.channels : 0;
  }
};

template <class T>
void sum_rows(Executor& ex, const Gather<T>& gather, const Tensor& pair_weights,
              const Tensor& winning_pairs, bool mean, const Tensor& output) {
  using A = Accumulator<T>;
  const int64_t channels = gather.grid.channels, parts = gather.segments.parts;
  const A* weights = pair_weights.data_or_null<A>("weights", {gather.segments.entries, kAny});
  const int64_t heads = pair_weights ? pair_weights.size(1) : 1;
  require(heads > 0 && channels % heads == 0, heads, " heads do not divide ", channels,
          " channels");
  const int64_t head_width = channels / heads;
  const int32_t* winners = winning_pairs.data_or_null<int32_t>("winners", {gather.rows, channels});
  T* out = output.data<T>("out", {kAny, channels});
  const Buffer<A> storage = ex.scratch<A>(gather.partial_size());
  A* partial = storage.data;

  int64_t items = gather.items();
#ifndef __CUDACC__
  if (!ex.wide() && !winners && heads == 1) {
    sum_parts_on_host(ex, gather.features, gather.rows, channels, gather.sources, gather.segments,
                      weights, mean, parts > 1 ? partial : out);
    items = 0;
  }
#endif
  ex.for_each(
      items,
      SE_LAMBDA(int64_t item) {
        const int64_t part = gather.grid.row(item), first = gather.grid.first(item);
        const int width = gather.grid.width(first);
        const int64_t begin = gather.segments.part_start(part),
                      end = gather.segments.part_start(part + 1);
        A sums[kLanes];
        for (int c = 0; c < width; ++c) sums[c] = 0;
        for (int64_t place = begin; place < end; ++place) {
          const int64_t pair = gather.segments.member(place), row = gather.source(pair);
          if (row < 0) continue;
          const T* values = gather.features + row * channels + first;
          if (winners) {
            const int32_t* winner = winners + row * channels + first;
            for (int c = 0; c < width; ++c) {
              const A value = A(values[c]);
              sums[c] += winner[c] == int32_t(pair) ? value : A(0);
            }
          } else if (weights) {
            for (int64_t c = 0, head = heads == 1 ? 0 : first / head_width; c < width; ++head) {
              const A weight = weights[pair * heads + head];
              const int64_t stop = lesser<int64_t>(width, (head + 1) * head_width - first);
              for (; c < stop; ++c) sums[c] += weight * A(values[c]);
            }
          } else {
            for (int c = 0; c < width; ++c) sums[c] += A(values[c]);
          }
        }
        if (parts > 1) {
          for (int c = 0; c < width; ++c) partial[part * channels + first + c] = sums[c];
        } else if (mean && end - begin > 1) {
          for (int c = 0; c < width; ++c)
            out[part * channels + first + c] = T(sums[c] / A(end - begin));
        } else {
          for (int c = 0; c < width; ++c) out[part * channels + first + c] = T(sums[c]);
        }
      },
      gather.cost());

  ex.for_each(
      parts > 1 ? gather.segments.count * channels : 0,
      SE_LAMBDA(int64_t item) {
        const int64_t row = item / channels, channel = item % channels;
        double sum = 0;
        for (int64_t part = row * parts; part < (row + 1) * parts; ++part)
          sum += partial[part * channels + channel];
        out[item] = T(A(mean ? sum / greater<int64_t>(gather.segments.size(row), 1) : sum));
      },
      parts);
}

template <class A>
SE_HD bool beats(A value, A best) {
  return (value > best) | ((value != value) & (best == best));
}

template <class T>
void max_rows(Executor& ex, const Gather<T>& gather, const Tensor& output,
              const Tensor& winning_pairs) {
  using A = Accumulator<T>;
  const int64_t channels = gather.grid.channels, parts = gather.segments.parts;
  T* out = output.data<T>("out", {kAny, channels});
  int32_t* winners = winning_pairs.data<int32_t>("winners", {gather.segments.count, channels});
  const Buffer<T> value_storage = ex.scratch<T>(gather.partial_size());
  const Buffer<int32_t> winner_storage = ex.scratch<int32_t>(gather.partial_size());
  T* part_values = parts > 1 ? value_storage.data : out;
  int32_t* part_winners = parts > 1 ? winner_storage.data : winners;

  ex.for_each(
      gather.items(),
      SE_LAMBDA(int64_t item) {
        const int64_t part = gather.grid.row(item), first = gather.grid.first(item);
        const int width = gather.grid.width(first);
        const int64_t end = gather.segments.part_start(part + 1);
        A best[kLanes];
        int32_t winner[kLanes];
        bool seen = false;
        for (int64_t place = gather.segments.part_start(part); place < end; ++place) {
          const int64_t pair = gather.segments.member(place), row = gather.source(pair);
          if (row < 0) continue;
          const T* values = gather.features + row * channels + first;
          if (seen) {
            for (int c = 0; c < width; ++c) {
              const A value = A(values[c]), old = best[c];
              const bool wins = beats(value, old);
              winner[c] ^=
                  (winner[c] ^ int32_t(pair)) & -int32_t(wins);  // Branch-free, to vectorise.
              best[c] = wins ? value : old;
            }
          } else {
            for (int c = 0; c < width; ++c) best[c] = A(values[c]), winner[c] = int32_t(pair);
          }
          seen = true;
        }
        for (int c = 0; c < width; ++c)
          part_values[part * channels + first + c] = T(seen ? best[c] : A(0));
        for (int c = 0; c < width; ++c)
          part_winners[part * channels + first + c] = seen ? winner[c] : -1;
      },
      gather.cost());

  ex.for_each(
      parts > 1 ? gather.segments.count * channels : 0,
      SE_LAMBDA(int64_t item) {
        int64_t best = item / channels * parts * channels + item % channels;
        for (int64_t part = 1, at = best + channels; part < parts; ++part, at += channels) {
          if (part_winners[at] < 0) continue;
          if (part_winners[best] < 0 || beats(A(part_values[at]), A(part_values[best]))) best = at;
        }
        out[item] = part_values[best];
        winners[item] = part_winners[best];
      },
      parts);
}

template <class T>
void dot_rows(Executor& ex, const Tensor& left_features, const Tensor& left_index,
              const Tensor& right_features, const Tensor& right_index, const Tensor& output) {
  using A = Accumulator<T>;
  const int64_t pairs = output.size(0), heads = output.size(1), channels = left_features.size(1);
  require(heads > 0 && channels % heads == 0, heads, " heads do not divide ", channels,
          " channels");
  const int64_t width = channels / heads;
  const int64_t left_count = left_features.size(0), right_count = right_features.size(0);
  const T* left = left_features.data<T>("left", {kAny, channels});
  const T* right = right_features.data<T>("right", {kAny, channels});
  const int32_t* left_rows = left_index.data_or_null<int32_t>("left_rows", {pairs});
  const int32_t* right_rows = right_index.data_or_null<int32_t>("right_rows", {pairs});
  A* out = output.data<A>("out", {pairs, heads});
  ex.for_each(
      pairs * heads,
      SE_LAMBDA(int64_t item) {
        const int64_t pair = item / heads, first = item % heads * width;
        const int64_t a = left_rows ? left_rows[pair] : pair,
                      b = right_rows ? right_rows[pair] : pair;
        A sum = 0;
        if (in_range(a, left_count) && in_range(b, right_count)) {
          for (int64_t c = first; c < first + width; ++c)
            sum += A(left[a * channels + c]) * A(right[b * channels + c]);
        }
        out[item] = sum;
      },
      width + 1);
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
  const Buffer<uint64_t> key_storage = ex.scratch<uint64_t>(pairs);
  int64_t* starts = start_storage.data;
  int32_t* members = member_storage.data;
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
        starts[row] = partition_point(0, pairs, [&](int64_t i) { return keys[i] < uint64_t(row); });
      },
      16);
  return {start_storage, member_storage};
}

void gather_sum(Executor& ex, const Tensor& features, const Tensor& sources, const Tensor& starts,
                const Tensor& members, int64_t pairs, const Tensor& weights, const Tensor& winners,
                bool mean, const Tensor& out) {
  dispatch_features(features.dtype, [&](auto tag) {
    const Gather<decltype(tag)> gather(features, sources, starts, members, pairs, out);
    sum_rows(ex, gather, weights, winners, mean, out);
  });
}

void gather_max(Executor& ex, const Tensor& features, const Tensor& sources, const Tensor& starts,
                const Tensor& members, int64_t pairs, const Tensor& out, const Tensor& winners) {
  dispatch_features(features.dtype, [&](auto tag) {
    const Gather<decltype(tag)> gather(features, sources, starts, members, pairs, out);
    max_rows(ex, gather, out, winners);
  });
}

void pair_dot(Executor& ex, const Tensor& left, const Tensor& left_rows, const Tensor& right,
              const Tensor& right_rows, const Tensor& out) {
  dispatch_features(left.dtype, [&](auto tag) {
    dot_rows<decltype(tag)>(ex, left, left_rows, right, right_rows, out);
  });
}

}  // namespace se
