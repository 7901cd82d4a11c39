// What sums and maxima of gathered rows share.

// The row that the pair at `place` reads, or null.
template <class T>
SE_INLINE const T* source_at(const GatheredRows<T>& job, int64_t place, int64_t& pair) {
  pair = job.members ? job.members[place] : place;
  if (std::uint64_t(pair) >= std::uint64_t(job.pairs)) return nullptr;
  const int64_t row = job.sources ? job.sources[pair] : pair;
  return std::uint64_t(row) < std::uint64_t(job.rows) ? job.features + row * job.channels : nullptr;
}

// Starts to load `width` channels of the row that a later pair reads.
template <class T>
SE_INLINE void read_ahead(const GatheredRows<T>& job, int64_t place, int64_t first, int64_t width) {
  constexpr int kPairsAhead = 24;
  int64_t pair;
  if (const T* later = source_at(job, least(place + kPairsAhead, job.pairs - 1), pair))
    prefetch(later + first, width);
}

// Calls body(vectors, output, begin, end, first, width) for the pairs from `begin` to `end` of each
// short output, and for each run of `width` channels that fills at most Most vectors.
template <int Most, class T, class Body>
SE_INLINE void each_output(const GatheredRows<T>& job, int64_t first_output, int64_t end_output,
                           const Body& body) {
  constexpr int kWidth = kLanes<Wide<T>>;
  const auto start = [&](int64_t output) {
    if (!job.starts) return output * job.length;
    return job.starts[output] < 0 ? 0 : least(job.starts[output], job.pairs);
  };
  for (int64_t first = 0; first < job.width; first += Most * kWidth) {
    const int64_t width = least(Most * kWidth, job.width - first);
    with_constant<Most>((width + kWidth - 1) / kWidth, [&](auto vectors) SE_INLINED {
      for (int64_t output = first_output; output < end_output; ++output) {
        const int64_t begin = start(output), end = start(output + 1);
        if (end - begin < job.long_size) body(vectors, output, begin, end, first, width);
      }
    });
  }
}
