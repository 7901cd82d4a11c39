// The passes over the features that batch, instance and group norm share.
//
// Rows belong to segments: one for batch norm, one per batch item otherwise. `items` gives each
// row's segment and `starts` and `members` list each segment's rows; all three are None for one
// segment. Statistics are float64 [segments, channels], and the mean is always subtracted before
// anything is multiplied, so a mean far larger than the spread costs no accuracy.
#pragma once

#include "runtime/executor.h"

namespace se {

// out[0] = the mean and out[1] = the biased variance; 0 for an empty segment.
void moments(Executor& ex, const Tensor& x, const Tensor& starts, const Tensor& members,
             const Tensor& out);

// out = (x - mean) * scale + shift + residual, then ReLU if asked.
void normalize(Executor& ex, const Tensor& x, const Tensor& items, const Tensor& mean,
               const Tensor& scale, const Tensor& shift, const Tensor& residual, bool relu,
               const Tensor& out);

// With g = grad where `gate` is positive or None, and 0 elsewhere:
// out[0] = the sum of g and out[1] = the sum of g * (x - mean).
void gradient_sums(Executor& ex, const Tensor& grad, const Tensor& gate, const Tensor& x,
                   const Tensor& starts, const Tensor& members, const Tensor& mean,
                   const Tensor& out);

// out = g * scale + (x - mean) * slope + shift. `gated`, unless None, receives g.
void normalize_backward(Executor& ex, const Tensor& grad, const Tensor& gate, const Tensor& x,
                        const Tensor& items, const Tensor& mean, const Tensor& scale,
                        const Tensor& slope, const Tensor& shift, const Tensor& out,
                        const Tensor& gated);

}  // namespace se
