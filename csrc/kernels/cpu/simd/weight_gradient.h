// One block of a weight gradient: chunks of pairs are gathered into two small dense matrices, and
// the inner loops form inputs^T @ grads. Here a word holds consecutive pairs, not channels.

// Pairs of one offset. The lists are padded to their full length with valid rows.
template <class P>
struct Chunk {
  static constexpr int kPairs = kSlice * P::kChannels;

  int64_t offset, count;
  const char *inputs[kPairs], *grads[kPairs];
};

// Goes through the next chunk one cache line of every row at a time, so that gathering it does not
// wait for memory. Columns are in bytes.
template <class P>
struct Lookahead {
  const Chunk<P>& chunk;
  int64_t input_column, input_end, grad_column, grad_end;

  SE_INLINE bool is_done() const { return input_column >= input_end && grad_column >= grad_end; }

  SE_INLINE const char* const* advance(int64_t& column) {
    const bool of_inputs = input_column < input_end;
    int64_t& next = of_inputs ? input_column : grad_column;
    column = least(next, (of_inputs ? input_end : grad_end) - 1);
    next += kLineBytes;
    return of_inputs ? chunk.inputs : chunk.grads;
  }
};

// Some channels of a strip of inputs, and some columns of the gathered panel of gradients.
template <class P>
struct OuterProducts {
  const typename P::Word *inputs, *grads;
  int64_t channels, words, vectors, grad_stride;
  typename P::Sum* sums;
  int64_t sum_stride;
};

// For at most kMaxVectors vectors.
template <class P>
__attribute__((noinline)) void multiply_columns(const OuterProducts<P>& given,
                                                Lookahead<P>* lookahead) {
  const OuterProducts<P> part = given;
  for_tiles<P>(part.channels, part.vectors, [&](int64_t first, auto rows, auto width) SE_INLINED {
    int64_t column;
    const char* const* ahead = lookahead->advance(column);
    if constexpr (2 * width.value > kMaxVectors) {
      SE_UNROLL
      for (int r = 0; r < rows.value; ++r)
        prefetch(part.sums + (first + r) * part.sum_stride, width.value * kLanes<typename P::Sum>);
    }
    multiply_tile<P, rows.value, width.value>(
        [&](int r, int64_t i) { return part.inputs[i * kStripChannels + first + r]; }, part.grads,
        part.grad_stride, part.words,
        [&](int r) { return part.sums + (first + r) * part.sum_stride; },
        [&](int64_t i) SE_INLINED {
          SE_UNROLL
          for (int j = 0; j < P::kChannels; ++j) prefetch_far(ahead[i * P::kChannels + j] + column);
        });
  });
}

// Which pairs of a chunk are not zero in each channel of a strip: the first 32, then the others.
using StripMasks = uint32_t[2][kStripChannels];

__attribute__((noinline)) void multiply_nonzero_columns(
    const OuterProducts<RealProducts<float>>& given, const StripMasks& masks,
    Lookahead<RealProducts<float>>* lookahead) {
  constexpr int kTurns = 8;  // Channels that share the fetching of one line of every row.
  const auto part = given;
  with_constant<kPanelVectors>(part.vectors, [&](auto width) SE_INLINED {
    int64_t column = 0;
    const char* const* ahead = nullptr;
    for (int64_t c = 0; c < part.channels; ++c) {
      if (c % kTurns == 0) ahead = lookahead->is_done() ? nullptr : lookahead->advance(column);
      if (ahead) {
        SE_UNROLL
        for (int i = 0; i < kSlice / kTurns; ++i) prefetch_far(*ahead++ + column);
      }
      float* sums = part.sums + c * part.sum_stride;
      prefetch(sums + part.sum_stride, width.value * kLanes<float>);
      Floats products[width.value] = {};
      multiply_nonzero<width.value, kStripChannels>(masks[0][c] | uint64_t(masks[1][c]) << 32,
                                                    part.inputs + c, part.grads, products);
      add_to<width.value>(sums, products);
    }
  });
}

// Word i of channels [c, c + lanes) of the rows; `left` channels remain from c on.
template <class P, class Stored>
SE_INLINE Vector<typename P::Word> word_of(const char* const* rows, int64_t count, int64_t i,
                                           int64_t c, int64_t left) {
  const auto row = [&](int64_t pair) { return reinterpret_cast<const Stored*>(rows[pair]) + c; };
  if constexpr (P::kChannels == 1) {
    return load_some(row(i), left);
  } else {
    return paired(row(2 * i), 2 * i + 1 < count ? row(2 * i + 1) : nullptr, left);
  }
}

// to[i, 0 : width] = word i of channels [first, first + width), padded with zeros to whole vectors.
// Each vector also goes to watch(vector).
template <class P, class Stored, class Watch>
SE_INLINE void gather_columns(const char* const* rows, int64_t count, int64_t first, int64_t width,
                              typename P::Word* to, int64_t stride, const Watch& watch) {
  constexpr int kStep = kLanes<typename P::Word>, kLine = kLineBytes / kVectorBytes * kStep;
  const int64_t words = (count + P::kChannels - 1) / P::kChannels;
  // Line by line: the inner loop is then long and has no branch.
  const auto copy = [&](int64_t c, int vectors, int64_t left) SE_INLINED {
    for (int64_t i = 0; i < words; ++i) {
      SE_UNROLL
      for (int v = 0; v < vectors; ++v) {
        const auto values = word_of<P, Stored>(rows, count, i, first + c + v * kStep, left);
        store(to + i * stride + c + v * kStep, values);
        watch(values);
      }
    }
  };
  int64_t c = 0;
  for (; c + 2 * kLine <= width; c += 2 * kLine) copy(c, 2 * kLine / kStep, kStep);
  for (; c + kLine <= width; c += kLine) copy(c, kLine / kStep, kStep);
  for (; c < width; c += kStep) copy(c, 1, width - c);
}

SE_INLINE void find_nonzero_pairs(const float* strip, int64_t count, int64_t channels,
                                  StripMasks& masks) {
  for (int64_t c = 0; c < channels; c += kLanes<float>) {
    for (int half = 0; half < 2; ++half) {
      Words bits = {};
      for (int64_t i = least(count, 32 * half + 32) - 1; i >= 32 * half; --i)
        bits = bits + bits - Words(load(strip + i * kStripChannels + c) != 0);
      store(masks[half] + c, bits);
    }
  }
}

template <class P, class Stored>
void add_products(const WeightGradient& job, const GradientBlock block, const Chunk<P>& chunk,
                  const Chunk<P>& next, typename P::Sum* sums) {
  using Word = typename P::Word;
  constexpr int64_t kBytes = sizeof(Stored);
  const Channels channels = job.channels;
  const int64_t padded = channels.vectors * kLanes<Word>, sum_stride = channels.groups * padded;
  const int64_t depth = block.end_channel - block.first_channel;
  const int64_t words = (chunk.count + P::kChannels - 1) / P::kChannels;
  Word *inputs = static_cast<Word*>(block.inputs), *grads = static_cast<Word*>(block.grads);
  StripMasks* masks = static_cast<StripMasks*>(block.masks);
  for (int64_t group = 0; group < channels.groups; ++group) {
    const int64_t first_input = group * channels.depth + block.first_channel;
    const int64_t first_grad = group * channels.width;
    Lookahead<P> lookahead{next, first_input * kBytes, (first_input + depth) * kBytes,
                           first_grad * kBytes, (first_grad + channels.width) * kBytes};
    for (int64_t c = 0; c < depth; c += kStripChannels) {
      const int64_t used = least(kStripChannels, depth - c);
      gather_columns<P, Stored>(chunk.inputs, chunk.count, first_input + c, used,
                                inputs + c * kSlice, kStripChannels, [](auto) {});
      if constexpr (P::kSkipsZeros) {
        if (job.skip_zeros)
          find_nonzero_pairs(inputs + c * kSlice, words, used, masks[c / kStripChannels]);
      }
    }
    for (int64_t panel = 0; panel < channels.panels; ++panel) {
      const int64_t column = panel_start(channels, panel) * kLanes<Word>;
      const int64_t vectors = panel_start(channels, panel + 1) - panel_start(channels, panel);
      const int64_t stride = vectors * kLanes<Word>, width = tile_width(vectors);
      FiniteCheck check;
      gather_columns<P, Stored>(chunk.grads, chunk.count, first_grad + column,
                                least(stride, channels.width - column), grads, stride,
                                [&](auto values) SE_INLINED {
                                  if constexpr (P::kSkipsZeros) check.add(values);
                                });
      for (int64_t c = 0; c < depth; c += kStripChannels) {
        OuterProducts<P> part{
            inputs + c * kSlice,
            grads,
            least(kStripChannels, depth - c),
            words,
            vectors,
            stride,
            sums + (block.first_channel + c) * sum_stride + group * padded + column,
            sum_stride};
        if constexpr (P::kSkipsZeros) {
          if (job.skip_zeros && check.passed()) {  // Zero times infinity must give NaN.
            multiply_nonzero_columns(part, masks[c / kStripChannels], &lookahead);
            continue;
          }
        }
        for (int64_t left = vectors; left > 0; left -= width) {
          part.vectors = least(width, left);
          multiply_columns(part, &lookahead);
          part.grads += width * kLanes<Word>, part.sums += width * kLanes<Word>;
        }
      }
    }
  }
}

template <class P, class Stored>
void add_channel_products(int64_t width, const Chunk<P>& chunk, typename P::Sum* sums) {
  using T = typename P::Sum;
  for (int64_t c = 0; c < width; c += kLanes<T>) {
    Vector<T> sum = {};
    for (int64_t i = 0; i < chunk.count; ++i) {
      sum = fused(sum, load_some(reinterpret_cast<const Stored*>(chunk.inputs[i]) + c, width - c),
                  load_some(reinterpret_cast<const Stored*>(chunk.grads[i]) + c, width - c));
    }
    add_to<1>(sums + c, &sum);
  }
}

// Lists the block's next pairs, from `offset` on. The count is 0 when there are no more.
template <class P>
bool list_chunk(const WeightGradient& job, const GradientBlock& block, int64_t offset,
                Chunk<P>& chunk) {
  const PairLists pairs = job.pairs;
  const char *features = job.features, *grad = job.grad;
  const int64_t input_bytes = job.input_bytes, grad_bytes = job.grad_bytes;
  int64_t count = 0;
  for (; offset < block.end_offset; ++offset) {
    const int64_t first = block.cursors[offset], end = block.end;
    const int64_t most = least(chunk.kPairs, pairs.starts[offset + 1] - first);
    for (; count < most && pairs.outputs[first + count] < end; ++count) {
      const int64_t input =
          checked_row(pairs.input_order, pairs.inputs[first + count], pairs.input_rows);
      const int64_t output =
          checked_row(pairs.output_order, pairs.outputs[first + count], pairs.output_rows);
      if (input < 0 || output < 0) return false;
      chunk.inputs[count] = features + input * input_bytes;
      chunk.grads[count] = grad + output * grad_bytes;
    }
    block.cursors[offset] += count;
    if (count) break;
  }
  chunk.offset = offset;
  chunk.count = count;
  for (; count < chunk.kPairs; ++count) chunk.inputs[count] = features, chunk.grads[count] = grad;
  return true;
}

template <class P>
bool add_weight_gradient(const WeightGradient& job, const GradientBlock& block) {
  using T = typename P::Sum;
  const Channels& channels = job.channels;
  const int64_t matrix_size = channels.depth * channels.groups * channels.vectors * kLanes<T>;
  Chunk<P> chunks[2];
  if (!list_chunk(job, block, block.first_offset, chunks[0])) return false;
  for (int turn = 0; chunks[turn].count; turn ^= 1) {
    const Chunk<P>&chunk = chunks[turn], &next = chunks[turn ^ 1];
    if (!list_chunk(job, block, chunk.offset, chunks[turn ^ 1])) return false;
    T* sums = static_cast<T*>(block.sums) + chunk.offset * matrix_size;
    if constexpr (P::kChannels == 2) {
      add_products<P, BFloat16>(job, block, chunk, next, sums);
    } else {
      with_storage<T>(job.storage, [&](auto tag) {
        channels.depthwise ? add_channel_products<P, decltype(tag)>(channels.width, chunk, sums)
                           : add_products<P, decltype(tag)>(job, block, chunk, next, sums);
      });
    }
  }
  return true;
}
