// Posts transfers, signals and atomics for a queued peer to its descriptor ring, blocking while it is full.
//
// Functions return false on failure, as wait_while does. Writes to a peer that has closed normally are
// dropped, just as stores to a closed mapped peer are never read. Reads and fetching atomics to it fail.
// quiet() fails if the peer has terminated in any other way. Requests to a masked peer are dropped.
#pragma once

#include <cstdint>

#include "tokenferry/kernel/detail/wait.hpp"

namespace tokenferry::queued {

// Longer transfers are split, since an entry's length field has 32 bits.
inline constexpr int64_t kMaxEntryBytes = int64_t{1} << 31;

TOKENFERRY_HD MemoryAddress make_pointer_address(const void* pointer) {
  return {kRawPointerKey, reinterpret_cast<uintptr_t>(pointer)};
}
TOKENFERRY_HD MemoryAddress make_heap_address(int64_t offset_bytes) {
  return {kHeapKey, static_cast<uint64_t>(offset_bytes)};
}

namespace detail {

// Handles the error status of `peer`'s queue: masks the peer and returns true, or aborts and returns false.
template <class WaitPolicy>
TOKENFERRY_NOINLINE bool handle_queue_error(const Peers& peers, int32_t peer) {
  const Status status = peers.get_queue(peer).status();
  if (check_shut_down(peers)) return false;
  if (peers.masking && !is_request_error(status)) {
    mask<WaitPolicy>(peers, peer);
    return true;
  }
  AbortStatus abort_status = is_request_error(status) ? AbortStatus{FailureCause::transfer_failed, peers.rank}
                                                      : peers.get_abort_status(peer);
  if (abort_status.cause == FailureCause::none)
    abort_status = {status == Status::timeout ? FailureCause::dead : FailureCause::closed, peer};
  record_failure(peers, is_request_error(status) ? peers.rank : peer, abort_status);
  publish_abort<WaitPolicy>(peers, abort_status);
  return false;
}

// Polls until `ready()` or a queue error. The proxy sets an error when `peer` closes or becomes unreachable.
template <class WaitPolicy, class Ready>
TOKENFERRY_HD bool wait_on_queue(const Peers& peers, int32_t peer, Ready ready,
                                 bool records_wait_time = true) {
  Queue& queue = peers.get_queue(peer);
  return ready() || wait_while<WaitPolicy>(
                        peers, {peer, peer + 1, Operation::transfer, 0, records_wait_time}, [&](int32_t) {
                          if (queue.poll())
                            peers.wake(peers.rank);  // other threads may wait for those completions
                          return !ready() && queue.status() == Status::ok;
                        });
}

}  // namespace detail

// Posts the entry `make_request(index)`, which is called once slot `index` is free. post() sets the remote
// key.
template <class WaitPolicy, class MakeRequest>
TOKENFERRY_HD bool post(const Peers& peers, int32_t peer, MakeRequest make_request) {
  if (peers.masked(peer)) return true;
  Queue& queue = peers.get_queue(peer);
  const uint64_t index = queue.reserve(1);
  const uint64_t end = index + 1;
  const auto is_slot_free = [&] {
    return queue.has_capacity(end) && Queue::load(queue.slot(index).result_pending) == 0;
  };
  if (!detail::wait_on_queue<WaitPolicy>(peers, peer, is_slot_free, queue.doorbell_index() == index))
    return false;
  if (queue.status() == Status::ok && !peers.masked(peer)) {
    WorkRequest work = make_request(index);
    work.remote.key = queue.remote_key();
    const bool signalled = queue.fill(index, work);
    // Entries have no valid bit, so producers must ring the doorbell in reservation order.
    if (!detail::wait_on_queue<WaitPolicy>(
            peers, peer, [&] { return queue.doorbell_index() == index; }, false))
      return false;
    if (queue.doorbell_index() == index)
      queue.ring(end, signalled ? end : 0, work.verb == WorkRequest::Verb::read ? end : 0);
    peers.wake(peers.rank);
    // Flush after each quarter of the ring, so that its transfer overlaps with filling the next.
    queue.get_quarter_start(index) != queue.get_quarter_start(end)
        ? void(WaitPolicy(peers).submit_posted_requests())
        : WaitPolicy(peers).notify();
  }
  return !is_request_error(queue.status()) || detail::handle_queue_error<WaitPolicy>(peers, peer);
}

// Posts an empty signalled entry unless the last posted entry is already signalled.
template <class WaitPolicy>
TOKENFERRY_HD bool request_completion(const Peers& peers, int32_t peer) {
  Queue& queue = peers.get_queue(peer);
  const uint64_t doorbell_index = queue.doorbell_index();
  return queue.get_signalled_end() >= doorbell_index || post<WaitPolicy>(peers, peer, [](uint64_t) {
           return WorkRequest{.fenced = true, .signalled = true, .local = make_heap_address(0)};
         });
}

// Waits for all entries posted to the peers in [first, last). It requests every completion before it waits
// for any, so the round trips overlap.
template <class WaitPolicy>
TOKENFERRY_NOINLINE bool quiet(const Peers& peers, int32_t first, int32_t last) {
  TOKENFERRY_NO_UNROLL
  for (int32_t peer = first; peer < last; ++peer) {
    if (!peers.mapped(peer) && !request_completion<WaitPolicy>(peers, peer)) return false;
  }
  TOKENFERRY_NO_UNROLL
  for (int32_t peer = first; peer < last; ++peer) {
    if (peers.mapped(peer)) continue;
    Queue& queue = peers.get_queue(peer);
    const uint64_t end = queue.get_signalled_end();
    if (!detail::wait_on_queue<WaitPolicy>(peers, peer, [&] { return queue.retired() >= end; })) return false;
    const Status status = queue.status();
    const bool only_writes_dropped = status == Status::flushed && queue.all_reads_retired() &&
                                     !peers.is_shut_down() &&
                                     Peers::is_close(peers.get_abort_status(peer), peer);
    if (status != Status::ok && !only_writes_dropped && !detail::handle_queue_error<WaitPolicy>(peers, peer))
      return false;
  }
  return true;
}

TOKENFERRY_HD WorkRequest make_work_request(WorkRequest::Verb verb, int64_t offset_bytes, MemoryAddress local,
                                            int64_t bytes) {
  return {.verb = verb,
          .bytes = static_cast<uint32_t>(bytes),
          .remote = {0, static_cast<uint64_t>(offset_bytes)},
          .local = local};
}

// Starts a write or a read. Reads are always signalled, since they need a response in any case.
template <class WaitPolicy>
TOKENFERRY_HD bool transfer(const Peers& peers, int32_t peer, WorkRequest::Verb verb,
                            Symmetric<std::byte> remote, MemoryAddress local) {
  const bool is_read = verb == WorkRequest::Verb::read;
  for (int64_t done_bytes = 0; done_bytes < remote.count; done_bytes += kMaxEntryBytes) {
    const int64_t bytes =
        remote.count - done_bytes < kMaxEntryBytes ? remote.count - done_bytes : kMaxEntryBytes;
    WorkRequest work = make_work_request(verb, remote.offset_bytes + done_bytes,
                                         {local.key, local.address + done_bytes}, bytes);
    work.signalled = is_read;
    if (!post<WaitPolicy>(peers, peer, [&](uint64_t) { return work; })) return false;
    if (is_read && peers.get_queue(peer).status() != Status::ok)
      return detail::handle_queue_error<WaitPolicy>(peers, peer);
  }
  return true;
}

// The source of the write is the entry's slot, which stays valid until the entry retires.
template <class WaitPolicy>
TOKENFERRY_NOINLINE bool signal(const Peers& peers, Symmetric<Signal> word, uint64_t epoch, int32_t peer,
                                bool signalled = false) {
  Queue& queue = peers.get_queue(peer);
  const bool posted = post<WaitPolicy>(peers, peer, [&](uint64_t index) {
    queue.slot(index).word = epoch;
    WorkRequest work = make_work_request(WorkRequest::Verb::write, word.offset_bytes,
                                         queue.get_slot_address(index), sizeof(epoch));
    work.fenced = true;
    work.signalled = signalled;
    return work;
  });
  WaitPolicy(peers).submit_posted_requests();
  return posted;
}

// If `old` is not null, waits for the previous value and stores it there.
template <class WaitPolicy>
TOKENFERRY_HD bool atomic(const Peers& peers, int64_t offset_bytes, const Atomic& atomic, int32_t peer,
                          uint64_t* old) {
  Queue& queue = peers.get_queue(peer);
  uint64_t end = 0;
  const bool posted = post<WaitPolicy>(peers, peer, [&](uint64_t index) {
    end = index + 1;
    queue.slot(index).word = 0;
    if (old != nullptr) Queue::store(queue.slot(index).result_pending, 1);
    WorkRequest work = make_work_request(WorkRequest::Verb::atomic, offset_bytes,
                                         queue.get_slot_address(index), atomic.bytes);
    work.fenced = true;
    work.signalled = old != nullptr;
    work.atomic = atomic;
    return work;
  });
  if (!posted || old == nullptr) return posted;
  const auto has_result = [&] { return end != 0 && queue.retired() >= end; };
  if (!detail::wait_on_queue<WaitPolicy>(peers, peer, has_result)) return false;
  if (!has_result()) return detail::handle_queue_error<WaitPolicy>(peers, peer);
  *old = queue.slot(end - 1).word;
  Queue::store(queue.slot(end - 1).result_pending, 0);
  peers.wake(peers.rank);
  return true;
}

}  // namespace tokenferry::queued
