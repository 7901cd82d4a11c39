// Where the threads of a parallel loop come from.
#pragma once

#include <cstdint>

namespace se {

// Calls work(job) up to `threads` times, at once if it can, and waits. `work` never throws, and any
// one call of it finishes the job. GOMP_parallel, of GCC's and LLVM's OpenMP, is such a function.
using ThreadPool = void (*)(void (*work)(void*), void* job, unsigned threads, unsigned flags);

// Threads of the library's own, which are started when first needed and then kept.
void own_pool(void (*work)(void*), void* job, unsigned threads, unsigned flags);

// The pool of Intel's OpenMP, which on Windows has no GOMP_parallel. It takes the addresses of
// __kmpc_global_thread_num, __kmpc_push_num_threads and __kmpc_fork_call.
ThreadPool intel_pool(std::uintptr_t thread_number, std::uintptr_t push, std::uintptr_t fork);

}  // namespace se
