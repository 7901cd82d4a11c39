// The part of DLPack's C interface (version 1) that describes a tensor without a Python call.
// The layout is fixed by that standard, not by torch.
#pragma once

#include <cstdint>

namespace se::dlpack {

constexpr const char* kAttribute = "__dlpack_c_exchange_api__";
constexpr const char* kCapsule = "dlpack_exchange_api";
constexpr std::uint32_t kMajorVersion = 1;

enum Device : std::int32_t { kCpu = 1, kCuda = 2 };
enum TypeCode : std::uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6 };

struct View {
  void* data;
  Device device;
  std::int32_t device_index, axes;
  TypeCode code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

// Returns 0, or -1 with a Python error set.
using Describe = int (*)(void* object, View* view);

struct Exchange {
  std::uint32_t major_version, minor_version;
  const void *older, *allocate, *export_owned, *import_owned;
  Describe describe;  // May be null.
};

}  // namespace se::dlpack
