// Fragments send entries into requests, applies flow control, and matches replies to requests.
#include "transport/requester.hpp"

#include <algorithm>

#include "tokenferry/kernel/detail/peers.hpp"

namespace tokenferry::transport {
namespace {

using Opcode = Command::Opcode;
using Verb = WorkRequest::Verb;

// These bound the memory that either side buffers for one peer.
constexpr int kMaxPendingPackets = 4;
constexpr int64_t kMaxPendingReadBytes = 2 << 20;
// Below this size, copying into a batch is cheaper than a separate packet. A larger write is also copied if
// it can share the packet with the next entry.
constexpr int64_t kMinZeroCopyBytes = 48 << 10;

const std::shared_ptr<DeviceMemory> no_device;

// Null if `work.local` is not within a region that the entry may access.
std::byte* get_local_address(const QueuePair& pair, const WorkRequest& work) {
  const MemoryRegion& heap = pair.local_region->region;
  const Rings& rings = pair.server.rings();
  const auto [key, address] = work.local;
  if (key == kHeapKey && is_in_bounds(address, work.bytes, heap.bytes)) return heap.base + address;
  if (key == kSlotsKey && is_in_bounds(address, work.bytes, rings.depth * sizeof(Slot))) {
    return reinterpret_cast<std::byte*>(rings.slots) + address;
  }
  return key == kRawPointerKey && is_in_bounds(address, work.bytes, UINT64_MAX)
             ? reinterpret_cast<std::byte*>(address)
             : nullptr;
}

// A kernel that has aborted releases its source buffers, possibly before they were read. No signal may then
// announce their data as valid.
bool has_aborted(const LocalRegion& local_region, int rank) {
  const AbortStatus abort_status = std::atomic_ref(*local_region.remote_abort_status).load();
  return abort_status.cause != FailureCause::none && !Peers::is_close(abort_status, rank);
}

}  // namespace

void Requester::detach(const LocalRegion& local_region) {
  std::erase_if(pairs_, [&](const QueuePair* pair) { return pair->local_region == &local_region; });
}

bool Requester::is_congested() const {
  return writer_.pending_packet_count() >= kMaxPendingPackets || pending_read_bytes_ >= kMaxPendingReadBytes;
}

bool Requester::take_entries() {
  bool progressed = false;
  bool needs_ack = false;
  const size_t first = round_robin_index_++;  // so that no queue starves the others
  for (size_t i = 0; i < pairs_.size(); ++i) {
    QueuePair& pair = *pairs_[(first + i) % pairs_.size()];
    if (!pair.server.has_entry()) continue;
    progressed |= serve_queue(pair);
    needs_ack |= pair.server.needs_ack(ack_requested_);
  }
  if (needs_ack) request_ack();
  return progressed;
}

// Stops after one packet, so that the proxy decides when to receive.
[[gnu::flatten]] bool Requester::serve_queue(QueuePair& pair) {
  const uint64_t first_packet = writer_.packet_count();
  const auto may_send = [&] { return !is_congested() && writer_.packet_count() == first_packet; };
  bool progressed = false;
  for (; pair.server.has_entry() && (!pair.is_open() || may_send()); progressed = true) advance_entry(pair);
  needs_wakeup_ |= pair.server.complete(acknowledged_);
  return progressed;
}

// Sources in the heap are sent however long it takes. Caller-owned buffers may be reused once this returns,
// so they are copied now, and reads are flushed.
void Requester::finish_queue(QueuePair& pair) {
  for (WorkRequest work; pair.is_open() && pair.server.has_entry();) {
    if (!pair.server.peek(work) || work.verb != Verb::read) {
      advance_entry(pair);
    } else {
      fail_entry(pair, Status::flushed);
    }
  }
  close_queue(pair, Status::flushed);
}

// Sends the next fragment of the current entry.
void Requester::advance_entry(QueuePair& pair) {
  RingServer& server = pair.server;
  WorkRequest work;
  const Status status =
      server.peek(work) || server.failed() ? validate_entry(pair, work) : Status::bad_format;
  if (status != Status::ok) return fail_entry(pair, status);
  if (work.fenced && pair.local_region->region.device && writer_.synchronize_devices() &&
      has_aborted(*pair.local_region, rank_)) {
    return fail_entry(pair, Status::flushed);
  }
  if (work.bytes > 0 && !send_fragment(pair, work)) return fail_entry(pair, Status::local_protection_error);
  if (pair.sent_bytes < work.bytes) return;
  pair.sent_bytes = 0;
  server.take(Status::ok, work.signalled);
}

// An empty write sends nothing. It completes after the preceding entries, even if the peer has closed since.
Status Requester::validate_entry(const QueuePair& pair, const WorkRequest& work) const {
  if (pair.server.failed()) return Status::flushed;
  if (work.bytes == 0) return Status::ok;
  if (pair.closed != Status::ok) return pair.closed;
  if (lost_) return Status::timeout;
  if (get_local_address(pair, work) == nullptr) return Status::local_protection_error;
  return validate_access(work.remote, work.bytes, work.verb == Verb::atomic, pair.remote);
}

bool Requester::send_fragment(QueuePair& pair, const WorkRequest& work) {
  const MemoryRegion& heap = pair.local_region->region;
  const std::shared_ptr<DeviceMemory>& device = work.local.key == kSlotsKey ? no_device : heap.device;
  std::byte* local = get_local_address(pair, work) + pair.sent_bytes;
  const int64_t remaining_bytes = work.bytes - pair.sent_bytes;
  Command request{
      .op = Opcode::write, .key = work.remote.key, .address = work.remote.address + pair.sent_bytes};
  const auto set_fragment_size = [&](int64_t max_bytes) {
    request.bytes = static_cast<uint32_t>(std::min(remaining_bytes, max_bytes));
  };

  const bool should_batch =
      remaining_bytes < kMinZeroCopyBytes ||
      (remaining_bytes <= writer_.get_payload_capacity() && pair.server.has_next_entry());
  if (work.verb != Verb::write) {
    request.op = work.verb == Verb::read ? Opcode::read : Opcode::atomic;
    set_fragment_size(kMaxReadBytes);
    work.verb == Verb::read ? void(writer_.add(request)) : writer_.add(request, as_byte_span(work.atomic));
    pending_reads_.push_back({request_count_ + 1, request.bytes, &pair, local, device != nullptr});
    pending_read_bytes_ += request.bytes;
  } else if (work.local.key == kHeapKey && !device && !should_batch) {
    set_fragment_size(packet_bytes_);
    writer_.send_zero_copy(request, local, heap.keep_alive);
  } else {
    set_fragment_size(writer_.get_payload_capacity());
    if (!writer_.add(request, local, device)) return false;
  }
  pair.sent_bytes += request.bytes;
  pair.server.record_request(++request_count_);
  return true;
}

// The peer may be waiting for the entry's data, so an invalid entry sends it an abort immediately.
void Requester::fail_entry(QueuePair& pair, Status status) {
  pair.sent_bytes = 0;
  pair.server.take(status, true);
  if (!is_request_error(status)) return;
  Status none = Status::ok;
  pair.local_region->fault.compare_exchange_strong(none, status);
  send_abort_status(pair, {FailureCause::transfer_failed, rank_});
}

void Requester::close_queue(QueuePair& pair, Status status) {
  if (pair.closed == Status::ok) pair.closed = status;
  writer_.synchronize_devices();
  pair.server.abort(acknowledged_, status);
  for (PendingRead& pending : pending_reads_) {
    if (pending.pair == &pair) pending.pair = nullptr;
  }
  needs_wakeup_ = true;
}

void Requester::send_abort_status(const QueuePair& pair, AbortStatus abort_status) {
  if (lost_ || pair.remote.key == 0) return;
  writer_.add({.op = Opcode::abort, .key = pair.remote.key}, as_byte_span(abort_status));
  ++request_count_;
}

void Requester::publish_abort(const LocalRegion& local_region, AbortStatus abort_status) {
  const QueuePair* last_pair = nullptr;
  for (QueuePair* pair : pairs_) {
    if (pair->local_region != &local_region) continue;
    Peers::is_close(abort_status, rank_) ? finish_queue(*pair) : close_queue(*pair, Status::flushed);
    last_pair = pair;
  }
  if (last_pair != nullptr) send_abort_status(*last_pair, abort_status);
}

void Requester::report_masked(const AbortStatus* remote_abort_status, AbortStatus abort_status) {
  const auto found = std::ranges::find(
      pairs_, remote_abort_status, [](QueuePair* pair) { return pair->local_region->remote_abort_status; });
  if (found != pairs_.end()) publish_abort(*(*found)->local_region, abort_status);
}

void Requester::close_region(uint32_t key) {
  for (QueuePair* pair : pairs_) {
    if (pair->local_region->key == key) close_queue(*pair, Status::flushed);
  }
}

void Requester::handle_peer_loss() {
  lost_ = true;
  for (QueuePair* pair : pairs_) close_queue(*pair, Status::timeout);
}

void Requester::request_ack() {
  if (!lost_ && std::exchange(ack_requested_, request_count_) != request_count_)
    writer_.add({.op = Opcode::ack_request});
}

bool Requester::handle_reply(const Command& reply, Bytes payload) {
  const uint64_t request = reply.address;
  const bool ack = reply.op == Opcode::ack;
  const bool skips_response =
      !pending_reads_.empty() && pending_reads_.front().request < request + (ack ? 1 : 0);
  if (request < acknowledged_ + (ack ? 0 : 1) || request > request_count_ || skips_response) return false;
  if (reply.op == Opcode::response && !deliver_response(reply, payload)) return false;
  if (reply.op == Opcode::nak) {
    acknowledge(request - 1);
    if (!is_request_error(reply.status) || (is_next_pending_read(request) && !deliver_response(reply, {})))
      return false;
    for (QueuePair* pair : pairs_) {
      if (pair->remote.key == reply.key) close_queue(*pair, reply.status);
    }
  }
  acknowledge(request);
  return true;
}

bool Requester::deliver_response(const Command& response, Bytes payload) {
  if (!is_next_pending_read(response.address)) return false;
  const PendingRead pending = pending_reads_.front();
  if (response.op == Opcode::response && payload.size() != pending.bytes) return false;
  pending_reads_.pop_front();
  pending_read_bytes_ -= pending.bytes;
  if (pending.pair == nullptr || payload.empty()) return true;
  if (!pending.on_device) {
    std::memcpy(pending.to, payload.data(), payload.size());
    return true;
  }
  const std::shared_ptr<DeviceMemory>& device = pending.pair->local_region->region.device;
  writer_.add_device_dependency(device);
  if (!device->write(pending.to, payload)) close_queue(*pending.pair, Status::local_protection_error);
  return true;
}

void Requester::acknowledge(uint64_t request) {
  // The data of a read never reached the device.
  if (!writer_.synchronize_devices()) return handle_peer_loss();
  acknowledged_ = request;
  for (QueuePair* pair : pairs_) needs_wakeup_ |= pair->server.complete(acknowledged_);
}

}  // namespace tokenferry::transport
