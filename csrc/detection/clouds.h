// Which rows of a list of points make up each cloud of a batch.
#pragma once

#include <vector>

#include "detection/common.h"

namespace se::detection {

// Consecutive parts of a list.
struct Parts {
  int64_t count, total, longest;
  const int64_t* starts;  // [count + 1]; null if every part is as long as the longest.

  static Parts equal(int64_t count, int64_t size) { return {count, count * size, size, nullptr}; }

  // `on_host` holds the values of `starts`.
  static Parts listed(const std::vector<int64_t>& on_host, const int64_t* starts) {
    require(!on_host.empty() && on_host[0] == 0, "starts must begin with 0");
    Parts parts{int64_t(on_host.size()) - 1, on_host.back(), 0, starts};
    for (int64_t part = 0; part < parts.count; ++part) {
      require(on_host[part] <= on_host[part + 1], "starts must not fall");
      parts.longest = greater(parts.longest, on_host[part + 1] - on_host[part]);
    }
    return parts;
  }

  SE_HD int64_t start(int64_t part) const { return starts ? starts[part] : part * longest; }
  SE_HD int64_t size(int64_t part) const { return start(part + 1) - start(part); }

  SE_HD int64_t holder(int64_t place) const {
    if (!starts) return place / longest;
    return partition_point(0, count - 1, [&](int64_t part) { return starts[part + 1] <= place; });
  }
};

// A point's *place* is its position when the clouds are listed one after another. Its *index* is
// what results call it: its row if the clouds list their rows, and else its number in its cloud.
template <class T, int D>
struct Clouds {
  const T* coordinates;  // [rows, D]
  Parts parts;
  const int32_t* rows;  // By place, rising within each cloud; null if places are rows.

  SE_HD const T* at(int64_t place) const { return coordinates + D * (rows ? rows[place] : place); }

  SE_HD int32_t index_at(int64_t place) const {
    return rows ? rows[place] : int32_t(place % parts.longest);
  }

  SE_HD const T* with_index(int64_t cloud, int32_t index) const {
    return coordinates + D * (index + (rows ? 0 : parts.start(cloud)));
  }
};

// The points of a field are float64, with zeros added up to one of these numbers of axes.
constexpr int kFewAxes = 3, kManyAxes = 8;

// Calls body(clouds). `starts` and `members` are what group_pairs makes of each row's cloud.
template <class Body>
auto with_clouds(Executor& ex, const Tensor& points, const Tensor& starts, const Tensor& members,
                 const Body& body) {
  const int64_t rows = checked_rows(points.size(0), "points");
  const int64_t* first = starts.data<int64_t>("starts", {kAny});
  const int32_t* listed = members.data<int32_t>("members", {rows});
  const Parts parts = Parts::listed(ex.read(first, starts.size(0)), first);
  require(parts.total <= rows, "starts end at ", parts.total, ", beyond the ", rows, " points");
  const int axes = points.size(1) == kFewAxes ? kFewAxes : kManyAxes;
  const double* coordinates = points.data<double>("points", {rows, axes});
  if (axes == kFewAxes) return body(Clouds<double, kFewAxes>{coordinates, parts, listed});
  return body(Clouds<double, kManyAxes>{coordinates, parts, listed});
}

}  // namespace se::detection
