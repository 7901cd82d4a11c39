#include "kernels/normalize.h"

#include <cmath>

#include "kernels/lanes.h"

namespace se {
namespace {

// The coefficients of (x - mean) * factor + shift + g * scale, in the working precision.
template <class A>
struct Lines {
  enum { kCentre, kFactor, kShift, kScale, kPlanes };

  A* table;  // [count, kPlanes, channels]
  int64_t count, channels;

  // The error of rounding the mean goes into the shift.
  SE_HD void set(int64_t at, double mean, double factor, double shift, double scale) const {
    const double lost = mean - A(mean);
    A* line = table + at / channels * kPlanes * channels + at % channels;
    line[kCentre * channels] = A(mean);
    line[kFactor * channels] = A(factor);
    line[kShift * channels] = A(lost == 0 ? shift : shift - lost * factor);
    line[kScale * channels] = A(scale);
  }
  // The [kPlanes, channels] of a row's segment.
  SE_HD const A* of(const int32_t* items, int64_t row) const {
    return items && in_range(items[row], count) ? table + items[row] * channels * kPlanes : table;
  }
};

// Calls body(T{}, lines), with room for the lines of `count` segments.
template <class Body>
void with_lines(Executor& ex, const Tensor& x, int64_t count, const Body& body) {
  require(count > 0 || x.size(0) == 0, "rows need at least one segment");
  dispatch_features(x.dtype, [&](auto tag) {
    using A = Accumulator<decltype(tag)>;
    const Buffer<A> storage = ex.scratch<A>(Lines<A>::kPlanes * count * x.size(1));
    body(tag, Lines<A>{storage.data, count, x.size(1)});
  });
}

template <class A>
void copy_lines(Executor& ex, const Lines<A>& lines, const Tensor& means, const Tensor& factors,
                const Tensor& shifts, const Tensor& scales) {
  const double* mean = means.data<double>("mean", {lines.count, lines.channels});
  const double* factor = factors.data<double>("factor", {lines.count, lines.channels});
  const double* shift = shifts.data<double>("shift", {lines.count, lines.channels});
  const double* scale = scales.data<double>("scale", {lines.count, lines.channels});
  ex.for_each(
      lines.count * lines.channels,
      SE_LAMBDA(int64_t at) { lines.set(at, mean[at], factor[at], shift[at], scale[at]); });
}

#ifndef __CUDACC__
// The host's vector kernels take whole rows, several at a time.
template <class Job>
void run_on_rows(Executor& ex, int64_t rows, void (*kernel)(const Job&, int64_t, int64_t),
                 const Job& job) {
  const int64_t cost = job.lines.channels / 4 + 1, step = ceil_div(512, cost);
  ex.for_each(
      ceil_div(rows, step), [&](int64_t i) { kernel(job, i * step, lesser(rows, (i + 1) * step)); },
      step * cost);
}
#endif

template <class T, int Width>
void write_rows(Executor& ex, const LaneGrid<Width>& grid, int64_t rows, const T* x,
                const int32_t* items, const Lines<Accumulator<T>>& lines, const T* residual,
                bool relu, T* out) {
  using A = Accumulator<T>;
  ex.for_each(
      rows * grid.runs,
      SE_LAMBDA(int64_t item) {
        const Run<Width> run = grid[item];
        const auto values = run.load(x, run.row);
        const auto added = residual ? run.load(residual, run.row) : values;
        const A* line = lines.of(items, run.row);
        const auto centre = run.load(line, Lines<A>::kCentre);
        const auto factor = run.load(line, Lines<A>::kFactor);
        const auto shift = run.load(line, Lines<A>::kShift);
        run.store(out, run.row, [&](int c) {
          A value = (A(values[c]) - centre[c]) * factor[c] + shift[c];
          if (residual) value += A(added[c]);
          return relu && value < 0 ? A(0) : value;
        });
      },
      grid.cost());
}

template <class T>
void normalize_rows(Executor& ex, const Tensor& features, const Tensor& row_items,
                    const Lines<Accumulator<T>>& lines, const Tensor& added, bool relu,
                    const Tensor& output) {
  const int64_t rows = features.size(0), channels = lines.channels;
  const T* x = features.data<T>("features", {rows, channels});
  const T* residual = added.data_or_null<T>("residual", {rows, channels});
  const int32_t* items = row_items.data_or_null<int32_t>("items", {rows});
  T* out = output.data<T>("out", {rows, channels});
#ifndef __CUDACC__
  if (!ex.wide()) {
    return run_on_rows(ex, rows, row_kernels<T>().normalize,
                       {{lines.table, items, lines.count, channels}, x, residual, relu, out});
  }
#endif
  dispatch_packs<T>(channels, channels, {x, residual, out}, [&](auto grid) {
    write_rows(ex, grid, rows, x, items, lines, residual, relu, out);
  });
}

template <class T, int Width>
void write_gradients(Executor& ex, const LaneGrid<Width>& grid, int64_t rows, const T* grad,
                     const T* gate, const T* x, const int32_t* items,
                     const Lines<Accumulator<T>>& lines, T* out, T* gated) {
  using A = Accumulator<T>;
  ex.for_each(
      rows * grid.runs,
      SE_LAMBDA(int64_t item) {
        const Run<Width> run = grid[item];
        const auto values = run.load(x, run.row), grads = run.load(grad, run.row);
        const auto gates = gate ? run.load(gate, run.row) : grads;
        const A* line = lines.of(items, run.row);
        const auto centre = run.load(line, Lines<A>::kCentre);
        const auto slope = run.load(line, Lines<A>::kFactor);
        const auto shift = run.load(line, Lines<A>::kShift);
        const auto scale = run.load(line, Lines<A>::kScale);
        const auto passed = [&](int c) {
          const A value = A(grads[c]);
          return gate && A(gates[c]) <= 0 ? A(0) : value;
        };
        run.store(out, run.row, [&](int c) {
          return passed(c) * scale[c] + ((A(values[c]) - centre[c]) * slope[c] + shift[c]);
        });
        if (gated) run.store(gated, run.row, passed);
      },
      grid.cost());
}

template <class T>
void backward_rows(Executor& ex, const Tensor& gradient, const Tensor& gating,
                   const Tensor& features, const Tensor& row_items,
                   const Lines<Accumulator<T>>& lines, const Tensor& output,
                   const Tensor& gated_output) {
  const int64_t rows = features.size(0), channels = lines.channels;
  const T* x = features.data<T>("features", {rows, channels});
  const T* grad = gradient.data<T>("grad", {rows, channels});
  const T* gate = gating.data_or_null<T>("gate", {rows, channels});
  const int32_t* items = row_items.data_or_null<int32_t>("items", {rows});
  T* out = output.data<T>("out", {rows, channels});
  T* gated = gated_output.data_or_null<T>("gated", {rows, channels});
#ifndef __CUDACC__
  if (!ex.wide()) {
    return run_on_rows(ex, rows, row_kernels<T>().normalize_backward,
                       {{lines.table, items, lines.count, channels}, grad, gate, x, out, gated});
  }
#endif
  dispatch_packs<T>(channels, channels, {x, grad, gate, out, gated}, [&](auto grid) {
    write_gradients(ex, grid, rows, grad, gate, x, items, lines, out, gated);
  });
}

// A small optional array, read and written in its own floating-point type.
class Reals {
 public:
  Reals(const Tensor& tensor, const char* name, Tensor::Shape shape) : dtype_(tensor.dtype) {
    if (!tensor) return;
    dispatch_features(dtype_, [&](auto tag) { data_ = tensor.data<decltype(tag)>(name, shape); });
  }

  SE_HD double get(int64_t at, double absent) const {
    if (!data_) return absent;
    if (dtype_ == DType::kFloat16) return float(as<Float16>()[at]);
    if (dtype_ == DType::kBFloat16) return float(as<BFloat16>()[at]);
    return dtype_ == DType::kFloat32 ? as<float>()[at] : as<double>()[at];
  }

  SE_HD void set(int64_t at, double value) const {
    if (!data_) return;
    if (dtype_ == DType::kFloat16) as<Float16>()[at] = Float16(float(value));
    if (dtype_ == DType::kBFloat16) as<BFloat16>()[at] = BFloat16(float(value));
    if (dtype_ == DType::kFloat32) as<float>()[at] = float(value);
    if (dtype_ == DType::kFloat64) as<double>()[at] = value;
  }

  SE_HD void move_towards(int64_t at, double value, double step) const {
    set(at, get(at, 0) * (1 - step) + value * step);
  }

 private:
  template <class T>
  SE_HD T* as() const {
    return static_cast<T*>(data_);
  }

  void* data_ = nullptr;
  DType dtype_;
};

// Sums [ranks, planes, segments, channels], pooled over the ranks and over runs of channels. A
// work item pools one run. On the host it then serves the whole run, and on a GPU one channel.
struct Pool {
  const double* sums;
  int64_t ranks, planes, plane, shared, served;

  Pool(Executor& ex, const Tensor& tensor, int64_t planes, int64_t count, int64_t channels,
       int64_t shared)
      : sums(tensor.data<double>("the ranks' sums", {kAny, planes, count, channels})),
        ranks(tensor.size(0)),
        planes(planes),
        plane(count * channels),
        shared(shared),
        served(ex.wide() ? 1 : shared) {
    require(shared > 0 && channels % shared == 0, "runs of ", shared, " do not divide ", channels,
            " channels");
  }

  int64_t items() const { return plane / served; }
  int64_t cost() const { return 8 * ranks * shared; }
  SE_HD const double* of(int64_t rank, int which) const {
    return sums + (rank * planes + which) * plane;
  }

  // The sum of term(rank, place) over all that is pooled with place `at`.
  template <class Term>
  SE_HD double total(int64_t at, const Term& term) const {
    count_steps(ranks);
    const int64_t first = at - at % shared;
    double sum = 0;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      for (int64_t place = first; place < first + shared; ++place) sum += term(rank, place);
    }
    return sum;
  }
};

enum Statistic { kMean, kInverse, kScale, kCount, kStatistics };

template <class A>
void measure_lines(Executor& ex, const Lines<A>& lines, const Pool& pool, const Reals& weight,
                   const Reals& bias, double eps, const Reals& running_mean,
                   const Reals& running_var, double momentum, double* statistics) {
  ex.for_each(
      pool.items(),
      SE_LAMBDA(int64_t item) {
        const int64_t first = item * pool.served;
        const auto rows = [&](int64_t rank, int64_t at) { return pool.of(rank, 2)[at]; };
        const double count = pool.total(first, rows), divisor = greater(count, 1.0);
        const double mean = pool.total(first, [&](int64_t rank, int64_t at) {
          return rows(rank, at) * pool.of(rank, 0)[at];
        }) / divisor;
        const double spread = pool.total(first, [&](int64_t rank, int64_t at) {
          const double gap = pool.of(rank, 0)[at] - mean;
          return rows(rank, at) * (pool.of(rank, 1)[at] + gap * gap);
        });
        const double inverse = count > 0 ? 1 / sqrt(spread / divisor + eps) : 0;
        for (int64_t at = first; at < first + pool.served; ++at) {
          const int64_t channel = at % lines.channels;
          const double scale = inverse * weight.get(channel, 1);
          lines.set(at, mean, scale, bias.get(channel, 0), scale);
          statistics[kMean * pool.plane + at] = mean;
          statistics[kInverse * pool.plane + at] = inverse;
          statistics[kScale * pool.plane + at] = scale;
          statistics[kCount * pool.plane + at] = count;
          if (count >= 1) running_mean.move_towards(at, mean, momentum);
          if (count >= 2) running_var.move_towards(at, spread / (count - 1), momentum);
        }
      },
      pool.cost());
}

template <class A>
void gradient_lines(Executor& ex, const Lines<A>& lines, const Pool& pool, int64_t own_rank,
                    const double* statistics, const Reals& weight_grad, const Reals& bias_grad) {
  const double *mean = statistics + kMean * pool.plane, *scale = statistics + kScale * pool.plane;
  const double* inverse = statistics + kInverse * pool.plane;
  const double* count = statistics + kCount * pool.plane;
  ex.for_each(
      pool.items(),
      SE_LAMBDA(int64_t item) {
        const int64_t first = item * pool.served;
        const auto share = [&](int which) {
          const auto term = [&](int64_t rank, int64_t at) {
            return pool.of(rank, which)[at] * scale[at];
          };
          return -pool.total(first, term) / greater(count[first], 1.0);
        };
        const double shift = share(0), slope = share(1) * (inverse[first] * inverse[first]);
        for (int64_t at = first; at < first + pool.served; ++at) {
          lines.set(at, mean[at], slope, shift, scale[at]);
          weight_grad.set(at, pool.of(own_rank, 1)[at] * inverse[at]);
          bias_grad.set(at, pool.of(own_rank, 0)[at]);
        }
      },
      pool.cost());
}

}  // namespace

void normalize(Executor& ex, const Tensor& x, const Tensor& items, const Tensor& mean,
               const Tensor& scale, const Tensor& shift, const Tensor& residual, bool relu,
               const Tensor& out) {
  with_lines(ex, x, mean.size(0), [&](auto tag, const auto& lines) {
    copy_lines(ex, lines, mean, scale, shift, scale);
    normalize_rows<decltype(tag)>(ex, x, items, lines, residual, relu, out);
  });
}

void normalize_backward(Executor& ex, const Tensor& grad, const Tensor& gate, const Tensor& x,
                        const Tensor& items, const Tensor& mean, const Tensor& scale,
                        const Tensor& slope, const Tensor& shift, const Tensor& out,
                        const Tensor& gated) {
  with_lines(ex, x, mean.size(0), [&](auto tag, const auto& lines) {
    copy_lines(ex, lines, mean, slope, shift, scale);
    backward_rows<decltype(tag)>(ex, grad, gate, x, items, lines, out, gated);
  });
}

void standardize(Executor& ex, const Tensor& x, const Tensor& items, const Tensor& moments,
                 int64_t shared, const Tensor& weight, const Tensor& bias, double eps,
                 const Tensor& running_mean, const Tensor& running_var, double momentum,
                 const Tensor& residual, bool relu, const Tensor& statistics, const Tensor& out) {
  const int64_t count = statistics.size(1), channels = x.size(1);
  const Pool pool(ex, moments, 3, count, channels, shared);
  with_lines(ex, x, count, [&](auto tag, const auto& lines) {
    measure_lines(ex, lines, pool, Reals(weight, "weight", {channels}),
                  Reals(bias, "bias", {channels}), eps,
                  Reals(running_mean, "running_mean", {pool.plane}),
                  Reals(running_var, "running_var", {pool.plane}), momentum,
                  statistics.data<double>("statistics", {kStatistics, count, channels}));
    normalize_rows<decltype(tag)>(ex, x, items, lines, residual, relu, out);
  });
}

void standardize_backward(Executor& ex, const Tensor& grad, const Tensor& gate, const Tensor& x,
                          const Tensor& items, const Tensor& sums, int64_t rank, int64_t shared,
                          const Tensor& statistics, const Tensor& weight_grad,
                          const Tensor& bias_grad, const Tensor& out, const Tensor& gated) {
  const int64_t count = statistics.size(1), channels = x.size(1);
  const Pool pool(ex, sums, 2, count, channels, shared);
  require(in_range(rank, pool.ranks), "rank ", rank, " is not among ", pool.ranks);
  with_lines(ex, x, count, [&](auto tag, const auto& lines) {
    gradient_lines(ex, lines, pool, rank,
                   statistics.data<double>("statistics", {kStatistics, count, channels}),
                   Reals(weight_grad, "weight_grad", {count, channels}),
                   Reals(bias_grad, "bias_grad", {count, channels}));
    if (out) backward_rows<decltype(tag)>(ex, grad, gate, x, items, lines, out, gated);
  });
}

}  // namespace se
