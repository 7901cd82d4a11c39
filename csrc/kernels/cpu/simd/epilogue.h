// What a convolution does to a block of sums as it writes them out.

template <class Sum>
struct RealOf {
  using Type = float;
};
template <>
struct RealOf<double> {
  using Type = double;
};

// The place of a panel, counted through all groups, in a row of sums.
template <class T>
SE_INLINE int64_t sum_column(const Channels& channels, int64_t index) {
  return (index / channels.panels * channels.vectors +
          panel_start(channels, index % channels.panels)) *
         kLanes<T>;
}

// Leaves the sums at zero for the next block. It rounds as the norm's own kernel does.
template <class Sum, class Stored>
bool finish_rows(const Convolution& job, const ConvolutionBlock& block) {
  using T = typename RealOf<Sum>::Type;
  const Channels channels = job.channels;
  const Epilogue epilogue = job.epilogue;
  const int64_t padded = channels.vectors * kLanes<T>, stride = channels.groups * channels.width;
  const int64_t begin = sum_column<T>(channels, block.first_panel);
  const int64_t end = sum_column<T>(channels, block.end_panel);
  const T *bias = static_cast<const T*>(epilogue.bias),
          *norm = static_cast<const T*>(epilogue.norm);
  const Stored* residual = static_cast<const Stored*>(epilogue.residual);
  Stored* out = static_cast<Stored*>(epilogue.out);
  const T slope = T(epilogue.negative_slope);
  const Vector<T> zero = {};
  constexpr int kLater = 12;
  for (int64_t group = begin / padded; group * padded < end; ++group) {
    const int64_t first = begin > group * padded ? begin - group * padded : 0;
    const int64_t stop = least(channels.width, end - group * padded);
    const int64_t channel = group * channels.width;
    for (int64_t rank = block.begin; rank < block.end; ++rank) {
      const int64_t row = checked_row(job.pairs.output_order, rank, job.pairs.output_rows);
      if (row < 0) return false;
      const int64_t later =
          checked_row(job.pairs.output_order, rank + kLater, job.pairs.output_rows);
      if (later >= 0) {
        prefetch(out + later * stride + channel + first, stop - first);
        if (residual) prefetch(residual + later * stride + channel + first, stop - first);
      }
      Sum* sums =
          static_cast<Sum*>(block.sums) + (rank - block.begin) * block.sum_stride + group * padded;
      const int64_t at = row * stride + channel;
      for (int64_t c = first; c < stop; c += kLanes<T>) {
        Vector<T> value = __builtin_convertvector(load(sums + c), Vector<T>);
        store(sums + c, Vector<Sum>{});
        if constexpr (Sum(0.5) == 0) {
          value = rounded_product(value, load_some(epilogue.scale + channel + c, stop - c));
        }
        if (bias) value += load_some(bias + channel + c, stop - c);
        if (norm) {
          const T* centres = norm + channel + c;
          value = rounded_product(value - load_some(centres, stop - c),
                                  load_some(centres + stride, stop - c));
          value += load_some(centres + 2 * stride, stop - c);
        }
        if (residual) value += load_some(residual + at + c, stop - c);
        if (epilogue.activate) value = value < zero ? (slope == 0 ? zero : value * slope) : value;
        store_some(out + at + c, value, stop - c);
      }
    }
  }
  return true;
}
