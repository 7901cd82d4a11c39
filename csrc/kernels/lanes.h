// How the channels of a row are cut into work items.
//
// The host takes long runs, for its vector kernels or for loops that its compiler vectorises. A GPU
// thread takes the 16 bytes of one load, so that neighbouring threads read neighbouring addresses.
#pragma once

#include <cstring>
#include <initializer_list>

#include "kernels/cpu/row_kernels.h"
#include "runtime/executor.h"

namespace se {

constexpr int kPackBytes = 16;
constexpr int kHostRun = 128;

// Values that move between memory and registers together.
template <class T, int Width>
struct alignas(Width * sizeof(T) < kPackBytes ? Width * sizeof(T) : kPackBytes) Pack {
  T values[Width];

  SE_HD T& operator[](int c) { return values[c]; }
  SE_HD const T& operator[](int c) const { return values[c]; }

  SE_HD void write(T* to) const {
#ifdef __CUDA_ARCH__
    // nvcc keeps a wide load whole, but splits a wide store that follows a branch.
    if constexpr (sizeof(Pack) % sizeof(uint4) == 0) {
      uint4 words[sizeof(Pack) / sizeof(uint4)];
      memcpy(words, values, sizeof(Pack));
      uint4* next = reinterpret_cast<uint4*>(to);
      for (const uint4& word : words) __stwb(next++, word);
      return;
    }
#endif
    *reinterpret_cast<Pack*>(to) = *this;
  }
};

// The channels of one work item. Only the host's runs can be narrower than Width.
template <int Width>
struct Run {
  static constexpr bool kPacked = Width != kHostRun;
  // The host converts the half types a run at a time.
  template <class T>
  static constexpr bool kHostHalves = !kPacked && sizeof(T) == 2;
  template <class T>
  using Values = std::conditional_t<kPacked, Pack<T, Width>, const T*>;

  int64_t row, first, channels;

  SE_HD int width() const {
    return kPacked ? Width : int(lesser<int64_t>(Width, channels - first));
  }

  // These channels of row `at` in a table [rows, channels].
  template <class T>
  SE_HD Values<T> load(const T* table, int64_t at) const {
    const T* from = table + at * channels + first;
    if constexpr (kPacked) {
      return *reinterpret_cast<const Pack<T, Width>*>(from);
    } else {
      return from;
    }
  }

  // What `load` gave, in a form whose values are quick to convert to their accumulator.
  template <class Loaded>
  SE_HD auto widened(const Loaded& values) const {
    using T = std::decay_t<decltype(values[0])>;
    if constexpr (kHostHalves<T>) {
      Pack<float, Width> wide;
      half_kernels<T>().widen(values, width(), wide.values);
      return wide;
    } else {
      return values;
    }
  }

  // Sets them to value(c), for each c < width().
  template <class T, class Value>
  SE_HD void store(T* table, int64_t at, const Value& value) const {
    T* to = table + at * channels + first;
    if constexpr (kPacked) {
      Pack<T, Width> pack;
      for (int c = 0; c < Width; ++c) pack[c] = T(value(c));
      pack.write(to);
    } else if constexpr (kHostHalves<T>) {
      float wide[Width];
      const int end = width();
      for (int c = 0; c < end; ++c) wide[c] = value(c);
      half_kernels<T>().narrow(wide, end, to);
    } else {
      const int end = width();
#if !defined(__clang__) && !defined(__CUDACC__)
#pragma GCC ivdep  // No output overlaps an input, so no row need test for that.
#endif
      for (int c = 0; c < end; ++c) to[c] = T(value(c));
    }
  }
};

// Work items over [rows, channels], row after row.
template <int Width>
struct LaneGrid {
  int64_t channels, runs;

  explicit LaneGrid(int64_t channels) : channels(channels), runs(ceil_div(channels, Width)) {}

  SE_HD Run<Width> operator[](int64_t item) const {
    if (runs == 1) return {item, 0, channels};
    return {item / runs, item % runs * Width, channels};
  }
  int64_t cost() const { return lesser<int64_t>(Width, channels) / 4 + 1; }
};

// Calls body(grid) with the widest runs of T that a GPU thread can take. They must divide `unit`
// channels, and the caller's `tables` must be aligned; null ones count as such.
template <class T, class Body>
void dispatch_packs(int64_t channels, int64_t unit, std::initializer_list<const void*> tables,
                    const Body& body) {
  constexpr int kWidth = kPackBytes / sizeof(T);
  bool packs = unit % kWidth == 0;
  for (const void* table : tables) packs &= reinterpret_cast<uintptr_t>(table) % kPackBytes == 0;
  packs ? body(LaneGrid<kWidth>(channels)) : body(LaneGrid<1>(channels));
}

// As dispatch_packs, but with the host's runs if the executor is the host's.
template <class T, class Body>
void dispatch_lanes([[maybe_unused]] Executor& ex, int64_t channels, int64_t unit,
                    std::initializer_list<const void*> tables, const Body& body) {
#ifndef __CUDACC__
  if (!ex.wide()) return body(LaneGrid<kHostRun>(channels));
#endif
  dispatch_packs<T>(channels, unit, tables, body);
}

SE_HD bool in_range(int64_t index, int64_t count) { return uint64_t(index) < uint64_t(count); }

}  // namespace se
