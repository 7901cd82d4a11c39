// Weighted gathering along the last axis of [B, C, N] features.
#include "detection/common.h"
#include "detection/kernels.h"

namespace se::detection {
namespace {

template <class T>
struct Links {
  int64_t batch, channels, sources, targets, fan;
  const int64_t* indices;
  const T* weights;

  SE_HD int64_t per_item() const { return targets * fan; }
  SE_HD T weigh(int64_t link, T value) const { return weights ? weights[link] * value : value; }
};

template <class T>
Links<T> describe(Executor& ex, In features, In indices, In weights) {
  const int64_t batch = features.size(0), sources = features.size(2);
  const Tensor::Shape shape = {batch, indices.size(1), indices.size(2)};
  const int64_t* index = indices.data<int64_t>("indices", shape);
  const Links<T> links{batch,
                       features.size(1),
                       sources,
                       indices.size(1),
                       indices.size(2),
                       index,
                       weights.data_or_null<T>("weight", shape)};
  const int32_t bad = find_first(
      ex, checked_rows(batch * links.per_item(), "indices"),
      SE_LAMBDA(int64_t i) { return index[i] < 0 || index[i] >= sources; });
  if (bad != kNoRow) {
    fail("index ", ex.read(index + bad), " is out of range for ", sources, " points");
  }
  return links;
}

template <class T>
void forward(Executor& ex, In features, In indices, In weights, Out out) {
  const Links<T> l = describe<T>(ex, features, indices, weights);
  const T* input = features.data<T>("features", {l.batch, l.channels, l.sources});
  T* result = out.data<T>("out", {l.batch, l.channels, l.targets});
  const LaneSplit split{l.targets};
  const auto gather = SE_LAMBDA(int64_t item) {
    const Lanes lanes = split(item);
    const T* row = input + lanes.row * l.sources;
    T* to = result + lanes.row * l.targets + lanes.first;
    int64_t link = lanes.row / l.channels * l.per_item() + lanes.first * l.fan;
    if (l.fan == 1) {
      for (int m = 0; m < lanes.count; ++m) to[m] = l.weigh(link + m, row[l.indices[link + m]]);
      return;
    }
    for (int m = 0; m < lanes.count; ++m) {
      T sum = 0;
      for (int64_t k = 0; k < l.fan; ++k, ++link) sum += l.weigh(link, row[l.indices[link]]);
      to[m] = sum;
    }
  };
  ex.for_each(l.batch * l.channels * split.per_row(), gather, kLanes * l.fan);
}

template <class T>
void backward(Executor& ex, In grad, In indices, In weights, Out grad_features) {
  const Links<T> l = describe<T>(ex, grad_features, indices, weights);
  const T* upstream = grad.data<T>("grad", {l.batch, l.channels, l.targets});
  T* result = grad_features.data<T>("grad_features", {l.batch, l.channels, l.sources});
  if (l.batch * l.channels * l.sources == 0) return;
#ifndef __CUDACC__
  // A whole row fits in a core's cache, so its owner can scatter, in the same order as below.
  if (!ex.wide()) {
    const auto scatter_row = [=](int64_t row) {
      T* to = result + row * l.sources;
      std::fill_n(to, l.sources, T(0));
      int64_t link = row / l.channels * l.per_item();
      for (int64_t m = 0; m < l.targets; ++m) {
        const T value = upstream[row * l.targets + m];
        for (int64_t k = 0; k < l.fan; ++k, ++link) to[l.indices[link]] += l.weigh(link, value);
      }
    };
    return ex.for_each(l.batch * l.channels, scatter_row, l.per_item() + l.sources);
  }
#endif
  const Buckets buckets = group_by(
      ex, l.batch * l.per_item(), l.batch * l.sources, SE_LAMBDA(int32_t link) {
        return uint64_t(link / l.per_item() * l.sources + l.indices[link]);
      });
  const int32_t *links = buckets.rows.data, *starts = buckets.starts.data;
  ex.for_each(
      l.batch * l.channels * l.sources, SE_LAMBDA(int64_t item) {
        const int64_t row = item / l.sources, b = row / l.channels;
        const int64_t source = b * l.sources + item % l.sources;
        T sum = 0;
        for (int32_t i = starts[source]; i < starts[source + 1]; ++i) {
          sum += l.weigh(links[i], upstream[(row - b) * l.targets + links[i] / int32_t(l.fan)]);
        }
        result[item] = sum;
      });
}

}  // namespace

void gather_points(Executor& ex, In features, In indices, In weights, Out out) {
  dispatch_real(features.dtype,
                [&](auto real) { forward<decltype(real)>(ex, features, indices, weights, out); });
}

void gather_points_backward(Executor& ex, In grad, In indices, In weights, Out grad_features) {
  dispatch_real(grad.dtype, [&](auto real) {
    backward<decltype(real)>(ex, grad, indices, weights, grad_features);
  });
}

}  // namespace se::detection
