// The code that each instruction set compiles for itself. The including file defines kVectorBytes
// and kRegisters, and includes this inside an unnamed namespace.
#include "kernels/cpu/simd/vector.h"

#include "kernels/cpu/simd/halves.h"
#include "kernels/cpu/simd/tile.h"

#include "kernels/cpu/simd/convolve.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/simd/weight_gradient.h"

template <class T>
constexpr Kernels<T> kKernels = {kLanes<T>, kMaxVectors, convolve<T>, add_weight_gradient<T>};
