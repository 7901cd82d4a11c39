// Host memory. Faulting in fresh pages can cost as much as the arithmetic that fills them.
#pragma once

#include <cstdint>
#include <memory>

namespace se {

// Asks for huge pages under a fresh allocation, where the system offers them.
void advise_huge_pages(void* address, int64_t bytes);

// Hands back the free pages of malloc's heap, if an allocation of this size is too large to use
// them. They would otherwise add to the process's peak.
void release_heap_beside(int64_t bytes);

// Hands the pages of an allocation back to the system before it is freed; malloc might keep them.
void discard_pages(void* address, int64_t bytes);

// Uninitialised and aligned to a cache line. Throws std::bad_alloc.
std::shared_ptr<void> allocate_host(int64_t bytes);

}  // namespace se
