// Implements device.hpp for the CPU.
#include <cstring>

#include "device.hpp"

namespace tokenferry::test {

Device get_test_device() { return Device::cpu(); }

// Only a GPU has bulk copies. Shapes.LargeEnoughForSeveralWorkers sends large batches over each path.
std::string_view get_slow_test_filter() { return ":Shapes.LargeEnoughForBulkCopies"; }

bool is_device_present() { return true; }

std::shared_ptr<void> allocate_device_memory(size_t bytes) {
  return {new std::byte[bytes], std::default_delete<std::byte[]>()};
}

void copy_memory(void* destination, const void* source, int64_t bytes, Stream) {
  if (bytes > 0) std::memcpy(destination, source, bytes);
}

}  // namespace tokenferry::test
