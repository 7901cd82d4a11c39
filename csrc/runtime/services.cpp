#include "runtime/services.h"

#include <new>
#include <thread>

#ifndef __CUDACC__
#include "runtime/cpu/memory.h"
#endif

namespace se {
namespace {

#ifdef __CUDACC__
Buffer<uint8_t> allocate_by_default(int64_t, DType, int) {
  throw std::runtime_error("device memory must come from the front end; set Services::allocate");
}
#else
Buffer<uint8_t> allocate_by_default(int64_t count, DType dtype, int) {
  const int64_t element = kDTypeBytes[int(dtype)];
  if (count > INT64_MAX / element) throw std::bad_alloc();
  const std::shared_ptr<void> owner = allocate_host(count * element);
  return {owner, static_cast<uint8_t*>(owner.get()), count};
}
#endif

int count_processors() {
  static const int count = greater(int(std::thread::hardware_concurrency()), 1);
  return count;
}

void* null_stream(int) { return nullptr; }
void ignore_sharing(const std::shared_ptr<void>&) {}
void never_interrupt() {}

}  // namespace

Services services{allocate_by_default, count_processors, null_stream, ignore_sharing,
                  never_interrupt};

}  // namespace se
