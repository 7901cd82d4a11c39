// How tensors cross between Python and C++, and how a kernel is exported.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "runtime/executor.h"

namespace py = pybind11;

namespace se {

// Call once, before the two below.
void import_tensor_api();

py::handle torch_dtype(DType dtype);

// The one place where a pointer is taken from a torch tensor.
Tensor borrow_tensor(py::handle object);
StridedTensor borrow_strided(py::handle object);

// Lets C++ keep a Python object, and drop it with or without the interpreter lock.
std::shared_ptr<void> keep(py::object object);

inline py::object kept(const std::shared_ptr<void>& owner) {
  if (!owner) return py::none();
  return py::reinterpret_borrow<py::object>(static_cast<PyObject*>(owner.get()));
}

namespace host {

// Lets other Python threads run for as long as it lives. Create it only while holding the lock.
class Unlocked {
 public:
  Unlocked() : state_(PyEval_SaveThread()) {}
  // At exit, Python ends a daemon thread by unwinding through here.
  ~Unlocked() noexcept(false) { PyEval_RestoreThread(state_); }
  Unlocked(const Unlocked&) = delete;

 private:
  PyThreadState* state_;
};

}  // namespace host

// Finds the device that all the tensors among a call's arguments share.
struct CommonDevice {
  int index = kHost;
  bool found = false;

  template <class Other>
  void add(const Other&) {}

  void add(const StridedTensor& tensor) { add(static_cast<const Tensor&>(tensor)); }

  void add(const Tensor& tensor) {
    if (!tensor) return;
    require(!found || index == tensor.device, "tensors are on cuda:", index,
            " and cuda:", tensor.device, "; move them to one device");
    index = tensor.device;
    found = true;
  }
};

// Exports `kernel(executor, args...)` as `name(args...)`, run without the interpreter lock.
template <class Result, class... Args>
void def_kernel(py::module_& module, const char* name, Result (*kernel)(Executor&, Args...)) {
  module.def(name, [kernel](std::decay_t<Args>... args) {
    CommonDevice device;
    (device.add(args), ...);
    Executor ex(device.index);
    host::Unlocked unlocked;
    return kernel(ex, args...);
  });
}

void watch_signals();
void bind_runtime(py::module_& module);
void bind_detection(py::module_& module);
void bind_coords(py::module_& module);
void bind_features(py::module_& module);

}  // namespace se

namespace pybind11::detail {

template <>
struct type_caster<se::Tensor> {
  PYBIND11_TYPE_CASTER(se::Tensor, const_name("Tensor"));

  bool load(handle source, bool) {
    value = se::borrow_tensor(source);
    return true;
  }
};

template <>
struct type_caster<se::StridedTensor> {
  PYBIND11_TYPE_CASTER(se::StridedTensor, const_name("Tensor"));

  bool load(handle source, bool) {
    value = se::borrow_strided(source);
    return true;
  }
};

// Only for buffers from Executor::allocate.
template <class T>
struct type_caster<se::Buffer<T>> {
  PYBIND11_TYPE_CASTER(se::Buffer<T>, const_name("Tensor"));

  static handle cast(const se::Buffer<T>& buffer, return_value_policy, handle) {
    return se::kept(buffer.owner).release();
  }
};

}  // namespace pybind11::detail
