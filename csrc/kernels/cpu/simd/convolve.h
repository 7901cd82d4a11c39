// One block of a convolution: for each offset, the pairs that end in the block become lists of row
// pointers, which feed the inner loops directly. No lane works on an absent neighbour.

// Some pairs of one offset, and a slice of one panel of its weights.
template <class P>
struct Products {
  const char* const* sources;  // Both lists go on beyond `count`, for fetching ahead.
  char* const* targets;
  int64_t source_bytes, target_bytes;  // To add to their pointers.
  int64_t count;
  const typename P::Word* weights;
  int64_t stride, depth, vectors;
  bool fetch_rows;
  // Each pair fetches so many cache lines of the weights that come next.
  const char* later_weights;
  int64_t later_lines;

  SE_INLINE const typename P::Word* source(int64_t pair) const {
    return reinterpret_cast<const typename P::Word*>(sources[pair] + source_bytes);
  }
  SE_INLINE typename P::Sum* target(int64_t pair) const {
    return reinterpret_cast<typename P::Sum*>(targets[pair] + target_bytes);
  }
  SE_INLINE void fetch_weights(int64_t first, int64_t end) const {
    for (int64_t line = first * later_lines; line < end * later_lines; ++line)
      prefetch_far(later_weights + line * kLineBytes);
  }
};

// For at most kMaxVectors vectors.
template <class P>
__attribute__((noinline)) void multiply_rows(const Products<P>& given) {
  const Products<P> part = given;
  for_tiles<P>(part.count, part.vectors, [&](int64_t first, auto rows, auto width) SE_INLINED {
    constexpr int kRows = rows.value;
    const typename P::Word* from[kRows];
    SE_UNROLL
    for (int r = 0; r < kRows; ++r) from[r] = part.source(first + r);
    for (int r = 0; part.fetch_rows && r < kRows; ++r) {
      prefetch(part.source(first + kRows + r), part.depth);
    }
    part.fetch_weights(first, first + kRows);
    multiply_tile<P, kRows, width.value>(
        [&](int r, int64_t i) { return from[r][i]; }, part.weights, part.stride, part.depth,
        [&](int r) { return part.target(first + r); }, [](int64_t) {});
  });
}

template <int Masks>
__attribute__((noinline)) void multiply_nonzero_rows(const Products<RealProducts<float>>& given) {
  const auto part = given;
  with_constant<kPanelVectors>(part.vectors, [&](auto width) SE_INLINED {
    constexpr int kWidth = width.value * kLanes<float>;
    // Masks that are ready early let the processor see where the loops over them end.
    uint64_t next[Masks];
    const auto find_masks = [&](const float* row) SE_INLINED {
      next[0] = nonzero_mask(row, Masks == 1 ? part.depth : kSlice);
      if constexpr (Masks > 1)
        next[1] = nonzero_mask(row + kSlice, least(kWholeDepth, part.depth) - kSlice);
    };
    find_masks(part.source(0));
    for (int64_t pair = 0; pair < part.count; ++pair) {
      const uint64_t first = next[0], second = next[Masks - 1];
      find_masks(part.source(pair + 1));
      prefetch(part.source(pair + 4), Masks == 1 ? kSlice : kWholeDepth);
      prefetch(part.target(pair), kWidth);
      part.fetch_weights(pair, pair + 1);
      Floats sums[width.value] = {};
      multiply_nonzero<width.value, 1>(first, part.source(pair), part.weights, sums);
      if constexpr (Masks > 1) {
        multiply_nonzero<width.value, 1>(second, part.source(pair) + kSlice,
                                         part.weights + kSlice * kWidth, sums);
      }
      add_to<width.value>(part.target(pair), sums);
    }
  });
}

// So many rows stay in the first-level cache while tiles of every column pass over them.
constexpr int kRunRows = 24;

template <class P>
SE_INLINE void multiply_run(Products<P> part, bool skip_zeros) {
  if constexpr (P::kSkipsZeros) {
    if (skip_zeros)
      return part.depth > kSlice ? multiply_nonzero_rows<2>(part) : multiply_nonzero_rows<1>(part);
  }
  const int64_t width = tile_width(part.vectors);
  for (int64_t left = part.vectors; left > 0; left -= width) {
    part.vectors = least(width, left);
    multiply_rows(part);
    part.weights += width * kLanes<typename P::Word>;
    part.target_bytes += width * kVectorBytes;
    part.fetch_rows = false, part.later_lines = 0;
  }
}

// Copies the slices of a run's rows to where they can be read as floats.
struct WidenedRows {
  alignas(kLineBytes) float values[kRunRows][kWholeDepth];
  const char* sources[kRunRows + kMaxTileRows];

  WidenedRows() {
    for (int r = 0; r < kRunRows + kMaxTileRows; ++r)
      sources[r] = reinterpret_cast<const char*>(values[least(r, kRunRows - 1)]);
  }

  template <class Stored>
  void take(Products<RealProducts<float>>& run) {
    const int64_t depth = run.depth;
    for (int64_t r = 0; r < run.count; ++r) {
      prefetch(reinterpret_cast<const Stored*>(run.source(r + kRunRows)), depth);
      const Stored* from = reinterpret_cast<const Stored*>(run.source(r));
      SE_UNROLL
      for (int c = 0; c < kWholeDepth; c += kLanes<float>) {
        if (c >= depth) break;
        store(values[r] + c, load_some(from + c, depth - c));
      }
    }
    run.sources = sources, run.source_bytes = 0, run.fetch_rows = false;
  }
};

template <class P>
SE_INLINE bool widens(const Convolution& job) {
  return P::kSkipsZeros && job.storage != Storage::kReal;
}

template <class P>
void multiply_slice(const Convolution& job, const Products<P>& part, bool skip_zeros,
                    WidenedRows& widened) {
  if (!widens<P>(job) && (skip_zeros || part.vectors <= kMaxVectors)) {
    return multiply_run(part, skip_zeros);
  }
  constexpr int kRows = tile_rows<P>(kMaxVectors), kRun = kRunRows / kRows * kRows;
  for (int64_t first = 0; first < part.count; first += kRun) {
    Products<P> run = part;
    run.sources += first, run.targets += first;
    run.count = least(kRun, part.count - first);
    run.later_weights += first * part.later_lines * kLineBytes;
    if constexpr (P::kSkipsZeros) {
      if (job.storage == Storage::kFloat16) widened.take<Float16>(run);
      if (job.storage == Storage::kBFloat16) widened.take<BFloat16>(run);
    }
    multiply_run(run, skip_zeros);
  }
}

// A tile over such rows is too brief to hide a fetch, so they are fetched while they are listed.
SE_INLINE bool has_short_rows(const Convolution& job) { return job.row_bytes <= 2 * kLineBytes; }

// Of the slice that starts at `first`. Slices are of near-equal depth, and start on cache lines.
template <class Word>
SE_INLINE int64_t slice_depth(int64_t words, int64_t first) {
  constexpr int64_t kLine = kLineBytes / sizeof(Word);
  const int64_t left = words - first, slices = (left + kSlice - 1) / kSlice;
  if (words <= kWholeDepth || slices == 1) return left;
  return ((left + slices - 1) / slices + kLine - 1) / kLine * kLine;
}

// Packs a slice just before its use. Returns whether zeros can then be skipped.
template <class P>
SE_INLINE bool pack_slice(Products<P>& part, void* room) {
  constexpr int64_t kFewPairs = 8;
  if (part.count < kFewPairs) return false;
  const int64_t width = part.vectors * kLanes<typename P::Word>;
  const bool is_finite = pack_panel<P>(
      {part.weights, Storage::kReal, part.stride, part.depth, width, part.vectors, room, nullptr});
  part.weights = static_cast<const typename P::Word*>(room), part.stride = width;
  return is_finite;
}

template <class P>
void multiply_panels(const Convolution& job, const ConvolutionBlock& block, int64_t offset,
                     int64_t count, WidenedRows& widened) {
  using Word = typename P::Word;
  constexpr int64_t kMostLaterLines = 16;
  const Channels& channels = job.channels;
  const int64_t padded = channels.vectors * kLanes<Word>, words = channels.words;
  const int64_t matrix_size = channels.groups * words * padded;
  const int64_t word_bytes = widens<P>(job) ? 2 : sizeof(Word);
  const Word* matrix = static_cast<const Word*>(job.weights) + offset * matrix_size;
  const int64_t start = sum_column<Word>(channels, block.first_panel) * words;
  for (int64_t index = block.first_panel; index < block.end_panel; ++index) {
    const int64_t group = index / channels.panels, panel = index % channels.panels;
    const int64_t column = group * padded + panel_start(channels, panel) * kLanes<Word>;
    const int64_t vectors = panel_start(channels, panel + 1) - panel_start(channels, panel);
    const int64_t width = vectors * kLanes<Word>;
    const int64_t stride = job.packed ? width : channels.groups * padded;
    for (int64_t first = 0, depth; first < words; first += depth) {
      depth = slice_depth<Word>(words, first);
      // Packed weights are fetched a slice ahead. Others lie scattered, so an offset ahead.
      const int64_t place = column * words + first * width;
      const bool is_last = index + 1 == block.end_panel && first + depth == words;
      const int64_t later = !job.packed ? matrix_size + place
                            : is_last   ? matrix_size + start
                                        : place + depth * width;
      const int64_t lines = job.fetch_weights ? depth * vectors * kVectorBytes / kLineBytes : 0;
      Products<P> part{block.sources,
                       block.targets,
                       (group * words + first) * word_bytes,
                       column * int64_t(sizeof(Word)),
                       count,
                       matrix + (job.packed ? place : column + first * stride),
                       stride,
                       depth,
                       vectors,
                       !has_short_rows(job) && (index == block.first_panel || panel == 0),
                       reinterpret_cast<const char*>(matrix + later),
                       lines ? least(kMostLaterLines, (lines + count - 1) / count) : 0};
      const bool skip_zeros = job.skip_zeros && (job.packed || pack_slice(part, block.slice));
      multiply_slice(job, part, skip_zeros, widened);
    }
  }
}

// Only neighbours that are present owe this, so it cannot be part of the bias.
inline void subtract_zero_point(const Convolution& job, const ConvolutionBlock& block,
                                int64_t offset, int64_t count, int32_t zero_point) {
  const Channels& channels = job.channels;
  const int32_t* sums = job.column_sums + offset * channels.groups * channels.vectors * kLanes<int>;
  const int64_t end = sum_column<int32_t>(channels, block.end_panel);
  for (int64_t c = sum_column<int32_t>(channels, block.first_panel); c < end; c += kLanes<int>) {
    const Vector<int32_t> owed = load(sums + c) * -zero_point;
    for (int64_t pair = 0; pair < count; ++pair)
      add_to<1>(reinterpret_cast<int32_t*>(block.targets[pair]) + c, &owed);
  }
}

template <class T, class Stored>
void scale_rows(const Convolution& job, const ConvolutionBlock& block, int64_t offset,
                int64_t count) {
  const int64_t width = job.channels.width;
  const T* weights = static_cast<const T*>(job.weights) + offset * job.channels.vectors * kLanes<T>;
  for (int64_t pair = 0; pair < count; ++pair) {
    const Stored* from = reinterpret_cast<const Stored*>(block.sources[pair]);
    T* to = reinterpret_cast<T*>(block.targets[pair]);
    for (int64_t c = 0; c < width; c += kLanes<T>) {
      store(to + c, load(to + c) + load_some(from + c, width - c) * load(weights + c));
    }
  }
}

// Lists the block's pairs of one offset, and returns their number, or -1 for a bad map. Those of
// faint rows, if any are marked, come first.
template <bool Marked>
int64_t list_pairs(const Convolution& job, const ConvolutionBlock& block, int64_t offset,
                   int64_t sum_bytes, int64_t& faint_count) {
  const PairLists pairs = job.pairs;
  const int64_t rows = block.end - block.begin, begin = block.begin, row_bytes = job.row_bytes;
  const char *features = job.features, **sources = block.sources;
  char *sums = static_cast<char*>(block.sums), **targets = block.targets;
  const bool short_rows = has_short_rows(job);
  const int64_t first = block.cursors[offset], most = least(rows, pairs.starts[offset + 1] - first);
  const bool* faint = job.faint;
  int64_t count = 0, front = 0;
  for (; count < most; ++count) {
    const int64_t target = pairs.outputs[first + count] - begin;
    if (uint64_t(target) >= uint64_t(rows)) break;
    const int64_t row =
        checked_row(pairs.input_order, pairs.inputs[first + count], pairs.input_rows);
    if (row < 0) return -1;
    int64_t place = count;
    if (Marked && faint[row]) {
      place = front++;
      if (place != count) sources[count] = sources[place], targets[count] = targets[place];
    }
    sources[place] = features + row * row_bytes;
    if (short_rows) {
      __builtin_prefetch(sources[place]);
      __builtin_prefetch(sources[place] + row_bytes - 1);
    }
    targets[place] = sums + target * sum_bytes;
  }
  faint_count = front;
  if (count == 0) return 0;
  block.cursors[offset] += count;
  const char* last = sources[count - 1];
  for (int r = 0; r < kRowsAhead; ++r) sources[count + r] = last;
  return count;
}

template <class P>
bool convolve(const Convolution& job, const ConvolutionBlock& block) {
  using Sum = typename P::Sum;
  using Real = typename RealOf<Sum>::Type;
  static_assert(kRunRows <= kRowsAhead && 2 * kMaxTileRows <= kRowsAhead);
  WidenedRows widened;
  for (int64_t offset = 0; offset < job.pairs.volume; ++offset) {
    int64_t faint = 0;
    const auto list = job.faint ? list_pairs<true> : list_pairs<false>;
    const int64_t count = list(job, block, offset, block.sum_stride * sizeof(Sum), faint);
    if (count < 0) return false;
    if (count == 0) continue;
    if (job.channels.depthwise) {
      with_storage<Real>(job.storage, [&](auto tag) {
        scale_rows<Real, decltype(tag)>(job, block, offset, count);
      });
    } else if (kHasFaintForm<P> && faint) {
      using Faint = std::conditional_t<kHasFaintForm<P>, FaintInt8Products, P>;
      multiply_panels<Faint>(job, block, offset, faint, widened);
      ConvolutionBlock others = block;
      others.sources += faint, others.targets += faint;
      if (faint < count) multiply_panels<P>(job, others, offset, count - faint, widened);
    } else {
      multiply_panels<P>(job, block, offset, count, widened);
    }
    if constexpr (kIsInteger<P>) {
      const int32_t zero_point = job.zero_point - P::kInputShift;
      if (zero_point) subtract_zero_point(job, block, offset, count, zero_point);
    }
  }
  return with_storage<Real>(job.storage,
                            [&](auto tag) { return finish_rows<Sum, decltype(tag)>(job, block); });
}
