// What the kernels ask of the program around them. The defaults are plain C++; a front end
// replaces the ones it can serve better, before its first call.
#pragma once

#include "runtime/buffer.h"

namespace se {

// Each is called on the thread that entered the library, never on a worker. Buffers may be freed
// on any thread.
struct Services {
  // Memory that outlives the call, with an owner even if it is empty. Default: the host's heap.
  Buffer<uint8_t> (*allocate)(int64_t count, DType dtype, int device);
  // Default: one for each processor.
  int (*thread_count)();
  // A cudaStream_t. Default: the null stream.
  void* (*current_stream)(int device);
  // Told that the current stream will read a lasting buffer, which another may have filled.
  void (*share)(const std::shared_ptr<void>& owner);
  // Throws if a stop is wanted; that exception then leaves the kernel. Default: never throws.
  void (*throw_if_interrupted)();
};

extern Services services;

template <class T>
Buffer<T> allocate_lasting(int64_t count, int device) {
  Buffer<uint8_t> bytes = services.allocate(count, dtype_of<T>(), device);
  return {std::move(bytes.owner), reinterpret_cast<T*>(bytes.data), count};
}

}  // namespace se
