// What the CUDA module alone exchanges with Python.
#include "bindings/casters.h"

namespace se {
namespace {

PyObject* share_hook = nullptr;  // Never freed: the interpreter may go first.

}  // namespace

void Executor::share(const std::shared_ptr<void>& owner) {
  if (owner && share_hook) py::handle{share_hook}(kept(owner));
}

void bind_cuda(py::module_& module) {
  module.def("probe", &Executor::probe);
  module.def("on_share", [](py::object hook) { share_hook = hook.release().ptr(); });
}

}  // namespace se
