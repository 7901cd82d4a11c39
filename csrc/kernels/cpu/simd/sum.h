// Sums of gathered rows, held in registers.

// The row that the pair at `place` reads, or null.
template <class T>
SE_INLINE const T* source_at(const RowSums<T>& job, int64_t place, int64_t& pair) {
  pair = job.members ? job.members[place] : place;
  if (std::uint64_t(pair) >= std::uint64_t(job.pairs)) return nullptr;
  const int64_t row = job.sources ? job.sources[pair] : pair;
  return std::uint64_t(row) < std::uint64_t(job.rows) ? job.features + row * job.channels : nullptr;
}

// Channels [first, first + width) of one output, where only the last vector may be partial.
template <int Vectors, class T>
SE_INLINE void sum_columns(const RowSums<T>& job, int64_t begin, int64_t end, int64_t first,
                           int64_t width, T* out) {
  using A = Wide<T>;
  constexpr int kPairsAhead = 8;
  constexpr int kRun = 64;  // Longer runs of float32 terms lose more than 1e-6.
  const auto lanes = [=](int v) { return v + 1 < Vectors ? kLanes<A> : width - v * kLanes<A>; };
  const auto add_run = [&](int64_t start, Vector<A>* sums) SE_INLINED {
    for (int64_t place = start, stop = least(start + kRun, end), pair; place < stop; ++place) {
      if (const T* later = source_at(job, least(place + kPairsAhead, job.pairs - 1), pair)) {
        prefetch(later + first, Vectors * kLanes<A>);
      }
      const T* from = source_at(job, place, pair);
      if (!from) continue;
      const A weight = job.weights ? job.weights[pair] : A(1);
      SE_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[v] += weight * load_some(from + first + v * kLanes<A>, lanes(v));
    }
  };
  Vector<A> sums[Vectors] = {};
  add_run(begin, sums);
  for (int64_t start = begin + kRun; start < end; start += kRun) {
    Vector<A> more[Vectors] = {};
    add_run(start, more);
    SE_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[v] += more[v];
  }
  SE_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    if (job.mean && end - begin > 1) sums[v] /= A(end - begin);
    if (job.unrounded) {
      store(job.unrounded + first + v * kLanes<A>, sums[v]);
    } else {
      store_some(out + first + v * kLanes<A>, sums[v], lanes(v));
    }
  }
}

template <class T>
void sum_rows(const RowSums<T>& given, int64_t first_output, int64_t end_output) {
  using A = Wide<T>;
  const RowSums<T> job = given;  // A private copy can live in registers.
  constexpr int kMost = 8;
  const auto start = [&](int64_t output) {
    if (!job.starts) return output * job.length;
    return job.starts[output] < 0 ? 0 : least(job.starts[output], job.pairs);
  };
  for (int64_t first = 0; first < job.width; first += kMost * kLanes<A>) {
    const int64_t width = least(kMost * kLanes<A>, job.width - first);
    with_constant<kMost>((width + kLanes<A> - 1) / kLanes<A>, [&](auto vectors) SE_INLINED {
      for (int64_t output = first_output; output < end_output; ++output) {
        const int64_t begin = start(output), end = start(output + 1);
        if (end - begin >= job.long_size) continue;
        sum_columns<vectors.value>(job, begin, end, first, width, job.out + output * job.channels);
      }
    });
  }
}
