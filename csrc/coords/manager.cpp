#include "coords/manager.h"

#include <algorithm>
#include <cstring>

namespace se {
namespace {

constexpr int64_t kMaxStride = int64_t{1} << 30;
constexpr int64_t kMaxOffset = int64_t{1} << 33;
constexpr int64_t kMaxLookups = int64_t{1} << 36;

// `sets` are those that the work reads.
template <class Work>
auto run(int device, [[maybe_unused]] std::initializer_list<const Sites*> sets, const Work& work) {
  Executor ex(device);
#ifdef __CUDACC__
  for (const Sites* sites : sets) {
    Executor::share(sites->coordinates.owner);
    Executor::share(sites->order.owner);
  }
#endif
  host::Unlocked unlocked;
  return work(ex);
}

Site stride_by_column(const Stride& stride, int columns) {
  require(int(stride.size()) == columns - 1, "the stride has ", stride.size(),
          " axes but the coordinates have ", columns - 1);
  Site site{{1}};
  for (int column = 1; column < columns; ++column) {
    site[column] = stride[column - 1];
    require(site[column] >= 1 && site[column] <= kMaxStride, "a tensor stride of ", site[column],
            " is outside the limits of 1 to ", kMaxStride);
  }
  return site;
}

// The offsets that are to be tried on each of `rows` sites.
Offsets offsets_from(const std::string& bytes, int columns, int64_t rows) {
  require(!bytes.empty() && bytes.size() % (sizeof(int64_t) * (columns - 1)) == 0,
          "the kernel offsets do not have ", columns - 1, " axes");
  Offsets offsets(bytes.size() / sizeof(int64_t));
  const int64_t volume = offsets.size() / (columns - 1);
  require(rows <= kMaxLookups / volume, rows, " rows times ", volume,
          " kernel offsets is beyond the limit of ", kMaxLookups);
  std::memcpy(offsets.data(), bytes.data(), bytes.size());
  for (const int64_t offset : offsets) {
    require(offset >= -kMaxOffset && offset <= kMaxOffset, "a kernel offset of ", offset,
            " is beyond the limit of ", kMaxOffset);
  }
  return offsets;
}

bool is_mirrored(const Offsets& offsets, size_t axes) {
  for (size_t i = 0; i < offsets.size(); ++i) {
    if (offsets[i] != -offsets[offsets.size() - (i / axes + 1) * axes + i % axes]) return false;
  }
  return true;
}

Box box_from(const std::optional<Bounds>& bounds, int columns) {
  require(!bounds || (int(bounds->first.size()) == columns - 1 &&
                      int(bounds->second.size()) == columns - 1),
          "the bounds do not have ", columns - 1, " axes");
  Box box{};
  for (int column = 1; column < columns; ++column) {
    box.low[column] = bounds ? bounds->first[column - 1] : INT64_MIN;
    box.high[column] = bounds ? greater(bounds->second[column - 1], -INT64_MAX) - 1 : INT64_MAX;
  }
  return box;
}

template <class T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

bool is_finer(const Stride& fine, const Stride& coarse) {
  if (fine.size() != coarse.size()) return false;
  for (size_t axis = 0; axis < fine.size(); ++axis) {
    if (coarse[axis] % fine[axis]) return false;
  }
  return fine != coarse;
}

Key new_family(std::shared_ptr<Manager> manager, int device, Sites sites, const Stride& stride,
               std::optional<Key> relative) {
  auto set = std::make_shared<CoordinateSet>(std::move(manager), device, std::move(sites), stride);
  while (relative && !is_finer((*relative)->stride, stride)) relative = relative->parent();
  if (relative) set->ancestor = relative->pointer();
  return Key(set);
}

void require_device(const Tensor& tensor, int device) {
  require(tensor.device == device, "a tensor is on cuda:", tensor.device,
          " but the coordinates are on cuda:", device);
}

}  // namespace

CoordinateSet::CoordinateSet(std::shared_ptr<Manager> manager, int device, Sites sites,
                             Stride stride)
    : manager(std::move(manager)),
      device(device),
      sites(std::move(sites)),
      stride(std::move(stride)) {
  ++this->manager->set_count_;
}

CoordinateSet::~CoordinateSet() {
  --manager->set_count_;
  for (const auto& cache : caches) {
    if (const auto holder = cache.lock()) holder->forget(this);
  }
}

std::optional<Key> Key::parent() const {
  if (set_->owner) return Key(SetPointer(set_, set_->owner));
  if (set_->ancestor) return Key(set_->ancestor);
  return std::nullopt;
}

template <class Build>
Key Key::derive(const std::string& recipe, const Stride& stride, const Build& build) const {
  CoordinateSet& set = *set_;
  if (is_finer(set.stride, stride)) {
    auto found = set.coarser.find(recipe);
    if (found == set.coarser.end()) {
      auto child = std::make_unique<CoordinateSet>(set.manager, set.device,
                                                   run(set.device, {&set.sites}, build), stride);
      child->owner = &set;
      found = set.coarser.try_emplace(recipe, std::move(child)).first;
    }
    return Key(SetPointer(set_, found->second.get()));
  }
  if (SetPointer known = set.expansions[recipe].lock()) return Key(known);
  const Key key =
      new_family(set.manager, set.device, run(set.device, {&set.sites}, build), stride, *this);
  if (SetPointer known = set.expansions[recipe].lock()) return Key(known);
  set.expansions[recipe] = key.pointer();
  return key;
}

Key Key::floor(const Stride& stride) const {
  if (stride == set_->stride) return *this;
  const Site step = stride_by_column(stride, set_->sites.columns);
  return derive(bytes_of(step), stride,
                [&](Executor& ex) { return floor_sites(ex, set_->sites, step); });
}

Key Key::expand(const std::string& offsets, const Stride& stride,
                const std::optional<Bounds>& bounds) const {
  const int columns = set_->sites.columns;
  const Site step = stride_by_column(stride, columns);
  const Box box = box_from(bounds, columns);
  const Offsets shifts = offsets_from(offsets, columns, set_->sites.rows);
  return derive(bytes_of(step) + bytes_of(box) + offsets, stride,
                [&](Executor& ex) { return expand_sites(ex, set_->sites, shifts, step, box); });
}

std::tuple<Key, Buffer<int32_t>, Buffer<int32_t>> Key::select(const Tensor& mask) const {
  const bool* kept = mask.data<bool>("mask", {set_->sites.rows});
  require_device(mask, set_->device);
  const Insertion result = run(set_->device, {&set_->sites},
                               [&](Executor& ex) { return select_sites(ex, set_->sites, kept); });
  return {new_family(set_->manager, set_->device, result.sites, set_->stride, *this), result.first,
          result.inverse};
}

Buffer<int32_t> Key::locate(const Tensor& queries) const {
  const Sites& sites = set_->sites;
  const int32_t* rows = queries.data<int32_t>("coordinates", {kAny, sites.columns});
  require_device(queries, set_->device);
  const Site step = stride_by_column(set_->stride, sites.columns);
  return run(set_->device, {&sites},
             [&](Executor& ex) { return find_cells(ex, sites, step, rows, queries.size(0)); });
}

std::tuple<Buffer<int32_t>, Buffer<int32_t>, Buffer<int64_t>> KernelMap::pairs() const {
  const Pairs found = run(device, {&input, &output},
                          [&](Executor& ex) { return find_pairs(ex, input, output, offsets); });
  return {found.inputs, found.outputs, found.starts};
}

Buffer<int32_t> KernelMap::table(bool reverse) const {
  Offsets shifts = offsets;
  for (int64_t& shift : shifts) shift = reverse ? -shift : shift;
  return run(device, {&input, &output}, [&](Executor& ex) {
    return find_table(ex, reverse ? output : input, reverse ? input : output, shifts);
  });
}

std::tuple<Key, Buffer<int32_t>, Buffer<int32_t>> Manager::insert(
    const Tensor& rows, const Stride& stride, bool sort, const std::optional<Key>& relative) {
  const int32_t* data = rows.data<int32_t>("coordinates", {kAny, kAny});
  const int64_t count = rows.size(0), columns = rows.size(1);
  require(columns >= 2 && columns <= kMaxColumns, "coordinates need 1 to ", kMaxColumns - 1,
          " axes");
  require(count < kMaxRows, "got ", count, " rows; the limit is ", kMaxRows - 1);
  const Site step = stride_by_column(stride, columns);
  const Insertion result = run(rows.device, {}, [&](Executor& ex) {
    return insert_rows(ex, data, count, columns, step, sort);
  });
  return {new_family(shared_from_this(), rows.device, result.sites, stride, relative), result.first,
          result.inverse};
}

std::shared_ptr<KernelMap> Manager::kernel_map(const Key& input, const Key& output,
                                               const std::string& offsets) {
  const auto name = std::make_tuple(input.pointer().get(), output.pointer().get(), offsets);
  if (const auto found = maps_.find(name); found != maps_.end()) return found->second;
  require(input->sites.columns == output->sites.columns && input->device == output->device,
          "the two coordinate sets differ in their axes or their device");
  const int64_t rows = greater(input->sites.rows, output->sites.rows);
  const Offsets shifts = offsets_from(offsets, input->sites.columns, rows);
  const bool symmetric =
      input.pointer() == output.pointer() && is_mirrored(shifts, input->sites.columns - 1);
  auto map = std::make_shared<KernelMap>(
      KernelMap{input->device, input->sites, output->sites, shifts, symmetric, {}});
  watch(*input.pointer());
  watch(*output.pointer());
  return maps_[name] = map;
}

void Manager::watch(CoordinateSet& set) {
  auto& caches = set.caches;
  const auto is_stale = [this](const auto& cache) {
    return cache.expired() || cache.lock().get() == this;
  };
  caches.erase(std::remove_if(caches.begin(), caches.end(), is_stale), caches.end());
  caches.push_back(weak_from_this());
}

void Manager::forget(const CoordinateSet* set) {
  // Freeing a tensor lets other threads run, so the maps die only once the cache is consistent.
  std::vector<std::shared_ptr<KernelMap>> dropped;
  for (auto entry = maps_.begin(); entry != maps_.end();) {
    const bool involved = std::get<0>(entry->first) == set || std::get<1>(entry->first) == set;
    if (involved) dropped.push_back(std::move(entry->second));
    entry = involved ? maps_.erase(entry) : std::next(entry);
  }
}

}  // namespace se
