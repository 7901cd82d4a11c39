// The host's side of runtime/interrupts.h. The thread that entered the library asks the front end
// a few times a second; its helpers only watch a flag.
#pragma once

#include <atomic>
#include <cstdint>

namespace se {

// Thrown by a poll in a parallel loop that has already failed on another thread.
struct Abandoned {};

// Ties this thread's polls to a parallel loop for as long as it lives.
class PollScope {
 public:
  PollScope(const std::atomic<bool>* failed, bool is_helper);
  ~PollScope();
  PollScope(const PollScope&) = delete;

 private:
  const std::atomic<bool>* outer_failed_;
  bool outer_is_helper_;
};

}  // namespace se
