// The register tile.

constexpr int kMaxVectors = kRegisters / 8;

// As many rows as leave registers for one row of weights and a broadcast.
constexpr int tile_rows(int vectors) {
  const int rows = (kRegisters - vectors - 2) / vectors;
  return rows < kMaxTileRows ? rows : kMaxTileRows;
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
