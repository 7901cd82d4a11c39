// What an ONNX Runtime operator is made of, in the types of the kernels.
#pragma once

#include <onnxruntime_c_api.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "runtime/executor.h"

namespace se::onnx {

// The C interface, of the version that library.cpp asks for. The C++ wrappers would call whatever
// their own version has, and crash in an older runtime.
extern const OrtApi* api;

// Throws the error, if there is one.
void check(OrtStatus* status);

class Attributes {
 public:
  explicit Attributes(const OrtKernelInfo* info) : info_(info) {}

  int64_t integer(const char* name) const;
  float real(const char* name) const;
  std::string text(const char* name) const;
  std::vector<int64_t> integers(const char* name) const;

 private:
  const OrtKernelInfo* info_;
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
    return Tensor::view(static_cast<T*>(allocate_output(index, shape)), kHost, shape);
  }

  // For a result whose size was not known before it was made.
  template <class T>
  void copy_out(size_t index, const T* values, Tensor::Shape shape) {
    int64_t count = 1;
    for (const int64_t extent : shape) count *= extent;
    std::copy_n(values, count, static_cast<T*>(allocate_output(index, shape)));
  }

 private:
  void* allocate_output(size_t index, Tensor::Shape shape);

  OrtKernelContext* context_;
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
