#include <dlfcn.h>

#include <cstring>
#include <string>

#include "runtime/executor.h"

namespace se {
namespace {

// The driver is found at run time, so that the module imports on a machine without one.
struct Driver {
  int (*get_context)(void**) = nullptr;
  int (*set_context)(void*) = nullptr;

  Driver() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) return;
    get_context = reinterpret_cast<decltype(get_context)>(dlsym(library, "cuCtxGetCurrent"));
    set_context = reinterpret_cast<decltype(set_context)>(dlsym(library, "cuCtxSetCurrent"));
  }
};

const Driver& driver() {
  static const Driver found;
  return found;
}

struct Parcel {
  uint8_t bytes[3072];
};

__global__ void unpack(uint8_t* to, int count, const __grid_constant__ Parcel parcel) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = parcel.bytes[i];
}

}  // namespace

void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report this error as its own.
  throw std::runtime_error(std::string("CUDA failed while ") + action + ": " +
                           cudaGetErrorString(status) + " (" + cudaGetErrorName(status) + ")");
}

DeviceScope::DeviceScope(int device) {
  if (driver().get_context) driver().get_context(&previous_);
  check_cuda(cudaSetDevice(device), "selecting the device");
}

DeviceScope::~DeviceScope() {
  if (driver().set_context) driver().set_context(previous_);
}

Executor::Executor(int device) : device_(device) {
  require(device >= 0, "the CUDA module got no tensor on a CUDA device");
  stream_ = static_cast<cudaStream_t>(services.current_stream(device));
}

void Executor::probe(int device) {
  const DeviceScope scope(device);
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, unpack), "loading a kernel");
}

// The bytes travel as kernel arguments. A copy from pageable memory may wait for the stream, and
// in a CUDA graph it would read the source again after that has gone.
void Executor::copy_to_device(void* to, const void* from, int64_t bytes) {
  const DeviceScope scope(device_);
  Parcel parcel{};
  for (int64_t done = 0; done < bytes; done += sizeof parcel) {
    const int count = int(lesser<int64_t>(sizeof parcel, bytes - done));
    std::memcpy(parcel.bytes, static_cast<const uint8_t*>(from) + done, count);
    unpack<<<1, kBlockThreads, 0, stream_>>>(static_cast<uint8_t*>(to) + done, count, parcel);
    check_cuda(cudaGetLastError(), "copying to the device");
  }
}

void Executor::copy_to_host(void* to, const void* from, int64_t bytes) {
  const DeviceScope scope(device_);
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream_), "reading a result");
  check_cuda(cudaStreamSynchronize(stream_), "waiting for a result");
}

}  // namespace se
