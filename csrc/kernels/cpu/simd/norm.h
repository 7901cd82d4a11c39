// The passes of a norm. They round as the lines for a GPU in kernels/normalize.cpp do.

template <class A>
SE_INLINE const A* line_of(const NormLines<A>& lines, int64_t row) {
  const bool is_listed =
      lines.items && std::uint64_t(lines.items[row]) < std::uint64_t(lines.count);
  return lines.table + (is_listed ? lines.items[row] * lines.channels * 4 : 0);
}

template <class T>
SE_INLINE Vector<Wide<T>> gated_gradient(const T* grad, const T* gate, int64_t at, int64_t lanes) {
  const Vector<Wide<T>> value = load_some(grad + at, lanes), zero = {};
  return gate ? (load_some(gate + at, lanes) <= 0 ? zero : value) : value;
}

template <class T>
void normalize(const NormForward<T>& given, int64_t first_row, int64_t end_row) {
  using A = Wide<T>;
  const NormForward<T> job = given;  // A private copy can live in registers.
  const int64_t channels = job.lines.channels;
  const Vector<A> zero = {};
  for (int64_t row = first_row; row < end_row; ++row) {
    const A *centre = line_of(job.lines, row), *factor = centre + channels;
    const A* shift = factor + channels;
    each_vector<A>(channels, [&](int64_t c, int64_t lanes) SE_INLINED {
      const int64_t at = row * channels + c;
      const Vector<A> distance = load_some(job.x + at, lanes) - load_some(centre + c, lanes);
      Vector<A> value =
          rounded_product(distance, load_some(factor + c, lanes)) + load_some(shift + c, lanes);
      if (job.residual) value += load_some(job.residual + at, lanes);
      if (job.relu) value = value < zero ? zero : value;
      store_some(job.out + at, value, lanes);
    });
  }
}

template <class T>
void normalize_backward(const NormBackward<T>& given, int64_t first_row, int64_t end_row) {
  using A = Wide<T>;
  const NormBackward<T> job = given;
  const int64_t channels = job.lines.channels;
  for (int64_t row = first_row; row < end_row; ++row) {
    const A *centre = line_of(job.lines, row), *slope = centre + channels;
    const A *shift = slope + channels, *scale = shift + channels;
    each_vector<A>(channels, [&](int64_t c, int64_t lanes) SE_INLINED {
      const int64_t at = row * channels + c;
      const Vector<A> passed = gated_gradient(job.grad, job.gate, at, lanes);
      const Vector<A> distance = load_some(job.x + at, lanes) - load_some(centre + c, lanes);
      const Vector<A> line =
          rounded_product(distance, load_some(slope + c, lanes)) + load_some(shift + c, lanes);
      store_some(job.out + at, rounded_product(passed, load_some(scale + c, lanes)) + line, lanes);
      if (job.gated) store_some(job.gated + at, passed, lanes);
    });
  }
}

// Adds factor and factor * (x - centre) for Rows rows, in one pass over the sums. The factor is
// factor_at(place in x, lanes, x - centre).
template <int Rows, class T, class Factor>
SE_INLINE void add_rows(const ColumnSums<T>& job, int64_t place, int64_t step,
                        const Factor& factor_at) {
  using A = Wide<T>;
  int64_t starts[Rows];
  SE_UNROLL
  for (int i = 0; i < Rows; ++i) {
    const int64_t row = job.members ? job.members[place + i * step] : place + i * step;
    starts[i] = std::uint64_t(row) < std::uint64_t(job.rows) ? row * job.channels : 0;
  }
  each_vector<A>(job.width, [&](int64_t c, int64_t lanes) SE_INLINED {
    Vector<A> first = {}, second = {};
    SE_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Vector<A> distance = load_some(job.x + starts[i] + c, lanes) - load(job.centre + c);
      const Vector<A> factor = factor_at(starts[i] + c, lanes, distance);
      const Vector<A> product = rounded_product(factor, distance);
      first = i ? first + factor : factor;
      second = i ? second + product : product;
    }
    store(job.first + c, load(job.first + c) + first);
    store(job.second + c, load(job.second + c) + second);
  });
}

template <class T, class Factor>
SE_INLINE void sum_terms(const ColumnSums<T>& given, const Factor& factor_at) {
  constexpr int kRows = 4;
  const ColumnSums<T> job = given;
  // The prefetcher loses track of wide rows that are read side by side, so each of those comes
  // from its own stretch of the list.
  const int64_t batches = (job.end - job.begin) / kRows;
  const bool apart = job.width > 32;
  for (int64_t batch = 0; batch < batches; ++batch) {
    add_rows<kRows>(job, job.begin + (apart ? batch : batch * kRows), apart ? batches : 1,
                    factor_at);
  }
  for (int64_t place = job.begin + kRows * batches; place < job.end; ++place)
    add_rows<1>(job, place, 0, factor_at);
}

template <class T>
void sum_distances(const ColumnSums<T>& job) {
  sum_terms(job, [](int64_t, int64_t, Vector<Wide<T>> distance) SE_INLINED { return distance; });
}

template <class T>
void sum_gradients(const ColumnSums<T>& job, const T* grad, const T* gate) {
  sum_terms(job, [=](int64_t at, int64_t lanes, Vector<Wide<T>>)
                     SE_INLINED { return gated_gradient(grad, gate, at, lanes); });
}
