// CARAFE: upsampling with a kernel of its own for every output pixel.
#include "detection/common.h"
#include "detection/kernels.h"

namespace se::detection {
namespace {

// One group of channels at one pixel.
struct Site {
  int64_t image, y, x, group;
};

struct Layout {
  int64_t images, height, width, groups, per_group, size, scale;

  SE_HD int64_t sites(int64_t zoom) const { return images * height * zoom * width * zoom * groups; }

  SE_HD Site site(int64_t index, int64_t zoom) const {
    const int64_t pixel = index / groups, line = pixel / (width * zoom);
    return {line / (height * zoom), line % (height * zoom), pixel % (width * zoom), index % groups};
  }

  // Where the channels of a site begin, in an image `zoom` times the size of the features.
  SE_HD int64_t channels_at(Site s, int64_t zoom) const {
    return (((s.image * height * zoom + s.y) * width * zoom + s.x) * groups + s.group) * per_group;
  }

  SE_HD int64_t mask_at(Site s, int64_t tap) const {
    const int64_t plane = (s.image * groups + s.group) * size * size + tap;
    return (plane * height * scale + s.y) * width * scale + s.x;
  }

  SE_HD bool holds(Site s) const { return s.y >= 0 && s.y < height && s.x >= 0 && s.x < width; }
};

Layout layout_of(In features, int64_t size, int64_t groups, int64_t scale) {
  require(size > 0 && scale > 0 && groups > 0 && features.size(3) % groups == 0,
          "kernel_size, group_size and scale_factor do not fit the features");
  return {features.size(0),
          features.size(1),
          features.size(2),
          groups,
          features.size(3) / groups,
          size,
          scale};
}

template <class T>
T* image_data(In tensor, const Layout& l, int64_t zoom) {
  return tensor.data<T>("features",
                        {l.images, l.height * zoom, l.width * zoom, l.groups * l.per_group});
}

template <class T>
T* mask_data(In tensor, const Layout& l) {
  return tensor.data<T>(
      "masks", {l.images, l.groups * l.size * l.size, l.height * l.scale, l.width * l.scale});
}

template <class T>
void forward(Executor& ex, In features, In masks, Layout l, Out out) {
  const T *input = image_data<T>(features, l, 1), *mask = mask_data<T>(masks, l);
  T* result = image_data<T>(out, l, l.scale);
  const LaneSplit split{l.per_group};
  const auto reassemble = SE_LAMBDA(int64_t item) {
    const Lanes lanes = split(item);
    const Site to = l.site(lanes.row, l.scale);
    const int64_t top = to.y / l.scale - l.size / 2, left = to.x / l.scale - l.size / 2;
    T sum[kLanes];
    clear(lanes.count, sum);
    for (int64_t i = 0; i < l.size; ++i) {
      for (int64_t j = 0; j < l.size; ++j) {
        const Site from{to.image, top + i, left + j, to.group};
        if (!l.holds(from)) continue;
        add_scaled(lanes.count, mask[l.mask_at(to, i * l.size + j)],
                   input + l.channels_at(from, 1) + lanes.first, 1, sum, 1);
      }
    }
    for (int c = 0; c < lanes.count; ++c)
      result[lanes.row * l.per_group + lanes.first + c] = sum[c];
  };
  ex.for_each(l.sites(l.scale) * split.per_row(), reassemble, 16 * l.size * l.size);
}

template <class T>
void backward(Executor& ex, In grad, In features, In masks, Layout l, Out grad_features,
              Out grad_masks) {
  const T *input = image_data<T>(features, l, 1), *mask = mask_data<T>(masks, l);
  const T* upstream = image_data<T>(grad, l, l.scale);
  T *by_input = image_data<T>(grad_features, l, 1), *by_mask = mask_data<T>(grad_masks, l);
  const int64_t taps = l.size * l.size;
  const LaneSplit split{l.per_group};
  const auto collect = SE_LAMBDA(int64_t item) {
    const Lanes lanes = split(item);
    const Site from = l.site(lanes.row, 1);
    T sum[kLanes];
    clear(lanes.count, sum);
    for (int64_t tap = 0; tap < taps; ++tap) {
      const Site centre{from.image, from.y + l.size / 2 - tap / l.size,
                        from.x + l.size / 2 - tap % l.size, from.group};
      if (!l.holds(centre)) continue;
      for (int64_t i = 0; i < l.scale; ++i) {
        for (int64_t j = 0; j < l.scale; ++j) {
          const Site to{from.image, centre.y * l.scale + i, centre.x * l.scale + j, from.group};
          add_scaled(lanes.count, mask[l.mask_at(to, tap)],
                     upstream + l.channels_at(to, l.scale) + lanes.first, 1, sum, 1);
        }
      }
    }
    for (int c = 0; c < lanes.count; ++c) {
      by_input[lanes.row * l.per_group + lanes.first + c] = sum[c];
    }
  };
  ex.for_each(l.sites(1) * split.per_row(), collect, 16 * taps * l.scale * l.scale);

  const auto correlate_row = SE_LAMBDA(int64_t item) {
    const Site to = l.site(item / l.size, l.scale);
    const int64_t i = item % l.size;
    const int64_t top = to.y / l.scale - l.size / 2, left = to.x / l.scale - l.size / 2;
    for (int64_t j = 0; j < l.size; ++j) {
      const Site from{to.image, top + i, left + j, to.group};
      by_mask[l.mask_at(to, i * l.size + j)] =
          l.holds(from) ? dot(l.per_group, upstream + l.channels_at(to, l.scale),
                              input + l.channels_at(from, 1))
                        : T(0);
    }
  };
  ex.for_each(l.sites(l.scale) * l.size, correlate_row, l.size * l.per_group);
}

}  // namespace

void carafe(Executor& ex, In features, In masks, int64_t size, int64_t groups, int64_t scale,
            Out out) {
  dispatch_real(features.dtype, [&](auto real) {
    forward<decltype(real)>(ex, features, masks, layout_of(features, size, groups, scale), out);
  });
}

void carafe_backward(Executor& ex, In grad, In features, In masks, int64_t size, int64_t groups,
                     int64_t scale, Out grad_features, Out grad_masks) {
  dispatch_real(features.dtype, [&](auto real) {
    backward<decltype(real)>(ex, grad, features, masks, layout_of(features, size, groups, scale),
                             grad_features, grad_masks);
  });
}

}  // namespace se::detection
