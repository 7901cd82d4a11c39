// Runs Python's signal handlers during a long kernel, so that Ctrl-C can end it.
#include "bindings/casters.h"

namespace se {
namespace {

unsigned long main_thread = 0;

void run_signal_handlers() {
  // Handlers run on the main thread alone, so the others need not wait for the lock.
  if (PyThread_get_thread_ident() != main_thread) return;
  py::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

}  // namespace

void watch_signals() {
  main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  // The thread that forks is the child's main thread.
  const py::object register_at_fork =
      py::getattr(py::module_::import("os"), "register_at_fork", py::none());
  if (!register_at_fork.is_none()) {
    const py::cpp_function adopt([] { main_thread = PyThread_get_thread_ident(); });
    register_at_fork(py::arg("after_in_child") = adopt);
  }
  services.throw_if_interrupted = run_signal_handlers;
}

}  // namespace se
