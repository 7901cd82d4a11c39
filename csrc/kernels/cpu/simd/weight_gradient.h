// One block of a weight gradient: chunks of pairs are gathered into two small dense matrices, and
// the register tile forms inputs^T @ grads. Included after tile.h.

template <class T>
__attribute__((noinline)) void multiply_columns(const T* inputs, int64_t input_stride,
                                                int64_t channels, const T* grads, int64_t vectors,
                                                int64_t count, T* sums, int64_t sum_stride) {
  for_tiles(
      channels, vectors, [=](int64_t first, auto rows, auto width) __attribute__((always_inline)) {
        multiply_tile<rows.value, width.value>(
            [&](int r, int64_t i) { return inputs[i * input_stride + first + r]; }, grads,
            width.value * kLanes<T>, count, [&](int r) { return sums + (first + r) * sum_stride; });
      });
}

// to[i, 0 : width] = rows[i][first : first + width], padded with zeros to whole vectors.
template <class T>
SE_INLINE void gather_columns(const T* const* rows, int64_t count, int64_t first, int64_t width,
                              T* to, int64_t stride) {
  for (int64_t i = 0; i < count; ++i, to += stride) {
    const T* from = rows[i] + first;
    for (int64_t c = 0; c < width; c += kLanes<T>) store(to + c, load_some(from + c, width - c));
  }
}

template <class T>
void add_products(const Channels& channels, const GradientBlock<T>& block, const T* const* inputs,
                  const T* const* grads, int64_t count, T* sums) {
  const int64_t padded = channels.vectors * kLanes<T>, sum_stride = channels.groups * padded;
  const int64_t depth = block.end_channel - block.first_channel;
  for (int64_t group = 0; group < channels.groups; ++group) {
    gather_columns(inputs, count, group * channels.depth + block.first_channel, depth, block.inputs,
                   block.input_stride);
    for (int64_t panel = 0; panel < channels.panels; ++panel) {
      const int64_t column = panel_start(channels, panel) * kLanes<T>;
      const int64_t width = panel_start(channels, panel + 1) * kLanes<T> - column;
      gather_columns(grads, count, group * channels.width + column,
                     least(width, channels.width - column), block.grads, width);
      multiply_columns(block.inputs, block.input_stride, depth, block.grads, width / kLanes<T>,
                       count, sums + block.first_channel * sum_stride + group * padded + column,
                       sum_stride);
    }
  }
}

template <class T>
void add_channel_products(int64_t width, const T* const* inputs, const T* const* grads,
                          int64_t count, T* sums) {
  for (int64_t c = 0; c < width; c += kLanes<T>) {
    Vector<T> sum = {};
    for (int64_t i = 0; i < count; ++i)
      sum += load_some(inputs[i] + c, width - c) * load_some(grads[i] + c, width - c);
    store(sums + c, load(sums + c) + sum);
  }
}

template <class T>
bool add_weight_gradient(const WeightGradient<T>& job, const GradientBlock<T>& block) {
  const PairLists pairs = job.pairs;
  const Channels channels = job.channels;
  const T *inputs[kChunkPairs], *grads[kChunkPairs];
  for (int64_t offset = block.first_offset; offset < block.end_offset; ++offset) {
    T* sums = block.sums + offset * channels.depth * channels.groups * channels.vectors * kLanes<T>;
    for (;;) {
      const int64_t first = block.cursors[offset];
      const int64_t most = least(kChunkPairs, pairs.starts[offset + 1] - first);
      int64_t count = 0;
      for (; count < most && pairs.outputs[first + count] < block.end; ++count) {
        const int64_t input =
            checked_row(pairs.input_order, pairs.inputs[first + count], pairs.input_rows);
        const int64_t output =
            checked_row(pairs.output_order, pairs.outputs[first + count], pairs.output_rows);
        if (input < 0 || output < 0) return false;
        inputs[count] = job.features + input * channels.input_stride;
        grads[count] = job.grad + output * channels.groups * channels.width;
      }
      if (count == 0) break;
      block.cursors[offset] += count;
      if (channels.depthwise) {
        add_channel_products(channels.width, inputs, grads, count, sums);
      } else {
        add_products(channels, block, inputs, grads, count, sums);
      }
    }
  }
  return true;
}
