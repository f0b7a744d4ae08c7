// Device-initiated one-sided communication for user CUDA kernels.
//
// Pass Heap::device_peers() to the kernel. Any single thread may call the operations of kernel/calls.hpp on
// it, and put() and get() below divide a transfer among a cooperative group. Nothing checks bounds or traps.
// Buffers transferred to or from a queued peer must be in global memory.
#pragma once

#include <cuda_runtime.h>

#include <cuda/std/chrono>

#include "tokenferry/kernel/calls.hpp"

namespace tokenferry {

// The WaitPolicy of a GPU thread. kernel/detail/wait.hpp specifies the interface.
class DeviceWaitPolicy {
 public:
  __device__ explicit DeviceWaitPolicy(const Peers& peers) : watchdog_flags_(peers.watchdog_flags) {}

  __device__ bool spin() { return --spins_left_ > 0; }
  __device__ static int64_t now_ns() {
    namespace chrono = ::cuda::std::chrono;
    return chrono::duration_cast<chrono::nanoseconds>(chrono::system_clock::now().time_since_epoch()).count();
  }
  __device__ void back_off(int64_t waited_ns) {
    __nanosleep(waited_ns < kShortWaitNs ? 20 : 1000);
    spins_left_ = kSpinCount;
  }
  __device__ AbortStatus probe(int32_t peer) const {
    return AtomicRef<AbortStatus>(watchdog_flags_.peers[peer].failure).load();
  }
  __device__ bool interrupted() const { return is_flag_set(*watchdog_flags_.interrupted); }
  // The host's watchdog thread serves the next three functions.
  __device__ void report_stall(const StallReport& stall, int64_t) const {
    StallReport& report = watchdog_flags_.peers[stall.peer].stall;
    AtomicRef<uint64_t>(report.round).store(stall.round, memory::memory_order_relaxed);
    report.operation = stall.operation;
    // Pairs with the watchdog's acquire.
    AtomicRef<int64_t>(report.waited_ns).store(stall.waited_ns, memory::memory_order_release);
  }
  __device__ bool is_blocked(int32_t peer, int64_t) const {
    return is_flag_set(watchdog_flags_.peers[peer].is_blocked);
  }
  __device__ void report_masked(int32_t peer) const {
    AtomicRef<uint32_t>(watchdog_flags_.peers[peer].masked).store(1);
  }
  // No-ops: the proxy polls a GPU's doorbells.
  __device__ static void notify() {}
  __device__ static bool submit_posted_requests() { return false; }

 private:
  static constexpr int kSpinCount = 64;
  static constexpr int64_t kShortWaitNs = 1'000'000;

  __device__ static bool is_flag_set(uint32_t& flag) { return AtomicRef<uint32_t>(flag).load() != 0; }

  const WatchdogFlags& watchdog_flags_;
  int spins_left_ = kSpinCount;
};

namespace detail {

// Strided copy by `thread_count` threads. Each issues kInFlight loads before its first store.
template <class Unit>
__device__ void copy_units(void* to, const void* from, int64_t bytes, int64_t thread_index,
                           int64_t thread_count) {
  constexpr int kInFlight = 4;
  const int64_t count = bytes / int64_t{sizeof(Unit)};
  for (int64_t first = thread_index; first < count; first += kInFlight * thread_count) {
    Unit units[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * thread_count < count)
        units[i] = static_cast<const Unit*>(from)[first + i * thread_count];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * thread_count < count) static_cast<Unit*>(to)[first + i * thread_count] = units[i];
    }
  }
}

__device__ inline void copy_bytes(void* to, const void* from, int64_t bytes, int64_t thread_index,
                                  int64_t thread_count) {
  const uintptr_t alignment_bits =
      reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | bytes;
  if (alignment_bits % sizeof(uint4) == 0)
    return copy_units<uint4>(to, from, bytes, thread_index, thread_count);
  if (alignment_bits % sizeof(uint32_t) == 0)
    return copy_units<uint32_t>(to, from, bytes, thread_index, thread_count);
  copy_units<uint8_t>(to, from, bytes, thread_index, thread_count);
}

template <class Threads, class QueuedTransfer>
__device__ bool transfer_cooperatively(const Threads& group, const Peers& peers, void* to, const void* from,
                                       int64_t bytes, int32_t peer, QueuedTransfer queued_transfer) {
  if (peers.mapped(peer)) {
    copy_bytes(to, from, bytes, group.thread_rank(), group.num_threads());
    group.sync();
    return true;
  }
  group.sync();  // all threads have finished accessing both buffers
  if (group.thread_rank() == 0) queued_transfer();
  group.sync();
  return !peers.is_shut_down();
}

}  // namespace detail

// Blocking put and get by a cooperative group. All threads of `group` must pass the same arguments. The
// pointer addresses as many elements as the Symmetric argument. Both end with group.sync(), so any thread may
// then signal or read the data. For a queued `peer`, one thread posts the whole transfer. They return false
// on failure, like the single-thread calls.
template <class Threads, class T>
__device__ bool put(const Threads& group, const DevicePeers& peers, Symmetric<T> to, const T* from,
                    int32_t peer) {
  return detail::transfer_cooperatively(group, peers, peers.ptr(to, peer), from, to.bytes(), peer,
                                        [&] { return peers.put(to, from, peer); });
}

template <class Threads, class T>
__device__ bool get(const Threads& group, const DevicePeers& peers, T* to, Symmetric<T> from, int32_t peer) {
  return detail::transfer_cooperatively(group, peers, to, peers.ptr(from, peer), from.bytes(), peer,
                                        [&] { return peers.get(to, from, peer); });
}

}  // namespace tokenferry
