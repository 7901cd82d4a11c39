// Takes the pointer, dtype and shape of a torch tensor, after checking that a kernel can use it.
#include <array>

#include "bindings/casters.h"
#include "bindings/dlpack.h"

namespace se {
namespace {

#ifdef __CUDACC__
constexpr const char* kOnOwnDevice = "is_cuda";
constexpr dlpack::Device kOwnDevice = dlpack::kCuda;
#else
constexpr const char* kOnOwnDevice = "is_cpu";
constexpr dlpack::Device kOwnDevice = dlpack::kCpu;
#endif

// In the order of DType.
constexpr dlpack::TypeCode kTypeCodes[] = {dlpack::kBool,   dlpack::kUInt,  dlpack::kInt,
                                           dlpack::kInt,    dlpack::kInt,   dlpack::kFloat,
                                           dlpack::kBFloat, dlpack::kFloat, dlpack::kFloat};

py::str interned(const char* text) {
  return py::reinterpret_steal<py::str>(PyUnicode_InternFromString(text));
}

// Null for a torch that does not offer it.
dlpack::Describe find_describe(const py::object& tensor_type) {
  const py::object capsule = py::getattr(tensor_type, dlpack::kAttribute, py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), dlpack::kCapsule)) return nullptr;
  const auto* exchange =
      static_cast<const dlpack::Exchange*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsule));
  return exchange->major_version == dlpack::kMajorVersion ? exchange->describe : nullptr;
}

struct TensorApi {
  py::object tensor_type, parameter_type;
  dlpack::Describe describe;
  std::array<py::object, std::size(kDTypeNames)> dtypes;
  py::str data_ptr = interned("data_ptr"), dtype = interned("dtype"), shape = interned("shape"),
          is_contiguous = interned("is_contiguous"), get_device = interned("get_device"),
          on_own_device = interned(kOnOwnDevice);

  explicit TensorApi(const py::module_& torch)
      : tensor_type(torch.attr("Tensor")),
        parameter_type(torch.attr("nn").attr("Parameter")),
        describe(find_describe(tensor_type)) {
    for (size_t i = 0; i < dtypes.size(); ++i) dtypes[i] = torch.attr(kDTypeNames[i]);
  }
};

// Never freed: its objects must not be released after the interpreter has gone.
const TensorApi* api = nullptr;

// The short way for the usual tensor. It declines all others, and leaves the verdict on them to
// read_attributes; so too subclasses, which may override what their attributes say.
// Without `steps` to fill in, the tensor must be contiguous.
bool read_dlpack(py::handle object, Tensor& tensor, int64_t* steps) {
  const py::handle type = py::type::handle_of(object);
  if (!api->describe || !(type.is(api->tensor_type) || type.is(api->parameter_type))) return false;
  dlpack::View view;
  if (api->describe(object.ptr(), &view) != 0) {
    PyErr_Clear();
    return false;
  }
  if (view.device != kOwnDevice || view.axes > Tensor::kMaxAxes || view.lanes != 1) return false;
  uint64_t elements = 1;
  for (int axis = view.axes - 1; axis >= 0; elements *= view.shape[axis--]) {
    const uint64_t step = view.strides ? view.strides[axis] : elements;
    if (steps) steps[axis] = step;
    if (!steps && view.shape[axis] != 1 && step != elements) return false;
  }
  if (!view.data || !elements) return false;
  for (size_t i = 0; i < std::size(kTypeCodes); ++i) {
    if (view.code != kTypeCodes[i] || view.bits != 8 * kDTypeBytes[i]) continue;
    tensor.pointer = static_cast<char*>(view.data) + view.byte_offset;
    tensor.dtype = DType(i);
    tensor.device = kOwnDevice == dlpack::kCpu ? kHost : view.device_index;
    tensor.axes = view.axes;
    std::copy_n(view.shape, view.axes, tensor.shape);
    return true;
  }
  return false;
}

DType dtype_from(const py::object& dtype) {
  for (size_t i = 0; i < api->dtypes.size(); ++i) {
    if (dtype.is(api->dtypes[i])) return DType(i);
  }
  throw py::type_error("tensors of " + std::string(py::str(dtype)) + " are not supported");
}

// Without the bound method that attr(name)() would make.
py::object call_method(py::handle object, const py::str& name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

void read_attributes(py::handle object, Tensor& tensor, int64_t* steps) {
  if (!py::isinstance(object, api->tensor_type)) {
    throw py::type_error(std::string("expected a tensor, got ") + Py_TYPE(object.ptr())->tp_name);
  }
  if (!object.attr(api->on_own_device).cast<bool>()) {
    fail("a tensor is on ", std::string(py::str(object.attr("device"))),
         ", unlike the others in this call");
  }
  require(steps || call_method(object, api->is_contiguous).cast<bool>(),
          "expected a contiguous tensor");
  const py::tuple shape = object.attr(api->shape);
  require(shape.size() <= Tensor::kMaxAxes, "a tensor has more than ", Tensor::kMaxAxes, " axes");
  bool empty = false;
  for (const py::handle extent : shape) {
    empty |= (tensor.shape[tensor.axes++] = extent.cast<int64_t>()) == 0;
  }
  for (int axis = 0; steps && axis < tensor.axes; ++axis) {
    steps[axis] = object.attr("stride")(axis).cast<int64_t>();
  }
  tensor.dtype = dtype_from(object.attr(api->dtype));
  tensor.pointer =
      reinterpret_cast<void*>(call_method(object, api->data_ptr).cast<std::uintptr_t>());
  require(tensor.pointer || empty, "a tensor has no memory of its own (fake, meta or freed)");
#ifdef __CUDACC__
  tensor.device = call_method(object, api->get_device).cast<int>();
#endif
}

}  // namespace

void import_tensor_api() { api = new TensorApi(py::module_::import("torch")); }

py::handle torch_dtype(DType dtype) { return api->dtypes[int(dtype)]; }

Tensor borrow_tensor(py::handle object) {
  Tensor tensor;
  if (object.is_none()) return tensor;
  if (!read_dlpack(object, tensor, nullptr)) read_attributes(object, tensor, nullptr);
  tensor.present = true;
  return tensor;
}

StridedTensor borrow_strided(py::handle object) {
  StridedTensor tensor;
  if (!read_dlpack(object, tensor, tensor.steps)) read_attributes(object, tensor, tensor.steps);
  tensor.present = true;
  return tensor;
}

}  // namespace se
