// The register tile. The including file defines kVectorBytes and kRegisters, and includes this
// inside an unnamed namespace.

#define SE_INLINED __attribute__((always_inline))
#define SE_INLINE inline SE_INLINED
#define SE_UNROLL _Pragma("GCC unroll 16")

template <class T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
  // For memory. Not memcpy, which GCC turns into 16-byte moves through the stack under AVX2.
  struct __attribute__((packed, may_alias)) Unaligned {
    Type value;
  };
};

template <class T>
using Vector = typename VectorOf<T>::Type;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

constexpr int kMaxVectors = kRegisters / 8;

// As many rows as leave registers for one row of weights and a broadcast.
constexpr int tile_rows(int vectors) {
  const int rows = (kRegisters - vectors - 2) / vectors;
  return rows < kMaxTileRows ? rows : kMaxTileRows;
}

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
    return _mm512_maskz_loadu_ps((1u << count) - 1, from);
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
    _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
  else
    _mm512_mask_storeu_pd(to, (1u << count) - 1, value);
#else
  SE_UNROLL
  for (int lane = 0; lane < kLanes<T> - 1; ++lane) {
    if (lane < count) to[lane] = value[lane];
  }
#endif
}

constexpr int kLineBytes = 64;

// Into the second-level cache only, where it displaces nothing that the tile is using.
SE_INLINE void prefetch_far(const void* address) { __builtin_prefetch(address, 0, 2); }

template <class T>
SE_INLINE void prefetch(const T* from, int64_t count) {
  for (int64_t i = 0; i < count; i += kLineBytes / sizeof(T)) __builtin_prefetch(from + i);
}

// target(r)[0 : Vectors] += sum over i < depth of left(r, i) * right[i * stride, 0 : Vectors].
// Every element is summed in the same order whatever the tile's size, so the way in which rows
// fall into tiles, blocks and threads cannot change a result. meanwhile(i) runs at each step; it
// must be SE_INLINED, because GCC deletes calls to a function that only prefetches.
template <int Rows, int Vectors, class T, class Left, class Target, class Meanwhile>
SE_INLINE void multiply_tile(const Left& left, const T* right, int64_t stride, int64_t depth,
                             const Target& target, const Meanwhile& meanwhile) {
  Vector<T> sums[Rows][Vectors];
  SE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    SE_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v] = Vector<T>{};
    if constexpr (2 * Vectors > kMaxVectors) prefetch(target(r), Vectors * kLanes<T>);
  }
  int64_t i = 0;
  do {
    Vector<T> columns[Vectors];
    SE_UNROLL
    for (int v = 0; v < Vectors; ++v) columns[v] = load(right + v * kLanes<T>);
    SE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const T value = left(r, i);
      SE_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] += value * columns[v];
    }
    meanwhile(i);
    right += stride;
  } while (++i < depth);
  SE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    T* to = target(r);
    SE_UNROLL
    for (int v = 0; v < Vectors; ++v)
      store(to + v * kLanes<T>, load(to + v * kLanes<T>) + sums[r][v]);
  }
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

// Calls tile(first row, Constant<rows>, Constant<vectors>) until `count` rows are covered.
template <class Tile>
SE_INLINE void for_tiles(int64_t count, int64_t vectors, const Tile& tile) {
  with_constant<kMaxVectors>(vectors, [&](auto width) {
    constexpr int kRows = tile_rows(width.value);
    int64_t first = 0;
    for (; first + kRows <= count; first += kRows) tile(first, Constant<kRows>{}, width);
    with_constant<kRows - 1>(count - first, [&](auto rows) { tile(first, rows, width); });
  });
}

// The first vector of a panel within its group.
SE_INLINE int64_t panel_start(const Channels& channels, int64_t panel) {
  return panel * channels.vectors / channels.panels;
}

// The row of a rank, or -1 if the rank or the row is out of range.
SE_INLINE int64_t checked_row(const int32_t* order, int64_t rank, int64_t rows) {
  if (std::uint64_t(rank) >= std::uint64_t(rows)) return -1;
  if (!order) return rank;
  return order[rank] < rows ? order[rank] : -1;
}
