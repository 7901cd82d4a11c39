// A borrowed, contiguous array. The front end that makes one vouches for its device and
// contiguity; dtype and shape are checked whenever its pointer is taken.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "runtime/common.h"
#include "runtime/halves.h"

namespace se {

enum class DType { kBool, kUInt8, kInt8, kInt32, kInt64, kFloat16, kBFloat16, kFloat32, kFloat64 };
constexpr const char* kDTypeNames[] = {"bool",    "uint8",    "int8",    "int32",  "int64",
                                       "float16", "bfloat16", "float32", "float64"};
constexpr int kDTypeBytes[] = {1, 1, 1, 4, 8, 2, 2, 4, 8};

template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>)
    return DType::kBool;
  else if constexpr (std::is_same_v<T, uint8_t>)
    return DType::kUInt8;
  else if constexpr (std::is_same_v<T, int32_t>)
    return DType::kInt32;
  else if constexpr (std::is_same_v<T, int64_t>)
    return DType::kInt64;
  else if constexpr (std::is_same_v<T, Float16>)
    return DType::kFloat16;
  else if constexpr (std::is_same_v<T, BFloat16>)
    return DType::kBFloat16;
  else if constexpr (std::is_same_v<T, float>)
    return DType::kFloat32;
  else {
    static_assert(std::is_same_v<T, double>, "no DType matches this type");
    return DType::kFloat64;
  }
}

// The type in which sums of T are formed.
template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

constexpr int kHost = -1;     // The device index of the CPU.
constexpr int64_t kAny = -1;  // In an expected shape: any extent.

struct Tensor {
  static constexpr int kMaxAxes = 8;
  using Shape = std::initializer_list<int64_t>;

  bool present = false;  // False for an optional argument that was left out.
  void* pointer = nullptr;
  DType dtype = DType::kFloat32;
  int device = kHost;
  int axes = 0;
  int64_t shape[kMaxAxes] = {};

  // For a kernel that passes memory of its own to another.
  template <class T>
  static Tensor view(const T* data, int device, Shape extents) {
    Tensor tensor{true, const_cast<T*>(data), dtype_of<T>(), device};
    for (const int64_t extent : extents) tensor.shape[tensor.axes++] = extent;
    return tensor;
  }

  explicit operator bool() const { return present; }

  int64_t size(int axis) const {
    require(present && axis < axes, "expected a tensor with more than ", axis, " axes");
    return shape[axis];
  }

  template <class T>
  T* data(const char* name, Shape expected) const {
    check(name, dtype_of<T>(), expected);
    return static_cast<T*>(pointer);
  }

  template <class T>
  T* data_or_null(const char* name, Shape expected) const {
    return present ? data<T>(name, expected) : nullptr;
  }

  // For a kernel that learns the type at run time.
  char* bytes(const char* name, DType wanted, Shape expected) const {
    check(name, wanted, expected);
    return static_cast<char*>(pointer);
  }

 private:
  void check(const char* name, DType wanted, Shape expected) const {
    require(present, name, " must be a tensor, got None");
    require(dtype == wanted, name, " must be ", kDTypeNames[int(wanted)], ", got ",
            kDTypeNames[int(dtype)]);
    require(axes == int(expected.size()), name, " must have ", expected.size(), " axes, got ",
            axes);
    int axis = 0;
    for (const int64_t extent : expected) {
      require(extent == kAny || extent == shape[axis], name, " must have extent ", extent,
              " on axis ", axis, ", got ", shape[axis]);
      ++axis;
    }
  }
};

// As Tensor, in any layout.
struct StridedTensor : Tensor {
  int64_t steps[kMaxAxes] = {};  // In elements, for each axis.
};

// Calls body(T{}) for float or double. A device lambda cannot stand inside a generic lambda, so
// `body` forwards to a function template.
template <class Body>
void dispatch_real(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kFloat64) return body(double{});
  fail("expected float32 or float64, got ", kDTypeNames[int(dtype)]);
}

// As dispatch_real, and for the half types too.
template <class Body>
void dispatch_features(DType dtype, const Body& body) {
  if (dtype == DType::kFloat16) return body(Float16{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  dispatch_real(dtype, body);
}

}  // namespace se
