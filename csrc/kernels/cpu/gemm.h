// Gather-GEMM on the host. A map is the three lists of coords/neighbours.h, then the input's and
// the output's order. Weights are [volume, in / groups, groups, out / groups].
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

// out[k] = sum over pairs (k, i, o) of features[i]^T @ grad[o].
void weight_gradient(Executor& ex, const Tensor& features, const Tensor& grad, const Tensor& inputs,
                     const Tensor& outputs, const Tensor& starts, const Tensor& input_order,
                     const Tensor& output_order, const Tensor& out);

}  // namespace se
