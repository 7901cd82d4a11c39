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

Tensor Call::input(size_t index) const {
  if (index >= context_.GetInputCount()) return {};
  const Ort::ConstValue value = context_.GetInput(index);
  if (!value) return {};
  const Ort::TensorTypeAndShapeInfo info = value.GetTensorTypeAndShapeInfo();
  Tensor tensor{true, const_cast<void*>(value.GetTensorRawData()), DType::kBool};
  for (const Port port : {kFloats, kDoubles, kInts, kLongs}) {
    if (info.GetElementType() == element_type(port.dtype)) tensor.dtype = port.dtype;
  }
  const std::vector<int64_t> shape = info.GetShape();
  require(shape.size() <= Tensor::kMaxAxes, "a tensor has more than ", Tensor::kMaxAxes, " axes");
  for (const int64_t extent : shape) {
    require(extent < kMaxRows, "a tensor has ", extent, " rows; the limit is ", kMaxRows - 1);
    tensor.shape[tensor.axes++] = extent;
  }
  return tensor;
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
