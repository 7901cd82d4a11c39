#include "runtime/cpu/threads.h"

#include <pthread.h>

#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

namespace se {
namespace {

using GompParallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
GompParallel gomp_parallel = nullptr;

bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

struct Job {
  int64_t count;
  Callback<int64_t, int> task;
  std::atomic<int64_t> next{0};
  std::atomic<int> workers{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error = nullptr;
};

void work(void* address) {
  Job& job = *static_cast<Job*>(address);
  const int worker = job.workers++;
  try {
    for (int64_t index; !job.failed && (index = job.next++) < job.count;) job.task(index, worker);
  } catch (...) {
    if (!job.failed.exchange(true)) job.error = std::current_exception();
  }
}

void work_on_new_threads(int threads, Job& job) {
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    for (int i = 1; i < threads && i < job.count; ++i) helpers.emplace_back(work, &job);
  } catch (const std::system_error&) {
    // The threads that did start share the work.
  }
  work(&job);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace

void parallel_for(int threads, int64_t count, Callback<int64_t, int> task) {
  if (threads <= 1 || count <= 1) {
    for (int64_t index = 0; index < count; ++index) task(index, 0);
    return;
  }
  Job job{count, task};
  if (gomp_parallel) {
    // Always the whole team: libgomp ends and restarts threads when the team's size changes.
    gomp_parallel(work, &job, threads, 0);
  } else {
    work_on_new_threads(threads, job);
  }
  if (job.error) std::rethrow_exception(job.error);
}

void borrow_openmp(std::uintptr_t address) {
  gomp_parallel = reinterpret_cast<GompParallel>(address);
}

bool is_forked_child() { return forked; }

}  // namespace se
