// The library's own threads, which serve where no pool can be borrowed.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <thread>
#include <vector>

#include "runtime/cpu/threads.h"

#define CHECK(condition) \
  ((condition) ? void() : (std::printf("line %d: %s\n", __LINE__, #condition), std::exit(1)))

namespace {

void threads_work_at_once_and_are_kept() {
  std::atomic<int> new_threads{0};
  for (int round = 0; round < 50; ++round) {
    std::atomic<int> arrived{0};
    se::parallel_for(3, 3, [&](int64_t, int) {
      thread_local bool is_known = false;
      new_threads += !is_known;
      is_known = true;
      for (++arrived; arrived < 3;) std::this_thread::yield();
    });
  }
  CHECK(new_threads == 3);
}

void callers_share_the_pool_and_each_task_runs_once() {
  std::vector<std::thread> callers;
  for (int threads = 2; threads < 7; ++threads) {
    callers.emplace_back([=] {
      for (int round = 0; round < 500; ++round) {
        std::vector<int> runs(round % 40);
        se::parallel_for(threads, runs.size(), [&](int64_t task, int worker) {
          CHECK(worker < threads);
          ++runs[task];
        });
        for (const int count : runs) CHECK(count == 1);
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
}

void an_exception_reaches_the_caller() {
  try {
    se::parallel_for(4, 100, [](int64_t task, int) {
      if (task == 57) throw std::range_error("57");
    });
  } catch (const std::range_error&) {
    return;
  }
  CHECK(!"no exception");
}

}  // namespace

int main() {
  threads_work_at_once_and_are_kept();
  callers_share_the_pool_and_each_task_runs_once();
  an_exception_reaches_the_caller();
}
