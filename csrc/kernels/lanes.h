// How row-wise kernels are cut into work items.
#pragma once

#include "runtime/executor.h"

namespace se {

// Work items over [rows, channels], each a run of up to kLanes channels in one row.
struct LaneGrid {
  int64_t channels, runs;

  explicit LaneGrid(int64_t channels) : channels(channels), runs(ceil_div(channels, kLanes)) {}

  SE_HD int64_t row(int64_t item) const { return runs == 1 ? item : item / runs; }
  SE_HD int64_t first(int64_t item) const { return runs == 1 ? 0 : item % runs * kLanes; }
  SE_HD int width(int64_t first) const {
    return kLanes == 1 ? 1 : int(lesser<int64_t>(kLanes, channels - first));
  }
  int64_t cost() const { return lesser<int64_t>(kLanes, channels) / 4 + 1; }
};

// Segments of a list, each cut into equal parts so that a few long ones still fill the machine.
// The cut depends on sizes alone, never on threads, which keeps sums repeatable.
struct Segments {
  const int64_t* starts;   // [count + 1]; null if all segments have the same length.
  const int32_t* members;  // The list; null for 0, 1, 2, ...
  int64_t count, entries, length, parts;

  Segments(const Tensor& starts, const Tensor& members, int64_t count, int64_t entries)
      : starts(starts.data_or_null<int64_t>("starts", {count + 1})),
        members(members.data_or_null<int32_t>("members", {entries})),
        count(count),
        entries(entries),
        length(count ? entries / count : 0),
        parts(greater<int64_t>(1, lesser<int64_t>(length / 256, 1024))) {}

  SE_HD int64_t start(int64_t segment) const {
    return starts ? greater<int64_t>(0, lesser(starts[segment], entries)) : segment * length;
  }
  SE_HD int64_t size(int64_t segment) const { return start(segment + 1) - start(segment); }
  // Parts are numbered through all segments.
  SE_HD int64_t part_start(int64_t part) const {
    if (parts == 1) return start(part);
    const int64_t segment = part / parts, within = part % parts;
    return start(segment) + (within ? size(segment) * within / parts : 0);
  }
  SE_HD int64_t member(int64_t place) const { return members ? members[place] : place; }
  int64_t part_cost() const { return length / parts + 1; }
};

SE_HD bool in_range(int64_t index, int64_t count) { return uint64_t(index) < uint64_t(count); }

}  // namespace se
