// Heap: collective setup and allocation, and the operations that the header does not inline.
#include "tokenferry/heap.hpp"

#include <bit>
#include <format>

#include "backend/cuda/cuda_support.hpp"
#include "base/limits.hpp"
#include "group/group_impl.hpp"
#include "tokenferry/error.hpp"

namespace tokenferry {
namespace {

transport::RingConfig validate_queue_options(const QueueOptions& queues, int size) {
  // A GPU heap has one extra queue, for calls from the host.
  check_range("the number of queues", queues.count, 1,
              std::min(kMaxQueues, QueueFormat::kMaxQueueCount / size - 1));
  check_range("the queues' depth", queues.depth, 4, QueueFormat::kMaxDepth);
  if (!std::has_single_bit(static_cast<uint64_t>(queues.depth))) {
    throw std::invalid_argument(
        std::format("the queues' depth is {}, but must be a power of two", queues.depth));
  }
  return {static_cast<int32_t>(queues.count), static_cast<int32_t>(queues.depth)};
}

}  // namespace

Heap::Heap(const Group& group, int64_t bytes, Device device, const QueueOptions& queues)
    : group_(group), size_(group.size()) {
  constexpr std::string_view kCallName = "making a heap";
  struct HeapRequest {
    int64_t bytes;
    bool on_gpu;
  };
  internal::GroupImpl& group_impl = *group.group_impl();
  transport::RingConfig rings;
  const auto requests = group_impl.agree(kCallName, [&] {
    device_ = internal::resolve_device(device);
    rings = validate_queue_options(queues, size_);
    return HeapRequest{check_range("bytes", bytes, 0, kMaxHeapBytes), device.is_cuda()};
  });
  bootstrap::check_same(requests, "the heap's bytes", &HeapRequest::bytes);
  bootstrap::check_same(requests, "whether the heap is on a GPU", &HeapRequest::on_gpu);
  first_byte_ = next_byte_ = internal::make_offset_allocator(size_).bytes();
  end_byte_ = first_byte_ + round_up(bytes, kCacheLinePairBytes);
  heap_ = device.is_cuda() ? internal::make_cuda_heap(group_impl, kCallName, device_.index, end_byte_, rings)
                           : group_impl.make_heap(kCallName, end_byte_, rings);
  bases_ = heap_->bases();
}

int64_t Heap::reserve_elements(int64_t count, int64_t element_bytes) {
  const auto sizes = group_.group_impl()->agree("allocate", [&] {
    check_range("count", count, 0, INT64_MAX);
    if (count > (end_byte_ - next_byte_) / element_bytes) {
      throw OutOfMemory(
          std::format("{} elements of {} bytes do not fit into the {} bytes that the heap has left", count,
                      element_bytes, end_byte_ - next_byte_));
    }
    return count * element_bytes;
  });
  bootstrap::check_same(sizes, "the bytes to allocate", std::identity());
  return std::exchange(next_byte_, next_byte_ + round_up(sizes[0], kCacheLinePairBytes));
}

const HostPeers& Heap::peers() const {
  if (device_.is_cuda()) throw std::invalid_argument("the heap is on a GPU");
  return heap_->peers();
}

const DevicePeers& Heap::device_peers() const {
  if (!device_.is_cuda()) throw std::invalid_argument("the heap is not on a GPU");
  return *heap_->device_peers();
}

void Heap::check() const { heap_->check_open(); }

void Heap::close() const { heap_->close(); }

void Heap::copy_large(void* to, const void* from, int64_t bytes) const {
  if (bytes > 0) heap_->copy(to, from, bytes);
}

[[gnu::flatten]] bool Heap::enqueue_transfer(WorkRequest::Verb verb, Symmetric<std::byte> remote,
                                             const void* local, int peer) const {
  check();
  if (!queued::transfer<HostWaitPolicy>(heap_->peers(), peer, verb, remote,
                                        queued::make_pointer_address(local))) {
    heap_->throw_failure(verb == WorkRequest::Verb::write ? "put" : "get", 0);
  }
  return remote.count == 0;
}

void Heap::send_signal(Symmetric<Signal> word, uint64_t epoch, int peer, bool requests_completion) const {
  const bool mapped = get_word_address(word, peer) != nullptr;
  check();
  if (mapped) return heap_->store_signal(word, epoch, peer);
  if (!queued::signal<HostWaitPolicy>(heap_->peers(), word, epoch, peer, requests_completion))
    heap_->throw_failure("signal", epoch);
}

uint64_t Heap::execute_checked_atomic(const Atomic& operation, int64_t offset_bytes, int peer,
                                      bool fetching) const {
  check();
  if (bases_[peer] != nullptr) return heap_->execute_atomic(operation, bases_[peer] + offset_bytes);
  uint64_t old_value = 0;
  if (!queued::atomic<HostWaitPolicy>(heap_->peers(), offset_bytes, operation, peer,
                                      fetching ? &old_value : nullptr)) {
    heap_->throw_failure("an atomic", 0);
  }
  return old_value;
}

void Heap::wait(Symmetric<Signal> word, uint64_t epoch, int writer) const {
  get_word_address(word, writer);
  heap_->wait(word, epoch, writer);
}

void Heap::quiet() const {
  check();
  if (!heap_->peers().quiet()) heap_->throw_failure("quiet", 0);
}

void Heap::quiet(int peer) const {
  if (!heap_->peers().quiet(peer)) heap_->throw_failure("a transfer", 0);
}

void Heap::barrier() const { heap_->barrier("barrier"); }

std::chrono::nanoseconds Heap::waited_for(int peer) const {
  check_range("peer", peer, 0, size_ - 1);
  return std::chrono::nanoseconds(heap_->read(heap_->peers().wait_counters[peer]).front().waited_ns);
}

void Heap::throw_out_of_range(int64_t offset_bytes, int64_t count, int64_t element_bytes, int peer) const {
  check_range("peer", peer, 0, size_ - 1);
  throw std::invalid_argument(std::format(
      "{} elements of {} bytes at offset {} are misaligned or outside the allocated bytes {} to {}", count,
      element_bytes, offset_bytes, first_byte_, next_byte_));
}

void Heap::throw_length_mismatch(int64_t destination_count, int64_t source_count) {
  throw std::invalid_argument(
      std::format("cannot copy {} elements into {}", source_count, destination_count));
}

void Heap::throw_not_single_element(int64_t count) {
  throw std::invalid_argument(
      std::format("a signal or an atomic is on one element, but {} were given", count));
}

}  // namespace tokenferry
