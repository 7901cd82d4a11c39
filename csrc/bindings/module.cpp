#include "bindings/casters.h"

#ifdef __CUDACC__
#define SE_MODULE _C_cuda
#else
#define SE_MODULE _C
#endif

PYBIND11_MODULE(SE_MODULE, module) {
  se::bind_runtime(module);
  se::bind_detection(module);
  se::bind_coords(module);
  se::bind_features(module);
}
