#include "runtime/halves.h"

#include <cstring>

namespace se {
namespace {

using std::uint32_t;

uint32_t bits_of(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof(bits));
  return bits;
}

float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

// bits / 2^shift, to the nearest and ties to even.
uint32_t rounded(uint32_t bits, int shift) {
  return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

constexpr uint32_t kExponentGap = (127 - 15) << 23;  // Between the biases of float and float16.

}  // namespace

Float16::Float16(float value) {
  const float size = from_bits(bits_of(value) & 0x7fffffff);
  if (size < 0x1p-14f) {
    bits = bits_of(size + 0.5f) - bits_of(0.5f);  // The sum rounds to 2^-24.
  } else if (size < 0x1p16f) {
    bits = rounded(bits_of(size) - kExponentGap, 13);
  } else {
    bits = value == value ? 0x7c00 : 0x7e00;
  }
  bits |= bits_of(value) >> 16 & 0x8000;
}

Float16::operator float() const {
  const uint32_t size = bits & 0x7fff, normal = (size << 13) + kExponentGap;
  const float value =
      size < 0x400 ? size * 0x1p-24f : from_bits(size < 0x7c00 ? normal : normal + kExponentGap);
  return bits & 0x8000 ? -value : value;
}

BFloat16::BFloat16(float value) : bits(value == value ? rounded(bits_of(value), 16) : 0x7fc0) {}

BFloat16::operator float() const { return from_bits(uint32_t(bits) << 16); }

}  // namespace se
