#include "onnx/operator.h"

namespace se::onnx {

ONNXTensorElementDataType element_type(DType dtype) {
  switch (dtype) {
    case DType::kInt32:
      return ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
    case DType::kInt64:
      return ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
    case DType::kFloat32:
      return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
    case DType::kFloat64:
      return ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE;
    default:
      fail("no operator takes ", kDTypeNames[int(dtype)]);
  }
}

const OrtApi* api = nullptr;

void check(OrtStatus* status) {
  if (!status) return;
  const std::runtime_error error(api->GetErrorMessage(status));
  api->ReleaseStatus(status);
  throw error;
}

int64_t Attributes::integer(const char* name) const {
  int64_t value;
  check(api->KernelInfoGetAttribute_int64(info_, name, &value));
  return value;
}

float Attributes::real(const char* name) const {
  float value;
  check(api->KernelInfoGetAttribute_float(info_, name, &value));
  return value;
}

std::string Attributes::text(const char* name) const {
  size_t size = 0;
  check(api->KernelInfoGetAttribute_string(info_, name, nullptr, &size));
  std::vector<char> letters(size);
  check(api->KernelInfoGetAttribute_string(info_, name, letters.data(), &size));
  return letters.data();
}

std::vector<int64_t> Attributes::integers(const char* name) const {
  size_t size = 0;
  check(api->KernelInfoGetAttributeArray_int64(info_, name, nullptr, &size));
  std::vector<int64_t> values(size);
  check(api->KernelInfoGetAttributeArray_int64(info_, name, values.data(), &size));
  return values;
}

Tensor Call::input(size_t index) const {
  size_t count = 0;
  const OrtValue* value = nullptr;
  check(api->KernelContext_GetInputCount(context_, &count));
  if (index < count) check(api->KernelContext_GetInput(context_, index, &value));
  if (!value) return {};

  OrtTensorTypeAndShapeInfo* info;
  check(api->GetTensorTypeAndShape(value, &info));
  const std::shared_ptr<OrtTensorTypeAndShapeInfo> owner(info, api->ReleaseTensorTypeAndShapeInfo);
  ONNXTensorElementDataType type;
  check(api->GetTensorElementType(info, &type));
  check(api->GetDimensionsCount(info, &count));
  require(count <= Tensor::kMaxAxes, "a tensor has more than ", Tensor::kMaxAxes, " axes");
  Tensor tensor{true, nullptr, DType::kBool, kHost, int(count)};
  check(api->GetDimensions(info, tensor.shape, count));
  check(api->GetTensorMutableData(const_cast<OrtValue*>(value), &tensor.pointer));
  for (const Port port : {kFloats, kDoubles, kInts, kLongs}) {
    if (type == element_type(port.dtype)) tensor.dtype = port.dtype;
  }
  for (const int64_t extent : tensor.shape) {
    require(extent < kMaxRows, "a tensor has ", extent, " rows; the limit is ", kMaxRows - 1);
  }
  return tensor;
}

void* Call::allocate_output(size_t index, Tensor::Shape shape) {
  OrtValue* value;
  void* data;
  check(api->KernelContext_GetOutput(context_, index, shape.begin(), shape.size(), &value));
  require(value != nullptr, "the node must name all of its outputs");
  check(api->GetTensorMutableData(value, &data));
  return data;
}

int64_t Call::count(size_t index, const char* name) const {
  const int64_t value = *input(index).data<int64_t>(name, {});
  require(value >= 0 && value < kMaxRows, name, " must be from 0 to ", kMaxRows - 1);
  return value;
}

Tensor Call::indices(size_t index, const char* name, int64_t low, int64_t end) const {
  const Tensor list = input(index);
  if (!list || list.size(0) == 0) return list;
  const int32_t* values = list.data<int32_t>(name, {kAny});
  int32_t least = values[0], most = values[0];
  for (int64_t i = 0, count = list.size(0); i < count; ++i) {
    least = lesser(least, values[i]), most = greater(most, values[i]);
  }
  require(least >= low && most < end, name, " must be from ", low, " to ", end - 1);
  return list;
}

Tensor Call::order(size_t index, int64_t rows) const {
  const int32_t* values = input(index).data<int32_t>("an order", {rows});
  int32_t moved = 0;
  for (int32_t rank = 0; rank < rows; ++rank) moved |= values[rank] ^ rank;
  return moved ? indices(index, "an order", 0, rows) : Tensor{};
}

}  // namespace se::onnx
