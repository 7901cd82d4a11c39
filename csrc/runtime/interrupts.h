// Lets a long call on the host be stopped. for_each and parallel_for poll between their items, so
// only an item or a serial loop that can itself take long has to.
#pragma once

#include "runtime/common.h"

namespace se {

// Throws if the call should end. Costs a few nanoseconds, on any thread.
#ifdef __CUDACC__
SE_HD void poll_interrupt() {}
#else
void poll_interrupt();
#endif

// Polls at every kPeriod-th value of a rising `step`.
template <uint64_t kPeriod>
SE_HD void poll_interrupt_every([[maybe_unused]] int64_t step) {
#ifndef __CUDACC__
  if (__builtin_expect(uint64_t(step) % kPeriod == kPeriod - 1, 0)) poll_interrupt();
#endif
}

// body(i) in order on this thread, for a body so cheap that the polls must stay outside its loop.
template <class Body>
void interruptible_for(int64_t begin, int64_t end, const Body& body) {
  constexpr int64_t kRun = 1 << 16;
  for (; begin < end; begin += kRun) {
    for (int64_t i = begin, stop = lesser(end, begin + kRun); i < stop; ++i) body(i);
    poll_interrupt();
  }
}

}  // namespace se
