// What an ONNX Runtime operator is made of, in the types of the kernels.
#pragma once

#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include <functional>
#include <optional>
#include <vector>

#include "runtime/executor.h"

namespace se::onnx {

class Attributes {
 public:
  explicit Attributes(const OrtKernelInfo* info) : info_(info) {}

  template <class T>
  T get(const char* name) const {
    return info_.GetAttribute<T>(name);
  }

  std::vector<int64_t> integers(const char* name) const {
    return info_.GetAttributes<int64_t>(name);
  }

 private:
  Ort::ConstKernelInfo info_;
};

// One run of one node.
class Call {
 public:
  explicit Call(OrtKernelContext* context) : context_(context) {}

  Executor ex{kHost};

  // Absent if the node leaves it out.
  Tensor input(size_t index) const;

  // An int64 scalar, from 0 to kMaxRows.
  int64_t count(size_t index, const char* name) const;

  // An int32 list, found to lie from `low` to `end` (excluded).
  Tensor indices(size_t index, const char* name, int64_t low, int64_t end) const;

  // From rank to row. As the kernels prefer, it is absent if the rows are sorted.
  Tensor order(size_t index, int64_t rows) const;

  template <class T>
  Tensor output(size_t index, Tensor::Shape shape) {
    Ort::UnownedValue value = context_.GetOutput(index, shape.begin(), shape.size());
    return Tensor::view(value.GetTensorMutableData<T>(), kHost, shape);
  }

  // For a result whose size was not known before it was made.
  template <class T>
  void copy_out(size_t index, const T* values, Tensor::Shape shape) {
    int64_t count = 1;
    for (const int64_t extent : shape) count *= extent;
    std::copy_n(values, count, static_cast<T*>(output<T>(index, shape).pointer));
  }

 private:
  Ort::KernelContext context_;
};

template <class T>
Tensor view(const Buffer<T>& buffer) {
  return buffer ? Tensor::view(buffer.data, kHost, {buffer.size}) : Tensor{};
}

struct Port {
  DType dtype;
  bool is_optional = false;
};

constexpr Port kFloats{DType::kFloat32}, kDoubles{DType::kFloat64};
constexpr Port kInts{DType::kInt32}, kLongs{DType::kInt64};
constexpr Port optional(Port port) { return {port.dtype, true}; }

// Sessions may run on several threads at once, so a kernel keeps nothing but its attributes.
using Kernel = std::function<void(Call&)>;

// Stored files name these, so a definition never changes; docs/onnx.md lists them.
struct Definition {
  const char* name;
  std::vector<Port> inputs, outputs;
  Kernel (*make)(const Attributes&);
};

std::vector<Definition> site_operators(), feature_operators(), detection_operators();

ONNXTensorElementDataType element_type(DType dtype);

}  // namespace se::onnx
