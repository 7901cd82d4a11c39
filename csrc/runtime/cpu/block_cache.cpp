#include "runtime/cpu/block_cache.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <list>
#include <mutex>
#include <thread>
#include <utility>

#include "runtime/cpu/memory.h"

namespace se {
namespace {

constexpr auto kIdleTime = std::chrono::seconds(2);
constexpr int64_t kHugePage = 2 << 20;

struct Block {
  void* mapping;
  int64_t mapped;
  char* start;       // On a huge-page boundary.
  int64_t capacity;  // A little more than first asked for, since the next scan may be larger.
  int64_t touched;   // The most that any user asked for; the rest costs only address space.
};

// Lists, because splicing never allocates: giving a block back cannot fail.
using Blocks = std::list<Block>;

struct Cache {
  std::mutex mutex;
  Blocks kept;  // Oldest first.
  int64_t used_bytes = 0, kept_bytes = 0, most_used = 0, calls = 0;
  bool watched = false;
};

// Never freed: tensors and the watcher may outlive static destructors.
Cache& cache = *new Cache;

void unmap(const Blocks& blocks) {
  for (const Block& block : blocks) {
    if (block.mapped) munmap(block.mapping, block.mapped);
  }
}

// Call with the lock held, and unmap the result without it.
Blocks evict_down_to(int64_t bytes) {
  Blocks evicted;
  while (!cache.kept.empty() && cache.kept_bytes > bytes) {
    cache.kept_bytes -= cache.kept.front().touched;
    evicted.splice(evicted.end(), cache.kept, cache.kept.begin());
  }
  return evicted;
}

void restart_in_child() {
  unmap(evict_down_to(0));  // Writing to these pages would copy them first.
  cache.watched = false;
  cache.most_used = cache.used_bytes;
  cache.mutex.unlock();
}

[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { cache.mutex.lock(); }, [] { cache.mutex.unlock(); }, restart_in_child);

void return_all_when_idle() {
  for (int64_t seen = -1;; std::this_thread::sleep_for(kIdleTime)) {
    std::unique_lock lock(cache.mutex);
    if (std::exchange(seen, cache.calls) != cache.calls) continue;
    const Blocks evicted = evict_down_to(0);
    cache.most_used = cache.used_bytes;
    cache.watched = false;
    lock.unlock();
    return unmap(evicted);
  }
}

bool start_watcher() noexcept {
  try {
    std::thread(return_all_when_idle).detach();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

void give_back(Blocks& one) noexcept {
  const int64_t touched = one.front().touched;
#ifdef MADV_FREE
  // Whole huge pages only: a partial one would be split.
  madvise(one.front().start, touched / kHugePage * kHugePage, MADV_FREE);
#endif
  std::unique_lock lock(cache.mutex);
  ++cache.calls;
  cache.used_bytes -= touched;
  cache.watched = cache.watched || start_watcher();
  if (cache.watched) {
    cache.kept_bytes += touched;
    cache.kept.splice(cache.kept.end(), one);
  }
  lock.unlock();
  unmap(one);
}

// Splits the oldest block if evicting all of it would free much more than is asked for.
Blocks make_room(Blocks& spare) {
  const int64_t excess = cache.used_bytes + cache.kept_bytes - cache.most_used;
  if (excess > 0 && !cache.kept.empty()) {
    Block& head = cache.kept.front();
    if (const int64_t rest = (head.touched - excess) / kHugePage * kHugePage; rest > 0) {
      char* cut = head.start + rest;
      const int64_t before = cut - static_cast<char*>(head.mapping);
      spare.front() = {cut, head.mapped - before, cut, head.capacity - rest, head.touched - rest};
      head = {head.mapping, before, head.start, rest, rest};
      cache.kept.splice(cache.kept.begin(), spare);
    }
  }
  return evict_down_to(cache.most_used - cache.used_bytes);
}

// The kept block nearest in size, the most recent among equals; or none. `evicted` receives what
// must go to make room for either.
Blocks reuse(int64_t bytes, Blocks& evicted) {
  Blocks one, spare(1);
  const std::lock_guard lock(cache.mutex);
  ++cache.calls;
  auto best = cache.kept.end();
  for (auto block = cache.kept.begin(); block != cache.kept.end(); ++block) {
    if (block->capacity < bytes || block->touched > bytes + bytes / 8) continue;
    if (best == cache.kept.end() ||
        std::abs(block->touched - bytes) <= std::abs(best->touched - bytes)) {
      best = block;
    }
  }
  if (best != cache.kept.end()) {
    cache.kept_bytes -= best->touched;
    bytes = best->touched = std::max(best->touched, bytes);
    one.splice(one.end(), cache.kept, best);
  }
  cache.used_bytes += bytes;
  evicted = make_room(spare);
  return one;
}

// Moves the evicted blocks' huge pages under a fresh one, which costs far less than faulting.
// False if a failed move has left a hole in the fresh block.
bool move_pages([[maybe_unused]] Blocks& evicted, [[maybe_unused]] const Block& fresh) {
#ifdef MREMAP_FIXED
  int64_t filled = 0;
  for (Block& donor : evicted) {
    char* base = static_cast<char*>(donor.mapping);
    // From the end, so that what remains to be unmapped is always one range.
    for (int64_t end = donor.touched / kHugePage * kHugePage;
         end > 0 && filled + kHugePage <= fresh.touched; end -= kHugePage) {
      char *page = donor.start + end - kHugePage, *place = fresh.start + filled;
      const int64_t through = page + kHugePage - base;
      if (donor.mapped > through && munmap(base + through, donor.mapped - through)) return true;
      donor.mapped = through;
      if (mremap(page, kHugePage, kHugePage, MREMAP_MAYMOVE | MREMAP_FIXED, place) == MAP_FAILED) {
        return msync(place, kHugePage, MS_ASYNC) == 0;
      }
      donor.mapped -= kHugePage;
      filled += kHugePage;
    }
  }
#endif
  return true;
}

bool map_fresh(Block& block, int64_t bytes) {
  block.touched = bytes;
  block.capacity = bytes + std::min(bytes / 8, int64_t{64} << 20);
  block.mapped = block.capacity + kHugePage;
  block.mapping =
      mmap(nullptr, block.mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const auto address = reinterpret_cast<std::uintptr_t>(block.mapping);
  block.start = reinterpret_cast<char*>((address + kHugePage - 1) & ~std::uintptr_t(kHugePage - 1));
  if (block.mapping == MAP_FAILED) return false;
  advise_huge_pages(block.start, bytes);
  return true;
}

}  // namespace

std::shared_ptr<void> take_block(int64_t bytes) {
  if (bytes > INT64_MAX / 4) throw std::bad_alloc();
  const auto release = [](Blocks* one) {
    if (!one->empty()) give_back(*one);
    delete one;
  };
  const std::shared_ptr<Blocks> owner(new Blocks, release);
  Blocks fresh(1), evicted;
  *owner = reuse(bytes, evicted);
  const bool served =
      !owner->empty() || (map_fresh(fresh.front(), bytes) && move_pages(evicted, fresh.front()));
  unmap(evicted);
  std::unique_lock lock(cache.mutex);
  if (!served) {
    cache.used_bytes -= bytes;
    const Blocks rest = evict_down_to(0);
    lock.unlock();
    unmap(rest);
    if (evicted.empty() && rest.empty()) throw std::bad_alloc();
    return take_block(bytes);
  }
  cache.most_used = std::max(cache.most_used, cache.used_bytes);
  lock.unlock();
  if (owner->empty()) *owner = std::move(fresh);
  return {owner, owner->front().start};
}

BlockUsage block_usage() {
  const std::lock_guard lock(cache.mutex);
  return {cache.used_bytes, cache.kept_bytes};
}

}  // namespace se
