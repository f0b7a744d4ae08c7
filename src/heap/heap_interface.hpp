// Host-side operations on a symmetric heap in host or GPU memory. Callers validate the arguments.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "tokenferry/kernel/host.hpp"

namespace tokenferry::internal {

class HeapInterface {
 public:
  HeapInterface() = default;
  HeapInterface(const HeapInterface&) = delete;
  HeapInterface& operator=(const HeapInterface&) = delete;
  virtual ~HeapInterface() = default;

  // [size] each rank's heap, or null for a queued peer. For a GPU heap, the host may compute addresses from
  // these pointers but not dereference them.
  virtual std::byte* const* bases() const = 0;
  // The view through which the host reaches queued peers.
  virtual const HostPeers& peers() const = 0;
  virtual const DevicePeers* device_peers() const { return nullptr; }

  // Throws if the heap is closed, or if a call on it has failed.
  virtual void check_open() = 0;
  // Throws the error that a failed call on peers() recorded. `round` is 0 if unknown.
  [[noreturn]] virtual void throw_failure(std::string_view call, uint64_t round) = 0;
  virtual void close() = 0;

  // These three require mapped memory.
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  virtual void store_signal(Symmetric<Signal> word, uint64_t epoch, int peer) = 0;
  virtual uint64_t execute_atomic(const Atomic& atomic, void* word) = 0;

  // Like copy(), but does not wait for work that was enqueued earlier.
  virtual void copy_unordered(void* to, const void* from, int64_t bytes) { copy(to, from, bytes); }
  // Returns the contents of `array` in this rank's heap.
  template <class T>
  std::vector<T> read(Symmetric<T> array) {
    std::vector<T> values(array.count);
    copy_unordered(values.data(), array.in(bases()[peers().rank]), array.bytes());
    return values;
  }

  // These two call check_open() first.
  virtual void wait(Symmetric<Signal> word, uint64_t epoch, int writer) = 0;
  virtual void barrier(std::string_view call) = 0;
};

}  // namespace tokenferry::internal
