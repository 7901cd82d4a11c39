// Everything that C++ asks of torch, which it reaches through Python alone.
#include <array>
#include <chrono>
#include <thread>

#include "bindings/casters.h"

#ifndef __CUDACC__
#include "runtime/cpu/block_cache.h"
#endif

namespace se {
namespace {

#ifdef __CUDACC__
constexpr const char* kOnOwnDevice = "is_cuda";
#else
constexpr const char* kOnOwnDevice = "is_cpu";
#endif

py::str interned(const char* text) {
  return py::reinterpret_steal<py::str>(PyUnicode_InternFromString(text));
}

// Memory for torch.frombuffer, which keeps this object for as long as the tensor's storage lives.
struct HostBlock {
  std::shared_ptr<void> memory;
  int64_t bytes;
};

struct Torch {
  py::object allocate, current_stream, get_num_threads, tensor_type;
  std::array<py::object, std::size(kDTypeNames)> dtypes;
  py::str data_ptr = interned("data_ptr"), dtype = interned("dtype"), shape = interned("shape"),
          is_contiguous = interned("is_contiguous"), get_device = interned("get_device"),
          on_own_device = interned(kOnOwnDevice);
};

// Never freed: its objects must not be released after the interpreter has gone.
Torch* connection = nullptr;

const Torch& torch() {
  if (!connection) throw std::runtime_error("the native module was used before connect()");
  return *connection;
}

// The services take the interpreter lock themselves, so their callers may hold it or not.
Buffer<uint8_t> allocate_tensor(int64_t count, DType dtype, int device) {
  py::gil_scoped_acquire locked;
  py::object tensor = torch().allocate(count, torch().dtypes[int(dtype)], device);
  auto* data = static_cast<uint8_t*>(borrow_tensor(tensor).pointer);
  return {keep(std::move(tensor)), data, count};
}

int torch_thread_count() {
  py::gil_scoped_acquire locked;
  return torch().get_num_threads().cast<int>();
}

void* torch_stream(int device) {
  py::gil_scoped_acquire locked;
  return reinterpret_cast<void*>(torch().current_stream(device).cast<std::uintptr_t>());
}

void drop(void* object) {
  if (!Py_IsInitialized()) return;
  try {
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF(static_cast<PyObject*>(object));
    PyGILState_Release(state);
  } catch (...) {
    // At exit, Python unwinds a daemon thread that waits for the lock. Out of a destructor that
    // would abort the process, so the thread stays here.
    for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
  }
}

void connect(py::object allocate, py::object current_stream) {
  const py::module_ module = py::module_::import("torch");
  auto fresh = std::make_unique<Torch>();
  fresh->allocate = std::move(allocate);
  fresh->current_stream = std::move(current_stream);
  fresh->get_num_threads = module.attr("get_num_threads");
  fresh->tensor_type = module.attr("Tensor");
  for (size_t i = 0; i < fresh->dtypes.size(); ++i) fresh->dtypes[i] = module.attr(kDTypeNames[i]);
  connection = fresh.release();
}

DType dtype_from(const py::object& dtype) {
  for (size_t i = 0; i < torch().dtypes.size(); ++i) {
    if (dtype.is(torch().dtypes[i])) return DType(i);
  }
  throw py::type_error("tensors of " + std::string(py::str(dtype)) + " are not supported");
}

}  // namespace

Tensor borrow_tensor(py::handle object) {
  Tensor tensor;
  if (object.is_none()) return tensor;
  const Torch& names = torch();
  if (!py::isinstance(object, names.tensor_type)) {
    throw py::type_error(std::string("expected a tensor, got ") + Py_TYPE(object.ptr())->tp_name);
  }
  if (!object.attr(names.on_own_device).cast<bool>()) {
    fail("a tensor is on ", std::string(py::str(object.attr("device"))),
         ", unlike the others in this call");
  }
  require(object.attr(names.is_contiguous)().cast<bool>(), "expected a contiguous tensor");
  const py::tuple shape = object.attr(names.shape);
  require(shape.size() <= Tensor::kMaxAxes, "a tensor has more than ", Tensor::kMaxAxes, " axes");
  bool empty = false;
  for (const py::handle extent : shape) {
    empty |= (tensor.shape[tensor.axes++] = extent.cast<int64_t>()) == 0;
  }
  tensor.present = true;
  tensor.dtype = dtype_from(object.attr(names.dtype));
  tensor.pointer = reinterpret_cast<void*>(object.attr(names.data_ptr)().cast<std::uintptr_t>());
  require(tensor.pointer || empty, "a tensor has no memory of its own (fake, meta or freed)");
#ifdef __CUDACC__
  tensor.device = object.attr(names.get_device)().cast<int>();
#endif
  return tensor;
}

std::shared_ptr<void> keep(py::object object) { return {object.release().ptr(), drop}; }

void bind_runtime(py::module_& module) {
  services.allocate = allocate_tensor;
  services.thread_count = torch_thread_count;
  services.current_stream = torch_stream;
  module.def("connect", &connect);
#ifndef __CUDACC__
  module.def("borrow_openmp", &borrow_openmp);
  py::class_<HostBlock>(module, "HostBlock", py::buffer_protocol(), py::module_local())
      .def(py::init([](int64_t bytes) { return HostBlock{allocate_host(bytes), bytes}; }))
      .def_buffer([](HostBlock& block) {
        return py::buffer_info(static_cast<uint8_t*>(block.memory.get()), block.bytes);
      });
  module.def("block_usage", [] {
    const BlockUsage usage = block_usage();
    return std::make_pair(usage.used, usage.kept);
  });
  module.def("set_shuffled", &Executor::set_shuffled);
  module.def("reads", &Executor::reads);
#endif
}

}  // namespace se
