#include "runtime/cpu/threads.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "runtime/cpu/polling.h"
#include "runtime/interrupts.h"
#include "runtime/system.h"

namespace se {
namespace {

constexpr auto kSpinTime = std::chrono::milliseconds(1);
constexpr auto kNapTime = std::chrono::milliseconds(50);

ThreadPool pool = own_pool;

bool forked = false;
[[maybe_unused]] const bool watches_forks = on_fork(nullptr, nullptr, [] { forked = true; });

struct Job {
  int64_t count;
  Callback<int64_t, int> task;
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<int64_t> next{0};
  std::atomic<int> workers{0}, busy_helpers{0};
  std::atomic<bool> failed{false};
  std::mutex mutex{};
  std::condition_variable helpers_done{};
  std::exception_ptr error = nullptr;
};

// OpenMP's barrier cannot poll, so the caller waits here while helpers are still in their tasks.
// It spins at first, as that barrier would, because most such waits are shorter than a wake-up.
void await_helpers(Job& job) {
  const auto done = [&] { return job.busy_helpers == 0; };
  if (done()) return;
  const auto spin_until = std::chrono::steady_clock::now() + kSpinTime;
  while (!done() && std::chrono::steady_clock::now() < spin_until) {
  }
  while (!done()) {
    poll_interrupt();
    std::unique_lock lock(job.mutex);
    job.helpers_done.wait_for(lock, kNapTime, done);
  }
}

void work(void* address) {
  Job& job = *static_cast<Job*>(address);
  const int worker = job.workers++;
  const bool is_helper = std::this_thread::get_id() != job.caller;
  const PollScope scope(&job.failed, is_helper);
  if (is_helper) ++job.busy_helpers;
  try {
    for (int64_t index; (index = job.next++) < job.count;) {
      poll_interrupt();
      job.task(index, worker);
    }
    if (!is_helper) await_helpers(job);
  } catch (const Abandoned&) {
  } catch (...) {
    const std::lock_guard lock(job.mutex);
    // The caller's may be an interrupt, which must not be lost.
    if (!job.failed.exchange(true) || !is_helper) job.error = std::current_exception();
  }
  if (is_helper && --job.busy_helpers == 0) {
    const std::lock_guard lock(job.mutex);
    job.helpers_done.notify_one();
  }
}

}  // namespace

void parallel_for(int threads, int64_t count, Callback<int64_t, int> task) {
  if (threads <= 1 || count <= 1) {
    for (int64_t index = 0; index < count; ++index) {
      poll_interrupt();
      task(index, 0);
    }
    return;
  }
  Job job{count, task};
  // Always the whole team: libgomp ends and restarts threads when the team's size changes.
  pool(work, &job, threads, 0);
  if (job.error) std::rethrow_exception(job.error);
}

void borrow_pool(ThreadPool borrowed) { pool = borrowed ? borrowed : own_pool; }

bool is_forked_child() { return forked; }

}  // namespace se
