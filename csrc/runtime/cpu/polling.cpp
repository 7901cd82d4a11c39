#include "runtime/cpu/polling.h"

#include <utility>

#include "runtime/interrupts.h"
#include "runtime/services.h"
#include "runtime/system.h"

namespace se {
namespace {

// Asking may mean waiting for a lock that other threads hold.
constexpr int64_t kMillisecondsBetweenAsks = 200;

struct Poller {
  const std::atomic<bool>* failed = nullptr;
  bool is_helper = false;
  int64_t next_ask = 0;
};

thread_local Poller poller;

}  // namespace

PollScope::PollScope(const std::atomic<bool>* failed, bool is_helper)
    : outer_failed_(std::exchange(poller.failed, failed)),
      outer_is_helper_(std::exchange(poller.is_helper, is_helper)) {}

PollScope::~PollScope() {
  poller.failed = outer_failed_;
  poller.is_helper = outer_is_helper_;
}

void poll_interrupt() {
  Poller& self = poller;
  if (self.failed && self.failed->load(std::memory_order_relaxed)) throw Abandoned{};
  if (self.is_helper) return;
  const int64_t now = coarse_milliseconds();
  if (now < self.next_ask) return;
  self.next_ask = now + kMillisecondsBetweenAsks;
  const PollScope apart(nullptr, false);  // The front end may run kernels of its own in there.
  services.throw_if_interrupted();
}

}  // namespace se
