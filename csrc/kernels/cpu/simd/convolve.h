// One block of a convolution: for each offset, the pairs that end in the block become lists of row
// pointers, which feed the register tile directly. No feature is copied and no lane works on an
// absent neighbour. Included after tile.h.

// The weights that one run of tiles reads stay within this much of the first-level cache.
constexpr int64_t kPanelBytes = 24 << 10;

template <class T>
__attribute__((noinline)) void multiply_rows(const T* const* sources, int64_t source_offset,
                                             T* const* targets, int64_t target_offset,
                                             int64_t count, const T* weights, int64_t stride,
                                             int64_t depth, int64_t vectors, bool fetch_ahead) {
  for_tiles(count, vectors, [=](int64_t first, auto rows, auto width) SE_INLINED {
    constexpr int kRows = rows.value, kVectors = width.value;
    const T* from[kRows];
    SE_UNROLL
    for (int r = 0; r < kRows; ++r) from[r] = sources[first + r] + source_offset;
    for (int r = 0; fetch_ahead && r < kRows; ++r) {
      prefetch(sources[first + kRows + r] + source_offset, depth);
    }
    multiply_tile<kRows, kVectors>([&](int r, int64_t i) { return from[r][i]; }, weights, stride,
                                   depth, [&](int r) { return targets[first + r] + target_offset; },
                                   [](int64_t) {});
  });
}

// A tile over such rows is too brief to hide a fetch, so they are fetched while they are listed.
template <class T>
SE_INLINE bool has_short_rows(const Channels& channels) {
  return channels.input_stride * sizeof(T) <= 2 * kLineBytes;
}

template <class T>
void multiply_panels(const Convolution<T>& job, const ConvolutionBlock<T>& block, int64_t offset,
                     int64_t count) {
  const Channels& channels = job.channels;
  const int64_t padded = channels.vectors * kLanes<T>;
  const int64_t widest = (channels.vectors + channels.panels - 1) / channels.panels;
  const int64_t slices = (channels.depth * widest * kVectorBytes + kPanelBytes - 1) / kPanelBytes;
  const int64_t slice = (channels.depth + slices - 1) / slices;
  const T* matrix = job.weights + offset * channels.groups * channels.depth * padded;
  for (int64_t index = block.first_panel; index < block.end_panel; ++index) {
    const int64_t group = index / channels.panels, panel = index % channels.panels;
    const int64_t column = panel_start(channels, panel) * kLanes<T>;
    const int64_t width = panel_start(channels, panel + 1) * kLanes<T> - column;
    const int64_t stride = job.packed ? width : channels.groups * padded;
    const T* weights = matrix + (group * padded + column) * (job.packed ? channels.depth : 1);
    for (int64_t first = 0; first < channels.depth; first += slice) {
      multiply_rows(block.sources, group * channels.depth + first, block.targets,
                    group * padded + column, count, weights + first * stride, stride,
                    least(slice, channels.depth - first), width / kLanes<T>,
                    !has_short_rows<T>(channels) && (index == block.first_panel || panel == 0));
    }
  }
}

template <class T>
void scale_rows(const Convolution<T>& job, const ConvolutionBlock<T>& block, int64_t offset,
                int64_t count) {
  const int64_t width = job.channels.width;
  const T* weights = job.weights + offset * job.channels.vectors * kLanes<T>;
  for (int64_t pair = 0; pair < count; ++pair) {
    const T* from = block.sources[pair];
    T* to = block.targets[pair];
    for (int64_t c = 0; c < width; c += kLanes<T>) {
      store(to + c, load(to + c) + load_some(from + c, width - c) * load(weights + c));
    }
  }
}

// The place of a panel, counted through all groups, in a row of sums.
template <class T>
SE_INLINE int64_t sum_column(const Channels& channels, int64_t index) {
  return (index / channels.panels * channels.vectors +
          panel_start(channels, index % channels.panels)) *
         kLanes<T>;
}

// Keeps a product from being joined with the next sum, so that it rounds as in the norm's own
// kernel.
template <class T>
SE_INLINE Vector<T> unfused(Vector<T> product) {
  const volatile Vector<T> rounded = product;
  return rounded;
}

// Applies the epilogue, writes the rows out, and leaves the sums at zero for the next block.
template <class T>
bool finish_rows(const Convolution<T>& job, const ConvolutionBlock<T>& block) {
  const Channels channels = job.channels;
  const int64_t padded = channels.vectors * kLanes<T>, stride = channels.groups * channels.width;
  const int64_t begin = sum_column<T>(channels, block.first_panel);
  const int64_t end = sum_column<T>(channels, block.end_panel);
  const T *bias = job.bias, *norm = job.norm, *residual = job.residual;
  const bool activate = job.activate;
  const T slope = job.negative_slope;
  const Vector<T> zero = {};
  constexpr int kRowsAhead = 12;
  for (int64_t group = begin / padded; group * padded < end; ++group) {
    const int64_t first = begin > group * padded ? begin - group * padded : 0;
    const int64_t stop = least(channels.width, end - group * padded);
    for (int64_t rank = block.begin; rank < block.end; ++rank) {
      const int64_t row = checked_row(job.pairs.output_order, rank, job.pairs.output_rows);
      if (row < 0) return false;
      const int64_t later =
          checked_row(job.pairs.output_order, rank + kRowsAhead, job.pairs.output_rows);
      if (later >= 0)
        prefetch(job.out + later * stride + group * channels.width + first, stop - first);
      T* sums = block.sums + (rank - block.begin) * block.sum_stride + group * padded;
      const int64_t at = row * stride + group * channels.width;
      T* out = job.out + at;
      for (int64_t c = first; c < stop; c += kLanes<T>) {
        Vector<T> value = load(sums + c);
        store(sums + c, zero);
        if (bias) value += load_some(bias + group * channels.width + c, stop - c);
        if (norm) {
          const T* centres = norm + group * channels.width + c;
          value = unfused<T>((value - load_some(centres, stop - c)) *
                             load_some(centres + stride, stop - c));
          value += load_some(centres + 2 * stride, stop - c);
        }
        if (residual) value += load_some(residual + at + c, stop - c);
        if (activate) value = value < zero ? (slope == 0 ? zero : value * slope) : value;
        store_some(out + c, value, stop - c);
      }
    }
  }
  return true;
}

template <class T>
bool convolve(const Convolution<T>& job, const ConvolutionBlock<T>& block) {
  const PairLists pairs = job.pairs;
  const int64_t rows = block.end - block.begin, begin = block.begin;
  const int64_t input_stride = job.channels.input_stride, sum_stride = block.sum_stride;
  const T *features = job.features, **sources = block.sources;
  T *sums = block.sums, **targets = block.targets;
  const bool short_rows = has_short_rows<T>(job.channels);
  for (int64_t offset = 0; offset < pairs.volume; ++offset) {
    const int64_t first = block.cursors[offset];
    const int64_t most = least(rows, pairs.starts[offset + 1] - first);
    int64_t count = 0;
    for (; count < most; ++count) {
      const int64_t target = pairs.outputs[first + count] - begin;
      if (std::uint64_t(target) >= std::uint64_t(rows)) break;
      const int64_t row =
          checked_row(pairs.input_order, pairs.inputs[first + count], pairs.input_rows);
      if (row < 0) return false;
      sources[count] = features + row * input_stride;
      if (short_rows) {
        __builtin_prefetch(sources[count]);
        __builtin_prefetch(sources[count] + input_stride - 1);
      }
      targets[count] = sums + target * sum_stride;
    }
    if (count == 0) continue;
    block.cursors[offset] += count;
    for (int r = 0; r < kMaxTileRows; ++r) sources[count + r] = sources[count - 1];
    if (job.channels.depthwise) {
      scale_rows(job, block, offset, count);
    } else {
      multiply_panels(job, block, offset, count);
    }
  }
  return finish_rows(job, block);
}
