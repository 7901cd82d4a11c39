// The host's path for group_pairs: a counting sort, whose counts give the starts too.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/lanes.h"

namespace se {

// Pairs without a target come after all groups.
inline void group_by_counting(Executor& ex, const int32_t* targets, int64_t pairs, int64_t rows,
                              int64_t* starts, int32_t* members) {
  constexpr int64_t kLeastChunk = 32768;
  // Each chunk of the pairs has a count for every row, so there are few chunks beside many rows.
  const int64_t bins = rows + 1, worthwhile = pairs / greater(kLeastChunk, bins / 2);
  const int64_t chunks = std::clamp<int64_t>(worthwhile, 1, ex.threads());
  const Buffer<int32_t> storage = ex.scratch<int32_t>(chunks * bins);
  int32_t* cursors = storage.data;
  const auto each_pair = [&](const auto& visit) {
    const auto run_chunk = [=](int64_t chunk) {
      int32_t* own = cursors + chunk * bins;
      interruptible_for(pairs * chunk / chunks, pairs * (chunk + 1) / chunks, [=](int64_t pair) {
        visit(pair, own[in_range(targets[pair], rows) ? targets[pair] : rows]);
      });
    };
    ex.for_each(chunks, run_chunk, INT32_MAX);
  };
  std::fill_n(cursors, chunks * bins, 0);
  each_pair([](int64_t, int32_t& count) { ++count; });
  int32_t total = 0;
  interruptible_for(0, bins, [=, &total](int64_t bin) {
    starts[bin] = total;
    for (int64_t chunk = 0; chunk < chunks; ++chunk)
      total += std::exchange(cursors[chunk * bins + bin], total);
  });
  each_pair([=](int64_t pair, int32_t& cursor) { members[cursor++] = int32_t(pair); });
}

}  // namespace se
