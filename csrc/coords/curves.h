// Places along the Z-order and Hilbert curves through a cube of 2^bits cells on each axis.
//
// A Z-order code interleaves the bits of a cell, from the highest down and axis 0 first. The
// Hilbert curve is that of Skilling, "Programming the Hilbert curve" (2004).
#pragma once

#include "runtime/executor.h"

namespace se {

// From int64 `cells` [N, D] to int64 `codes` [words, N], 63 bits to a word and the highest first.
void encode_curve(Executor& ex, const Tensor& cells, int bits, bool hilbert, const Tensor& codes);

// The reverse, for `codes` [N] of one word.
void decode_curve(Executor& ex, const Tensor& codes, int bits, bool hilbert, const Tensor& cells);

}  // namespace se
