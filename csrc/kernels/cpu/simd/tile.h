// The two inner loops: a register tile over several rows, and one row over its nonzero values.
//
// Both add the same terms in the same order to a sum that starts at zero, and then add that to the
// target. So while `right` is finite, neither the choice between them nor the way in which rows
// fall into tiles, blocks and threads can change a result.

constexpr int kMaxVectors = kRegisters / 8;  // Of a tile.
constexpr int kMaxTileRows = 8;

// `right` is a slice of a panel: kSlice rows for each mask, of at most kPanelVectors vectors.
// That many sums hide the latency of their products, and the slice stays in the
// first-level cache.
constexpr int kSlice = 64;
constexpr int kPanelVectors = kVectorBytes == 64 ? 8 : 12;

template <class P>
constexpr int tile_rows(int vectors) {
  const int rows = (kRegisters - vectors - P::kSpare) / vectors;
  return rows < kMaxTileRows ? rows : kMaxTileRows;
}

template <int Vectors, class Sum>
SE_INLINE void add_to(Sum* target, const Vector<Sum>* sums) {
  SE_UNROLL
  for (int v = 0; v < Vectors; ++v)
    store(target + v * kLanes<Sum>, load(target + v * kLanes<Sum>) + sums[v]);
}

// target(r)[0 : Vectors] += sum over i < depth of left(r, i) * right[i * stride, 0 : Vectors].
// meanwhile(i) runs at each step; it must be SE_INLINED, because GCC deletes calls to a function
// that only prefetches.
template <class P, int Rows, int Vectors, class Left, class Target, class Meanwhile>
SE_INLINE void multiply_tile(const Left& left, const typename P::Word* right, int64_t stride,
                             int64_t depth, const Target& target, const Meanwhile& meanwhile) {
  using Word = typename P::Word;
  Vector<typename P::Sum> sums[Rows][Vectors];
  SE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    SE_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v] = Vector<typename P::Sum>{};
  }
  int64_t i = 0;
  if constexpr (std::is_same_v<P, FaintInt8Products>) {
    for (; i + 1 < depth; i += 2, right += 2 * stride) {
      Words columns[2][Vectors];
      SE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        columns[0][v] = load(right + v * kLanes<Word>);
        columns[1][v] = load(right + stride + v * kLanes<Word>);
      }
      SE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Words value = broadcast<Word>(left(r, i)), next = broadcast<Word>(left(r, i + 1));
        SE_UNROLL
        for (int v = 0; v < Vectors; ++v)
          sums[r][v] = P::add_two(sums[r][v], value, columns[0][v], next, columns[1][v]);
      }
    }
  } else
    do {
      Vector<Word> columns[Vectors];
      SE_UNROLL
      for (int v = 0; v < Vectors; ++v) columns[v] = load(right + v * kLanes<Word>);
      SE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vector<Word> value = broadcast<Word>(left(r, i));
        SE_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] = P::add(sums[r][v], value, columns[v]);
      }
      meanwhile(i);
      right += stride;
    } while (++i < depth);
  SE_UNROLL
  for (int r = 0; r < Rows; ++r) add_to<Vectors>(target(r), sums[r]);
}

// sums[0 : Vectors] += sum over the set bits i of left[i * Step] * right[i, 0 : Vectors].
template <int Vectors, int Step>
SE_INLINE void multiply_nonzero(uint64_t mask, const float* left, const float* right,
                                Floats* sums) {
  for (; mask; mask &= mask - 1) {
    const uint64_t i = unsigned(__builtin_ctzll(mask));
    const float* row = right + i * Vectors * kLanes<float>;
    asm("" : "+r"(row));  // Intel splits a multiplication whose operand has an indexed address.
    const Floats value = broadcast(left[i * Step]);
    SE_UNROLL
    for (int v = 0; v < Vectors; ++v)
      sums[v] = fused(sums[v], value, load(row + v * kLanes<float>));
  }
}

// One bit for each lane that is not zero. NaN is not.
SE_INLINE uint64_t nonzero_lanes(Floats values) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(values, Floats{}, _CMP_NEQ_UQ);
#elif defined(__AVX2__)
  return unsigned(_mm256_movemask_ps(Floats(values != 0)));
#elif defined(__SSE2__)
  return unsigned(_mm_movemask_ps(Floats(values != 0)));
#else
  const Words bits = Words(values != 0) & Words{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// Of at most kSlice values.
SE_INLINE uint64_t nonzero_mask(const float* values, int64_t count) {
  uint64_t mask = 0;
  SE_UNROLL
  for (int i = 0; i < kSlice; i += kLanes<float>) {
    if (i >= count) break;
    mask |= nonzero_lanes(load_some(values + i, count - i)) << i;
  }
  return mask;
}

// Notices whether any of the values shown to it is infinite or NaN.
struct FiniteCheck {
  Words seen = {};

  SE_INLINE void add(Floats values) { seen |= Words(values - values); }
  SE_INLINE bool passed() const { return !nonzero_lanes(Floats(seen)); }
};

// Calls tile(first row, Constant<rows>, Constant<vectors>) until `count` rows are covered.
template <class P, class Tile>
SE_INLINE void for_tiles(int64_t count, int64_t vectors, const Tile& tile) {
  with_constant<kMaxVectors>(vectors, [&](auto width) {
    constexpr int kRows = tile_rows<P>(width.value);
    int64_t first = 0;
    for (; first + kRows <= count; first += kRows) tile(first, Constant<kRows>{}, width);
    with_constant<kRows - 1>(count - first, [&](auto rows) { tile(first, rows, width); });
  });
}

// The width of the tiles that cover a panel, of which the last may be narrower.
SE_INLINE int64_t tile_width(int64_t vectors) {
  return vectors <= kMaxVectors ? vectors : least(kMaxVectors, (vectors + 1) / 2);
}

// The row of a rank, or -1 if the rank or the row is out of range.
SE_INLINE int64_t checked_row(const int32_t* order, int64_t rank, int64_t rows) {
  if (uint64_t(rank) >= uint64_t(rows)) return -1;
  if (!order) return rank;
  return order[rank] < rows ? order[rank] : -1;
}
