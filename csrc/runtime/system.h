// All that differs between Linux, macOS and Windows.
#pragma once

#include <cstdint>

namespace se {

// Handlers for a fork, any of which may be null: before it, then in the parent and in the child.
// Windows has no fork. Returns true, so that a static initializer can call it.
bool on_fork(void (*before)(), void (*in_parent)(), void (*in_child)());

// Monotonic, good to about ten milliseconds, and cheap enough for every piece of a loop.
int64_t coarse_milliseconds();

// Whether this is an Arm processor with the int8 dot product of Armv8.2.
bool has_arm_dot_product();

// Faulting in fresh pages can cost as much as the arithmetic that fills them. These three are
// advice, and do nothing on a system that takes none.

// Asks for huge pages under a fresh allocation.
void advise_huge_pages(void* address, int64_t bytes);

// Hands back the free pages of malloc's heap, if an allocation of this size is too large to use
// them. They would otherwise add to the process's peak.
void release_heap_beside(int64_t bytes);

// Hands the pages of an allocation back to the system before it is freed; malloc might keep them.
void discard_pages(void* address, int64_t bytes);

}  // namespace se
