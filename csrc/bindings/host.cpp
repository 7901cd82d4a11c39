// The runtime's services, from torch, which is reached through Python alone.
#include <chrono>
#include <thread>

#include "bindings/casters.h"

namespace se {
namespace {

struct Torch {
  py::object allocate, current_stream, get_num_threads;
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
  py::object tensor = torch().allocate(count, torch_dtype(dtype), device);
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
  connection = new Torch{std::move(allocate), std::move(current_stream),
                         py::module_::import("torch").attr("get_num_threads")};
}

}  // namespace

std::shared_ptr<void> keep(py::object object) { return {object.release().ptr(), drop}; }

void bind_runtime(py::module_& module) {
  import_tensor_api();
  services.allocate = allocate_tensor;
  services.thread_count = torch_thread_count;
  services.current_stream = torch_stream;
  module.def("connect", &connect);
#ifndef __CUDACC__
  watch_signals();
  module.def("borrow_openmp",
             [](std::uintptr_t entry) { borrow_pool(reinterpret_cast<ThreadPool>(entry)); });
  module.def("borrow_intel_openmp",
             [](std::uintptr_t number, std::uintptr_t push, std::uintptr_t fork) {
               borrow_pool(intel_pool(number, push, fork));
             });
  module.def("prepare_pages", [](std::uintptr_t address, int64_t bytes) {
    release_heap_beside(bytes);
    advise_huge_pages(reinterpret_cast<void*>(address), bytes);
  });
  module.def("discard_pages", [](std::uintptr_t address, int64_t bytes) {
    discard_pages(reinterpret_cast<void*>(address), bytes);
  });
  module.def("set_shuffled", &Executor::set_shuffled);
  module.def("start_counting", &start_counting);
  module.def("stop_counting", [] {
    const Work work = stop_counting();
    return py::make_tuple(work.launches, work.waits, work.steps, work.longest_steps);
  });
#endif
}

}  // namespace se
