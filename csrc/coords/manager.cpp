#include "coords/manager.h"

#include <algorithm>
#include <mutex>

#include "runtime/system.h"

namespace se {
namespace {

constexpr int64_t kMaxOffset = int64_t{1} << 33;
constexpr int64_t kMaxLookups = int64_t{1} << 36;

// Never freed, because sets may go while the process exits. A fork waits for it, or the child
// could inherit it locked.
std::mutex& cache_mutex = *new std::mutex;
[[maybe_unused]] const bool watches_forks =
    on_fork([] { cache_mutex.lock(); }, [] { cache_mutex.unlock(); }, [] { cache_mutex.unlock(); });
using Lock = std::lock_guard<std::mutex>;

// `sets` are those that the work reads.
template <class Work>
auto run(int device, [[maybe_unused]] std::initializer_list<const Sites*> sets, const Work& work) {
  Executor ex(device);
#ifdef __CUDACC__
  for (const Sites* sites : sets) {
    Executor::share(sites->coordinates.owner);
    Executor::share(sites->order.owner);
    Executor::share(sites->keys.owner);
  }
#endif
  return work(ex);
}

Site stride_by_column(const Stride& stride, int columns) {
  require(int(stride.size()) == columns - 1, "the stride has ", stride.size(),
          " axes but the coordinates have ", columns - 1);
  check_stride(stride);
  Site site{{1}};
  std::copy(stride.begin(), stride.end(), site.at + 1);
  return site;
}

// For offsets that are to be tried on each of `rows` sites.
void check_offsets(const Offsets& offsets, int columns, int64_t rows) {
  require(!offsets.empty() && offsets.size() % (columns - 1) == 0,
          "the kernel offsets do not have ", columns - 1, " axes");
  const int64_t volume = offsets.size() / (columns - 1);
  require(rows <= kMaxLookups / volume, rows, " rows times ", volume,
          " kernel offsets is beyond the limit of ", kMaxLookups);
  for (const int64_t offset : offsets) {
    require(offset >= -kMaxOffset && offset <= kMaxOffset, "a kernel offset of ", offset,
            " is beyond the limit of ", kMaxOffset);
  }
}

bool is_mirrored(const Offsets& offsets, size_t axes) {
  for (size_t i = 0; i < offsets.size(); ++i) {
    if (offsets[i] != -offsets[offsets.size() - (i / axes + 1) * axes + i % axes]) return false;
  }
  return true;
}

Box box_from(const std::optional<Bounds>& bounds, int columns) {
  check_bounds(bounds, columns - 1);
  Box box{};
  for (int column = 1; column < columns; ++column) {
    box.low[column] = bounds ? bounds->first[column - 1] : INT64_MIN;
    box.high[column] = bounds ? bounds->second[column - 1] - 1 : INT64_MAX;
  }
  return box;
}

template <class T>
std::string bytes_of(const T& value, size_t count = 1) {
  return {reinterpret_cast<const char*>(&value), count * sizeof(value)};
}

bool is_finer(const Stride& fine, const Stride& coarse) {
  return divides(fine, coarse) && fine != coarse;
}

Key new_family(std::shared_ptr<Manager> manager, int device, Sites sites, const Stride& stride,
               const std::optional<Bounds>& bounds, std::optional<Key> relative) {
  auto set =
      std::make_shared<CoordinateSet>(std::move(manager), device, std::move(sites), stride, bounds);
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
                             Stride stride, std::optional<Bounds> bounds)
    : manager(std::move(manager)),
      device(device),
      sites(std::move(sites)),
      stride(std::move(stride)),
      bounds(std::move(bounds)) {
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
Key Key::derive(const std::string& recipe, const Stride& stride,
                const std::optional<Bounds>& bounds, const Build& build) const {
  CoordinateSet& set = *set_;
  const bool owned = is_finer(set.stride, stride);
  {
    const Lock lock(cache_mutex);
    if (const auto found = set.coarser.find(recipe); found != set.coarser.end()) {
      return Key(SetPointer(set_, found->second.get()));
    }
    if (const auto found = set.expansions.find(recipe); found != set.expansions.end()) {
      if (SetPointer known = found->second.lock()) return Key(std::move(known));
    }
  }
  Sites sites = run(set.device, {&set.sites}, build);
  // A set that loses the race is freed after the lock is released, as it is declared before it.
  if (owned) {
    auto child =
        std::make_unique<CoordinateSet>(set.manager, set.device, std::move(sites), stride, bounds);
    child->owner = &set;
    const Lock lock(cache_mutex);
    const auto winner = set.coarser.try_emplace(recipe, std::move(child)).first;
    return Key(SetPointer(set_, winner->second.get()));
  }
  const Key key = new_family(set.manager, set.device, std::move(sites), stride, bounds, *this);
  const Lock lock(cache_mutex);
  if (SetPointer known = set.expansions[recipe].lock()) return Key(std::move(known));
  set.expansions[recipe] = key.pointer();
  return key;
}

Key Key::floor(const Stride& stride) const {
  if (stride == set_->stride) return *this;
  const Site step = stride_by_column(stride, set_->sites.columns);
  return derive(bytes_of(step), stride, covering(set_->bounds, stride),
                [&](Executor& ex) { return floor_sites(ex, set_->sites, step); });
}

Key Key::expand(const Offsets& offsets, const Stride& stride,
                const std::optional<Bounds>& bounds) const {
  const int columns = set_->sites.columns;
  const Site step = stride_by_column(stride, columns);
  const Box box = box_from(bounds, columns);
  check_offsets(offsets, columns, set_->sites.rows);
  return derive(bytes_of(step) + bytes_of(box) + bytes_of(offsets[0], offsets.size()), stride,
                bounds,
                [&](Executor& ex) { return expand_sites(ex, set_->sites, offsets, step, box); });
}

std::tuple<Key, Buffer<int32_t>, Buffer<int32_t>> Key::select(
    const Tensor& mask, const std::optional<Bounds>& bounds) const {
  const bool* kept = mask.data<bool>("mask", {set_->sites.rows});
  require_device(mask, set_->device);
  check_bounds(bounds, set_->stride.size());
  const Insertion result = run(set_->device, {&set_->sites},
                               [&](Executor& ex) { return select_sites(ex, set_->sites, kept); });
  return {new_family(set_->manager, set_->device, result.sites, set_->stride, bounds, *this),
          result.first, result.inverse};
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
    const Tensor& rows, const Stride& stride, const std::optional<Bounds>& bounds, bool sort,
    const std::optional<Key>& relative) {
  const int32_t* data = rows.data<int32_t>("coordinates", {kAny, kAny});
  const int64_t count = rows.size(0), columns = rows.size(1);
  require(columns >= 2 && columns <= kMaxColumns, "coordinates need 1 to ", kMaxColumns - 1,
          " axes");
  require(count < kMaxRows, "got ", count, " rows; the limit is ", kMaxRows - 1);
  const Site step = stride_by_column(stride, columns);
  check_bounds(bounds, stride.size());
  const Insertion result = run(rows.device, {}, [&](Executor& ex) {
    return insert_rows(ex, data, count, columns, step, sort);
  });
  return {new_family(shared_from_this(), rows.device, result.sites, stride, bounds, relative),
          result.first, result.inverse};
}

std::shared_ptr<KernelMap> Manager::kernel_map(const Key& input, const Key& output,
                                               const Offsets& offsets) {
  const auto name = std::make_tuple(input.pointer().get(), output.pointer().get(), offsets);
  const Lock lock(cache_mutex);
  if (const auto found = maps_.find(name); found != maps_.end()) return found->second;
  require(input->sites.columns == output->sites.columns && input->device == output->device,
          "the two coordinate sets differ in their axes or their device");
  check_offsets(offsets, input->sites.columns, greater(input->sites.rows, output->sites.rows));
  const bool symmetric =
      input.pointer() == output.pointer() && is_mirrored(offsets, input->sites.columns - 1);
  auto map = std::make_shared<KernelMap>(
      KernelMap{input->device, input->sites, output->sites, offsets, symmetric, {}});
  watch(*input.pointer());
  watch(*output.pointer());
  return maps_[name] = map;
}

int64_t Manager::map_count() const {
  const Lock lock(cache_mutex);
  return maps_.size();
}

void Manager::watch(CoordinateSet& set) {
  auto& caches = set.caches;
  const std::weak_ptr<Manager> self = weak_from_this();
  // Compared without lock(), whose result could be the last owner and free a manager here.
  const auto is_stale = [&](const auto& cache) {
    return cache.expired() || !(cache.owner_before(self) || self.owner_before(cache));
  };
  caches.erase(std::remove_if(caches.begin(), caches.end(), is_stale), caches.end());
  caches.push_back(self);
}

void Manager::forget(const CoordinateSet* set) {
  // Freeing a map calls into the front end, so the maps go only after the lock is released.
  std::vector<std::shared_ptr<KernelMap>> dropped;
  const Lock lock(cache_mutex);
  for (auto entry = maps_.begin(); entry != maps_.end();) {
    const bool involved = std::get<0>(entry->first) == set || std::get<1>(entry->first) == set;
    if (involved) dropped.push_back(std::move(entry->second));
    entry = involved ? maps_.erase(entry) : std::next(entry);
  }
}

}  // namespace se
