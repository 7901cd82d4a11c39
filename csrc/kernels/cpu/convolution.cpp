// Cuts a convolution into blocks of output rows, each with one writer.
#include <atomic>
#include <cmath>

#include "kernels/cpu/gemm.h"
#include "kernels/cpu/layout.h"
#include "runtime/work.h"

namespace se {
namespace {

// A block's sums and its share of the inputs should stay in the second-level cache.
constexpr int64_t kBlockBytes = 384 << 10;
constexpr int64_t kMinBlockRows = 256, kMaxBlockRows = 1024;
constexpr int64_t kTasksPerThread = 16;
constexpr int64_t kCachedWeightBytes = 256 << 10;
// So few rows read each weight too rarely to repay packing. Where zeros are skipped, each block
// packs its slices as it goes instead, if it has the rows to repay that.
constexpr int64_t kFewRows = 512, kFewRowsToSkip = 1024, kTooFewRowsToSkip = 100;

void convolve(Executor& ex, const simd::Gemm& gemm, simd::Convolution job) {
  const simd::PairLists& pairs = job.pairs;
  const simd::Channels& channels = job.channels;
  const int threads = useful_threads(ex, pairs, channels);
  const int64_t rows = pairs.output_rows, panels = channels.groups * channels.panels;
  const int64_t row_bytes = channels.groups * channels.vectors * gemm.lanes * gemm.word_bytes;
  const int64_t sum_bytes = odd_stride<char>(row_bytes);
  job.fetch_weights = (job.packed || job.skip_zeros) &&
                      pairs.volume * channels.words * row_bytes > kCachedWeightBytes;

  if (job.skip_zeros) count_steps(pairs.starts[pairs.volume]);
  const int64_t fitting = kBlockBytes / (sum_bytes + job.row_bytes);
  int64_t blocks = ceil_div(rows, std::clamp(fitting, kMinBlockRows, kMaxBlockRows));
  // With few rows, threads share out the columns first: each then reads only its part of the
  // weights.
  const int64_t shares = lesser(panels, ceil_div(threads > 1 ? 2 * threads : 1, blocks));
  const int64_t multiple = ceil_div(threads, shares);
  blocks = ceil_div(blocks, multiple) * multiple;
  const int64_t block_rows = ceil_div(rows, blocks);
  const int64_t runs = lesser(blocks, threads * kTasksPerThread);

  const PerWorker<char> sums(ex, threads, block_rows * sum_bytes);
  const PerWorker<const char*> sources(ex, threads, block_rows + simd::kRowsAhead);
  const PerWorker<char*> targets(ex, threads, block_rows + simd::kRowsAhead);
  const PerWorker<int64_t> cursors(ex, threads, pairs.volume);
  const int64_t slice_words = simd::kWholeDepth * gemm.panel_vectors * gemm.lanes;
  const PerWorker<float> slices(ex, threads, job.skip_zeros && !job.packed ? slice_words : 0);
  std::vector<char> cleared(threads);
  parallel_for(threads, runs * shares, [&](int64_t task, int worker) {
    if (!cleared[worker]) std::fill_n(sums[worker], block_rows * sum_bytes, 0);
    cleared[worker] = true;
    const int64_t run = task / shares, share = task % shares;
    const int64_t begin = run * blocks / runs * block_rows;
    const int64_t end = lesser(rows, (run + 1) * blocks / runs * block_rows);
    seek(pairs, 0, pairs.volume, begin, cursors[worker]);
    for (int64_t first = begin; first < end; first += block_rows) {
      poll_interrupt();
      const simd::ConvolutionBlock block{first,
                                         lesser(end, first + block_rows),
                                         share * panels / shares,
                                         (share + 1) * panels / shares,
                                         cursors[worker],
                                         sums[worker],
                                         sum_bytes / gemm.word_bytes,
                                         sources[worker],
                                         targets[worker],
                                         slices[worker]};
      require(gemm.convolve(job, block), kBadMap);
    }
  });
}

// Wide panels serve only where a row is costly to prepare: its mask, or its widening.
void narrow_panels(const simd::Gemm& gemm, simd::Channels& channels) {
  if (!channels.depthwise) channels.panels = ceil_div(channels.vectors, gemm.tile_vectors);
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

// Checks the arguments of an epilogue, and owns its coefficients.
class CheckedEpilogue : public simd::Epilogue {
 public:
  CheckedEpilogue(DType dtype, int64_t channels, const Tensor& given_bias, const Tensor& given_norm,
                  double eps, const Tensor& given_residual, std::optional<double> slope,
                  const Tensor& given_out)
      : Epilogue{} {
    const int64_t rows = given_out.size(0);
    if (given_bias) bias = given_bias.bytes("bias", real_of(dtype), {channels});
    if (given_norm && dtype == DType::kFloat64) {
      norm = (doubles_ = norm_coefficients<double>(given_norm, eps, channels)).data();
    } else if (given_norm) {
      norm = (floats_ = norm_coefficients<float>(given_norm, eps, channels)).data();
    }
    if (given_residual) residual = given_residual.bytes("residual", dtype, {rows, channels});
    activate = slope.has_value(), negative_slope = slope.value_or(0);
    out = given_out.bytes("out", dtype, {rows, channels});
  }

 private:
  std::vector<float> floats_;
  std::vector<double> doubles_;
};

void use_weights(const PackedWeights& packed, simd::Convolution& job) {
  job.packed = true, job.weights = packed.words.data, job.column_sums = packed.column_sums.data;
}

// Returns whether all features are finite.
bool quantize(Executor& ex, const simd::Quantization& job, int64_t rows) {
  constexpr int64_t kRows = 64;
  const auto quantize_rows = instruction_set().quantize_rows;
  std::atomic<bool> finite{true};
  ex.for_each(
      ceil_div(rows, kRows),
      [&](int64_t run) {
        if (!quantize_rows(job, run * kRows, lesser(rows, (run + 1) * kRows))) finite = false;
      },
      kRows * job.groups * job.words / 2);
  return finite;
}

}  // namespace

void gather_gemm(Executor& ex, const Tensor& features, const StridedTensor& weight,
                 const Tensor& inputs, const Tensor& outputs, const Tensor& starts,
                 const Tensor& input_order, const Tensor& output_order, const Tensor& bias,
                 const Tensor& norm, double eps, const Tensor& residual,
                 std::optional<double> negative_slope, const Tensor& out) {
  const WeightLayout layout(weight);
  const int64_t depth = layout.input.size, width = layout.output.size;
  const int64_t groups = layout.group.size, rows = out.size(0);
  const DType dtype = features.dtype;
  const simd::Gemm& gemm = gemm_for(dtype, depth);
  simd::Convolution job{pair_lists(inputs, outputs, starts, input_order, output_order,
                                   layout.offset.size, features.size(0), rows),
                        channel_layout(gemm, groups, depth, width),
                        storage_of(dtype),
                        features.bytes("features", dtype, {kAny, groups * depth}),
                        groups * depth * kDTypeBytes[int(dtype)],
                        weight.bytes("weight", dtype, {kAny, kAny, kAny, kAny})};
  const CheckedEpilogue epilogue(dtype, groups * width, bias, norm, eps, residual, negative_slope,
                                 out);
  job.epilogue = epilogue;
  if (!rows) return;
  simd::Channels& channels = job.channels;
  job.skip_zeros = rows > kTooFewRowsToSkip && skipping_pays(gemm, channels, features);
  const bool widens = job.storage != simd::Storage::kReal && gemm.word_channels == 1;
  if (!job.skip_zeros && !widens) narrow_panels(gemm, channels);
  const bool usable_as_given = layout.contiguous && job.storage == simd::Storage::kReal &&
                               channels.vectors * gemm.lanes == channels.width;
  if (usable_as_given && rows <= (job.skip_zeros ? kFewRowsToSkip : kFewRows)) {
    return convolve(ex, gemm, job);
  }
  const auto packed = pack_weights(ex, gemm, weight, channels, job.pairs.starts);
  use_weights(*packed, job);
  job.skip_zeros &= packed->in_range;  // Zero times infinity must give NaN.
  convolve(ex, gemm, job);
}

bool quantized_gemm(Executor& ex, const Tensor& features, const StridedTensor& weight,
                    const Tensor& inputs, const Tensor& outputs, const Tensor& starts,
                    const Tensor& input_order, const Tensor& output_order,
                    const Tensor& input_factor, int zero_point, const Tensor& scale,
                    const Tensor& bias, const Tensor& norm, double eps, const Tensor& residual,
                    std::optional<double> negative_slope, KeptWeights* kept, const Tensor& levels,
                    const Tensor& out) {
  const WeightLayout layout(weight);
  const int64_t depth = layout.input.size, width = layout.output.size;
  const int64_t groups = layout.group.size, input_rows = features.size(0), rows = out.size(0);
  const DType dtype = features.dtype;
  require(dtype != DType::kFloat64, "an int8 convolution cannot take float64 features");
  require(0 <= zero_point && zero_point <= 255, "zero_point must be from 0 to 255");
  const simd::Gemm& gemm = *instruction_set().int8;
  simd::Channels channels = channel_layout(gemm, groups, depth, width);
  narrow_panels(gemm, channels);
  const Buffer<bool> faint = ex.scratch<bool>(input_rows);
  const simd::Quantization rounding{
      features.bytes("features", dtype, {kAny, groups * depth}),
      storage_of(dtype),
      groups,
      depth,
      channels.words,
      input_factor.data<float>("input_factor", {groups * depth}),
      zero_point,
      levels.data<uint8_t>("levels", {input_rows, groups, 4 * channels.words}),
      gemm.has_faint_form && channels.words % 2 == 0 ? faint.data : nullptr};
  simd::Convolution job{pair_lists(inputs, outputs, starts, input_order, output_order,
                                   layout.offset.size, input_rows, rows),
                        channels,
                        rounding.storage,
                        reinterpret_cast<const char*>(rounding.out),
                        groups * 4 * channels.words,
                        weight.bytes("weight", DType::kInt8, {kAny, kAny, kAny, kAny})};
  const CheckedEpilogue epilogue(dtype, groups * width, bias, norm, eps, residual, negative_slope,
                                 out);
  job.faint = rounding.faint, job.zero_point = zero_point, job.epilogue = epilogue;
  job.epilogue.scale = scale.data<float>("scale", {groups * width});
  const auto packed = kept ? kept->packed(ex, gemm, weight, channels)
                           : pack_weights(ex, gemm, weight, channels, job.pairs.starts);
  use_weights(*packed, job);
  require(packed->in_range, "two neighbouring int8 weights add up to more than 128 in size; ",
          "use weights that sparseengine.quantize made");
  if (!quantize(ex, rounding, input_rows)) return false;
  if (rows) convolve(ex, gemm, job);
  return true;
}

}  // namespace se
