// One block of a weight gradient: chunks of pairs are gathered into two small dense matrices, and
// the register tile forms inputs^T @ grads. Included after tile.h.

// Pairs of one offset. The lists are padded to their full length with valid rows.
template <class T>
struct Chunk {
  int64_t offset, count;
  const T *inputs[kChunkPairs], *grads[kChunkPairs];
};

// Each tile fetches one cache line from every row of the next chunk, so that gathering it does not
// wait for memory.
template <class T>
struct Lookahead {
  const Chunk<T>& chunk;
  int64_t input_column, input_end, grad_column, grad_end;

  SE_INLINE const T* const* advance(int64_t& column) {
    const bool of_inputs = input_column < input_end;
    int64_t& next = of_inputs ? input_column : grad_column;
    column = least(next, (of_inputs ? input_end : grad_end) - 1);
    next += kLineBytes / sizeof(T);
    return of_inputs ? chunk.inputs : chunk.grads;
  }
};

template <class T>
__attribute__((noinline)) void multiply_columns(const T* inputs, int64_t input_stride,
                                                int64_t channels, const T* grads, int64_t vectors,
                                                int64_t count, T* sums, int64_t sum_stride,
                                                Lookahead<T>* lookahead) {
  for_tiles(channels, vectors, [=](int64_t first, auto rows, auto width) SE_INLINED {
    int64_t column;
    const T* const* ahead = lookahead->advance(column);
    multiply_tile<rows.value, width.value>(
        [&](int r, int64_t i) { return inputs[i * input_stride + first + r]; }, grads,
        width.value * kLanes<T>, count, [&](int r) { return sums + (first + r) * sum_stride; },
        [&](int64_t i) SE_INLINED { prefetch_far(ahead[i] + column); });
  });
}

// to[i, 0 : width] = rows[i][first : first + width], padded with zeros to whole vectors.
template <class T>
SE_INLINE void gather_columns(const T* const* rows, int64_t count, int64_t first, int64_t width,
                              T* to, int64_t stride) {
  // Column by column: the inner loop is then long and has no branch.
  int64_t c = 0;
  for (; c + 2 * kLanes<T> <= width; c += 2 * kLanes<T>) {
    for (int64_t i = 0; i < count; ++i) {
      const T* from = rows[i] + first + c;
      store(to + i * stride + c, load(from));
      store(to + i * stride + c + kLanes<T>, load(from + kLanes<T>));
    }
  }
  for (; c < width; c += kLanes<T>) {
    for (int64_t i = 0; i < count; ++i)
      store(to + i * stride + c, load_some(rows[i] + first + c, width - c));
  }
}

template <class T>
void add_products(const Channels channels, const GradientBlock<T> block, const Chunk<T>& chunk,
                  const Chunk<T>& next, T* sums) {
  const int64_t padded = channels.vectors * kLanes<T>, sum_stride = channels.groups * padded;
  const int64_t depth = block.end_channel - block.first_channel;
  for (int64_t group = 0; group < channels.groups; ++group) {
    const int64_t first_input = group * channels.depth + block.first_channel,
                  first_grad = group * channels.width;
    Lookahead<T> lookahead{next, first_input, first_input + depth, first_grad,
                           first_grad + channels.width};
    gather_columns(chunk.inputs, chunk.count, first_input, depth, block.inputs, block.input_stride);
    for (int64_t panel = 0; panel < channels.panels; ++panel) {
      const int64_t column = panel_start(channels, panel) * kLanes<T>;
      const int64_t width = panel_start(channels, panel + 1) * kLanes<T> - column;
      gather_columns(chunk.grads, chunk.count, first_grad + column,
                     least(width, channels.width - column), block.grads, width);
      multiply_columns(block.inputs, block.input_stride, depth, block.grads, width / kLanes<T>,
                       chunk.count,
                       sums + block.first_channel * sum_stride + group * padded + column,
                       sum_stride, &lookahead);
    }
  }
}

template <class T>
void add_channel_products(int64_t width, const Chunk<T>& chunk, T* sums) {
  for (int64_t c = 0; c < width; c += kLanes<T>) {
    Vector<T> sum = {};
    for (int64_t i = 0; i < chunk.count; ++i) {
      sum += load_some(chunk.inputs[i] + c, width - c) * load_some(chunk.grads[i] + c, width - c);
    }
    store(sums + c, load(sums + c) + sum);
  }
}

// Lists the block's next pairs, from `offset` on. The count is 0 when there are no more.
template <class T>
bool list_chunk(const WeightGradient<T>& job, const GradientBlock<T>& block, int64_t offset,
                Chunk<T>& chunk) {
  const PairLists pairs = job.pairs;
  const T *features = job.features, *grad = job.grad;
  const int64_t input_stride = job.channels.input_stride,
                grad_stride = job.channels.groups * job.channels.width;
  int64_t count = 0;
  for (; offset < block.end_offset; ++offset) {
    const int64_t first = block.cursors[offset], end = block.end;
    const int64_t most = least(kChunkPairs, pairs.starts[offset + 1] - first);
    for (; count < most && pairs.outputs[first + count] < end; ++count) {
      const int64_t input =
          checked_row(pairs.input_order, pairs.inputs[first + count], pairs.input_rows);
      const int64_t output =
          checked_row(pairs.output_order, pairs.outputs[first + count], pairs.output_rows);
      if (input < 0 || output < 0) return false;
      chunk.inputs[count] = features + input * input_stride;
      chunk.grads[count] = grad + output * grad_stride;
    }
    block.cursors[offset] += count;
    if (count) break;
  }
  chunk.offset = offset;
  chunk.count = count;
  for (; count < kChunkPairs; ++count) chunk.inputs[count] = features, chunk.grads[count] = grad;
  return true;
}

template <class T>
bool add_weight_gradient(const WeightGradient<T>& job, const GradientBlock<T>& block) {
  const Channels& channels = job.channels;
  Chunk<T> chunks[2];
  if (!list_chunk(job, block, block.first_offset, chunks[0])) return false;
  for (int turn = 0; chunks[turn].count; turn ^= 1) {
    const Chunk<T>& chunk = chunks[turn];
    if (!list_chunk(job, block, chunk.offset, chunks[turn ^ 1])) return false;
    T* sums =
        block.sums + chunk.offset * channels.depth * channels.groups * channels.vectors * kLanes<T>;
    if (channels.depthwise) {
      add_channel_products(channels.width, chunk, sums);
    } else {
      add_products(channels, block, chunk, chunks[turn ^ 1], sums);
    }
  }
  return true;
}
