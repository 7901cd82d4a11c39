// Gather-GEMM on the host. A map is the three lists of coords/neighbours.h, then the input's and
// the output's order. Weights are [volume, in / groups, groups, out / groups].
// Beside features of a half type, the bias and the weight gradient are float32.
#pragma once

#include <optional>

#include "kernels/cpu/weights.h"

namespace se {

// out[o] = activation(normalized(bias + sum over pairs (k, i, o) of features[i] @ weight[k])
//                     + residual[o])
// `norm`, if present, is float64 [4, channels]: a batch norm's mean, variance, weight and bias. It
// rounds as kernels/normalize.h does. The activation is a leaky ReLU with the given slope, or none.
void gather_gemm(Executor& ex, const Tensor& features, const StridedTensor& weight,
                 const Tensor& inputs, const Tensor& outputs, const Tensor& starts,
                 const Tensor& input_order, const Tensor& output_order, const Tensor& bias,
                 const Tensor& norm, double eps, const Tensor& residual,
                 std::optional<double> negative_slope, const Tensor& out);

// The same on 8-bit integers, as _primitives/quantized.py defines it. `levels` is room for the
// rounded features: uint8 [input rows, groups, in / groups rounded up to a multiple of 4].
// `kept` may be null. Returns false, with `out` unwritten, if a feature is not finite.
bool quantized_gemm(Executor& ex, const Tensor& features, const StridedTensor& weight,
                    const Tensor& inputs, const Tensor& outputs, const Tensor& starts,
                    const Tensor& input_order, const Tensor& output_order,
                    const Tensor& input_factor, int zero_point, const Tensor& scale,
                    const Tensor& bias, const Tensor& norm, double eps, const Tensor& residual,
                    std::optional<double> negative_slope, KeptWeights* kept, const Tensor& levels,
                    const Tensor& out);

// out[k] = sum over pairs (k, i, o) of features[i]^T @ grad[o].
void weight_gradient(Executor& ex, const Tensor& features, const Tensor& grad, const Tensor& inputs,
                     const Tensor& outputs, const Tensor& starts, const Tensor& input_order,
                     const Tensor& output_order, const Tensor& out);

}  // namespace se
