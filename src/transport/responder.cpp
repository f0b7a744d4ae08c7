// Executes remote writes, reads, atomics and aborts on host or device memory.
#include "transport/responder.hpp"

#include <atomic>

namespace tokenferry::transport {

using Opcode = Command::Opcode;

bool Responder::execute(const Command& request, Bytes payload) {
  ++executed_;
  Status status = Status::ok;
  if (request.op == Opcode::write) {
    status = execute_write(request, payload);
  } else if (request.op == Opcode::read) {
    if (request.bytes > kMaxReadBytes) return false;
    status = execute_read(request);
  } else if (request.op == Opcode::atomic) {
    const auto atomic = decode_value<Atomic>(payload);
    if (!atomic || atomic->kind > Atomic::Kind::compare_swap) return false;
    status = execute_atomic(request, *atomic);
  } else {
    write_abort_status(request, payload);
  }
  if (status != Status::ok)
    writer_.add({.op = Opcode::nak, .status = status, .key = request.key, .address = executed_});
  return true;
}

ReorderBuffer::FetchTarget Responder::get_fetch_target(const Command& request) const {
  const MemoryRegion* region = nullptr;
  const bool is_direct = request.op == Opcode::write && request.bytes > sizeof(uint64_t) &&
                         find_region(request, request.bytes, region) == Status::ok && !region->device;
  return is_direct ? ReorderBuffer::FetchTarget{region->base + request.address, region->keep_alive}
                   : ReorderBuffer::FetchTarget{};
}

void Responder::acknowledge() {
  if (std::exchange(acknowledged_, executed_) != executed_) writer_.add(make_reply(Opcode::ack));
}

Status Responder::find_region(const Command& request, uint32_t bytes, const MemoryRegion*& region) const {
  const auto found = regions_.find(request.key);
  if (found == regions_.end()) return Status::remote_access_error;
  region = &found->second;
  return validate_access({request.key, request.address}, bytes, request.op == Opcode::atomic,
                         {request.key, region->bytes});
}

Status Responder::execute_write(const Command& request, Bytes payload) {
  const MemoryRegion* region = nullptr;
  if (const Status status = find_region(request, request.bytes, region); status != Status::ok) return status;
  std::byte* to = region->base + request.address;
  if (region->device) {
    writer_.add_device_dependency(region->device);
    return region->device->write(to, payload) ? Status::ok : Status::remote_access_error;
  }
  if (const auto word = decode_value<uint64_t>(payload); word && request.address % sizeof(uint64_t) == 0) {
    // It may be a signal. Pairs with the acquire in Peers::has_reached.
    std::atomic_ref(*reinterpret_cast<uint64_t*>(to)).store(*word, std::memory_order_release);
    needs_wakeup_ = true;
  } else if (!payload.empty()) {
    std::memcpy(to, payload.data(), payload.size());
  }
  return Status::ok;
}

Status Responder::execute_read(const Command& request) {
  const MemoryRegion* region = nullptr;
  if (const Status status = find_region(request, request.bytes, region); status != Status::ok) return status;
  const bool added = writer_.add(make_reply(Opcode::response, request.bytes), region->base + request.address,
                                 region->device);
  return added ? Status::ok : Status::remote_access_error;
}

Status Responder::execute_atomic(const Command& request, const Atomic& atomic) {
  const MemoryRegion* region = nullptr;
  if (const Status status = find_region(request, atomic.bytes, region); status != Status::ok) return status;
  std::byte* word = region->base + request.address;
  uint64_t old = 0;
  if (!region->device) {
    old = atomic.apply(word);
  } else if (!region->device->execute_atomic(atomic, word, old)) {
    return Status::remote_access_error;
  }
  writer_.add(make_reply(Opcode::response), as_byte_span(old).first(atomic.bytes));
  return Status::ok;
}

// An abort for a heap that has been destroyed needs no nak.
void Responder::write_abort_status(const Command& request, Bytes abort_status) {
  const auto found = regions_.find(request.key);
  if (found == regions_.end()) return;
  Command store = request;
  store.address = found->second.abort_statuses[peer_].offset_bytes;
  execute_write(store, abort_status);
}

}  // namespace tokenferry::transport
