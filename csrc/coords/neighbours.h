// The views of a kernel map. Input site = output site + offset, always within one batch item.
#pragma once

#include "coords/sites.h"

namespace se {

// The pairs of offset k stand at [starts[k], starts[k + 1]), as ranks. Adding an offset keeps
// sites in order, so both lists rise within each offset, and the same pairs serve the reverse map.
// Any entries beyond starts[volume] are -1.
struct Pairs {
  Buffer<int32_t> inputs, outputs;
  Buffer<int64_t> starts;
};

Pairs find_pairs(Executor& ex, const Sites& input, const Sites& output, const Offsets& offsets);

// [volume, output rows]: the input row at each offset, or -1.
Buffer<int32_t> find_table(Executor& ex, const Sites& input, const Sites& output,
                           const Offsets& offsets);

// For each query, the row whose cell of size `stride` holds it, or -1.
Buffer<int32_t> find_cells(Executor& ex, const Sites& sites, const Site& stride,
                           const int32_t* queries, int64_t count);

}  // namespace se
