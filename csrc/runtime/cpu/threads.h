// Parallel loops on the host.
#pragma once

#include <cstdint>

#include "runtime/cpu/pools.h"

namespace se {

// A borrowed callable, so that the threading code is compiled once.
template <class... Args>
class Callback {
 public:
  template <class F>
  Callback(const F& f)
      : target_(&f),
        call_([](const void* target, Args... args) { (*static_cast<const F*>(target))(args...); }) {
  }

  void operator()(Args... args) const { call_(target_, args...); }

 private:
  const void* target_;
  void (*call_)(const void*, Args...);
};

// Runs task(index, worker) for each index < count, with worker < threads. Tasks are handed out in
// rising order. An exception, a task's or an interrupt, is rethrown once all workers have stopped.
// It polls between tasks; a task that can take long calls poll_interrupt itself.
void parallel_for(int threads, int64_t count, Callback<int64_t, int> task);

// Borrows the program's threads; a second pool would spin against the first. Null stands for
// own_pool, the default.
void borrow_pool(ThreadPool pool);

// A pool's threads do not survive a fork, and a child that waits for them hangs.
bool is_forked_child();

}  // namespace se
