// Turns weights and features into the words that the inner loops multiply.

// Lane by lane, the word of two bfloat16 rows. The second may be null.
SE_INLINE Words paired(const BFloat16* first, const BFloat16* second, int64_t count) {
  const Words low = extended(load_bits(first, count));
  return second ? low | extended(load_bits(second, count)) << 16 : low;
}

template <class T, class Stored>
bool pack_reals(const WeightPanel& panel) {
  const int64_t width = panel.width, stride = panel.stride, depth = panel.depth;
  const Stored* from = static_cast<const Stored*>(panel.from);
  T* to = static_cast<T*>(panel.to);
  FiniteCheck check;
  for (int64_t i = 0; i < depth; ++i, from += stride) {
    for (int64_t c = 0; c < width; c += kLanes<T>, to += kLanes<T>) {
      const Vector<T> values = load_some(from + c, width - c);
      store(to, values);
      check.add(Floats(values - values));
    }
  }
  return check.passed();
}

inline bool pack_pairs(const WeightPanel& panel) {
  uint32_t* to = static_cast<uint32_t*>(panel.to);
  for (int64_t i = 0; i < panel.depth; i += 2) {
    const BFloat16* from = static_cast<const BFloat16*>(panel.from) + i * panel.stride;
    for (int64_t c = 0; c < panel.width; c += kLanes<float>, to += kLanes<float>) {
      store(to, paired(from + c, from + panel.stride + c, panel.width - c));
    }
  }
  return false;  // Only skipping needs to know.
}

bool pack_integers(const WeightPanel& panel) {
  const int64_t padded = panel.vectors * kLanes<float>, width = panel.width;
  int32_t* __restrict__ sums = panel.column_sums;
  for (int64_t c = 0; c < padded; ++c) sums[c] = 0;
  const std::int8_t none[kPanelVectors * kLanes<float>] = {};
  int too_large = 0;
  for (int64_t i = 0; i < panel.depth; i += 4) {
    const std::int8_t* rows[4];
    for (int r = 0; r < 4; ++r) {
      const auto* from = static_cast<const std::int8_t*>(panel.from);
      rows[r] = i + r < panel.depth ? from + (i + r) * panel.stride : none;
    }
    uint32_t* __restrict__ to = static_cast<uint32_t*>(panel.to) + i / 4 * padded;
    for (int64_t c = 0; c < width; ++c) {
      const int w[] = {rows[0][c], rows[1][c], rows[2][c], rows[3][c]};
      to[c] = (w[0] & 255) | (w[1] & 255) << 8 | (w[2] & 255) << 16 | uint32_t(w[3]) << 24;
      sums[c] += w[0] + w[1] + w[2] + w[3];
      too_large |= __builtin_abs(w[0]) + __builtin_abs(w[1]) > kMaxWeightPair;
      too_large |= __builtin_abs(w[2]) + __builtin_abs(w[3]) > kMaxWeightPair;
    }
    for (int64_t c = width; c < padded; ++c) to[c] = 0;
  }
  return !too_large;
}

template <class P>
bool pack_panel(const WeightPanel& panel) {
  if constexpr (kIsInteger<P>) {
    return pack_integers(panel);
  } else if constexpr (P::kChannels == 2) {
    return pack_pairs(panel);
  } else {
    using T = typename P::Word;
    return with_storage<T>(panel.storage,
                           [&](auto tag) { return pack_reals<T, decltype(tag)>(panel); });
  }
}

typedef std::uint8_t Bytes __attribute__((vector_size(kLanes<float>)));

// Of words below 256.
SE_INLINE Bytes low_bytes(Words words) {
#if defined(__AVX512F__)
  return Bytes(_mm512_maskz_cvtepi32_epi8(-1, __m512i(words)));
#elif defined(__AVX2__)
  const __m128i halves = __m128i(truncated(words));
  return Bytes(_mm_packus_epi16(halves, halves)[0]);
#else
  return __builtin_convertvector(words, Bytes);
#endif
}

// Whether the products of each two words fit 16 bits, whatever weights pack_integers has accepted.
SE_INLINE bool is_faint(const std::uint8_t* levels, int64_t bytes) {
  static_assert(255 * kMaxWeightPair < 1 << 15);
  using Shorts = Vector<uint16_t>;
  Shorts excess = {};
  each_vector<float>(bytes / 4, [&](int64_t word, int64_t lanes) SE_INLINED {
    const Shorts pairs = Shorts(load_some(reinterpret_cast<const int32_t*>(levels) + word, lanes));
    const Shorts low = pairs & 255, high = pairs >> 8, larger = low > high ? low : high;
    excess |= (larger + Shorts(Vector<uint64_t>(larger) >> 32)) >> 8;
  });
  return !nonzero_lanes(Floats(Words(excess) != 0));
}

// Returns whether all those features are finite.
bool quantize_rows(const Quantization& given, int64_t first_row, int64_t end_row) {
  const Quantization job = given;  // A private copy can live in registers.
  // Adding it rounds to a whole number, ties to even, and leaves that in the low bits.
  constexpr float kRounder = 3 << 22;
  const Floats lowest = broadcast(-float(job.zero_point)), highest = lowest + 255;
  FiniteCheck check;
  with_storage<float>(job.storage, [&](auto tag) {
    for (int64_t part = first_row * job.groups; part < end_row * job.groups; ++part) {
      const auto* from = static_cast<const decltype(tag)*>(job.features) + part * job.depth;
      const float* factors = job.factors + (job.groups > 1 ? part % job.groups * job.depth : 0);
      std::uint8_t* to = job.out + part * job.words * 4;
      for (int64_t c = 0; c < job.depth; c += kLanes<float>) {
        const int64_t left = job.depth - c;
        Floats value = load_some(from + c, left);
        check.add(value);
        value *= load_some(factors + c, left);
        value = value > lowest ? value : lowest;
        value = value < highest ? value : highest;
        const Bytes bytes = low_bytes((Words(value + kRounder) + job.zero_point) & 255);
        if (left >= kLanes<float>) {
          __builtin_memcpy(to + c, &bytes, sizeof(bytes));
        } else {
          for (int64_t lane = 0; lane < job.words * 4 - c; ++lane) to[c + lane] = bytes[lane];
        }
      }
    }
  });
  const int64_t bytes = job.groups * job.words * 4;
  for (int64_t row = first_row; job.faint && row < end_row; ++row)
    job.faint[row] = is_faint(job.out + row * bytes, bytes);
  return check.passed();
}
