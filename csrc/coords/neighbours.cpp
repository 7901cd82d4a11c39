#include "coords/neighbours.h"

#include "coords/packing.h"

#ifndef __CUDACC__
#include "coords/cpu/merge.h"
#endif

namespace se {
namespace {

// Up to this many possible pairs, a GPU reserves room for all rather than wait to learn the count.
constexpr int64_t kMaxReservedPairs = int64_t{1} << 25;

// Binary search over the sites of one set.
struct Finder {
  const int32_t *coordinates, *order;
  const uint64_t* keys;  // Null when the box does not pack.
  int64_t rows;
  Packing packing;
  Site high;

  // The sign of (the site of this rank) - site.
  SE_HD int compare(int64_t rank, const Site& site) const {
    const int32_t* row = coordinates + int64_t{row_of(order, rank)} * packing.columns;
    for (int column = 0; column < packing.columns; ++column) {
      if (row[column] != site[column]) return row[column] < site[column] ? -1 : 1;
    }
    return 0;
  }

  SE_HD int32_t rank(const Site& site) const {
    for (int column = 0; column < packing.columns; ++column) {
      if (site[column] < packing.low[column] || site[column] > high[column]) return -1;
    }
    if (keys) {
      const uint64_t key = packing(site);
      const int64_t found = partition_point(0, rows, [&](int64_t i) { return keys[i] < key; });
      return found < rows && keys[found] == key ? int32_t(found) : -1;
    }
    const int64_t found = partition_point(0, rows, [&](int64_t i) { return compare(i, site) < 0; });
    return found < rows && compare(found, site) == 0 ? int32_t(found) : -1;
  }

  SE_HD int32_t row(const Site& site) const {
    const int32_t found = rank(site);
    return found < 0 ? -1 : row_of(order, found);
  }
};

// `keys` receives the storage that the finder points to.
Finder finder_for(Executor& ex, const Sites& sites, Buffer<uint64_t>& keys) {
  const Packing packing = Packing::of(sites.box, sites.columns);
  if (packing.fits) keys = pack_by_rank(ex, sites, packing);
  return {sites.coordinates.data, sites.order.data, keys.data, sites.rows, packing, sites.box.high};
}

// The site that an output reads at an offset.
struct Reach {
  const int32_t *coordinates, *order;
  const int64_t* offsets;
  int columns;

  SE_HD Site operator()(int64_t rank, int64_t offset) const {
    const int32_t* row = coordinates + int64_t{row_of(order, rank)} * columns;
    Site site;
    site[0] = row[0];
    for (int column = 1; column < columns; ++column) {
      site[column] = row[column] + offsets[offset * (columns - 1) + column - 1];
    }
    return site;
  }
};

constexpr int64_t kSearchCost = 32;

// Searches twice, to count and then to write, so that the full table is never held.
Pairs search_pairs(Executor& ex, const Sites& input, const Sites& output, const Offsets& offsets) {
  constexpr int64_t kChunk = 8;
  Buffer<uint64_t> keys;
  const Finder finder = finder_for(ex, input, keys);
  const Buffer<int64_t> device_offsets = ex.upload(offsets);
  const Reach reach{output.coordinates.data, output.order.data, device_offsets.data,
                    output.columns};
  const int64_t rows = output.rows, volume = offsets.size() / (output.columns - 1);
  const int64_t chunks = ceil_div(rows, kChunk), items = volume * chunks;

  const Buffer<int64_t> counts = ex.scratch<int64_t>(items + 1);
  int64_t* places = counts.data;
  ex.for_each(
      items,
      SE_LAMBDA(int64_t item) {
        const int64_t begin = item % chunks * kChunk;
        int64_t found = 0;
        for (int64_t rank = begin; rank < lesser(rows, begin + kChunk); ++rank) {
          found += finder.rank(reach(rank, item / chunks)) >= 0;
        }
        places[item] = found;
      },
      kChunk * kSearchCost);
  ex.exclusive_scan(places, items);

  const int64_t limit = volume * lesser(rows, input.rows);
  const int64_t capacity =
      limit <= kMaxReservedPairs ? ex.bound(places + items, limit) : ex.read(places + items);
  const Pairs pairs{ex.allocate<int32_t>(capacity), ex.allocate<int32_t>(capacity),
                    ex.allocate<int64_t>(volume + 1)};
  int32_t *inputs = pairs.inputs.data, *outputs = pairs.outputs.data;
  int64_t* starts = pairs.starts.data;
  ex.for_each(volume + 1, SE_LAMBDA(int64_t offset) { starts[offset] = places[offset * chunks]; });
  ex.for_each(
      capacity, SE_LAMBDA(int64_t place) {
        if (place >= places[items]) inputs[place] = outputs[place] = -1;
      });
  ex.for_each(
      items,
      SE_LAMBDA(int64_t item) {
        int64_t rank = item % chunks * kChunk;
        for (int64_t place = places[item]; place < places[item + 1]; ++rank) {
          const int32_t found = finder.rank(reach(rank, item / chunks));
          if (found < 0) continue;
          inputs[place] = found;
          outputs[place++] = int32_t(rank);
        }
      },
      kChunk * kSearchCost);
  return pairs;
}

}  // namespace

Pairs find_pairs(Executor& ex, const Sites& input, const Sites& output, const Offsets& offsets) {
#ifndef __CUDACC__
  if (!ex.wide()) {
    if (std::optional<Pairs> pairs = merge_pairs(ex, input, output, offsets)) return *pairs;
  }
#endif
  return search_pairs(ex, input, output, offsets);
}

Buffer<int32_t> find_table(Executor& ex, const Sites& input, const Sites& output,
                           const Offsets& offsets) {
  const int64_t rows = output.rows, volume = offsets.size() / (output.columns - 1);
  const Buffer<int32_t> result = ex.allocate<int32_t>(volume * rows);
  Buffer<uint64_t> keys;
  const Finder finder = finder_for(ex, input, keys);
  const Buffer<int64_t> device_offsets = ex.upload(offsets);
  const Reach reach{output.coordinates.data, output.order.data, device_offsets.data,
                    output.columns};
  int32_t* table = result.data;
  ex.for_each(
      volume * rows,
      SE_LAMBDA(int64_t item) {
        const int64_t offset = item / rows, rank = item % rows;
        table[offset * rows + row_of(reach.order, rank)] = finder.row(reach(rank, offset));
      },
      kSearchCost);
  return result;
}

Buffer<int32_t> find_cells(Executor& ex, const Sites& sites, const Site& stride,
                           const int32_t* queries, int64_t count) {
  const Buffer<int32_t> result = ex.allocate<int32_t>(count);
  Buffer<uint64_t> keys;
  const Finder finder = finder_for(ex, sites, keys);
  const int columns = sites.columns;
  int32_t* rows = result.data;
  ex.for_each(
      count,
      SE_LAMBDA(int64_t query) {
        Site site;
        for (int column = 0; column < columns; ++column) {
          const int64_t value = queries[query * columns + column];
          site[column] = value - floor_mod(value, stride[column]);
        }
        rows[query] = finder.row(site);
      },
      kSearchCost);
  return result;
}

}  // namespace se
