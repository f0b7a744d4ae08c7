// A symmetric heap for one-sided communication: put, get, signals and atomics.
#pragma once

#include <chrono>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <type_traits>

#include "tokenferry/device.hpp"
#include "tokenferry/group.hpp"
#include "tokenferry/kernel/host.hpp"

namespace tokenferry {

namespace internal {
class HeapInterface;
}

// The work request rings for each queued peer, which is a peer whose heap is not mapped into this process.
struct QueueOptions {
  int64_t count = 1;     // rings per peer; Heap methods use the first, see Calls::on_queue
  int64_t depth = 1024;  // entries per ring; a power of two
};

// The operations of kernel/calls.hpp and kernel/detail/atomics.hpp, which document them, with argument
// validation. An invalid argument throws std::invalid_argument, and a failed peer throws PeerError.
//
// Methods are thread-safe, except allocate() and barrier(). On a CPU, pages are committed on first access. On
// a GPU, the operations are not ordered with the caller's streams.
class Heap : public Atomics<Heap> {
  template <class T>
  using Source = std::span<const std::type_identity_t<T>>;
  template <class T>
  using Target = std::span<std::type_identity_t<T>>;

 public:
  // Collective. Reserves `bytes` on each rank.
  Heap(const Group& group, int64_t bytes, Device device = {}, const QueueOptions& queues = {});
  Heap(Heap&&) noexcept = default;
  Heap& operator=(Heap&&) noexcept = default;
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;
  ~Heap() = default;

  // Collective; throws unless all ranks request the same size. The memory is zeroed, and lives as long as the
  // heap.
  template <class T>
  Symmetric<T> allocate(int64_t count) {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) <= kCacheLinePairBytes);
    return {reserve_elements(count, sizeof(T)), count};
  }

  // Returns `peer`'s copy of `object`, in the memory of device(). For a queued peer, data() is null.
  template <class T>
  std::span<T> at(Symmetric<T> object, int peer) const {
    T* const first = get_address(object, peer);
    return {first, first != nullptr ? static_cast<size_t>(object.count) : 0};
  }

  template <class T>
  void put(Symmetric<T> to, Source<T> from, int peer) const {
    if (!start_put(to, from, peer)) quiet(peer);
  }
  template <class T>
  void get(Target<T> to, Symmetric<T> from, int peer) const {
    if (!start_get(to, from, peer)) quiet(peer);
  }
  template <class T>
  void put_nbi(Symmetric<T> to, Source<T> from, int peer) const {
    start_put(to, from, peer);
  }
  template <class T>
  void get_nbi(Target<T> to, Symmetric<T> from, int peer) const {
    start_get(to, from, peer);
  }
  template <class T>
  void put_signal(Symmetric<T> to, Source<T> from, Symmetric<Signal> word, uint64_t epoch, int peer) const {
    get_word_address(word, peer);
    const bool finished = start_put(to, from, peer);
    send_signal(word, epoch, peer, !finished);
    if (!finished) quiet(peer);
  }

  void signal(Symmetric<Signal> word, uint64_t epoch, int peer) const {
    send_signal(word, epoch, peer, false);
  }
  void wait(Symmetric<Signal> word, uint64_t epoch, int writer) const;
  static void fence() { HostPeers::fence(); }
  void quiet() const;
  void barrier() const;

  // The primitive behind the methods of Atomics.
  template <class T>
  uint64_t atomic(Symmetric<T> word, const Atomic& operation, int peer, bool fetching) const {
    T* const mapped = get_word_address(word, peer);
    return mapped != nullptr && !device_.is_cuda()
               ? operation.apply(mapped)
               : execute_checked_atomic(operation, word.offset_bytes, peer, fetching);
  }

  Device device() const { return device_; }
  // Returns this rank's total wait time for `peer`, excluding the first few microseconds of each wait.
  std::chrono::nanoseconds waited_for(int peer) const;

  // Views without argument validation, for CPU code and for CUDA kernels.
  const HostPeers& peers() const;
  const DevicePeers& device_peers() const;
  // Throws if an operation has failed, including one on a view.
  void check() const;
  // Local and thread-safe; never waits. Incomplete puts are still delivered, and incomplete gets are
  // cancelled. The memory stays mapped until the heap is destroyed.
  void close() const;

 private:
  // Up to this size, an inline memmove on the calling thread is the fastest copy.
  static constexpr int64_t kInlineBytes = 1 << 20;

  // Validates `object` and `peer`. Returns null for a queued peer.
  template <class T>
  T* get_address(Symmetric<T> object, int peer) const {
    const int64_t offset = object.offset_bytes;
    if (peer < 0 || peer >= size_ || offset < first_byte_ || offset > next_byte_ ||
        offset % alignof(T) != 0 || static_cast<uint64_t>(object.count) > (next_byte_ - offset) / sizeof(T))
        [[unlikely]] {
      throw_out_of_range(offset, object.count, sizeof(T), peer);
    }
    return bases_[peer] != nullptr ? object.in(bases_[peer]) : nullptr;
  }
  template <class T>
  T* get_word_address(Symmetric<T> word, int peer) const {
    if (word.count != 1) [[unlikely]]
      throw_not_single_element(word.count);
    return get_address(word, peer);
  }

  // start_put, start_get and enqueue_transfer return true if the transfer is already complete.
  template <class T>
  bool start_put(Symmetric<T> to, Source<T> from, int peer) const {
    T* const mapped = get_address(to, peer);
    if (to.count != std::ssize(from)) [[unlikely]]
      throw_length_mismatch(to.count, std::ssize(from));
    return mapped != nullptr ? copy_mapped(mapped, from.data(), from.size_bytes())
                             : enqueue_transfer(WorkRequest::Verb::write, to.as_bytes(), from.data(), peer);
  }
  template <class T>
  bool start_get(Target<T> to, Symmetric<T> from, int peer) const {
    const T* const mapped = get_address(from, peer);
    if (from.count != std::ssize(to)) [[unlikely]]
      throw_length_mismatch(std::ssize(to), from.count);
    return mapped != nullptr ? copy_mapped(to.data(), mapped, to.size_bytes())
                             : enqueue_transfer(WorkRequest::Verb::read, from.as_bytes(), to.data(), peer);
  }
  bool enqueue_transfer(WorkRequest::Verb verb, Symmetric<std::byte> remote, const void* local,
                        int peer) const;

  bool copy_mapped(void* to, const void* from, size_t bytes) const {
    if (device_.is_cuda() || bytes > kInlineBytes) {
      copy_large(to, from, static_cast<int64_t>(bytes));
    } else if (bytes > 0) {
      std::memmove(to, from, bytes);
    }
    return true;
  }
  void copy_large(void* to, const void* from, int64_t bytes) const;
  void send_signal(Symmetric<Signal> word, uint64_t epoch, int peer, bool requests_completion) const;
  void quiet(int peer) const;
  uint64_t execute_checked_atomic(const Atomic& operation, int64_t offset_bytes, int peer,
                                  bool fetching) const;
  int64_t reserve_elements(int64_t count, int64_t element_bytes);

  [[noreturn]] void throw_out_of_range(int64_t offset_bytes, int64_t count, int64_t element_bytes,
                                       int peer) const;
  [[noreturn]] static void throw_length_mismatch(int64_t destination_count, int64_t source_count);
  [[noreturn]] static void throw_not_single_element(int64_t count);

  Group group_;
  Device device_;
  std::shared_ptr<internal::HeapInterface> heap_;
  std::byte* const* bases_ = nullptr;
  int size_;
  int64_t first_byte_ = 0;
  int64_t next_byte_ = 0;
  int64_t end_byte_ = 0;
};

}  // namespace tokenferry
