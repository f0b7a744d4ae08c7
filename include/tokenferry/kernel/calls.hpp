// Unchecked one-sided operations on a symmetric heap, for CPU threads and CUDA kernels.
//
// `peer` is a rank in [0, size), mapped or queued. A Symmetric<T> argument names `count` elements in the
// heap, and the pointer passed with it must address as many. No bounds are checked.
//
// A call that returns false has shut down this rank's heap. After an atomic, test is_shut_down() instead.
// Heap::check() then throws the error.
#pragma once

#include <cstdint>
#include <cstring>

#include "tokenferry/kernel/detail/queued.hpp"

namespace tokenferry {

// Sets `peer`'s copy of `word` to `epoch`, ordered after the caller's earlier puts to `peer`.
template <class WaitPolicy>
TOKENFERRY_HD bool signal(const Peers& peers, Symmetric<Signal> word, uint64_t epoch, int32_t peer) {
  if (!peers.mapped(peer)) return queued::signal<WaitPolicy>(peers, word, epoch, peer);
  peers.store_signal(word, epoch, peer);
  return true;
}

// The operations of HostPeers and DevicePeers. detail/wait.hpp specifies WaitPolicy.
template <class WaitPolicy>
struct Calls : Peers, Atomics<Calls<WaitPolicy>> {
  Calls() = default;
  TOKENFERRY_HD explicit Calls(const Peers& peers) : Peers(peers) {}

  // Returns a view that uses queue `index` in [0, queue_count). Ordering, fence() and quiet() apply per
  // queue.
  TOKENFERRY_HD Calls on_queue(int32_t index) const {
    Calls other = *this;
    other.queue_index = index;
    return other;
  }

  // Non-blocking put and get. Until the next quiet() or barrier(), do not modify `from` or access `to`.
  template <class T>
  TOKENFERRY_HD bool put_nbi(Symmetric<T> to, const T* from, int32_t peer) const {
    return mapped(peer) ? copy(ptr(to, peer), from, to.bytes())
                        : start_transfer(kWrite, to, queued::make_pointer_address(from), peer);
  }
  template <class T>
  TOKENFERRY_HD bool get_nbi(T* to, Symmetric<T> from, int32_t peer) const {
    return mapped(peer) ? copy(to, ptr(from, peer), from.bytes())
                        : start_transfer(kRead, from, queued::make_pointer_address(to), peer);
  }
  // `from` is in this rank's heap, so the transport sends it without a copy.
  template <class T>
  TOKENFERRY_HD bool put_nbi(Symmetric<T> to, Symmetric<T> from, int32_t peer) const {
    return mapped(peer) ? put_nbi(to, local(from), peer)
                        : start_transfer(kWrite, to, queued::make_heap_address(from.offset_bytes), peer);
  }

  // Blocking put and get: the transfer is complete on return. put's `from` is a const T* or a Symmetric<T>.
  template <class T, class From>
  TOKENFERRY_HD bool put(Symmetric<T> to, From from, int32_t peer) const {
    return put_nbi(to, from, peer) && (to.count == 0 || quiet(peer));
  }
  template <class T>
  TOKENFERRY_HD bool get(T* to, Symmetric<T> from, int32_t peer) const {
    return get_nbi(to, from, peer) && (from.count == 0 || quiet(peer));
  }
  // A blocking put followed by signal(word, epoch, peer).
  template <class T, class From>
  TOKENFERRY_HD bool put_signal(Symmetric<T> to, From from, Symmetric<Signal> word, uint64_t epoch,
                                int32_t peer) const {
    if (mapped(peer)) return put_nbi(to, from, peer) && signal(word, epoch, peer);
    return put_nbi(to, from, peer) && queued::signal<WaitPolicy>(*this, word, epoch, peer, true) &&
           quiet(peer);
  }

  // Sets `peer`'s copy of `word` to `epoch`, ordered after the caller's earlier puts to `peer`.
  TOKENFERRY_HD bool signal(Symmetric<Signal> word, uint64_t epoch, int32_t peer) const {
    return tokenferry::signal<WaitPolicy>(*this, word, epoch, peer);
  }
  // Waits until rank `writer` has set this rank's copy of `word` to at least `epoch`.
  [[nodiscard]] TOKENFERRY_HD bool wait(Symmetric<Signal> word, uint64_t epoch, int32_t writer) const {
    Signal& local_word = *local(word);
    return wait_while<WaitPolicy>(*this, {writer, writer + 1, Operation::wait, epoch},
                                  [&](int32_t) { return !has_reached(local_word, epoch); });
  }

  // Orders earlier puts to a peer before later ones. Queued puts are already ordered by their queue.
  TOKENFERRY_HD static void fence() { memory::atomic_thread_fence(memory::memory_order_release); }
  // Waits for the remote completion of all earlier operations, or of those that target `peer`.
  [[nodiscard]] TOKENFERRY_HD bool quiet() const {
    memory::atomic_thread_fence(memory::memory_order_seq_cst);
    return !any_queued() || queued::quiet<WaitPolicy>(*this, 0, size);
  }
  [[nodiscard]] TOKENFERRY_HD bool quiet(int32_t peer) const {
    return mapped(peer) || queued::quiet<WaitPolicy>(*this, peer, peer + 1);
  }

  TOKENFERRY_HD uint64_t barriers_entered() const { return local(barriers[rank])->epoch; }
  // Returns once every rank has entered the barrier and its earlier operations are complete. Exactly one
  // thread per rank calls it.
  [[nodiscard]] TOKENFERRY_HD bool barrier() const {
    const uint64_t epoch = barriers_entered() + 1;
    local(barriers[rank])->epoch = epoch;
    for (int32_t index = 0; any_queued() && index < queue_count; ++index) {
      if (!queued::quiet<WaitPolicy>(on_queue(index), 0, size)) return false;
    }
    for (int32_t step = 0; step < size - 1; ++step) {
      if (!signal(barriers[rank], epoch, get_rotated_peer(step))) return false;
    }
    return wait_for_all<WaitPolicy>(*this, Operation::barrier, epoch, barriers, epoch,
                                    [&](int32_t peer) { return peer != rank; });
  }

  // The primitive behind Atomics. With `fetching`, waits for the previous value of `word` and returns it.
  template <class T>
  TOKENFERRY_HD uint64_t atomic(Symmetric<T> word, const Atomic& operation, int32_t peer,
                                bool fetching) const {
    if (mapped(peer)) return operation.apply(ptr(word, peer));
    uint64_t old = 0;
    queued::atomic<WaitPolicy>(*this, word.offset_bytes, operation, peer, fetching ? &old : nullptr);
    return old;
  }

 private:
  static constexpr WorkRequest::Verb kWrite = WorkRequest::Verb::write;
  static constexpr WorkRequest::Verb kRead = WorkRequest::Verb::read;

  TOKENFERRY_HD static bool copy(void* to, const void* from, int64_t bytes) {
    if (bytes > 0) std::memcpy(to, from, static_cast<size_t>(bytes));
    return true;
  }
  template <class T>
  TOKENFERRY_HD bool start_transfer(WorkRequest::Verb verb, Symmetric<T> remote, MemoryAddress local_address,
                                    int32_t peer) const {
    return queued::transfer<WaitPolicy>(*this, peer, verb, remote.as_bytes(), local_address);
  }
};

class DeviceWaitPolicy;
// The view for CUDA kernels, which must include kernel/device.cuh. Host code only passes it to a launch.
using DevicePeers = Calls<DeviceWaitPolicy>;

}  // namespace tokenferry
