#include "runtime/system.h"

#include <atomic>
#include <chrono>
#include <cstdlib>

#ifndef _WIN32
#include <pthread.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#endif
#ifdef __GLIBC__
#include <malloc.h>
#endif
#if defined(__linux__) && defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace se {
namespace {

#ifndef _WIN32
// Advises on the whole pages within a range, since its neighbours share the others.
void advise(void* address, int64_t bytes, std::uintptr_t page, int advice) {
  const auto start = reinterpret_cast<std::uintptr_t>(address);
  const std::uintptr_t first = (start + page - 1) & ~(page - 1);
  const std::uintptr_t last = (start + bytes) & ~(page - 1);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, advice);
}
#endif

}  // namespace

bool on_fork([[maybe_unused]] void (*before)(), [[maybe_unused]] void (*in_parent)(),
             [[maybe_unused]] void (*in_child)()) {
#ifndef _WIN32
  pthread_atfork(before, in_parent, in_child);
#endif
  return true;
}

int64_t coarse_milliseconds() {
#ifdef __linux__
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return int64_t{now.tv_sec} * 1000 + now.tv_nsec / 1000000;
#else
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::milliseconds(1);
#endif
}

bool has_arm_dot_product() {
#if defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  return true;  // Since the M1.
#else
  return false;
#endif
}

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

void discard_pages([[maybe_unused]] void* address, [[maybe_unused]] int64_t bytes) {
#ifndef _WIN32
  advise(address, bytes, sysconf(_SC_PAGESIZE), MADV_DONTNEED);
#endif
}

}  // namespace se
