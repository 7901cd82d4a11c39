// Cuts a weight gradient into tasks. Slabs of output rows sum into copies of the gradient, which
// are then added in order. Slabs and blocks depend on sizes alone; the cuts that follow the thread
// count, by offset and by input channel, never divide a sum.
#include "kernels/cpu/gemm.h"
#include "kernels/cpu/layout.h"
#include "runtime/work.h"

namespace se {
namespace {

constexpr int64_t kBlockBytes = 512 << 10;  // Of features and gradients, reused across offsets.
constexpr int64_t kMinBlockRows = 1024;
constexpr int64_t kTaskSumBytes = 1 << 20;  // Of the gradient that one task keeps revisiting.
constexpr int64_t kCopyBytes = 8 << 20;
constexpr int64_t kMaxSlabs = 32;

template <class T>
void accumulate(Executor& ex, const simd::Gemm& gemm, const simd::WeightGradient& job, T* out) {
  const simd::PairLists& pairs = job.pairs;
  const simd::Channels& channels = job.channels;
  const int threads = useful_threads(ex, pairs, channels);
  const int64_t padded = channels.vectors * gemm.lanes, row_size = channels.groups * padded;
  const int64_t size = pairs.volume * channels.depth * row_size, bytes = size * sizeof(T);

  const int64_t block_rows =
      greater<int64_t>(kMinBlockRows, kBlockBytes / (job.input_bytes + job.grad_bytes));
  const int64_t blocks = ceil_div(pairs.output_rows, block_rows);
  const int64_t slabs = greater<int64_t>(1, std::min({blocks / 2, kCopyBytes / bytes, kMaxSlabs}));
  const int64_t wanted = ceil_div(threads > 1 ? 4 * threads : 1, slabs);
  const int64_t offset_shares =
      lesser(pairs.volume, greater(wanted, ceil_div(bytes, kTaskSumBytes)));
  const int64_t strips = ceil_div(channels.depth, simd::kStripChannels);
  const int64_t depth_shares = lesser(ceil_div(wanted, offset_shares), strips);

  const bool direct = slabs == 1 && padded == channels.width;
  const Buffer<T> copies = ex.scratch<T>(direct ? 0 : slabs * size);
  const PerWorker<T> inputs(ex, threads, strips * gemm.slice * simd::kStripChannels);
  const PerWorker<T> grads(ex, threads, gemm.slice * gemm.panel_vectors * gemm.lanes);
  const PerWorker<uint64_t> masks(ex, threads, strips * simd::kStripChannels);
  const PerWorker<int64_t> cursors(ex, threads, pairs.volume);
  parallel_for(threads, slabs * offset_shares * depth_shares, [&](int64_t task, int worker) {
    const int64_t slab = task / depth_shares / offset_shares;
    const int64_t offsets = task / depth_shares % offset_shares, depths = task % depth_shares;
    T* sums = direct ? out : copies.data + slab * size;
    simd::GradientBlock block{0,
                              offsets * pairs.volume / offset_shares,
                              (offsets + 1) * pairs.volume / offset_shares,
                              depths * channels.depth / depth_shares,
                              (depths + 1) * channels.depth / depth_shares,
                              cursors[worker],
                              sums,
                              inputs[worker],
                              grads[worker],
                              masks[worker]};
    for (int64_t offset = block.first_offset; offset < block.end_offset; ++offset) {
      T* matrix = sums + offset * channels.depth * row_size;
      std::fill(matrix + block.first_channel * row_size, matrix + block.end_channel * row_size,
                T(0));
    }
    const int64_t first = slab * blocks / slabs, end = (slab + 1) * blocks / slabs;
    seek(pairs, block.first_offset, block.end_offset, first * block_rows, block.cursors);
    for (int64_t index = first; index < end; ++index) {
      poll_interrupt();
      block.end = (index + 1) * block_rows;
      require(gemm.add_weight_gradient(job, block), kBadMap);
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
  const int64_t volume = out.size(0), depth = out.size(1), groups = out.size(2),
                width = out.size(3);
  require(volume > 0 && groups > 0 && depth > 0 && width > 0,
          "a convolution needs at least one weight");
  const DType dtype = features.dtype;
  const simd::Gemm& gemm = gemm_for(dtype, depth);
  simd::WeightGradient job{pair_lists(inputs, outputs, starts, input_order, output_order, volume,
                                      features.size(0), grad.size(0)),
                           channel_layout(gemm, groups, depth, width),
                           storage_of(dtype),
                           features.bytes("features", dtype, {kAny, groups * depth}),
                           grad.bytes("grad", dtype, {kAny, groups * width}),
                           groups * depth * kDTypeBytes[int(dtype)],
                           groups * width * kDTypeBytes[int(dtype)],
                           false};
  job.skip_zeros = skipping_pays(gemm, job.channels, features);
  if (job.skip_zeros) count_steps(job.pairs.starts[volume]);
  dispatch_real(real_of(dtype), [&](auto tag) {
    accumulate(ex, gemm, job, out.data<decltype(tag)>("out", {volume, depth, groups, width}));
  });
}

}  // namespace se
