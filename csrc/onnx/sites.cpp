// Operators on coordinates. A set is two tensors: its rows, and the order that sorts them.
#include <numeric>

#include "coords/grid.h"
#include "coords/neighbours.h"
#include "onnx/operator.h"

namespace se::onnx {
namespace {

Buffer<int32_t> borrowed(const Tensor& tensor, int64_t count) {
  if (!tensor) return {};
  // Equal owners tell a search that both sides are one set.
  return {{tensor.pointer, [](void*) {}}, static_cast<int32_t*>(tensor.pointer), count};
}

const int32_t* rows_of(const Tensor& tensor, int64_t columns) {
  require(columns >= 2 && columns <= kMaxColumns, "coordinates need 1 to ", kMaxColumns - 1,
          " axes");
  return tensor.data<int32_t>("coordinates", {kAny, columns});
}

// From the inputs `index` and `index + 1`.
Sites sites_at(const Call& call, size_t index, int columns) {
  const Tensor coordinates = call.input(index);
  const int32_t* values = rows_of(coordinates, columns);
  const int64_t rows = coordinates.size(0);
  Sites sites{columns, rows, borrowed(coordinates, rows * columns),
              borrowed(call.order(index + 1, rows), rows)};
  const int32_t* last = nullptr;
  for (int64_t rank = 0; rank < rows; ++rank) {
    const int32_t* site = values + int64_t{row_of(sites.order.data, rank)} * columns;
    if (last && !std::lexicographical_compare(last, last + columns, site, site + columns)) {
      fail("the sites must be distinct, and sorted by their order");
    }
    for (int column = 0; column < columns; ++column) {
      int64_t &low = sites.box.low[column], &high = sites.box.high[column];
      low = last ? lesser<int64_t>(low, site[column]) : site[column];
      high = last ? greater<int64_t>(high, site[column]) : site[column];
    }
    last = site;
  }
  return sites;
}

struct Lattice {
  int columns;
  Site stride{{1}};

  explicit Lattice(const Attributes& attributes) {
    const Stride steps = attributes.integers("stride");
    require(!steps.empty() && steps.size() < kMaxColumns, "stride needs 1 to ", kMaxColumns - 1,
            " axes");
    check_stride(steps);
    columns = steps.size() + 1;
    std::copy(steps.begin(), steps.end(), stride.at + 1);
  }

  // An attribute with any number of positions.
  std::vector<int64_t> positions(const Attributes& attributes, const char* name) const {
    constexpr int64_t kFarthest = int64_t{1} << 40;
    const std::vector<int64_t> values = attributes.integers(name);
    require(!values.empty() && values.size() % (columns - 1) == 0, name, " must have ", columns - 1,
            " axes");
    for (const int64_t value : values) {
      require(value >= -kFarthest && value <= kFarthest, name, " is too large");
    }
    return values;
  }
};

void put_coordinates(Call& call, const Sites& sites) {
  call.copy_out(0, sites.coordinates.data, {sites.rows, sites.columns});
}

// An absent list stands for 0, 1, 2 and so on.
void put_list(Call& call, size_t index, const Buffer<int32_t>& list, int64_t count) {
  if (list) return call.copy_out(index, list.data, {count});
  auto* values = static_cast<int32_t*>(call.output<int32_t>(index, {count}).pointer);
  std::iota(values, values + count, 0);
}

Kernel insert(const Attributes& attributes) {
  return [sort = attributes.integer("sort") != 0](Call& call) {
    const Tensor rows = call.input(0);
    const int32_t* values = rows_of(rows, rows.size(1));
    Site ones;
    std::fill_n(ones.at, kMaxColumns, 1);
    const Insertion made = insert_rows(call.ex, values, rows.size(0), rows.size(1), ones, sort);
    put_coordinates(call, made.sites);
    put_list(call, 1, made.sites.order, made.sites.rows);
    put_list(call, 2, made.first, made.sites.rows);
    put_list(call, 3, made.inverse, rows.size(0));
  };
}

Kernel floor(const Attributes& attributes) {
  return [to = Lattice(attributes)](Call& call) {
    put_coordinates(call, floor_sites(call.ex, sites_at(call, 0, to.columns), to.stride));
  };
}

Kernel expand(const Attributes& attributes) {
  const Lattice to(attributes);
  const Offsets offsets = to.positions(attributes, "offsets");
  const std::vector<int64_t> lower = to.positions(attributes, "lower"),
                             upper = to.positions(attributes, "upper");
  Box box{};
  for (int column = 1; column < to.columns; ++column) {
    box.low[column] = lower[column - 1], box.high[column] = upper[column - 1] - 1;
  }
  return [=](Call& call) {
    const Sites sites = sites_at(call, 0, to.columns);
    put_coordinates(call, expand_sites(call.ex, sites, offsets, to.stride, box));
  };
}

Kernel pair(const Attributes& attributes) {
  const Lattice from(attributes);
  const Offsets offsets = from.positions(attributes, "offsets");
  return [=](Call& call) {
    const Sites input = sites_at(call, 0, from.columns);
    const Tensor coordinates = call.input(2);
    const bool is_one_set =
        coordinates.pointer == input.coordinates.data && coordinates.size(0) == input.rows;
    const Sites output = is_one_set ? input : sites_at(call, 2, from.columns);
    const Pairs pairs = find_pairs(call.ex, input, output, offsets);
    const int64_t count = pairs.starts.data[pairs.starts.size - 1];
    call.copy_out(0, pairs.inputs.data, {count});
    call.copy_out(1, pairs.outputs.data, {count});
    call.copy_out(2, pairs.starts.data, {pairs.starts.size});
  };
}

Kernel locate(const Attributes& attributes) {
  return [cells = Lattice(attributes)](Call& call) {
    const Tensor queries = call.input(2);
    const Buffer<int32_t> rows = find_cells(call.ex, sites_at(call, 0, cells.columns), cells.stride,
                                            rows_of(queries, cells.columns), queries.size(0));
    call.copy_out(0, rows.data, {rows.size});
  };
}

}  // namespace

std::vector<Definition> site_operators() {
  return {{"InsertSites", {kInts}, {kInts, kInts, kInts, kInts}, insert},
          {"FloorSites", {kInts, kInts}, {kInts}, floor},
          {"ExpandSites", {kInts, kInts}, {kInts}, expand},
          {"FindPairs", {kInts, kInts, kInts, kInts}, {kInts, kInts, kLongs}, pair},
          {"LocateSites", {kInts, kInts, kInts}, {kInts}, locate}};
}

}  // namespace se::onnx
