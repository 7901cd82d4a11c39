// IoU and its relatives for every kind of box, with gradients.
#include "detection/geometry.h"
#include "detection/kernels.h"

namespace se::detection {
namespace {

struct Ratio {
  int mode;
  double floor;  // The least union, and for GIoU the least hull.

  template <class Shape>
  SE_HD double operator()(const Shape& a, const Shape& b) const {
    const double sum = a.size + b.size;
    if (sum != sum) return sum;
    const double shared = a.shared(b), all = greater(sum - shared, floor);
    const double ratio = shared > 0 ? shared / (mode == kIof ? a.size : all) : 0;
    if (mode != kGiou) return ratio;
    const double hull = greater(a.bounds.joined(b.bounds).area(), floor);
    return ratio - (hull - all) / hull;
  }

  // Adds `scale` times the gradient by the columns of `self`, which is the first or second box.
  template <class Shape>
  SE_HD void pull_back(const Shape& self, const Shape& other, bool is_first, BoxFormat format,
                       double scale, double* grad) const {
    const double sum = self.size + other.size, shared = self.shared(other);
    if (sum != sum) {
      for (int i = 0; i < format.columns; ++i) grad[i] = sum;
    } else if (mode == kIof) {
      if (!(shared > 0)) return;
      const double size = is_first ? self.size : other.size;
      self.pull_back(other, format, scale / size, is_first ? -scale * shared / size / size : 0, 0,
                     grad);
    } else if (mode == kGiou || shared > 0) {
      const double all = greater(sum - shared, floor);
      double by_union = -shared / all / all, by_hull = 0;
      if (mode == kGiou) {
        const double hull = self.bounds.joined(other.bounds).area();
        by_union += 1 / greater(hull, floor);
        if (hull > floor) by_hull = -all / hull / hull;
      }
      if (sum - shared < floor) by_union = 0;
      self.pull_back(other, format, scale * (1 / all - by_union), scale * by_union, scale * by_hull,
                     grad);
    }
  }
};

template <class T>
T* pair_data(const Tensor& pairs, int64_t rows, int64_t columns) {
  if (pairs.axes != 1) return pairs.data<T>("overlaps", {rows, columns});
  require(rows == columns, "aligned boxes must be equally many, got ", rows, " and ", columns);
  return pairs.data<T>("overlaps", {rows});
}

template <class Shape, class T>
void forward(Executor& ex, In a, In b, BoxFormat format, Ratio ratio, Out out) {
  const Buffer<Shape> first = make_shapes<Shape, T>(ex, a, format);
  const Buffer<Shape> second = make_shapes<Shape, T>(ex, b, format);
  const Shape *as = first.data, *bs = second.data;
  T* result = pair_data<T>(out, first.size, second.size);
  if (out.axes == 1) {
    ex.for_each(first.size, SE_LAMBDA(int64_t i) { result[i] = T(ratio(as[i], bs[i])); }, 64);
    return;
  }
  const LaneSplit split{second.size};
  ex.for_each(
      first.size * split.per_row(),
      SE_LAMBDA(int64_t item) {
        const Lanes lanes = split(item);
        const Shape shape = as[lanes.row];
        for (int64_t j = lanes.first; j < lanes.first + lanes.count; ++j) {
          result[lanes.row * split.channels + j] = T(ratio(shape, bs[j]));
        }
      },
      4 * lesser<int64_t>(second.size, kLanes));
}

template <class Shape, class T>
void backward(Executor& ex, In grad, In a, In b, BoxFormat format, Ratio ratio, Out grad_a,
              Out grad_b) {
  const Buffer<Shape> first = make_shapes<Shape, T>(ex, a, format);
  const Buffer<Shape> second = make_shapes<Shape, T>(ex, b, format);
  const Shape *as = first.data, *bs = second.data;
  const int64_t rows = first.size, columns = second.size;
  const bool aligned = grad.axes == 1;
  const T* scales = pair_data<T>(grad, rows, columns);
  T* by_a = grad_a.data<T>("grad_a", {rows, format.columns});
  T* by_b = grad_b.data<T>("grad_b", {columns, format.columns});
  ex.for_each(
      rows + columns,
      SE_LAMBDA(int64_t item) {
        const bool is_first = item < rows;
        const int64_t i = is_first ? item : item - rows;
        const int64_t end = aligned ? i + 1 : is_first ? columns : rows;
        double sum[7] = {};
        for (int64_t j = aligned ? i : 0; j < end; ++j) {
          poll_interrupt_every<4096>(j);
          const T scale = scales[aligned ? i : is_first ? i * columns + j : j * columns + i];
          if (scale == 0) continue;
          ratio.pull_back((is_first ? as : bs)[i], (is_first ? bs : as)[j], is_first, format, scale,
                          sum);
        }
        T* result = (is_first ? by_a : by_b) + i * format.columns;
        for (int c = 0; c < format.columns; ++c) result[c] = T(sum[c]);
      },
      aligned ? 256 : 8 * lesser(rows, columns));
}

}  // namespace

void box_overlap(Executor& ex, In a, In b, int mode, double offset, bool bottom, double least_union,
                 Out out) {
  dispatch_boxes(a, [&](auto shape, auto real) {
    forward<decltype(shape), decltype(real)>(ex, a, b, {a.size(1), offset, bottom},
                                             {mode, least_union}, out);
  });
}

void box_overlap_backward(Executor& ex, In grad, In a, In b, int mode, double offset, bool bottom,
                          double least_union, Out grad_a, Out grad_b) {
  require(a.size(1) != 8, "the overlap of quadrilaterals has no gradient");
  dispatch_boxes(a, [&](auto shape, auto real) {
    backward<decltype(shape), decltype(real)>(ex, grad, a, b, {a.size(1), offset, bottom},
                                              {mode, least_union}, grad_a, grad_b);
  });
}

}  // namespace se::detection
