// The host's vector path for the first step of gather_sum, where all channels share a weight.
#pragma once

#include "kernels/cpu/instruction_set.h"
#include "kernels/lanes.h"

namespace se {

// Writes one row of `out` for each part of `segments`.
template <class T>
void sum_parts_on_host(Executor& ex, const T* features, int64_t rows, int64_t channels,
                       const int32_t* sources, const Segments& segments, const T* weights,
                       bool mean, T* out) {
  const int64_t outputs = segments.count * segments.parts;
  std::vector<int64_t> part_starts(segments.parts > 1 ? outputs + 1 : 0);
  for (size_t part = 0; part < part_starts.size(); ++part)
    part_starts[part] = segments.part_start(part);
  const simd::RowSums<T> job{features,
                             weights,
                             sources,
                             segments.members,
                             segments.parts > 1 ? part_starts.data() : segments.starts,
                             rows,
                             channels,
                             segments.entries,
                             segments.length,
                             mean && segments.parts == 1,
                             out};
  const auto sum_rows = simd_kernels<T>().sum_rows;
  const int64_t run = ceil_div(128, segments.part_cost());
  ex.for_each(
      ceil_div(outputs, run),
      [&](int64_t i) { sum_rows(job, i * run, lesser(outputs, (i + 1) * run)); },
      run * segments.part_cost() * (channels / 8 + 1));
}

}  // namespace se
