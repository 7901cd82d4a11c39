#include "runtime/cpu/memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <new>

#include "runtime/cpu/block_cache.h"

namespace se {

void advise_huge_pages([[maybe_unused]] void* address, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const auto start = reinterpret_cast<std::uintptr_t>(address);
  const std::uintptr_t first = (start + kHugePage - 1) & ~(kHugePage - 1);
  const std::uintptr_t last = (start + bytes) & ~(kHugePage - 1);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

std::shared_ptr<void> allocate_host(int64_t bytes) {
  if (bytes >= kCachedBytes) return take_block(bytes);
  void* address = nullptr;
  if (bytes < 0 || posix_memalign(&address, 64, bytes ? bytes : 1)) throw std::bad_alloc();
  return {address, std::free};
}

}  // namespace se
