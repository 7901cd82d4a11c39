// Sorting rows of coordinates and finding the runs of equal ones.
#pragma once

#include "coords/sites.h"

namespace se {

constexpr int32_t kNoRow = INT32_MAX;

// All that the host must learn about a new set, gathered so that one read fetches it.
struct Summary {
  Columns<int32_t> low, inverted_high;  // ~high, so that a minimum finds it.
  int32_t bad_row;                      // The first row that its producer rejected, or kNoRow.
  int32_t any_rows;                     // 0 if the rows are only padding.
  int32_t in_order;                     // 0 unless the rows came sorted.
  int32_t packed;                       // 0 if the box was too large for 64-bit keys.
  int32_t distinct;
};

Buffer<Summary> start_summary(Executor& ex);

struct Runs {
  Buffer<int32_t> sorted;  // Rows in lexicographic order; equal rows keep their order.
  Buffer<int32_t> before;  // [count + 1]: how many runs start before each place in `sorted`.
  Summary summary;
  Box box;
};

Runs find_runs(Executor& ex, const int32_t* rows, int64_t count, int columns, Summary* summary);

}  // namespace se
