// Peers: the unchecked, trivially copyable view of a symmetric heap that CPU and GPU kernels use.
//
// A mapped peer is accessed by loads and stores, and a queued peer through descriptor rings that the proxy
// serves. kernel/calls.hpp implements the operations for both.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tokenferry/kernel/detail/queue.hpp"
#include "tokenferry/kernel/detail/symmetric.hpp"

namespace tokenferry {

namespace internal {
struct WaitContext;
}

// State shared between waits on a GPU and the host's watchdog thread, in memory that both can access.
struct WatchdogFlags {
  struct Peer {
    AbortStatus failure;  // set by the host: the peer died, or its host reported a failure
    uint32_t is_blocked;  // set by the host: the peer is itself blocked in a wait
    uint32_t masked;      // set by the GPU: this rank has masked the peer
    StallReport stall;    // set by the GPU; waited_ns is stored last
  };

  uint32_t* interrupted;
  Peer* peers;  // [size]
};

// Clears the futex `word` and wakes the host threads that sleep on it.
void wake_sleepers(uint32_t& word);

struct Peers {
  int32_t rank;
  int32_t size;
  std::byte* const* bases;  // [size] base of each rank's heap in this address space; null if queued
  int64_t timeout_ns;

  Symmetric<Signal> barriers;             // [size] number of barriers that each rank has entered
  Symmetric<AbortStatus> abort_statuses;  // [size] indexed by the rank that writes it
  Symmetric<uint32_t> sleep_flag;         // futex word, set while a host thread of the rank sleeps in a wait
  Symmetric<WaitCounters> wait_counters;  // [size]
  Symmetric<Mask> masks;                  // [size]

  Queue* queues;                     // [queue_count, size]; null if all peers are mapped
  int32_t queue_count;               // queues per queued peer
  int32_t queue_index;               // the queue that this view uses
  std::byte* transport_base;         // target of queued peers' writes: the local heap, or its host mirror
  AbortStatus* remote_abort_status;  // the proxy forwards it to the queued peers

  AbortStatus* failure_causes;        // [size] recorded by a failed call; the host builds the error from it
  const internal::WaitContext* host;  // for waits on a CPU
  bool oversubscribed;                // ranks share cores, so spinning delays other ranks
  bool masking;                       // a wait masks a lost peer instead of failing
  WatchdogFlags watchdog_flags;       // for waits on a GPU

  // Returns (rank + 1 + step) mod size for `step` in [0, size), so the last step is this rank.
  TOKENFERRY_HD int32_t get_rotated_peer(int64_t step) const {
    const auto peer = static_cast<int32_t>(rank + 1 + step);
    return peer < size ? peer : peer - size;
  }

  TOKENFERRY_HD bool mapped(int64_t peer) const { return bases[peer] != nullptr; }
  // Masking is permanent. This rank does not write to a masked peer, read its data or wait for it.
  TOKENFERRY_HD bool masked(int64_t peer) const { return masking && get_mask(peer) != Mask::none; }
  TOKENFERRY_HD Mask get_mask(int64_t peer) const {
    return AtomicRef<Mask>(local(masks)[peer]).load(memory::memory_order_relaxed);
  }
  TOKENFERRY_HD bool any_queued() const { return queues != nullptr; }
  TOKENFERRY_HD Queue& get_queue(int32_t peer) const {
    return *in_global_memory(queues + int64_t{queue_index} * size + peer);
  }

  // Returns the address of `peer`'s copy of `object`, or null if `peer` is queued.
  template <class T>
  TOKENFERRY_HD T* ptr(Symmetric<T> object, int32_t peer) const {
    return mapped(peer) ? object.in(bases[peer]) : nullptr;
  }
  template <class T>
  TOKENFERRY_HD T* local(Symmetric<T> object) const {
    return object.in(bases[rank]);
  }

  // Returns the local address of the data that rank `writer` has put into `object`.
  template <class T>
  TOKENFERRY_HD T* get_received(Symmetric<T> object, int64_t writer) const {
    return object.in(mapped(writer) ? bases[rank] : transport_base);
  }

  // Signals a mapped `peer`. A thread that observes `epoch` also observes all writes that precede this call.
  TOKENFERRY_HD void store_signal(Symmetric<Signal> word, uint64_t epoch, int32_t peer) const {
    // Pairs with the acquire in has_reached().
    AtomicRef<uint64_t>(word.in(bases[peer])->epoch).store(epoch, memory::memory_order_release);
    wake(peer);
  }
  TOKENFERRY_HD static bool has_reached(Signal& word, uint64_t epoch) {
    return AtomicRef<uint64_t>(word.epoch).load(memory::memory_order_acquire) >= epoch;
  }

  // Notifies all ranks, including this one, that this rank will send nothing more. The first status wins,
  // except that a failure overwrites a close, because the close may have aborted a call on another thread.
  TOKENFERRY_HD void publish_abort(AbortStatus abort_status) const {
    const bool failed = !is_close(abort_status, rank);
    TOKENFERRY_NO_UNROLL
    for (int32_t peer = 0; peer < size; ++peer) {
      if (!mapped(peer)) continue;
      if (const AbortStatus previous = store_abort_status_if_none(peer, abort_status);
          failed && is_close(previous, rank))
        AtomicRef<AbortStatus>(*ptr(abort_statuses[rank], peer)).store(abort_status);
      wake(peer);
    }
    if (any_queued()) AtomicRef<AbortStatus>(*remote_abort_status).store(get_abort_status(rank));
    memory::atomic_thread_fence(memory::memory_order_seq_cst);
  }
  // Stores this rank's status at the mapped `peer` unless one is set. Returns the previous status.
  TOKENFERRY_HD AbortStatus store_abort_status_if_none(int32_t peer, AbortStatus abort_status) const {
    const AtomicRef<AbortStatus> word(*ptr(abort_statuses[rank], peer));
    AbortStatus previous{};
#ifdef __CUDA_ARCH__
    // PCIe has no peer atomics. On a GPU a close is stream-ordered after the rank's rounds, so the load and
    // store cannot race with a round.
    previous = word.load();
    if (previous.cause == FailureCause::none) word.store(abort_status);
#else
    word.compare_exchange_strong(previous, abort_status);
#endif
    return previous;
  }
  TOKENFERRY_HD bool is_shut_down() const { return get_abort_status(rank).cause != FailureCause::none; }
  // True if `abort_status` means that rank `writer` closed normally, after completing all its calls.
  TOKENFERRY_HD static bool is_close(AbortStatus abort_status, int32_t writer) {
    return abort_status.cause == FailureCause::closed && abort_status.failed_rank == writer;
  }
  // The fence pairs with the one in publish_abort(): a thread that has read data that `peer` wrote after
  // aborting also observes the abort status.
  TOKENFERRY_HD AbortStatus get_abort_status_after_reads(int32_t peer) const {
    memory::atomic_thread_fence(memory::memory_order_acquire);
    return AtomicRef<AbortStatus>(*get_received(abort_statuses[peer], peer))
        .load(memory::memory_order_relaxed);
  }
  TOKENFERRY_HD AbortStatus get_abort_status(int32_t peer) const {
    return AtomicRef<AbortStatus>(*get_received(abort_statuses[peer], peer)).load();
  }

  // Wakes the sleeping host threads of a mapped `peer`. No fence orders this load after the signal's store,
  // so it can miss a thread that is about to sleep. That delays the thread by one short sleep timeout,
  // whereas a fence would slow down every signal.
  TOKENFERRY_HD void wake([[maybe_unused]] int32_t peer) const {
#ifndef __CUDA_ARCH__
    uint32_t& word = *sleep_flag.in(bases[peer]);
    if (AtomicRef<uint32_t>(word).load(memory::memory_order_relaxed) != 0) wake_sleepers(word);
#endif
  }
};

}  // namespace tokenferry
