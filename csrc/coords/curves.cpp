#include "coords/curves.h"

#include "coords/sites.h"

namespace se {
namespace {

constexpr int kMaxAxes = kMaxColumns - 1, kWordBits = 63;

// One step of the Hilbert curve's turns, which is its own inverse: below `bit`, axis 0 is mirrored
// if `axis` has that bit, and otherwise changes places with it.
SE_HD void turn(uint64_t* cell, int axis, int bit) {
  const uint64_t below = (uint64_t{1} << bit) - 1, has_bit = -(cell[axis] >> bit & 1);
  const uint64_t exchanged = (cell[0] ^ cell[axis]) & below & ~has_bit;
  cell[0] ^= (below & has_bit) | exchanged;
  cell[axis] ^= exchanged;
}

int checked_axes(const Tensor& cells, int bits) {
  const int64_t axes = cells.size(1);
  require(1 <= axes && axes <= kMaxAxes && 0 <= bits && bits <= kWordBits, "a curve cannot have ",
          axes, " axes of ", bits, " bits");
  return int(axes);
}

}  // namespace

void encode_curve(Executor& ex, const Tensor& cells, int bits, bool hilbert, const Tensor& codes) {
  const int axes = checked_axes(cells, bits);
  const int64_t count = cells.size(0),
                words = greater<int64_t>(1, ceil_div(axes * bits, kWordBits));
  const int64_t* from = cells.data<int64_t>("cells", {count, axes});
  int64_t* to = codes.data<int64_t>("codes", {words, count});
  const auto encode = SE_LAMBDA(int64_t row) {
    uint64_t cell[kMaxAxes], code = 0, parity = 0;
    for (int axis = 0; axis < axes; ++axis) cell[axis] = from[row * axes + axis];
    int word = 0, filled = 0;
    for (int bit = bits - 1; bit >= 0; --bit) {
      for (int axis = 0; axis < axes; ++axis) {
        if (filled == kWordBits) to[word++ * count + row] = code, code = filled = 0;
        const uint64_t digit = cell[axis] >> bit & 1;
        parity ^= digit;  // The turned cell's digits are a Gray code.
        code = code << 1 | (hilbert ? parity : digit), ++filled;
        if (hilbert) turn(cell, axis, bit);
      }
    }
    to[word * count + row] = code;
  };
  ex.for_each(count, encode, axes * bits + 1);
}

void decode_curve(Executor& ex, const Tensor& codes, int bits, bool hilbert, const Tensor& cells) {
  const int axes = checked_axes(cells, bits);
  require(axes * bits <= kWordBits, axes, " axes of ", bits, " bits do not fit in a code");
  const int64_t count = cells.size(0);
  const int64_t* from = codes.data<int64_t>("codes", {count});
  int64_t* to = cells.data<int64_t>("cells", {count, axes});
  const auto decode = SE_LAMBDA(int64_t row) {
    uint64_t cell[kMaxAxes] = {}, digits = from[row];
    if (hilbert) digits ^= digits >> 1;
    for (int bit = 0; bit < bits; ++bit) {
      for (int axis = axes - 1; axis >= 0; --axis, digits >>= 1) {
        cell[axis] |= (digits & 1) << bit;
        if (hilbert) turn(cell, axis, bit);
      }
    }
    for (int axis = 0; axis < axes; ++axis) to[row * axes + axis] = cell[axis];
  };
  ex.for_each(count, decode, axes * bits + 1);
}

}  // namespace se
