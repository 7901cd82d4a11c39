// Reads weights in whatever order their axes are stored, and packs them for the inner loops.
#pragma once

#include <memory>
#include <mutex>

#include "kernels/cpu/simd/kernels.h"
#include "runtime/executor.h"

namespace se {

// Of [volume, in / groups, groups, out / groups].
struct WeightLayout {
  struct Axis {
    int64_t size, step;
  };
  Axis offset, input, group, output;
  bool contiguous = true;

  explicit WeightLayout(const StridedTensor& weight) {
    Axis* axes[] = {&offset, &input, &group, &output};
    for (int64_t axis = 3, step = 1; axis >= 0; step *= weight.size(axis--)) {
      const int64_t size = weight.size(axis);
      require(size > 0, "a convolution needs at least one weight");
      *axes[axis] = {size, size == 1 ? step : weight.steps[axis]};
      contiguous &= axes[axis]->step == step;
    }
  }
};

struct PackedWeights {
  const simd::Gemm* gemm;
  Buffer<char> words;
  Buffer<int32_t> column_sums;
  bool in_range;  // What Gemm::pack said of all panels.
};

// Offsets without pairs in `starts`, which may be null, are left out.
std::shared_ptr<const PackedWeights> pack_weights(Executor& ex, const simd::Gemm& gemm,
                                                  const StridedTensor& weight,
                                                  const simd::Channels& channels,
                                                  const int64_t* starts);

// For one int8 weight, which never changes. Float weights are not kept: writes through .data and
// fused optimizers leave no trace that a cache could see.
class KeptWeights {
 public:
  std::shared_ptr<const PackedWeights> packed(Executor& ex, const simd::Gemm& gemm,
                                              const StridedTensor& weight,
                                              const simd::Channels& channels);

 private:
  std::mutex mutex_;
  std::shared_ptr<const PackedWeights> packed_;
};

}  // namespace se
