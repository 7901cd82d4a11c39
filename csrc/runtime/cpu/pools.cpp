#include "runtime/cpu/pools.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace se {
namespace {

// The loops of a network follow each other more closely than a sleeping thread wakes.
constexpr auto kSpinTime = std::chrono::microseconds(200);

// Any number of callers may share it. Each works on its own job, and idle helpers join in.
class Helpers {
 public:
  void run(void (*work)(void*), void* job, unsigned wanted) {
    Offer offer{work, job, wanted};
    std::unique_lock lock(mutex_);
    grow_to(wanted);
    offers_.push_back(&offer);
    has_offers_ = true;
    lock.unlock();
    for (unsigned i = 0; i < wanted; ++i) offered_.notify_one();
    work(job);
    lock.lock();
    withdraw(&offer);
    finished_.wait(lock, [&] { return offer.busy == 0; });
  }

 private:
  struct Offer {
    void (*work)(void*);
    void* job;
    unsigned wanted, busy = 0;
  };

  void grow_to(unsigned count) {
    try {
      for (; started_ < count; ++started_) std::thread([this] { help(); }).detach();
    } catch (const std::system_error&) {
      // The threads that did start share the work.
    }
  }

  void withdraw(Offer* offer) {
    offers_.erase(std::remove(offers_.begin(), offers_.end(), offer), offers_.end());
    has_offers_ = !offers_.empty();
  }

  [[noreturn]] void help() {
    for (;;) {
      const auto spin_until = std::chrono::steady_clock::now() + kSpinTime;
      while (!has_offers_ && std::chrono::steady_clock::now() < spin_until) {
      }
      std::unique_lock lock(mutex_);
      offered_.wait(lock, [&] { return !offers_.empty(); });
      Offer& offer = *offers_.front();
      ++offer.busy;
      if (--offer.wanted == 0) withdraw(&offer);
      lock.unlock();
      offer.work(offer.job);
      lock.lock();
      withdraw(&offer);  // No task is left to take.
      if (--offer.busy == 0) finished_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable offered_, finished_;
  std::vector<Offer*> offers_;
  std::atomic<bool> has_offers_{false};
  unsigned started_ = 0;
};

// The source location that a compiler hands to each call of Intel's runtime.
struct Location {
  int32_t reserved, flags, more_reserved[2];
  const char* source;
};

using Microtask = void (*)(int32_t*, int32_t*, void (*)(void*), void*);

struct {
  int32_t (*thread_number)(const Location*);
  void (*push)(const Location*, int32_t thread, int32_t threads);
  void (*fork)(const Location*, int32_t arguments, Microtask, ...);
} intel;

void run_on_intel_pool(void (*work)(void*), void* job, unsigned threads, unsigned) {
  static const Location here{0, 2, {}, ";unknown;unknown;0;0;;"};
  const Microtask task = [](int32_t*, int32_t*, void (*work)(void*), void* job) { work(job); };
  intel.push(&here, intel.thread_number(&here), threads);
  intel.fork(&here, 2, task, work, job);
}

}  // namespace

void own_pool(void (*work)(void*), void* job, unsigned threads, unsigned) {
  static Helpers& helpers = *new Helpers;  // Never freed: its threads outlive the program's end.
  helpers.run(work, job, threads - 1);
}

ThreadPool intel_pool(std::uintptr_t thread_number, std::uintptr_t push, std::uintptr_t fork) {
  intel = {reinterpret_cast<decltype(intel.thread_number)>(thread_number),
           reinterpret_cast<decltype(intel.push)>(push),
           reinterpret_cast<decltype(intel.fork)>(fork)};
  return run_on_intel_pool;
}

}  // namespace se
