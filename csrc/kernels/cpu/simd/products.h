// The ways of multiplying two vectors of words and adding the result to a vector of sums. kSpare is
// the number of registers that one of them needs beside its sum and its weights.

template <class T>
struct RealProducts {
  using Word = T;
  using Sum = T;
  static constexpr int kChannels = 1, kSpare = 2;
  static constexpr bool kSkipsZeros = sizeof(T) == 4;

  static SE_INLINE Vector<T> add(Vector<T> sum, Vector<T> inputs, Vector<T> weights) {
    return fused(sum, inputs, weights);
  }
};

// Unsigned inputs and signed weights. x86 adds neighbouring products in 16 bits with saturation, so
// the sizes of two neighbouring weights must not add up to more than kMaxWeightPair.
constexpr int kMaxWeightPair = 128;

struct Int8Products {
  using Word = uint32_t;
  using Sum = int32_t;
  static constexpr int kChannels = 4, kSpare = kVectorBytes > 16 ? 3 : 6;
  static constexpr int kInputShift = 0;  // What `add` takes off each input before it multiplies.
  static constexpr bool kSkipsZeros = false;

  using Shorts = Vector<std::int16_t>;

  // The sums of neighbouring products.
  static SE_INLINE Shorts multiply(Words inputs, Words weights) {
#if defined(__AVX512F__)
    return Shorts(_mm512_maddubs_epi16(__m512i(inputs), __m512i(weights)));
#elif defined(__AVX2__)
    return Shorts(_mm256_maddubs_epi16(__m256i(inputs), __m256i(weights)));
#else
    const Vector<uint16_t> left = Vector<uint16_t>(inputs), right = Vector<uint16_t>(weights);
    return Shorts(left & 255) * (Shorts(right << 8) >> 8) +
           Shorts(left >> 8) * (Shorts(right) >> 8);
#endif
  }

  static SE_INLINE Vector<Sum> add_shorts(Vector<Sum> sum, Shorts shorts) {
#if defined(__AVX512F__)
    sum += Vector<Sum>(_mm512_madd_epi16(__m512i(shorts), _mm512_set1_epi16(1)));
    asm("" : "+v"(sum));  // Or GCC forms all of a step's products first, and spills them.
#elif defined(__AVX2__)
    sum += Vector<Sum>(_mm256_madd_epi16(__m256i(shorts), _mm256_set1_epi16(1)));
    asm("" : "+x"(sum));
#else
    sum += (Vector<Sum>(Words(shorts) << 16) >> 16) + (Vector<Sum>(shorts) >> 16);
#endif
    return sum;
  }

  static SE_INLINE Vector<Sum> add(Vector<Sum> sum, Words inputs, Words weights) {
    return add_shorts(sum, multiply(inputs, weights));
  }
};

// Adds the products of two words in 16 bits, which saves a quarter of the multiplications. That is
// exact for the rows that `is_faint` in operands.h accepts.
struct FaintInt8Products : Int8Products {
  static constexpr int kSpare = kRegisters / 8 + 4;

  static SE_INLINE Vector<Sum> add_two(Vector<Sum> sum, Words inputs, Words weights,
                                       Words next_inputs, Words next_weights) {
    return add_shorts(sum, multiply(inputs, weights) + multiply(next_inputs, next_weights));
  }
};

// The three below are in assembly, so that nothing else in their file can use the extension.

#ifdef __aarch64__
// Arm multiplies bytes only if both are signed or both unsigned.
struct ArmDotProducts : Int8Products {
  static constexpr int kSpare = 3, kInputShift = 128;

  static SE_INLINE Vector<Sum> add(Vector<Sum> sum, Words inputs, Words weights) {
    asm(
#ifndef __ARM_FEATURE_DOTPROD
        ".arch armv8.2-a+dotprod\n\t"
#endif
        "sdot %0.4s, %1.16b, %2.16b"
        : "+w"(sum)
        : "w"(inputs ^ 0x80808080), "w"(weights));
    return sum;
  }
};
#endif
#ifdef __AVX2__
struct VnniProducts : Int8Products {
  static constexpr int kSpare = 2;

  static SE_INLINE Vector<Sum> add(Vector<Sum> sum, Words inputs, Words weights) {
#ifdef __AVX512F__
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(inputs), "x"(weights));
#endif
    return sum;
  }
};
#endif

#ifdef __AVX512F__
struct BFloat16Products {
  using Word = uint32_t;
  using Sum = float;
  static constexpr int kChannels = 2, kSpare = 2;
  static constexpr bool kSkipsZeros = false;

  static SE_INLINE Floats add(Floats sum, Words inputs, Words weights) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
    return sum;
  }
};
#endif

template <class P>
constexpr bool kIsInteger = P::kChannels == 4;

template <class P>
constexpr bool kHasFaintForm = std::is_same_v<P, Int8Products> && kVectorBytes > 16;

template <class T>
SE_INLINE Vector<T> broadcast(T value) {
  return value - Vector<T>{};  // Adding zero would change -0, and so cost an instruction.
}

// Calls body(S{}) with the type in which rows of the real type T are stored.
template <class T, class Body>
SE_INLINE auto with_storage(Storage storage, const Body& body) {
  if constexpr (sizeof(T) == 4) {
    if (storage == Storage::kFloat16) return body(Float16{});
    if (storage == Storage::kBFloat16) return body(BFloat16{});
  }
  return body(T{});
}

// Enough independent sums to keep every multiplier busy.
double multiply_add(int64_t steps) {
  constexpr int kSums = kRegisters - 4;
  volatile float unknown = 0;
  const Floats factor = broadcast<float>(unknown);
  Floats sums[kSums];
  SE_UNROLL
  for (int i = 0; i < kSums; ++i) sums[i] = broadcast<float>(unknown);
  for (int64_t step = 0; step < steps; ++step) {
    SE_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i] = sums[i] * factor + factor;
  }
  SE_UNROLL
  for (int i = 0; i < kSums; ++i) unknown = sums[i][0];
  return 2.0 * steps * kSums * kLanes<float>;
}
