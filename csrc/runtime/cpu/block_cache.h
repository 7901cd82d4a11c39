// Keeps large freed blocks for the next layer or step, which then meets no page faults.
//
// The cache is bounded in three ways, so that nobody has to manage it:
//   - blocks in use plus blocks kept never exceed the most that was in use at once;
//   - the system may take back the pages of a kept block whenever it is short of memory;
//   - after two idle seconds, everything kept is returned.
#pragma once

#include <cstdint>
#include <memory>

namespace se {

// Uninitialised and aligned to a page. Throws std::bad_alloc.
std::shared_ptr<void> take_block(int64_t bytes);

struct BlockUsage {
  int64_t used, kept;
};

BlockUsage block_usage();

}  // namespace se
