#include "kernels/normalize.h"

#include "kernels/lanes.h"

namespace se {
namespace {

template <class T>
void find_moments(Executor& ex, const Tensor& features, const Tensor& starts, const Tensor& members,
                  const Tensor& output) {
  using A = Accumulator<T>;
  const int64_t rows = features.size(0), channels = features.size(1), count = output.size(1);
  const T* x = features.data<T>("features", {rows, channels});
  double* out = output.data<double>("out", {2, count, channels});
  const Segments segments(starts, members, count, rows);
  const LaneGrid grid(channels);
  // Per part: its first row, and the sum and the sum of squares of the distances from that row.
  const Buffer<A> storage = ex.scratch<A>(count * segments.parts * 3 * channels);
  A* partial = storage.data;
  ex.for_each(
      count * segments.parts * grid.runs,
      SE_LAMBDA(int64_t item) {
        const int64_t part = grid.row(item), first = grid.first(item);
        const int width = grid.width(first);
        const int64_t begin = segments.part_start(part), end = segments.part_start(part + 1);
        A pivot[kLanes], sum[kLanes], squares[kLanes];
        for (int c = 0; c < width; ++c) pivot[c] = sum[c] = squares[c] = 0;
        for (int64_t place = begin; place < end; ++place) {
          if (!in_range(segments.member(place), rows)) continue;
          const T* values = x + segments.member(place) * channels + first;
          for (int c = 0; place == begin && c < width; ++c) pivot[c] = A(values[c]);
          for (int c = 0; c < width; ++c) {
            const A distance = A(values[c]) - pivot[c];
            sum[c] += distance;
            squares[c] += distance * distance;
          }
        }
        A* result = partial + part * 3 * channels + first;
        for (int c = 0; c < width; ++c) {
          result[c] = pivot[c];
          result[channels + c] = sum[c];
          result[2 * channels + c] = squares[c];
        }
      },
      segments.part_cost() * grid.cost());

  ex.for_each(
      count * grid.runs,
      SE_LAMBDA(int64_t item) {
        const int64_t segment = grid.row(item), first = grid.first(item);
        const int width = grid.width(first);
        const double size = greater<int64_t>(segments.size(segment), 1);
        double mean[kLanes], spread[kLanes];
        for (int c = 0; c < width; ++c) mean[c] = spread[c] = 0;
        for (int pass = 0; pass < 2; ++pass) {
          for (int64_t part = segment * segments.parts; part < (segment + 1) * segments.parts;
               ++part) {
            const double n = segments.part_start(part + 1) - segments.part_start(part);
            const A* result = partial + part * 3 * channels + first;
            for (int c = 0; pass == 0 && c < width; ++c)
              mean[c] += n * result[c] + result[channels + c];
            for (int c = 0; pass == 1 && c < width; ++c) {
              const double gap = result[c] - mean[c];
              spread[c] += result[2 * channels + c] + gap * (2.0 * result[channels + c] + n * gap);
            }
          }
          for (int c = 0; pass == 0 && c < width; ++c) mean[c] /= size;
        }
        for (int c = 0; c < width; ++c) {
          out[segment * channels + first + c] = mean[c];
          out[(count + segment) * channels + first + c] = greater(spread[c] / size, 0.0);
        }
      },
      segments.parts * grid.cost());
}

// (x - mean) * factor + shift in the working precision: [segments, 3, channels] holding the rounded
// mean, the factor, and the shift with the mean's rounding error folded in.
template <class A>
Buffer<A> line_coefficients(Executor& ex, const Tensor& means, const Tensor& factors,
                            const Tensor& shifts, int64_t channels) {
  const int64_t count = means.size(0);
  const double* mean = means.data<double>("mean", {count, channels});
  const double* factor = factors.data<double>("scale", {count, channels});
  const double* shift = shifts.data<double>("shift", {count, channels});
  const Buffer<A> storage = ex.scratch<A>(count * 3 * channels);
  A* out = storage.data;
  ex.for_each(
      count * channels, SE_LAMBDA(int64_t item) {
        A* result = out + item / channels * 3 * channels + item % channels;
        result[0] = A(mean[item]);
        result[channels] = A(factor[item]);
        const double lost = mean[item] - result[0];
        result[2 * channels] = A(lost == 0 ? shift[item] : shift[item] - lost * factor[item]);
      });
  return storage;
}

SE_HD int64_t segment_of(const int32_t* items, int64_t row, int64_t count) {
  return items && in_range(items[row], count) ? items[row] : 0;
}

template <class T>
void normalize_rows(Executor& ex, const Tensor& features, const Tensor& row_items,
                    const Tensor& mean, const Tensor& scale, const Tensor& shift,
                    const Tensor& added, bool relu, const Tensor& output) {
  using A = Accumulator<T>;
  const int64_t rows = features.size(0), channels = features.size(1), count = mean.size(0);
  require(count > 0 || rows == 0, "rows need at least one segment");
  const T* x = features.data<T>("features", {rows, channels});
  const T* residual = added.data_or_null<T>("residual", {rows, channels});
  const int32_t* items = row_items.data_or_null<int32_t>("items", {rows});
  T* out = output.data<T>("out", {rows, channels});
  const Buffer<A> storage = line_coefficients<A>(ex, mean, scale, shift, channels);
  const A* coefficients = storage.data;
  const LaneGrid grid(channels);
  ex.for_each(
      rows * grid.runs,
      SE_LAMBDA(int64_t item) {
        const int64_t row = grid.row(item), first = grid.first(item), at = row * channels + first;
        const A* line = coefficients + segment_of(items, row, count) * 3 * channels + first;
        T* __restrict__ result = out + at;
        for (int c = 0, width = grid.width(first); c < width; ++c) {
          A value = (A(x[at + c]) - line[c]) * line[channels + c] + line[2 * channels + c];
          if (residual) value += A(residual[at + c]);
          result[c] = T(relu && value < 0 ? A(0) : value);
        }
      },
      grid.cost());
}

template <class T>
SE_HD Accumulator<T> gated_gradient(const T* grad, const T* gate, int64_t at) {
  using A = Accumulator<T>;
  const A value = A(grad[at]);
  return gate && A(gate[at]) <= 0 ? A(0) : value;
}

template <class T>
void sum_gradients(Executor& ex, const Tensor& gradient, const Tensor& gating,
                   const Tensor& features, const Tensor& starts, const Tensor& members,
                   const Tensor& means, const Tensor& output) {
  using A = Accumulator<T>;
  const int64_t rows = features.size(0), channels = features.size(1), count = means.size(0);
  const T* x = features.data<T>("features", {rows, channels});
  const T* grad = gradient.data<T>("grad", {rows, channels});
  const T* gate = gating.data_or_null<T>("gate", {rows, channels});
  const double* mean = means.data<double>("mean", {count, channels});
  double* out = output.data<double>("out", {2, count, channels});
  const Segments segments(starts, members, count, rows);
  const LaneGrid grid(channels);
  const Buffer<A> storage = ex.scratch<A>(count * segments.parts * 2 * channels);
  A* partial = storage.data;
  ex.for_each(
      count * segments.parts * grid.runs,
      SE_LAMBDA(int64_t item) {
        const int64_t part = grid.row(item), first = grid.first(item);
        const int width = grid.width(first);
        A centre[kLanes], sum[kLanes], product[kLanes];
        for (int c = 0; c < width; ++c) {
          centre[c] = A(mean[part / segments.parts * channels + first + c]);
          sum[c] = product[c] = 0;
        }
        for (int64_t place = segments.part_start(part), end = segments.part_start(part + 1);
             place < end; ++place) {
          if (!in_range(segments.member(place), rows)) continue;
          const int64_t at = segments.member(place) * channels + first;
          for (int c = 0; c < width; ++c) {
            const A g = gated_gradient(grad, gate, at + c);
            sum[c] += g;
            product[c] += g * (A(x[at + c]) - centre[c]);
          }
        }
        A* result = partial + part * 2 * channels + first;
        for (int c = 0; c < width; ++c) result[c] = sum[c], result[channels + c] = product[c];
      },
      segments.part_cost() * grid.cost());

  ex.for_each(
      count * channels,
      SE_LAMBDA(int64_t item) {
        const A* result =
            partial + item / channels * segments.parts * 2 * channels + item % channels;
        double sum = 0, product = 0;
        for (int64_t part = 0; part < segments.parts; ++part, result += 2 * channels) {
          sum += result[0];
          product += result[channels];
        }
        out[item] = sum;
        const double lost = mean[item] - A(mean[item]);
        out[count * channels + item] = lost == 0 ? product : product - lost * sum;
      },
      segments.parts);
}

template <class T>
void backward_rows(Executor& ex, const Tensor& gradient, const Tensor& gating,
                   const Tensor& features, const Tensor& row_items, const Tensor& mean,
                   const Tensor& scale, const Tensor& slope, const Tensor& shift,
                   const Tensor& output, const Tensor& gated_output) {
  using A = Accumulator<T>;
  const int64_t rows = features.size(0), channels = features.size(1), count = mean.size(0);
  require(count > 0 || rows == 0, "rows need at least one segment");
  const T* x = features.data<T>("features", {rows, channels});
  const T* grad = gradient.data<T>("grad", {rows, channels});
  const T* gate = gating.data_or_null<T>("gate", {rows, channels});
  const int32_t* items = row_items.data_or_null<int32_t>("items", {rows});
  T* out = output.data<T>("out", {rows, channels});
  T* gated = gated_output.data_or_null<T>("gated", {rows, channels});
  const Buffer<A> line_storage = line_coefficients<A>(ex, mean, slope, shift, channels);
  const Buffer<A> scale_storage = line_coefficients<A>(ex, mean, scale, shift, channels);
  const A *lines = line_storage.data, *scales = scale_storage.data + channels;
  const LaneGrid grid(channels);
  ex.for_each(
      rows * grid.runs,
      SE_LAMBDA(int64_t item) {
        const int64_t row = grid.row(item), first = grid.first(item), at = row * channels + first;
        const int64_t segment = segment_of(items, row, count) * 3 * channels + first;
        const A *line = lines + segment, *factor = scales + segment;
        const int width = grid.width(first);
        T* __restrict__ result = out + at;
        for (int c = 0; c < width; ++c) {
          result[c] = T(gated_gradient(grad, gate, at + c) * factor[c] +
                        ((A(x[at + c]) - line[c]) * line[channels + c] + line[2 * channels + c]));
        }
        for (int c = 0; gated && c < width; ++c)
          gated[at + c] = T(gated_gradient(grad, gate, at + c));
      },
      grid.cost());
}

}  // namespace

void moments(Executor& ex, const Tensor& x, const Tensor& starts, const Tensor& members,
             const Tensor& out) {
  dispatch_features(x.dtype,
                    [&](auto tag) { find_moments<decltype(tag)>(ex, x, starts, members, out); });
}

void normalize(Executor& ex, const Tensor& x, const Tensor& items, const Tensor& mean,
               const Tensor& scale, const Tensor& shift, const Tensor& residual, bool relu,
               const Tensor& out) {
  dispatch_features(x.dtype, [&](auto tag) {
    normalize_rows<decltype(tag)>(ex, x, items, mean, scale, shift, residual, relu, out);
  });
}

void gradient_sums(Executor& ex, const Tensor& grad, const Tensor& gate, const Tensor& x,
                   const Tensor& starts, const Tensor& members, const Tensor& mean,
                   const Tensor& out) {
  dispatch_features(x.dtype, [&](auto tag) {
    sum_gradients<decltype(tag)>(ex, grad, gate, x, starts, members, mean, out);
  });
}

void normalize_backward(Executor& ex, const Tensor& grad, const Tensor& gate, const Tensor& x,
                        const Tensor& items, const Tensor& mean, const Tensor& scale,
                        const Tensor& slope, const Tensor& shift, const Tensor& out,
                        const Tensor& gated) {
  dispatch_features(x.dtype, [&](auto tag) {
    backward_rows<decltype(tag)>(ex, grad, gate, x, items, mean, scale, slope, shift, out, gated);
  });
}

}  // namespace se
