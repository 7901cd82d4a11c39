// Depthwise convolution whose taps, and optionally whose inputs, are read at shifted positions.
#include "detection/common.h"
#include "detection/kernels.h"

namespace se::detection {
namespace {

constexpr int64_t kMaxPartialSums = 1024;

// A bilinear read. Corner n lies at row top + n / 2 and column left + n % 2.
template <class T>
struct Reading {
  int64_t top, left;
  int64_t pixel[4];  // -1 beyond the border.
  T down, right;
  bool inside;

  SE_HD static Reading at(T y, T x, int64_t height, int64_t width, int64_t first_pixel) {
    Reading r{0, 0, {-1, -1, -1, -1}, 0, 0, y > -1 && y < T(height) && x > -1 && x < T(width)};
    if (!r.inside) return r;
    r.top = floor_within(y, -1, height - 1), r.left = floor_within(x, -1, width - 1);
    r.down = y - T(r.top), r.right = x - T(r.left);
    for (int n = 0; n < 4; ++n) {
      const int64_t i = r.top + n / 2, j = r.left + n % 2;
      if (i >= 0 && i < height && j >= 0 && j < width) r.pixel[n] = first_pixel + i * width + j;
    }
    return r;
  }

  SE_HD T row_weight(int n) const { return n / 2 ? down : 1 - down; }
  SE_HD T column_weight(int n) const { return n % 2 ? right : 1 - right; }
  SE_HD T weight(int n) const { return row_weight(n) * column_weight(n); }
};

// Up to kLanes channels of one group: first, first + groups, and so on.
struct Channels {
  int64_t row, group, first;
  int count;
};

template <class T>
struct Problem {
  int64_t images, height, width, channels, groups, scope_y, scope_x, out_y, out_x;
  int64_t size[2], stride[2], padding[2], dilation[2];
  const T *input, *offset, *rotation, *weight;

  SE_HD int64_t taps() const { return size[0] * size[1]; }
  SE_HD int64_t plane() const { return out_y * out_x; }
  SE_HD int64_t sites() const { return images * plane(); }
  SE_HD int64_t per_group() const { return ceil_div(ceil_div(channels, groups), kLanes); }
  SE_HD int64_t per_row() const { return per_group() * groups; }

  SE_HD Channels split(int64_t item) const {
    const int64_t group = item % groups,
                  first = group + item % per_row() / groups * kLanes * groups;
    return {item / per_row(), group, first,
            int(lesser<int64_t>(kLanes, ceil_div(channels - first, groups)))};
  }

  // Where the vertical shift of a tap is stored; the horizontal one follows a plane later.
  SE_HD int64_t shift_at(int64_t site, int64_t group, int64_t group_count, int64_t tap) const {
    return ((site / plane() * group_count + group) * taps() + tap) * 2 * plane() + site % plane();
  }

  SE_HD Reading<T> in_input(int64_t site, int64_t tap) const {
    T y = T(site % plane() / out_x * stride[0] - padding[0] + tap / size[1] * dilation[0]);
    T x = T(site % out_x * stride[1] - padding[1] + tap % size[1] * dilation[1]);
    if (offset) {
      const T* shift = offset + shift_at(site, 0, 1, tap);
      y += shift[0], x += shift[plane()];
    }
    return Reading<T>::at(y, x, height, width, site / plane() * height * width);
  }

  SE_HD Reading<T> in_weight(int64_t site, int64_t group, int64_t tap) const {
    const T* shift = rotation + shift_at(site, group, groups, tap);
    return Reading<T>::at(T(tap / size[1]) + T(scope_y - size[0]) / 2 + shift[0],
                          T(tap % size[1]) + T(scope_x - size[1]) / 2 + shift[plane()], scope_y,
                          scope_x, 0);
  }

  SE_HD void read(const T* image, const Reading<T>& r, Channels c, T* values) const {
    clear(c.count, values);
    for (int n = 0; n < 4; ++n) {
      if (r.pixel[n] < 0 || r.weight(n) == 0) continue;
      add_scaled(c.count, r.weight(n), image + r.pixel[n] * channels + c.first, groups, values, 1);
    }
  }

  // As read(), times the upstream gradient of `site`.
  SE_HD void read_scaled(const T* image, const Reading<T>& r, Channels c, const T* grad,
                         int64_t site, T* values) const {
    read(image, r, c, values);
    for (int i = 0; i < c.count; ++i) values[i] *= grad[site * channels + c.first + i * groups];
  }

  // Adds the vertical and horizontal slope of the read, summed over channels with `scales`.
  SE_HD void add_slopes(const T* image, const Reading<T>& r, Channels c, const T* scales,
                        T* slopes) const {
    for (int n = 0; n < 4; ++n) {
      if (r.pixel[n] < 0) continue;
      const T sum = dot(c.count, scales, image + r.pixel[n] * channels + c.first, groups);
      slopes[0] += (n / 2 ? sum : -sum) * r.column_weight(n);
      slopes[1] += (n % 2 ? sum : -sum) * r.row_weight(n);
    }
  }

  T* image_data(In tensor) const {
    return tensor.data<T>("input", {images, height, width, channels});
  }
  T* output_data(In tensor) const {
    return tensor.data<T>("out", {images, out_y, out_x, channels});
  }
  T* weight_data(In tensor) const { return tensor.data<T>("weight", {scope_y, scope_x, channels}); }
  T* shift_data(In tensor, int64_t group_count) const {
    return tensor.data<T>("shifts", {images, group_count * taps() * 2, out_y, out_x});
  }
};

template <class T>
Problem<T> describe(In input, In offset, In rotation, In weight, Window w, int64_t groups) {
  require(groups > 0 && w[0] > 0 && w[1] > 0, "rotation_groups and kernel_size must be positive");
  Problem<T> p{input.size(0),  input.size(1),  input.size(2),    input.size(3),    groups,
               weight.size(0), weight.size(1), rotation.size(2), rotation.size(3), {w[0], w[1]},
               {w[2], w[3]},   {w[4], w[5]},   {w[6], w[7]}};
  p.input = p.image_data(input);
  p.offset = offset ? p.shift_data(offset, 1) : nullptr;
  p.rotation = p.shift_data(rotation, groups);
  p.weight = p.weight_data(weight);
  return p;
}

template <class T>
void forward(Executor& ex, Problem<T> p, Out out) {
  T* result = p.output_data(out);
  const auto convolve = SE_LAMBDA(int64_t item) {
    const Channels c = p.split(item);
    T sum[kLanes], tap_value[kLanes], value[kLanes];
    clear(c.count, sum);
    for (int64_t tap = 0; tap < p.taps(); ++tap) {
      p.read(p.weight, p.in_weight(c.row, c.group, tap), c, tap_value);
      p.read(p.input, p.in_input(c.row, tap), c, value);
      for (int i = 0; i < c.count; ++i) sum[i] += tap_value[i] * value[i];
    }
    for (int i = 0; i < c.count; ++i) result[c.row * p.channels + c.first + i * p.groups] = sum[i];
  };
  ex.for_each(p.sites() * p.per_row(), convolve, 128 * p.taps());
}

template <class T>
void shift_gradients(Executor& ex, Problem<T> p, const T* grad, T* by_offset, T* by_rotation) {
  const auto differentiate = SE_LAMBDA(int64_t item) {
    const int64_t site = item / p.taps(), tap = item % p.taps();
    const Reading<T> in_input = p.in_input(site, tap);
    T scales[kLanes], along_input[2] = {};
    for (int64_t group = 0; group < p.groups; ++group) {
      const Reading<T> in_weight = p.in_weight(site, group, tap);
      T along_weight[2] = {};
      for (int64_t part = 0; part < p.per_group(); ++part) {
        const Channels c = p.split(part * p.groups + group);
        p.read_scaled(p.input, in_input, c, grad, site, scales);
        p.add_slopes(p.weight, in_weight, c, scales, along_weight);
        if (!by_offset) continue;
        p.read_scaled(p.weight, in_weight, c, grad, site, scales);
        p.add_slopes(p.input, in_input, c, scales, along_input);
      }
      T* shift = by_rotation + p.shift_at(site, group, p.groups, tap);
      shift[0] = along_weight[0], shift[p.plane()] = along_weight[1];
    }
    if (!by_offset) return;
    T* shift = by_offset + p.shift_at(site, 0, 1, tap);
    shift[0] = along_input[0], shift[p.plane()] = along_input[1];
  };
  ex.for_each(p.sites() * p.taps(), differentiate, 4 * p.channels);
}

// Readings are grouped by their top left corner; a pixel then collects from four groups.
template <class T>
void input_gradient(Executor& ex, Problem<T> p, const T* grad, T* by_input) {
  const int64_t cells = p.images * (p.height + 1) * (p.width + 1);
  const Buckets buckets = group_by(
      ex, p.sites() * p.taps(), cells, SE_LAMBDA(int32_t entry) {
        const int64_t site = entry / p.taps();
        const Reading<T> r = p.in_input(site, entry % p.taps());
        const int64_t line = site / p.plane() * (p.height + 1) + r.top + 1;
        return uint64_t(r.inside ? line * (p.width + 1) + r.left + 1 : cells);
      });
  const int32_t *entries = buckets.rows.data, *starts = buckets.starts.data;
  const auto collect = SE_LAMBDA(int64_t item) {
    const Channels c = p.split(item);
    const int64_t line = c.row / p.width + c.row / (p.width * p.height);
    T sum[kLanes], values[kLanes];
    clear(c.count, sum);
    for (int n = 0; n < 4; ++n) {
      const int64_t cell = (line + 1 - n / 2) * (p.width + 1) + c.row % p.width + 1 - n % 2;
      for (int32_t e = starts[cell]; e < starts[cell + 1]; ++e) {
        poll_interrupt_every<4096>(e);
        const int64_t site = entries[e] / p.taps(), tap = entries[e] % p.taps();
        const T share = p.in_input(site, tap).weight(n);
        if (share == 0) continue;
        p.read_scaled(p.weight, p.in_weight(site, c.group, tap), c, grad, site, values);
        add_scaled(c.count, share, values, 1, sum, 1);
      }
    }
    for (int i = 0; i < c.count; ++i)
      by_input[c.row * p.channels + c.first + i * p.groups] = sum[i];
  };
  ex.for_each(p.images * p.height * p.width * p.per_row(), collect, 256 * p.taps());
}

// Runs of sites sum into copies of their own. The shapes alone fix how many there are.
template <class T>
void weight_gradient(Executor& ex, Problem<T> p, const T* grad, T* by_weight) {
  const int64_t scope = p.scope_y * p.scope_x, size = scope * p.channels;
  const int64_t runs = lesser(kMaxPartialSums, ceil_div(p.sites(), scope + 16));
  const Buffer<T> buffer = ex.scratch<T>(runs * size);
  T* partial = buffer.data;
  fill(ex, partial, buffer.size, T(0));
  const auto sum_run = SE_LAMBDA(int64_t item) {
    const Channels c = p.split(item);
    T values[kLanes];
    for (int64_t site = c.row * p.sites() / runs; site < (c.row + 1) * p.sites() / runs; ++site) {
      poll_interrupt_every<64>(site);
      for (int64_t tap = 0; tap < p.taps(); ++tap) {
        const Reading<T> r = p.in_weight(site, c.group, tap);
        p.read_scaled(p.input, p.in_input(site, tap), c, grad, site, values);
        for (int n = 0; n < 4; ++n) {
          if (r.pixel[n] < 0) continue;
          add_scaled(c.count, r.weight(n), values, 1,
                     partial + c.row * size + r.pixel[n] * p.channels + c.first, p.groups);
        }
      }
    }
  };
  ex.for_each(runs * p.per_row(), sum_run, 2048 * p.taps());
  const auto join_runs = SE_LAMBDA(int64_t i) {
    T sum = 0;
    for (int64_t run = 0; run < runs; ++run) sum += partial[run * size + i];
    by_weight[i] = sum;
  };
  ex.for_each(size, join_runs, runs);
}

}  // namespace

void sample_depthwise(Executor& ex, In input, In offset, In rotation, In weight, Window window,
                      int64_t groups, Out out) {
  dispatch_real(input.dtype, [&](auto real) {
    forward(ex, describe<decltype(real)>(input, offset, rotation, weight, window, groups), out);
  });
}

void sample_depthwise_backward(Executor& ex, In grad, In input, In offset, In rotation, In weight,
                               Window window, int64_t groups, Out grad_input, Out grad_offset,
                               Out grad_rotation, Out grad_weight) {
  dispatch_real(input.dtype, [&](auto real) {
    using T = decltype(real);
    const Problem<T> p = describe<T>(input, offset, rotation, weight, window, groups);
    const T* upstream = p.output_data(grad);
    shift_gradients<T>(ex, p, upstream, offset ? p.shift_data(grad_offset, 1) : nullptr,
                       p.shift_data(grad_rotation, groups));
    input_gradient(ex, p, upstream, p.image_data(grad_input));
    weight_gradient(ex, p, upstream, p.weight_data(grad_weight));
  });
}

}  // namespace se::detection
