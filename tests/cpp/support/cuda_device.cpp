// Implements device.hpp for the real or the simulated GPU, depending on which cuda_runtime.h is included.
#include "cuda_check.hpp"
#include "device.hpp"

namespace tokenferry::test {

Device get_test_device() { return Device::cuda(0); }

std::string_view get_slow_test_filter() {
#ifdef TOKENFERRY_SIMULATED_GPU
  // Simulated threads are slow, and the largest shapes differ from the others only in their row loops.
  return ":Shapes.LargeEnough*:Shapes.Unusual*";
#else
  return "";
#endif
}

bool is_device_present() {
  int device_count = 0;
  return cudaGetDeviceCount(&device_count) == cudaSuccess;
}

std::shared_ptr<void> allocate_device_memory(size_t bytes) {
  void* memory = nullptr;
  check_cuda(cudaMalloc(&memory, bytes));
  return {memory, cudaFree};
}

void copy_memory(void* destination, const void* source, int64_t bytes, Stream stream) {
  if (bytes == 0) return;
  check_cuda(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream));
  check_cuda(cudaStreamSynchronize(stream));
}

}  // namespace tokenferry::test
