// Cuts a convolution into blocks of output rows, each with one writer, and packs its weights.
#include <cmath>

#include "kernels/cpu/gemm.h"
#include "kernels/cpu/layout.h"

namespace se {
namespace {

// A block's sums and its share of the inputs should stay in the second-level cache.
constexpr int64_t kBlockBytes = 384 << 10;
constexpr int64_t kMinBlockRows = 256, kMaxBlockRows = 1024;
constexpr int64_t kTasksPerThread = 16;

template <class T>
void convolve(Executor& ex, const simd::Kernels<T>& kernels, simd::Convolution<T> job,
              const WeightLayout& layout) {
  const simd::PairLists& pairs = job.pairs;
  const simd::Channels& channels = job.channels;
  const int threads = useful_threads(ex, pairs, channels);
  const int64_t rows = pairs.output_rows, panels = channels.groups * channels.panels;
  const int64_t padded = channels.vectors * kernels.lanes;
  const int64_t sum_stride = odd_stride<T>(channels.groups * padded);

  const int64_t fitting = kBlockBytes / sizeof(T) / (sum_stride + channels.input_stride);
  int64_t blocks = ceil_div(rows, std::clamp(fitting, kMinBlockRows, kMaxBlockRows));
  // With few rows, threads share out the columns first: each then reads only its part of the
  // weights.
  const int64_t shares = lesser(panels, ceil_div(threads > 1 ? 2 * threads : 1, blocks));
  const int64_t multiple = ceil_div(threads, shares);
  blocks = ceil_div(blocks, multiple) * multiple;
  const int64_t block_rows = ceil_div(rows, blocks);
  const int64_t runs = lesser(blocks, threads * kTasksPerThread);

  Buffer<T> packed;
  const bool rarely_read = rows <= 2 * kMinBlockRows;
  job.packed = !layout.contiguous || padded != channels.width || !rarely_read;
  if (job.packed) {
    packed = pack_weights(ex, job.weights, layout, channels, pairs.starts, kernels.lanes);
    job.weights = packed.data;
  }

  const PerWorker<T> sums(ex, threads, block_rows * sum_stride);
  const PerWorker<const T*> sources(ex, threads, block_rows + simd::kMaxTileRows);
  const PerWorker<T*> targets(ex, threads, block_rows + simd::kMaxTileRows);
  const PerWorker<int64_t> cursors(ex, threads, pairs.volume);
  std::vector<char> cleared(threads);
  parallel_for(threads, runs * shares, [&](int64_t task, int worker) {
    if (!cleared[worker]) std::fill_n(sums[worker], block_rows * sum_stride, T(0));
    cleared[worker] = true;
    const int64_t run = task / shares, share = task % shares;
    const int64_t begin = run * blocks / runs * block_rows;
    const int64_t end = lesser(rows, (run + 1) * blocks / runs * block_rows);
    seek(pairs, 0, pairs.volume, begin, cursors[worker]);
    for (int64_t first = begin; first < end; first += block_rows) {
      poll_interrupt();
      const simd::ConvolutionBlock<T> block{first,
                                            lesser(end, first + block_rows),
                                            share * panels / shares,
                                            (share + 1) * panels / shares,
                                            cursors[worker],
                                            sums[worker],
                                            sum_stride,
                                            sources[worker],
                                            targets[worker]};
      require(kernels.convolve(job, block), kBadMap);
    }
  });
}

// [3, channels]: the centre, the scale and the shift of a batch norm.
template <class T>
std::vector<T> norm_coefficients(const Tensor& norm, double eps, int64_t channels) {
  if (!norm) return {};
  const double* mean = norm.data<double>("norm", {4, channels});
  const double *variance = mean + channels, *weight = variance + channels,
               *bias = weight + channels;
  std::vector<T> coefficients(3 * channels);
  for (int64_t c = 0; c < channels; ++c) {
    const double scale = 1 / std::sqrt(variance[c] + eps) * weight[c];
    coefficients[c] = T(mean[c]);
    const double lost = mean[c] - coefficients[c];
    coefficients[channels + c] = T(scale);
    coefficients[2 * channels + c] = T(lost == 0 ? bias[c] : bias[c] - lost * scale);
  }
  return coefficients;
}

}  // namespace

void gather_gemm(Executor& ex, const Tensor& features, const StridedTensor& weight,
                 const Tensor& inputs, const Tensor& outputs, const Tensor& starts,
                 const Tensor& input_order, const Tensor& output_order, const Tensor& bias,
                 const Tensor& norm, double eps, const Tensor& residual,
                 std::optional<double> negative_slope, const Tensor& out) {
  dispatch_real(features.dtype, [&](auto tag) {
    using T = decltype(tag);
    const WeightLayout layout(weight);
    const int64_t depth = layout.input.size, width = layout.output.size;
    const int64_t groups = layout.group.size, rows = out.size(0);
    const simd::Kernels<T>& kernels = simd_kernels<T>();
    const std::vector<T> coefficients = norm_coefficients<T>(norm, eps, groups * width);
    const simd::Convolution<T> job{pair_lists(inputs, outputs, starts, input_order, output_order,
                                              layout.offset.size, features.size(0), rows),
                                   channel_layout(kernels, groups, depth, width),
                                   features.data<T>("features", {kAny, groups * depth}),
                                   weight.data<T>("weight", {kAny, kAny, kAny, kAny}),
                                   false,
                                   bias.data_or_null<T>("bias", {groups * width}),
                                   norm ? coefficients.data() : nullptr,
                                   residual.data_or_null<T>("residual", {rows, groups * width}),
                                   negative_slope.has_value(),
                                   T(negative_slope.value_or(0)),
                                   out.data<T>("out", {rows, groups * width})};
    if (rows) convolve(ex, kernels, job, layout);
  });
}

}  // namespace se
