// Reads weights in whatever order their axes are stored, and packs them for the register tile.
#pragma once

#include <cstring>

#include "kernels/cpu/simd/kernels.h"
#include "runtime/executor.h"

namespace se {

// Of [volume, in / groups, groups, out / groups].
struct WeightLayout {
  struct Axis {
    int64_t size, step;
  };
  Axis offset, input, group, output;
  bool contiguous = true;

  explicit WeightLayout(const StridedTensor& weight) {
    Axis* axes[] = {&offset, &input, &group, &output};
    for (int64_t axis = 3, step = 1; axis >= 0; step *= weight.size(axis--)) {
      const int64_t size = weight.size(axis);
      require(size > 0, "a convolution needs at least one weight");
      *axes[axis] = {size, size == 1 ? step : weight.steps[axis]};
      contiguous &= axes[axis]->step == step;
    }
  }
};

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
  if (column_step == 1) {
    for (int64_t i = 0; i < rows; ++i) std::copy_n(from + i * row_step, columns, to + i * to_step);
    return;
  }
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

// On every call: writes through .data and fused optimizers leave no trace that a cache could see.
template <class T>
Buffer<T> pack_weights(Executor& ex, const T* weights, const WeightLayout& layout,
                       const simd::Channels& channels, const int64_t* starts, int lanes) {
  const int64_t volume = layout.offset.size, groups = channels.groups, depth = channels.depth;
  const int64_t padded = channels.vectors * lanes, panels = channels.panels;
  const int64_t column_step = channels.depthwise ? layout.group.step : layout.output.step;
  const Buffer<T> packed = ex.scratch<T>(volume * groups * depth * padded);
  const auto pack_panel = [&](int64_t item) {
    const int64_t offset = item / panels / groups, group = item / panels % groups;
    if (starts[offset] == starts[offset + 1]) return;  // Without pairs, it is never read.
    const int64_t column = item % panels * channels.vectors / panels * lanes;
    const int64_t stride = (item % panels + 1) * channels.vectors / panels * lanes - column;
    const int64_t used = lesser(stride, channels.width - column);
    T* to = packed.data + ((offset * groups + group) * padded + column) * depth;
    if (used < stride) std::fill_n(to, depth * stride, T(0));
    copy_matrix(
        weights + offset * layout.offset.step + group * layout.group.step + column * column_step,
        layout.input.step, column_step, depth, used, to, stride);
  };
  ex.for_each(volume * groups * panels, pack_panel, depth * padded / panels / 4);
  return packed;
}

}  // namespace se
