// Union-find without locks. A row's parent is always a lower row, so however the joins interleave,
// each set ends with its lowest row as its root. Paths are halved as they are walked.
#pragma once

#include "runtime/executor.h"

namespace se::detection {

class DisjointSets {
 public:
  static constexpr int32_t kLeftOut = -1;

  // A row's entry starts as the row itself, or as kLeftOut if the row is never passed in here.
  SE_HD explicit DisjointSets(int32_t* parents) : parents_(parents) {}

  SE_HD bool is_left_out(int64_t row) const { return parent(row) == kLeftOut; }
  SE_HD bool is_root(int64_t row) const { return parent(row) == row; }

  // While others join sets, the result may have ceased to be a root.
  SE_HD int32_t root(int32_t row) const {
    for (int32_t above = parent(row); above != row; above = parent(row)) {
      count_steps(1);
      const int32_t next = parent(above);
      if (next == above) return above;
      shorten(row, next);
      row = next;
    }
    return row;
  }

  // True is final. False may be out of date.
  SE_HD bool are_joined(int32_t a, int32_t b) const { return root(a) == root(b); }

  // Returns a member of the joint set that is near its root.
  SE_HD int32_t join(int32_t a, int32_t b) const {
    a = parent(a), b = parent(b);  // Most joins are redundant, and show it here.
    while (a != b) {
      a = root(a), b = root(b);
      if (a != b && link(greater(a, b), lesser(a, b))) break;
    }
    return lesser(a, b);
  }

 private:
  SE_HD int32_t parent(int64_t row) const {
#ifdef __CUDA_ARCH__
    return static_cast<volatile int32_t*>(parents_)[row];
#else
    return __atomic_load_n(parents_ + row, __ATOMIC_RELAXED);
#endif
  }

  // Any ancestor is a valid parent, so it does not matter which of two such writes lasts.
  SE_HD void shorten(int32_t row, int32_t ancestor) const {
#ifdef __CUDA_ARCH__
    static_cast<volatile int32_t*>(parents_)[row] = ancestor;
#else
    __atomic_store_n(parents_ + row, ancestor, __ATOMIC_RELAXED);
#endif
  }

  // Fails if `row` is no longer a root.
  SE_HD bool link(int32_t row, int32_t lower) const {
#ifdef __CUDA_ARCH__
    return atomicCAS(parents_ + row, row, lower) == row;
#else
    int32_t expected = row;
    return __atomic_compare_exchange_n(parents_ + row, &expected, lower, false, __ATOMIC_RELAXED,
                                       __ATOMIC_RELAXED);
#endif
  }

  int32_t* parents_;
};

}  // namespace se::detection
