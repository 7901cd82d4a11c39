// Steps over one row of a half type, for the reductions in kernels/reduce.cpp.

template <class T>
void widen_row(const T* from, int64_t width, float* to) {
  each_vector<float>(width, [=](int64_t c, int64_t lanes)
                                SE_INLINED { store(to + c, load_some(from + c, lanes)); });
}

template <class T>
void narrow_row(const float* from, int64_t width, T* to) {
  each_vector<float>(width, [=](int64_t c, int64_t lanes)
                                SE_INLINED { store_some(to + c, load(from + c), lanes); });
}

template <class T>
float dot_rows(const T* left, const T* right, int64_t width) {
  Floats sums = {};
  each_vector<float>(width, [&](int64_t c, int64_t lanes) SE_INLINED {
    sums += load_some(left + c, lanes) * load_some(right + c, lanes);
  });
  typedef float Four __attribute__((vector_size(16)));
  Four four = {};
  SE_UNROLL
  for (int i = 0; i < kLanes<float>; i += 4)
    four += Four{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  return (four[0] + four[2]) + (four[1] + four[3]);
}

template <class T>
void add_winners(const T* values, const int32_t* winners, int64_t width, int32_t pair,
                 float* sums) {
  each_vector<float>(width, [=](int64_t c, int64_t lanes) SE_INLINED {
    const Floats value = load_some(values + c, lanes);
    store(sums + c, load(sums + c) + (load_some(winners + c, lanes) == pair ? value : Floats{}));
  });
}
