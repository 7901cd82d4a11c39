// Maxima of gathered rows and the pairs that gave them, held in registers.

// Channels [first, first + width) of one output, where only the last vector may be partial.
template <int Vectors, class T>
SE_INLINE void max_columns(const RowMaxima<T>& job, int64_t output, int64_t begin, int64_t end,
                           int64_t first, int64_t width) {
  using A = Wide<T>;
  using Pairs = decltype(Vector<A>{} < Vector<A>{});
  const auto lanes = [=](int v) { return v + 1 < Vectors ? kLanes<A> : width - v * kLanes<A>; };
  Vector<A> best[Vectors] = {};
  Pairs winners[Vectors];
  SE_UNROLL
  for (int v = 0; v < Vectors; ++v) winners[v] = Pairs{} - 1;
  for (int64_t place = begin, pair; place < end; ++place) {
    read_ahead(job, place, first, Vectors * kLanes<A>);
    const T* from = source_at(job, place, pair);
    if (!from) continue;
    SE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vector<A> value = load_some(from + first + v * kLanes<A>, lanes(v));
      // The first pair and the first NaN win.
      const Pairs wins =
          (~(value * job.sign <= best[v] * job.sign) & (best[v] == best[v])) | (winners[v] < 0);
      best[v] = wins ? value : best[v];
      winners[v] = wins ? Pairs{} + int32_t(pair) : winners[v];
    }
  }
  SE_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const int64_t at = output * job.channels + first + v * kLanes<A>;
    if (job.unrounded) {
      store(job.unrounded + at, best[v]);
    } else {
      store_some(job.out + at, best[v], lanes(v));
    }
    if constexpr (sizeof(A) == sizeof(int32_t)) {
      store_some(job.winners + at, winners[v], lanes(v));
    } else {
      for (int lane = 0; lane < lanes(v); ++lane) job.winners[at + lane] = winners[v][lane];
    }
  }
}

template <class T>
void max_rows(const RowMaxima<T>& given, int64_t first_output, int64_t end_output) {
  const RowMaxima<T> job = given;  // A private copy can live in registers.
  each_output<4>(job, first_output, end_output, [&](auto vectors, auto... span) SE_INLINED {
    max_columns<vectors.value>(job, span...);
  });
}
