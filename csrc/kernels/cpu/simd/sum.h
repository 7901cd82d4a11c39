// Sums of gathered rows, held in registers.

constexpr int kOutputsAhead = 12;  // A store also has to fetch its line.

// Channels [first, first + width) of one output, where only the last vector may be partial.
template <int Vectors, class T>
SE_INLINE void sum_columns(const RowSums<T>& job, int64_t output, int64_t begin, int64_t end,
                           int64_t first, int64_t width) {
  using A = Wide<T>;
  constexpr int kRun = 64;  // Longer runs of float32 terms lose more than 1e-6.
  const auto lanes = [=](int v) { return v + 1 < Vectors ? kLanes<A> : width - v * kLanes<A>; };
  const auto add_run = [&](int64_t start, Vector<A>* sums) SE_INLINED {
    for (int64_t place = start, stop = least(start + kRun, end), pair; place < stop; ++place) {
      read_ahead(job, place, first, Vectors * kLanes<A>);
      const T* from = source_at(job, place, pair);
      if (!from) continue;
      const A weight = job.weights ? job.weights[pair] : A(1);
      SE_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[v] += weight * load_some(from + first + v * kLanes<A>, lanes(v));
    }
  };
  if (!job.unrounded)
    prefetch(job.out + (output + kOutputsAhead) * job.channels + first, Vectors * kLanes<A>);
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
      store_some(job.out + output * job.channels + first + v * kLanes<A>, sums[v], lanes(v));
    }
  }
}

// Where each output has one pair and no weight, as in the gradient of a sum by index.
template <class T>
SE_INLINE void copy_rows(const RowSums<T>& job, int64_t first_output, int64_t end_output) {
  using A = Wide<T>;
  for (int64_t output = first_output, pair; output < end_output; ++output) {
    read_ahead(job, output, 0, job.width);
    const T* from = source_at(job, output, pair);
    T* to = job.out + output * job.channels;
    prefetch(to + kOutputsAhead * job.channels, job.width);
    each_vector<A>(job.width, [=](int64_t c, int64_t lanes) SE_INLINED {
      store_some(to + c, from ? Vector<A>{} + load_some(from + c, lanes) : Vector<A>{}, lanes);
    });
  }
}

template <class T>
void sum_rows(const RowSums<T>& given, int64_t first_output, int64_t end_output) {
  const RowSums<T> job = given;  // A private copy can live in registers.
  if (!job.starts && job.length == 1 && !job.weights)
    return copy_rows(job, first_output, end_output);
  each_output<8>(job, first_output, end_output, [&](auto vectors, auto... span) SE_INLINED {
    sum_columns<vectors.value>(job, span...);
  });
}
