#include "bindings/casters.h"

#ifdef __CUDACC__
#define SE_MODULE _C_cuda
namespace se {
void bind_cuda(py::module_& module);
}
#else
#define SE_MODULE _C
#endif

PYBIND11_MODULE(SE_MODULE, module) {
  se::bind_runtime(module);
#ifdef __CUDACC__
  se::bind_cuda(module);
#endif
  se::bind_detection(module);
  se::bind_coords(module);
  se::bind_features(module);
}
