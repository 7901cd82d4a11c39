#include "runtime/cpu/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <new>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace se {
namespace {

// Advises on the whole pages within a range, since its neighbours share the others.
void advise(void* address, int64_t bytes, std::uintptr_t page, int advice) {
  const auto start = reinterpret_cast<std::uintptr_t>(address);
  const std::uintptr_t first = (start + page - 1) & ~(page - 1);
  const std::uintptr_t last = (start + bytes) & ~(page - 1);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, advice);
}

}  // namespace

void advise_huge_pages([[maybe_unused]] void* address, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  advise(address, bytes, 2 << 20, MADV_HUGEPAGE);
#endif
}

void release_heap_beside([[maybe_unused]] int64_t bytes) {
#ifdef __GLIBC__
  using Clock = std::chrono::steady_clock;
  constexpr int64_t kAlwaysMapped = 32 << 20;
  static std::atomic<Clock::time_point> next_turn{Clock::time_point()};
  const Clock::time_point start = Clock::now();
  if (bytes < kAlwaysMapped || start < next_turn.load()) return;
  malloc_trim(0);
  next_turn = start + 30 * (Clock::now() - start);  // A heap in many pieces takes long.
#endif
}

void discard_pages(void* address, int64_t bytes) {
  advise(address, bytes, sysconf(_SC_PAGESIZE), MADV_DONTNEED);
}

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
