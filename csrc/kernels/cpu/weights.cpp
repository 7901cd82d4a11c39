#include "kernels/cpu/weights.h"

#include <atomic>
#include <cstring>

#include "kernels/cpu/layout.h"

namespace se {
namespace {

// to[i * to_step + j] = from[j * from_step + i] for i and j below 4.
template <class T>
void transpose_tile(const T* from, int64_t from_step, T* to, int64_t to_step) {
  typedef T Four __attribute__((vector_size(4 * sizeof(T))));
  Four rows[4];
  for (int j = 0; j < 4; ++j) std::memcpy(&rows[j], from + j * from_step, sizeof(Four));
  for (int round = 0; round < 2; ++round) {
    const Four a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    rows[0] = Four{a[0], c[0], a[1], c[1]};
    rows[1] = Four{a[2], c[2], a[3], c[3]};
    rows[2] = Four{b[0], d[0], b[1], d[1]};
    rows[3] = Four{b[2], d[2], b[3], d[3]};
  }
  for (int i = 0; i < 4; ++i) std::memcpy(to + i * to_step, &rows[i], sizeof(Four));
}

// to[i * to_step + j] = from[i * row_step + j * column_step]
template <class T>
void copy_matrix(const T* from, int64_t row_step, int64_t column_step, int64_t rows,
                 int64_t columns, T* to, int64_t to_step) {
  const int64_t tiled_rows = row_step == 1 ? rows / 4 * 4 : 0, tiled_columns = columns / 4 * 4;
  for (int64_t j = 0; j < tiled_columns; j += 4) {
    for (int64_t i = 0; i < tiled_rows; i += 4) {
      transpose_tile(from + j * column_step + i, column_step, to + i * to_step + j, to_step);
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = i < tiled_rows ? tiled_columns : 0; j < columns; ++j) {
      to[i * to_step + j] = from[i * row_step + j * column_step];
    }
  }
}

// T is any type of the size of a weight.
template <class T>
void pack_panels(Executor& ex, const StridedTensor& weight, const simd::Channels& channels,
                 const int64_t* starts, PackedWeights& packed) {
  const simd::Gemm& gemm = *packed.gemm;
  const WeightLayout layout(weight);
  const int64_t groups = channels.groups, depth = channels.depth, panels = channels.panels;
  const int64_t padded = channels.vectors * gemm.lanes,
                items = layout.offset.size * groups * panels;
  const int64_t column_step = channels.depthwise ? layout.group.step : layout.output.step;
  const simd::Storage storage = sizeof(T) == 1 ? simd::Storage::kReal : storage_of(weight.dtype);
  const int threads = items * depth * padded / panels < 100000 ? 1 : ex.threads();
  const int64_t widest = channels.depthwise ? padded : gemm.panel_vectors * gemm.lanes;
  const PerWorker<T> copies(ex, threads, column_step == 1 ? 0 : depth * widest);
  std::atomic<bool> in_range{true};
  const int64_t tasks = lesser<int64_t>(items, 16 * threads);
  parallel_for(threads, tasks, [&](int64_t task, int worker) {
    for (int64_t item = task * items / tasks; item < (task + 1) * items / tasks; ++item) {
      const int64_t offset = item / panels / groups, group = item / panels % groups;
      if (starts && starts[offset] == starts[offset + 1]) continue;
      const int64_t first = simd::panel_start(channels, item % panels);
      const int64_t vectors = simd::panel_start(channels, item % panels + 1) - first;
      const int64_t column = first * gemm.lanes, place = item / panels * padded + column;
      const int64_t width = lesser(vectors * gemm.lanes, channels.width - column);
      const T* from = static_cast<const T*>(weight.pointer) + offset * layout.offset.step +
                      group * layout.group.step + column * column_step;
      int64_t stride = layout.input.step;
      if (column_step != 1) {
        copy_matrix(from, stride, column_step, depth, width, copies[worker], width);
        from = copies[worker], stride = width;
      }
      if (!gemm.pack({from, storage, stride, depth, width, vectors,
                      packed.words.data + place * channels.words * gemm.word_bytes,
                      sizeof(T) == 1 ? packed.column_sums.data + place : nullptr})) {
        in_range.store(false, std::memory_order_relaxed);
      }
    }
  });
  packed.in_range = in_range;
}

}  // namespace

std::shared_ptr<const PackedWeights> pack_weights(Executor& ex, const simd::Gemm& gemm,
                                                  const StridedTensor& weight,
                                                  const simd::Channels& channels,
                                                  const int64_t* starts) {
  const int64_t columns = weight.size(0) * channels.groups * channels.vectors * gemm.lanes;
  const int bytes = kDTypeBytes[int(weight.dtype)];
  PackedWeights packed{&gemm, ex.scratch<char>(columns * channels.words * gemm.word_bytes),
                       ex.scratch<int32_t>(bytes == 1 ? columns : 0), true};
  const auto pack = bytes == 1   ? pack_panels<int8_t>
                    : bytes == 2 ? pack_panels<uint16_t>
                    : bytes == 4 ? pack_panels<float>
                                 : pack_panels<double>;
  pack(ex, weight, channels, starts, packed);
  return std::make_shared<const PackedWeights>(std::move(packed));
}

std::shared_ptr<const PackedWeights> KeptWeights::packed(Executor& ex, const simd::Gemm& gemm,
                                                         const StridedTensor& weight,
                                                         const simd::Channels& channels) {
  if (const std::lock_guard lock(mutex_); packed_ && packed_->gemm == &gemm) return packed_;
  const auto fresh = pack_weights(ex, gemm, weight, channels, nullptr);
  const std::lock_guard lock(mutex_);
  return packed_ = fresh;
}

}  // namespace se
