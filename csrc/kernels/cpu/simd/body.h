// The code that each instruction set compiles for itself. The including file defines kVectorBytes
// and kRegisters, and includes this inside an unnamed namespace.
#include "kernels/cpu/simd/vector.h"

#include "kernels/cpu/simd/halves.h"
#include "kernels/cpu/simd/products.h"
#include "kernels/cpu/simd/tile.h"

#include "kernels/cpu/simd/epilogue.h"
#include "kernels/cpu/simd/operands.h"

#include "kernels/cpu/simd/convolve.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/simd/weight_gradient.h"

template <class P>
constexpr Gemm gemm_of() {
  Gemm gemm{kLanes<typename P::Word>,
            sizeof(typename P::Word),
            P::kChannels,
            kMaxVectors,
            kPanelVectors,
            kSlice,
            P::kSkipsZeros,
            kHasFaintForm<P>,
            pack_panel<P>,
            convolve<P>,
            nullptr};
  if constexpr (!kIsInteger<P>) gemm.add_weight_gradient = add_weight_gradient<P>;
  return gemm;
}

template <class P>
constexpr Gemm kGemm = gemm_of<P>();

constexpr InstructionSet named(const char* name) {
  return {name,
          &kGemm<RealProducts<float>>,
          &kGemm<RealProducts<double>>,
          &kGemm<Int8Products>,
          nullptr,
          kAllRowKernels,
          quantize_rows,
          multiply_add};
}
