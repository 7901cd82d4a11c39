// Host memory.
#pragma once

#include <cstdint>
#include <memory>

#include "runtime/system.h"

namespace se {

// Uninitialised and aligned to a cache line. Throws std::bad_alloc.
std::shared_ptr<void> allocate_host(int64_t bytes);

}  // namespace se
