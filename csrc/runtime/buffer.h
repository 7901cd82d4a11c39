// Memory on an executor's device, and the services that the embedding interpreter provides.
#pragma once

#include <memory>

#include "runtime/tensor.h"

namespace se {

template <class T>
struct Buffer {
  std::shared_ptr<void> owner;  // A torch tensor for lasting buffers.
  T* data = nullptr;
  int64_t size = 0;

  explicit operator bool() const { return owner != nullptr; }
};

// Defined in bindings/host.cpp. Each may be called with or without the interpreter lock.
namespace host {

Buffer<uint8_t> allocate(int64_t count, DType dtype, int device);
int thread_count();
void* current_stream(int device);

// Lets other Python threads run for as long as it lives. Create it only while holding the lock.
class Unlocked {
 public:
  Unlocked();
  ~Unlocked() noexcept(false);  // At exit, Python ends a daemon thread by unwinding through here.
  Unlocked(const Unlocked&) = delete;

 private:
  void* state_;
};

}  // namespace host

// Memory that a torch tensor owns; it reaches Python as that tensor, with one axis.
template <class T>
Buffer<T> allocate_tensor(int64_t count, int device) {
  Buffer<uint8_t> bytes = host::allocate(count, dtype_of<T>(), device);
  return {std::move(bytes.owner), reinterpret_cast<T*>(bytes.data), count};
}

}  // namespace se
