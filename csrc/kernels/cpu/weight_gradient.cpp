// Cuts a weight gradient into tasks. Slabs of output rows sum into copies of the gradient, which
// are then added in order. Slabs and blocks depend on sizes alone; the cuts that follow the thread
// count, by offset and by input channel, never divide a sum.
#include "kernels/cpu/gemm.h"
#include "kernels/cpu/layout.h"

namespace se {
namespace {

constexpr int64_t kBlockBytes = 512 << 10;  // Of features and gradients, reused across offsets.
constexpr int64_t kMinBlockRows = 1024;
constexpr int64_t kTaskSumBytes = 1024 << 10;  // Of the gradient that one task keeps revisiting.
constexpr int64_t kCopyBytes = 8 << 20;
constexpr int64_t kMaxSlabs = 32;

template <class T>
void accumulate(Executor& ex, const simd::Kernels<T>& kernels, const simd::WeightGradient<T>& job,
                T* out) {
  const simd::PairLists& pairs = job.pairs;
  const simd::Channels& channels = job.channels;
  const int threads = useful_threads(ex, pairs, channels);
  const int64_t padded = channels.vectors * kernels.lanes, row_size = channels.groups * padded;
  const int64_t size = pairs.volume * channels.depth * row_size, bytes = size * sizeof(T);

  const int64_t block_rows =
      greater<int64_t>(kMinBlockRows, kBlockBytes / sizeof(T) / (channels.input_stride + row_size));
  const int64_t blocks = ceil_div(pairs.output_rows, block_rows);
  const int64_t slabs = greater<int64_t>(1, std::min({blocks / 2, kCopyBytes / bytes, kMaxSlabs}));
  const int64_t wanted = ceil_div(threads > 1 ? 4 * threads : 1, slabs);
  const int64_t offset_shares =
      lesser(pairs.volume, greater(wanted, ceil_div(bytes, kTaskSumBytes)));
  const int64_t depth_shares =
      lesser(ceil_div(wanted, offset_shares), ceil_div(channels.depth, 48));

  const bool direct = slabs == 1 && padded == channels.width;
  const Buffer<T> copies = ex.scratch<T>(direct ? 0 : slabs * size);
  const int64_t input_stride = odd_stride<T>(channels.depth);
  const PerWorker<T> inputs(ex, threads, simd::kChunkPairs * input_stride);
  const PerWorker<T> grads(ex, threads, simd::kChunkPairs * kernels.max_vectors * kernels.lanes);
  const PerWorker<int64_t> cursors(ex, threads, pairs.volume);
  parallel_for(threads, slabs * offset_shares * depth_shares, [&](int64_t task, int worker) {
    const int64_t slab = task / depth_shares / offset_shares;
    const int64_t offsets = task / depth_shares % offset_shares, depths = task % depth_shares;
    simd::GradientBlock<T> block{0,
                                 offsets * pairs.volume / offset_shares,
                                 (offsets + 1) * pairs.volume / offset_shares,
                                 depths * channels.depth / depth_shares,
                                 (depths + 1) * channels.depth / depth_shares,
                                 cursors[worker],
                                 direct ? out : copies.data + slab * size,
                                 inputs[worker],
                                 grads[worker],
                                 input_stride};
    for (int64_t offset = block.first_offset; offset < block.end_offset; ++offset) {
      T* matrix = block.sums + offset * channels.depth * row_size;
      std::fill(matrix + block.first_channel * row_size, matrix + block.end_channel * row_size,
                T(0));
    }
    const int64_t first = slab * blocks / slabs, end = (slab + 1) * blocks / slabs;
    seek(pairs, block.first_offset, block.end_offset, first * block_rows, block.cursors);
    for (int64_t index = first; index < end; ++index) {
      poll_interrupt();
      block.end = (index + 1) * block_rows;
      require(kernels.add_weight_gradient(job, block), kBadMap);
    }
  });

  const int64_t width = channels.width;
  ex.for_each(
      direct ? 0 : size / padded,
      [&](int64_t row) {
        T* __restrict__ to = out + row * width;
        std::copy_n(copies.data + row * padded, width, to);
        for (int64_t slab = 1; slab < slabs; ++slab) {
          const T* from = copies.data + slab * size + row * padded;
          for (int64_t c = 0; c < width; ++c) to[c] += from[c];
        }
      },
      slabs * width / 4);
}

}  // namespace

void weight_gradient(Executor& ex, const Tensor& features, const Tensor& grad, const Tensor& inputs,
                     const Tensor& outputs, const Tensor& starts, const Tensor& input_order,
                     const Tensor& output_order, const Tensor& out) {
  dispatch_real(features.dtype, [&](auto tag) {
    using T = decltype(tag);
    const int64_t volume = out.size(0), depth = out.size(1), groups = out.size(2),
                  width = out.size(3);
    require(volume > 0 && groups > 0 && depth > 0 && width > 0,
            "a convolution needs at least one weight");
    const simd::Kernels<T>& kernels = simd_kernels<T>();
    const simd::WeightGradient<T> job{pair_lists(inputs, outputs, starts, input_order, output_order,
                                                 volume, features.size(0), grad.size(0)),
                                      channel_layout(kernels, groups, depth, width),
                                      features.data<T>("features", {kAny, groups * depth}),
                                      grad.data<T>("grad", {kAny, groups * width})};
    accumulate(ex, kernels, job, out.data<T>("out", {volume, depth, groups, width}));
  });
}

}  // namespace se
