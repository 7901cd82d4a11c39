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
#ifdef __SANITIZE_ADDRESS__
  constexpr std::uintptr_t kLine = 1;  // ASan guards only the exact ends of what malloc gives.
#else
  if (bytes >= kCachedBytes) return take_block(bytes);
  constexpr std::uintptr_t kLine = 64;
#endif
  // Aligned by hand: glibc's posix_memalign leaves holes that it cannot use again.
  const std::shared_ptr<void> owner(bytes < 0 ? nullptr : std::malloc(bytes + kLine - 1),
                                    std::free);
  if (!owner) throw std::bad_alloc();
  const auto address = reinterpret_cast<std::uintptr_t>(owner.get());
  return {owner, reinterpret_cast<void*>((address + kLine - 1) & ~(kLine - 1))};
}

}  // namespace se
