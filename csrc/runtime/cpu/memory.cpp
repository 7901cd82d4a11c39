#include "runtime/cpu/memory.h"

#include <cstdlib>
#include <new>

namespace se {

std::shared_ptr<void> allocate_host(int64_t bytes) {
#ifdef __SANITIZE_ADDRESS__
  constexpr std::uintptr_t kLine = 1;  // ASan guards only the exact ends of what malloc gives.
#else
  constexpr std::uintptr_t kLine = 64;
#endif
  // Aligned by hand: glibc's posix_memalign leaves holes that it cannot use again.
  const std::shared_ptr<void> owner(bytes < 0 ? nullptr : std::malloc(bytes + kLine - 1),
                                    std::free);
  if (!owner) throw std::bad_alloc();
  advise_huge_pages(owner.get(), bytes);
  const auto address = reinterpret_cast<std::uintptr_t>(owner.get());
  return {owner, reinterpret_cast<void*>((address + kLine - 1) & ~(kLine - 1))};
}

}  // namespace se
