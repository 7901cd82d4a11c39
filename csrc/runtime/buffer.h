// Memory on an executor's device.
#pragma once

#include <memory>

#include "runtime/tensor.h"

namespace se {

template <class T>
struct Buffer {
  std::shared_ptr<void> owner;  // Of a lasting buffer: whatever Services::allocate chose.
  T* data = nullptr;
  int64_t size = 0;

  explicit operator bool() const { return owner != nullptr; }
};

}  // namespace se
