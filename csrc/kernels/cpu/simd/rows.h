// Fills the tables of row_kernels.h. Included after halves.h.
#include "kernels/cpu/simd/gather.h"
#include "kernels/cpu/simd/half_rows.h"
#include "kernels/cpu/simd/maximum.h"
#include "kernels/cpu/simd/norm.h"
#include "kernels/cpu/simd/sum.h"

template <class T>
constexpr RowKernels<T> kRowKernels = {sum_rows<T>,           max_rows<T>,      normalize<T>,
                                       normalize_backward<T>, sum_distances<T>, sum_gradients<T>};

template <class T>
constexpr HalfKernels<T> kHalfKernels = {widen_row<T>, narrow_row<T>, dot_rows<T>, add_winners<T>};

constexpr AllRowKernels kAllRowKernels = {kRowKernels<float>,    kRowKernels<double>,
                                          kRowKernels<Float16>,  kRowKernels<BFloat16>,
                                          kHalfKernels<Float16>, kHalfKernels<BFloat16>};
