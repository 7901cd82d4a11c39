#include "kernels/statistics.h"

#include "kernels/segments.h"

namespace se {
namespace {

// What both reductions share: two sums for each channel, over a list that holds each row once.
struct TwoSums {
  struct alignas(16) Node {
    double first, second;
  };
  template <int Width>
  using Leaf = Pack<Node, Width>;
  static constexpr int kHostLeafBits = 8;

  Segments segments;

  SE_HD static Node join(Node earlier, Node later) {
    return {earlier.first + later.first, earlier.second + later.second};
  }

  SE_HD int64_t row_at(int64_t place) const {
    const int64_t row = segments.member(place);
    return in_range(row, segments.entries) ? row : 0;
  }

  // Adds terms(load(row), c) for Rows rows. A GPU has all their loads under way at once.
  template <int Rows, class Lanes, class A, class Load, class Terms>
  SE_HD void add_rows(const Lanes& run, int64_t place, const Load& load, const Terms& terms,
                      A* first, A* second) const {
    int64_t rows[Rows];
    for (int i = 0; i < Rows; ++i) rows[i] = row_at(place + i);
    decltype(load(0)) loaded[Rows];
    for (int i = 0; i < Rows; ++i) loaded[i] = load(rows[i]);
    for (int c = 0, width = run.width(); c < width; ++c) {
      Pack<A, 2> sums = terms(loaded[0], c);
      for (int i = 1; i < Rows; ++i) {
        const Pack<A, 2> next = terms(loaded[i], c);
        sums[0] += next[0], sums[1] += next[1];
      }
      first[c] += sums[0], second[c] += sums[1];
    }
  }

  template <int Rows, class Lanes, class A, class Load, class Terms>
  SE_HD void sum_part(const Lanes& run, const Part& part, const Load& load, const Terms& terms,
                      A* first, A* second) const {
    int64_t place = part.begin;
    for (; place + Rows <= part.end; place += Rows)
      add_rows<Rows>(run, place, load, terms, first, second);
    for (; place < part.end; ++place) add_rows<1>(run, place, load, terms, first, second);
  }

  // The same part, for the host's vector kernels.
  template <class T, class A>
  simd::ColumnSums<T> host_part(const Run<kHostRun>& run, const Part& part, const T* x,
                                const A* centre, A* first, A* second) const {
    return {segments.members,
            part.begin,
            part.end,
            segments.entries,
            run.channels,
            run.width(),
            x + run.first,
            centre,
            first,
            second};
  }
};

// Sums the distances from the segment's first row, and their squares.
template <class T>
struct Moments : TwoSums {
  using A = Accumulator<T>;

  const T* x;
  double* out;
  bool counts;

  template <int Width>
  SE_HD void gather(const Run<Width>& run, const Part& part, Leaf<Width>& leaf) const {
    if (part.begin >= part.end) {
      for (int c = 0; c < run.width(); ++c) leaf[c] = {};
      return;
    }
    // The part's own first row serves in the working precision: the segment's may be an outlier.
    const auto first_row = run.widened(run.load(x, row_at(part.begin)));
    const auto origin = run.widened(run.load(x, row_at(segments.start(part.segment))));
    A pivot[Width] = {}, sum[Width] = {}, squares[Width] = {};
    for (int c = 0; c < run.width(); ++c) pivot[c] = A(first_row[c]);
    if constexpr (Run<Width>::kPacked) {
      sum_part<8>(
          run, part, [&](int64_t row) { return run.load(x, row); },
          [&](const auto& values, int c) {
            const A distance = A(values[c]) - pivot[c];
            return Pack<A, 2>{{distance, distance * distance}};
          },
          sum, squares);
    } else {
      row_kernels<T>().sum_distances(host_part(run, part, x, pivot, sum, squares));
    }
    const double size = part.end - part.begin;
    for (int c = 0; c < run.width(); ++c) {
      const double gap = double(pivot[c]) - A(origin[c]);
      leaf[c] = {sum[c] + size * gap, squares[c] + gap * (2.0 * sum[c] + size * gap)};
    }
  }

  template <int Width, class Sums>
  SE_HD void finish(const Run<Width>& run, int64_t segment, const Sums& sums) const {
    const double size = segments.size(segment);
    const int64_t plane = segments.count * run.channels;
    const T* origin = size > 0 ? x + row_at(segments.start(segment)) * run.channels : nullptr;
    for (int c = 0; c < run.width(); ++c) {
      double* result = out + segment * run.channels + run.first + c;
      const double gap = origin ? sums[c].first / size : 0;
      result[0] = origin ? A(origin[run.first + c]) + gap : 0;
      result[plane] = origin ? greater(sums[c].second / size - gap * gap, 0.0) : 0;
      if (counts) result[2 * plane] = size;
    }
  }
};

template <class T>
struct GradientSums : TwoSums {
  using A = Accumulator<T>;

  const T *grad, *gate, *x;
  const double* mean;
  double* out;

  template <bool Gated, int Width>
  SE_HD void sum_terms(const Run<Width>& run, const Part& part, const A* centre, A* sum,
                       A* product) const {
    struct Row {
      typename Run<Width>::template Values<T> grad, x, gate;
    };
    sum_part<4>(
        run, part,
        [&](int64_t at) {
          Row row{run.load(grad, at), run.load(x, at), {}};
          if (Gated) row.gate = run.load(gate, at);
          return row;
        },
        [&](const Row& row, int c) {
          const A value = A(row.grad[c]), g = Gated && A(row.gate[c]) <= 0 ? A(0) : value;
          return Pack<A, 2>{{g, g * (A(row.x[c]) - centre[c])}};
        },
        sum, product);
  }

  template <int Width>
  SE_HD void gather(const Run<Width>& run, const Part& part, Leaf<Width>& leaf) const {
    A centre[Width] = {}, sum[Width] = {}, product[Width] = {};
    for (int c = 0; c < run.width(); ++c)
      centre[c] = A(mean[part.segment * run.channels + run.first + c]);
    if constexpr (Run<Width>::kPacked) {
      gate ? sum_terms<true>(run, part, centre, sum, product)
           : sum_terms<false>(run, part, centre, sum, product);
    } else {
      row_kernels<T>().sum_gradients(host_part(run, part, x, centre, sum, product),
                                     grad + run.first, gate ? gate + run.first : nullptr);
    }
    for (int c = 0; c < run.width(); ++c) leaf[c] = {sum[c], product[c]};
  }

  template <int Width, class Sums>
  SE_HD void finish(const Run<Width>& run, int64_t segment, const Sums& sums) const {
    for (int c = 0; c < run.width(); ++c) {
      const int64_t at = segment * run.channels + run.first + c;
      const double lost = mean[at] - A(mean[at]), sum = sums[c].first, product = sums[c].second;
      out[at] = sum;
      out[segments.count * run.channels + at] = lost == 0 ? product : product - lost * sum;
    }
  }
};

}  // namespace

void moments(Executor& ex, const Tensor& x, const Tensor& starts, const Tensor& members,
             const Tensor& out) {
  dispatch_features(x.dtype, [&](auto tag) {
    using T = decltype(tag);
    const int64_t rows = x.size(0), channels = x.size(1), count = out.size(1);
    const bool counts = out.size(0) == 3;
    const Moments<T> op{{Segments(starts, members, count, rows)},
                        x.data<T>("features", {rows, channels}),
                        out.data<double>("out", {2 + counts, count, channels}),
                        counts};
    dispatch_lanes<T>(ex, channels, channels, {op.x},
                      [&](auto grid) { reduce_segments(ex, op.segments, grid, op); });
  });
}

void gradient_sums(Executor& ex, const Tensor& grad, const Tensor& gate, const Tensor& x,
                   const Tensor& starts, const Tensor& members, const Tensor& mean,
                   const Tensor& out) {
  dispatch_features(x.dtype, [&](auto tag) {
    using T = decltype(tag);
    const int64_t rows = x.size(0), channels = x.size(1), count = mean.size(0);
    const GradientSums<T> op{{Segments(starts, members, count, rows)},
                             grad.data<T>("grad", {rows, channels}),
                             gate.data_or_null<T>("gate", {rows, channels}),
                             x.data<T>("features", {rows, channels}),
                             mean.data<double>("mean", {count, channels}),
                             out.data<double>("out", {2, count, channels})};
    dispatch_lanes<T>(ex, channels, channels, {op.grad, op.gate, op.x},
                      [&](auto grid) { reduce_segments(ex, op.segments, grid, op); });
  });
}

}  // namespace se
