// Scan and sort. CUB is slow to compile, so this file alone includes it.
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "runtime/executor.h"

namespace se {
namespace {

int item_count(int64_t count, const char* action) {
  require(count <= INT32_MAX, action, " ", count, " items is beyond the GPU's limit of ",
          INT32_MAX);
  return int(count);
}

// A CUB algorithm is called twice: with no workspace to learn its size, then with one.
template <class Algorithm>
void with_workspace(Executor& ex, const char* action, const Algorithm& algorithm) {
  size_t bytes = 0;
  const auto call = [&](void* workspace) {
    const DeviceScope scope(ex.device());
    check_cuda(algorithm(workspace, bytes), action);
  };
  call(nullptr);
  call(ex.scratch<uint8_t>(greater<int64_t>(bytes, 1)).data);
}

}  // namespace

// No sum includes the last value, so it need not be set.
template <class T>
void Executor::exclusive_scan(T* values, int64_t count) {
  const int items = item_count(count + 1, "scanning");
  with_workspace(*this, "scanning", [&](void* workspace, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(workspace, bytes, values, values, items, stream_);
  });
}

template void Executor::exclusive_scan(int32_t*, int64_t);
template void Executor::exclusive_scan(int64_t*, int64_t);

void Executor::sort_pairs(uint64_t* keys, int32_t* values, int64_t count, int bits) {
  if (count <= 1 || bits <= 0) return;
  const int items = item_count(count, "sorting");
  const Buffer<uint64_t> spare_keys = scratch<uint64_t>(count);
  const Buffer<int32_t> spare_values = scratch<int32_t>(count);
  cub::DoubleBuffer<uint64_t> key_buffers(keys, spare_keys.data);
  cub::DoubleBuffer<int32_t> value_buffers(values, spare_values.data);
  with_workspace(*this, "sorting", [&](void* workspace, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(workspace, bytes, key_buffers, value_buffers, items, 0,
                                           lesser(bits, 64), stream_);
  });
  const uint64_t* sorted_keys = key_buffers.Current();
  const int32_t* sorted_values = value_buffers.Current();
  for_each(
      sorted_keys == keys && sorted_values == values ? 0 : count, SE_LAMBDA(int64_t i) {
        keys[i] = sorted_keys[i];
        values[i] = sorted_values[i];
      });
}

}  // namespace se
