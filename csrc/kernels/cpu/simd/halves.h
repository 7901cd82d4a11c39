// The loads and stores of vector.h for float16 and bfloat16, which are widened to float in
// registers. Stores round to the nearest value, and ties to even.

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
typedef uint16_t HalfWords __attribute__((vector_size(kVectorBytes / 2)));
struct __attribute__((packed, may_alias)) UnalignedHalfWords {
  HalfWords value;
};

// GCC converts wide vectors in two halves unless it is given the instruction.
SE_INLINE Words extended(HalfWords bits) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(-1, __m256i(bits)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(bits)));
#else
  return __builtin_convertvector(bits, Words);
#endif
}

// Of words below 2^16.
SE_INLINE HalfWords truncated(Words bits) {
#if defined(__AVX512F__)
  return HalfWords(_mm512_maskz_cvtepi32_epi16(-1, __m512i(bits)));
#elif defined(__AVX2__)
  return HalfWords(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(bits)),
                                    _mm256_extracti128_si256(__m256i(bits), 1)));
#else
  return __builtin_convertvector(bits, HalfWords);
#endif
}

SE_INLINE Floats widened(HalfWords bits, BFloat16) { return Floats(extended(bits) << 16); }

SE_INLINE HalfWords narrowed(Floats value, BFloat16) {
  const Words bits = Words(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return truncated(value == value ? rounded : Words{} + 0x7fc0);
}

SE_INLINE Floats widened(HalfWords bits, Float16) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(-1, __m256i(bits));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(__m128i(bits));
#else
  const Words word = extended(bits), size = word & 0x7fff;
  const Words normal = (size << 13) + (112u << 23), special = normal + (112u << 23);
  const Floats tiny = __builtin_convertvector(Vector<int32_t>(size), Floats) * 0x1p-24f;
  return Floats((size < 0x400    ? Words(tiny)
                 : size < 0x7c00 ? normal
                                 : special) |
                (word & 0x8000) << 16);
#endif
}

SE_INLINE HalfWords narrowed(Floats value, Float16) {
#if defined(__AVX512F__)
  return HalfWords(_mm512_maskz_cvtps_ph(-1, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__)
  return HalfWords(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words size = Words(value) & 0x7fffffff;
  const Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words tiny = Words(Floats(size) + 0.5f) - (126u << 23);  // The sum rounds to 2^-24.
  const Words special = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  return truncated((size < 113u << 23   ? tiny
                    : size < 143u << 23 ? normal
                                        : special) |
                   (Words(value) >> 16 & 0x8000));
#endif
}

// As load_some and store_some, without converting.
SE_INLINE HalfWords load_bits(const void* from, int64_t count) {
  if (__builtin_expect(count >= kLanes<float>, 1)) {
    return static_cast<const UnalignedHalfWords*>(from)->value;
  }
#ifdef SE_MASKED_LOADS
  return HalfWords(_mm256_maskz_loadu_epi16((1u << count) - 1, from));
#else
  HalfWords bits = {};
  SE_UNROLL
  for (int lane = 0; lane < kLanes<float> - 1; ++lane) {
    if (lane < count) bits[lane] = static_cast<const uint16_t*>(from)[lane];
  }
  return bits;
#endif
}

SE_INLINE void store_bits(void* to, HalfWords bits, int64_t count) {
  if (__builtin_expect(count >= kLanes<float>, 1)) {
    static_cast<UnalignedHalfWords*>(to)->value = bits;
    return;
  }
#ifdef SE_MASKED_LOADS
  _mm256_mask_storeu_epi16(to, (1u << count) - 1, __m256i(bits));
#else
  SE_UNROLL
  for (int lane = 0; lane < kLanes<float> - 1; ++lane) {
    if (lane < count) static_cast<uint16_t*>(to)[lane] = bits[lane];
  }
#endif
}

SE_INLINE Floats load_some(const Float16* from, int64_t count) {
  return widened(load_bits(from, count), Float16{});
}
SE_INLINE Floats load_some(const BFloat16* from, int64_t count) {
  return widened(load_bits(from, count), BFloat16{});
}
SE_INLINE void store_some(Float16* to, Floats value, int64_t count) {
  store_bits(to, narrowed(value, Float16{}), count);
}
SE_INLINE void store_some(BFloat16* to, Floats value, int64_t count) {
  store_bits(to, narrowed(value, BFloat16{}), count);
}
