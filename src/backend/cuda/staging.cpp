// Implements transport::DeviceMemory with a pinned staging buffer.
#include "backend/cuda/staging.hpp"

#include <algorithm>
#include <vector>

#include "backend/cuda/kernels/heap_kernel.hpp"
#include "backend/cuda/runtime.hpp"

namespace tokenferry::cuda {
namespace {

constexpr int64_t kStagingBytes = 2 << 20;

bool succeeded(cudaError_t error) {
  if (error != cudaSuccess) cudaGetLastError();  // so that the thread's next call does not report it again
  return error == cudaSuccess;
}

class Staging final : public transport::DeviceMemory {
 public:
  explicit Staging(int gpu) : gpu_(gpu) {}

  bool read(std::byte* to, const std::byte* from, int64_t bytes) override {
    std::byte* staged = allocate_staging(bytes);
    if (!copy(staged, from, bytes)) return false;
    reads_.push_back({to, {staged, static_cast<size_t>(bytes)}});
    return true;
  }

  bool write(std::byte* to, transport::Bytes from) override {
    for (int64_t done = 0; done < std::ssize(from); done += kStagingBytes) {
      const int64_t bytes = std::min(std::ssize(from) - done, kStagingBytes);
      std::byte* staged = allocate_staging(bytes);
      std::memcpy(staged, from.data() + done, bytes);
      if (!copy(to + done, staged, bytes)) return false;
    }
    return true;
  }

  bool execute_atomic(const Atomic& atomic, std::byte* word, uint64_t& old) override {
    const DeviceGuard device_guard(gpu_);
    auto* result = reinterpret_cast<uint64_t*>(allocate_staging(sizeof(old)));
    const HeapCommand command{
        .kind = HeapCommand::Kind::atomic, .atomic = atomic, .target = word, .old = result};
    if (!succeeded(launch_heap_command({}, command, stream_.get())) || !synchronize()) return false;
    old = *result;
    return true;
  }

  bool synchronize() override {
    if (std::exchange(used_bytes_, 0) == 0) return is_ok_;
    const DeviceGuard device_guard(gpu_);
    is_ok_ &= succeeded(cudaStreamSynchronize(stream_.get()));
    for (const auto& [to, staged] : reads_) std::memcpy(to, staged.data(), staged.size());
    reads_.clear();
    return is_ok_;
  }

 private:
  std::byte* allocate_staging(int64_t bytes) {
    if (used_bytes_ + bytes > kStagingBytes) synchronize();
    return pinned_.get() + std::exchange(used_bytes_, round_up(used_bytes_ + bytes, 16));
  }
  bool copy(void* to, const void* from, int64_t bytes) const {
    const DeviceGuard device_guard(gpu_);
    return succeeded(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()));
  }

  int gpu_;
  OwnedStream stream_ = make_stream();
  Memory pinned_ = allocate_pinned(kStagingBytes);
  int64_t used_bytes_ = 0;
  std::vector<std::pair<std::byte*, transport::Bytes>> reads_;
  bool is_ok_ = true;
};

}  // namespace

std::shared_ptr<transport::DeviceMemory> make_staging(int gpu) { return std::make_shared<Staging>(gpu); }

}  // namespace tokenferry::cuda
