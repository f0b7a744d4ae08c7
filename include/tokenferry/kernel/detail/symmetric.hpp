// Symmetric<T>, and the signal, status and counter types that are stored in a symmetric heap.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tokenferry/kernel/detail/portable.hpp"

namespace tokenferry {

// An array of `count` elements at the same offset in every rank's heap.
template <class T>
struct Symmetric {
  int64_t offset_bytes = 0;
  int64_t count = 0;

  TOKENFERRY_HD Symmetric slice(int64_t first, int64_t length) const {
    return {offset_bytes + first * static_cast<int64_t>(sizeof(T)), length};
  }
  TOKENFERRY_HD Symmetric operator[](int64_t index) const { return slice(index, 1); }
  TOKENFERRY_HD int64_t bytes() const { return count * static_cast<int64_t>(sizeof(T)); }
  TOKENFERRY_HD Symmetric<std::byte> as_bytes() const { return {offset_bytes, bytes()}; }
  TOKENFERRY_HD T* in(std::byte* base) const {
    return reinterpret_cast<T*>(in_global_memory(base) + offset_bytes);
  }
};

// CPUs prefetch cache lines in pairs, so words with different writers are this far apart to avoid false
// sharing.
inline constexpr int64_t kCacheLinePairBytes = 128;

// A single-writer counter. `epoch` starts at 0 and increases monotonically; waits compare it with >=.
struct alignas(kCacheLinePairBytes) Signal {
  uint64_t epoch;
};

// `interrupted` and the later causes are reported by the failed rank itself.
enum class FailureCause : int32_t {
  none,
  closed,
  late,
  dead,
  interrupted,
  transfer_failed,
  device_failed,     // a CUDA error: a kernel faulted or failed to launch
  concurrent_calls,  // kernels of one exchange overlapped, or one ran during a graph replay
  invalid_graph,     // a graph was replayed after Exchange::invalidate_graphs
};

// Why a rank will send nothing more. `failed_rank` is the rank itself, or the peer that made its wait fail.
struct alignas(8) AbortStatus {
  FailureCause cause;
  int32_t failed_rank;
};

// The operation that a wait belongs to. The first six are exchange rounds.
enum class Operation : uint8_t {
  dispatch,
  combine,
  notify,
  redispatch,
  dispatch_backward,
  combine_backward,
  barrier,
  wait,
  transfer,
  shrink
};

// Describes a long wait for `peer`.
struct StallReport {
  int64_t waited_ns;
  uint64_t round;  // 0 outside exchange rounds
  int32_t peer;
  Operation operation;
};

// Whether a peer is masked, and why.
enum class Mask : uint32_t { none, peer_closed, timed_out };

// Statistics of one rank's waits for one peer. Waits that end in the initial spin phase are not counted.
struct WaitCounters {
  int64_t waits;
  int64_t waited_ns;
  int64_t longest_ns;
  int64_t is_pending;  // nonzero if the current multi-peer wait still needs this peer
};

}  // namespace tokenferry
