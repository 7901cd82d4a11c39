// The seam between algorithms and devices. A source file outside a `cpu` folder is compiled twice,
// by the host compiler and by nvcc, and uses only these members of Executor:
//
//   for_each(n, body, cost)      body(i) for each i < n, in any order; `cost` is a rough count of
//                                the steps in one call
//   for_each_block(n, body)      body(i, block) for each i < n, by Block::kThreads threads at once
//   exclusive_scan(values, n)    in place over n counts; values[n] receives the total
//   sort_pairs(keys, values, n, bits)   stable and in place, by the low `bits` of the keys
//   argsort_windows(keys, order, n, bits)   the stable order of each kSortWindow keys in turn, by
//                                at most 32 bits. On a GPU it is one launch, and a sort a dozen
//   scratch<T>(n), allocate<T>(n)       uninitialised memory: for this call, or lasting
//   upload(vector)               a scratch copy on the device
//   read(pointer), read(pointer, n)     one value, or a vector, on the host; this waits for a GPU
//   bound(count, limit)          a number from *count to limit, found without waiting
//   wide()                       whether to prefer many tiny work items to tuned host loops
//
// All threads of a block run its body in step, with the same values. They differ only in:
//
//   block.reduce(produce, join)  joins produce(thread) over the threads, in a fixed tree. Each gets
//                                the result, and sees what the others wrote
//   block.leads()                true in one thread, which may write the body's results
//
// No two calls of a body may write the same address, except through atomic_min or
// detection/disjoint_sets.h. On the host any loop may be left by an exception; see interrupts.h.
#pragma once

#include "runtime/interrupts.h"
#include "runtime/work.h"

#ifdef __CUDACC__
#include "runtime/cuda/executor.cuh"
#else
#include "runtime/cpu/executor.h"
#endif

namespace se {

// How many consecutive channels one work item takes: a loop to vectorise on a CPU, and a single
// channel on a GPU, where neighbouring threads then read neighbouring addresses.
#ifdef __CUDACC__
constexpr int kLanes = 1;
#else
constexpr int kLanes = 128;
#endif

template <class T>
void fill(Executor& ex, T* values, int64_t count, T value) {
  ex.for_each(count, SE_LAMBDA(int64_t i) { values[i] = value; });
}

}  // namespace se
