// What the CUDA module alone exchanges with Python.
#include "bindings/casters.h"

namespace se {
namespace {

PyObject* share_hook = nullptr;  // Never freed: the interpreter may go first.

void call_share_hook(const std::shared_ptr<void>& owner) {
  py::gil_scoped_acquire locked;
  py::handle{share_hook}(kept(owner));
}

}  // namespace

void bind_cuda(py::module_& module) {
  module.def("probe", &Executor::probe);
  module.def("on_share", [](py::object hook) {
    share_hook = hook.release().ptr();
    services.share = call_share_hook;
  });
}

}  // namespace se
