// Keys to immutable coordinate sets, and the cache of kernel maps between them.
//
// Ownership has no cycles, so memory returns as soon as the last key goes:
//   - A set owns the coarser sets made from it, and a key to any of them holds the whole family.
//     So a transposed layer always finds its way back, and a second pass finds every map cached.
//   - Any other set holds a key to its nearest finer ancestor, never to the set it was made from,
//     so feeding outputs back in grows no chain.
//   - A map is dropped when either of its sets is.
//
// Any thread may call anything here. One lock guards the caches of all managers, since their sets
// refer to each other. It is never held while a set is built or freed, so two threads may build the
// same set, and the first to finish wins.
#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "coords/grid.h"
#include "coords/neighbours.h"

namespace se {

class Manager;
struct CoordinateSet;
using SetPointer = std::shared_ptr<CoordinateSet>;

struct CoordinateSet {
  CoordinateSet(std::shared_ptr<Manager> manager, int device, Sites sites, Stride stride,
                std::optional<Bounds> bounds);
  CoordinateSet(const CoordinateSet&) = delete;
  ~CoordinateSet();

  const std::shared_ptr<Manager> manager;
  const int device;
  const Sites sites;
  const Stride stride;
  const std::optional<Bounds> bounds;
  std::shared_ptr<void> attachment;  // For the front end, which also guards it.

  CoordinateSet* owner = nullptr;
  SetPointer ancestor;                                            // Only where there is no owner.
  std::map<std::string, std::unique_ptr<CoordinateSet>> coarser;  // By recipe.
  std::map<std::string, std::weak_ptr<CoordinateSet>> expansions;
  std::vector<std::weak_ptr<Manager>> caches;  // The managers that hold a map of this set.
};

class Key {
 public:
  explicit Key(SetPointer set) : set_(std::move(set)) {}

  CoordinateSet* operator->() const { return set_.get(); }
  const SetPointer& pointer() const { return set_; }

  // The nearest ancestor with a finer stride.
  std::optional<Key> parent() const;
  Key floor(const Stride& stride) const;
  Key expand(const Offsets& offsets, const Stride& stride,
             const std::optional<Bounds>& bounds) const;
  std::tuple<Key, Buffer<int32_t>, Buffer<int32_t>> select(
      const Tensor& mask, const std::optional<Bounds>& bounds) const;
  Buffer<int32_t> locate(const Tensor& queries) const;

 private:
  template <class Build>
  Key derive(const std::string& recipe, const Stride& stride, const std::optional<Bounds>& bounds,
             const Build& build) const;

  SetPointer set_;
};

// Holds the sites themselves, not keys: autograd may keep a map after its sets have gone.
struct KernelMap {
  int device;
  Sites input, output;
  Offsets offsets;
  bool symmetric;  // One set on both sides, and the offsets read backwards are their negatives.
  std::shared_ptr<void> attachment;  // For the front end, which also guards it.

  std::tuple<Buffer<int32_t>, Buffer<int32_t>, Buffer<int64_t>> pairs() const;
  Buffer<int32_t> table(bool reverse) const;
};

class Manager : public std::enable_shared_from_this<Manager> {
 public:
  // The key, then Insertion's `first` and `inverse`. The new set's parent is the nearest finer
  // set among `relative` and its ancestors.
  std::tuple<Key, Buffer<int32_t>, Buffer<int32_t>> insert(const Tensor& rows, const Stride& stride,
                                                           const std::optional<Bounds>& bounds,
                                                           bool sort,
                                                           const std::optional<Key>& relative);
  // The cached map in which each output site reads the input at site + offset.
  std::shared_ptr<KernelMap> kernel_map(const Key& input, const Key& output,
                                        const Offsets& offsets);

  int64_t set_count() const { return set_count_; }
  int64_t map_count() const;

 private:
  friend struct CoordinateSet;
  void watch(CoordinateSet& set);
  void forget(const CoordinateSet* set);

  std::atomic<int64_t> set_count_{0};
  std::map<std::tuple<const CoordinateSet*, const CoordinateSet*, Offsets>,
           std::shared_ptr<KernelMap>>
      maps_;
};

}  // namespace se
