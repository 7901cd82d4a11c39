// Vectors, and how they move to and from memory.

#define SE_INLINED __attribute__((always_inline))
#define SE_INLINE inline SE_INLINED
#define SE_UNROLL _Pragma("GCC unroll 32")

template <class T>
struct VectorOf {
  // Clang forms this for the half types too, before it chooses the overloads in halves.h.
  using Lane = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
  typedef Lane Type __attribute__((vector_size(kVectorBytes)));
  // For memory. Not memcpy, which GCC turns into 16-byte moves through the stack under AVX2.
  struct __attribute__((packed, may_alias)) Unaligned {
    Type value;
  };
};

template <class T>
using Vector = typename VectorOf<T>::Type;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

SE_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

template <class T>
SE_INLINE Vector<T> load(const T* from) {
  return reinterpret_cast<const typename VectorOf<T>::Unaligned*>(from)->value;
}

template <class T>
SE_INLINE void store(T* to, Vector<T> value) {
  reinterpret_cast<typename VectorOf<T>::Unaligned*>(to)->value = value;
}

// Reads only `count` values when that is less than a vector; the other lanes are 0.
template <class T>
SE_INLINE Vector<T> load_some(const T* from, int64_t count) {
  if (__builtin_expect(count >= kLanes<T>, 1)) return load(from);
#ifdef SE_MASKED_LOADS
  if constexpr (sizeof(T) == 4)
    return Vector<T>(_mm512_maskz_loadu_ps((1u << count) - 1, from));
  else
    return _mm512_maskz_loadu_pd((1u << count) - 1, from);
#else
  Vector<T> value = {};
  SE_UNROLL
  for (int lane = 0; lane < kLanes<T> - 1; ++lane) {
    if (lane < count) value[lane] = from[lane];
  }
  return value;
#endif
}

template <class T>
SE_INLINE void store_some(T* to, Vector<T> value, int64_t count) {
  if (__builtin_expect(count >= kLanes<T>, 1)) return store(to, value);
#ifdef SE_MASKED_LOADS
  if constexpr (sizeof(T) == 4)
    _mm512_mask_storeu_ps(to, (1u << count) - 1, __m512(value));
  else
    _mm512_mask_storeu_pd(to, (1u << count) - 1, value);
#else
  SE_UNROLL
  for (int lane = 0; lane < kLanes<T> - 1; ++lane) {
    if (lane < count) to[lane] = value[lane];
  }
#endif
}

// Calls body(c, lanes) for each vector of a row. For the whole ones, `lanes` is a constant.
template <class A, class Body>
SE_INLINE void each_vector(int64_t width, const Body& body) {
  int64_t c = 0;
  for (; c + kLanes<A> <= width; c += kLanes<A>) body(c, kLanes<A>);
  if (c < width) body(c, width % kLanes<A>);
}

constexpr int kLineBytes = 64;

// Into the second-level cache only, where it displaces nothing that the tile is using.
SE_INLINE void prefetch_far(const void* address) { __builtin_prefetch(address, 0, 2); }

template <class T>
SE_INLINE void prefetch(const T* from, int64_t count) {
  for (int64_t i = 0; i < count; i += kLineBytes / sizeof(T)) __builtin_prefetch(from + i);
}

template <int Value>
struct Constant {
  static constexpr int value = Value;
};

// Calls body(Constant<value>) for a value from 1 to Most.
template <int Most, class Body>
SE_INLINE void with_constant(int64_t value, const Body& body) {
  if (value == Most) return body(Constant<Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(value, body);
}

// sum + a * b, rounded once where the processor can. Left to choose, GCC 12.3 and later fuse that
// in some loops and not in others, and a result would then depend on which loop a row falls to.
template <class V>
SE_INLINE V fused(V sum, V a, V b) {
  [[maybe_unused]] constexpr bool kIsSingle = sizeof(sum[0]) == 4;
#if defined(__AVX512F__)
  if constexpr (kIsSingle)
    return _mm512_fmadd_ps(a, b, sum);
  else
    return _mm512_fmadd_pd(a, b, sum);
#elif defined(__FMA__) && defined(__AVX2__)
  if constexpr (kIsSingle)
    return _mm256_fmadd_ps(a, b, sum);
  else
    return _mm256_fmadd_pd(a, b, sum);
#elif defined(__aarch64__)
  if constexpr (kIsSingle)
    return V(vfmaq_f32(float32x4_t(sum), float32x4_t(a), float32x4_t(b)));
  else
    return V(vfmaq_f64(float64x2_t(sum), float64x2_t(a), float64x2_t(b)));
#else
  return sum + a * b;
#endif
}

// A product that is never fused with the sum that follows it.
template <class V>
SE_INLINE V rounded_product(V a, V b) {
#ifdef __x86_64__
  V product = a * b;
  asm("" : "+v"(product));
#elif defined(__aarch64__)
  V product = a * b;
  asm("" : "+w"(product));
#else
  const volatile V product = a * b;
#endif
  return product;
}
