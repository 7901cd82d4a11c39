// Strides and bounds, both in units of the finest grid.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "coords/sites.h"

namespace se {

using Stride = std::vector<int64_t>;                                   // One per axis.
using Bounds = std::pair<std::vector<int64_t>, std::vector<int64_t>>;  // Lower, upper (excluded).

inline void check_stride(const Stride& stride) {
  constexpr int64_t kMaxStride = int64_t{1} << 30;
  for (const int64_t step : stride) {
    require(step >= 1 && step <= kMaxStride, "a tensor stride of ", step,
            " is outside the limits of 1 to ", kMaxStride);
  }
}

inline void check_bounds(const std::optional<Bounds>& bounds, size_t axes) {
  constexpr int64_t kMaxBound = int64_t{1} << 61;  // Leaves room for a layer's arithmetic.
  if (!bounds) return;
  for (const std::vector<int64_t>* side : {&bounds->first, &bounds->second}) {
    require(side->size() == axes, "the bounds do not have ", axes, " axes");
    for (const int64_t edge : *side) {
      require(edge >= -kMaxBound && edge <= kMaxBound, "a bound of ", edge, " is too large");
    }
  }
}

inline bool divides(const Stride& fine, const Stride& coarse) {
  if (fine.size() != coarse.size()) return false;
  for (size_t axis = 0; axis < fine.size(); ++axis) {
    if (coarse[axis] % fine[axis]) return false;
  }
  return true;
}

inline int64_t round_down(int64_t value, int64_t step) { return value - floor_mod(value, step); }
inline int64_t round_up(int64_t value, int64_t step) { return -round_down(-value, step); }

// The least bounds at multiples of `stride` that hold `bounds`.
inline std::optional<Bounds> covering(std::optional<Bounds> bounds, const Stride& stride) {
  for (size_t axis = 0; bounds && axis < stride.size(); ++axis) {
    bounds->first[axis] = round_down(bounds->first[axis], stride[axis]);
    bounds->second[axis] = round_up(bounds->second[axis], stride[axis]);
  }
  return bounds;
}

}  // namespace se
