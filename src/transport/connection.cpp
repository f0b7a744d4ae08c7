// Routes a peer's commands to the requester, the responder or the status channel.
#include "transport/connection.hpp"

namespace tokenferry::transport {

using Opcode = Command::Opcode;

Connection::Connection(Transport& transport, PacketPool& pool, const Regions& regions,
                       const Identity& identity)
    : size_(identity.size),
      writer_(transport, pool, identity.job_id, identity.rank, identity.peer),
      requester_(writer_, identity.rank, transport.get_packet_bytes(identity.peer)),
      responder_(regions, writer_, identity.peer),
      reorder_buffer_({[this](const Command& command) {
                         return broken_ ? ReorderBuffer::FetchTarget{} : responder_.get_fetch_target(command);
                       },
                       [this](const Command&) { responder_.count_direct_write(); },
                       [this](const Command& command, Bytes body) { dispatch_packet(command, body); }}) {}

void Connection::receive_packet(IncomingPacket packet) {
  if (!broken_ && !reorder_buffer_.receive_packet(std::move(packet))) abort_connection();
}

bool Connection::progress() {
  const bool received = reorder_buffer_.progress();
  const bool taken = requester_.take_entries();
  if (!is_lost()) status_channel_.send(writer_);
  writer_.flush();
  if (!writer_.synchronize_devices()) abort_connection();
  return received || taken;
}

void Connection::dispatch_packet(const Command& command, Bytes body) {
  if (broken_) return;
  const auto handle_batched = [this](const Command& batched, Bytes payload) {
    return handle_command(batched, payload);
  };
  const bool is_valid = command.op == Opcode::batch
                            ? for_each_command(body, handle_batched)
                            : command.payload_bytes() == std::ssize(body) && handle_command(command, body);
  if (!is_valid) abort_connection();
}

bool Connection::handle_command(const Command& command, Bytes payload) {
  switch (command.op) {
    case Opcode::write:
    case Opcode::read:
    case Opcode::atomic:
      return responder_.execute(command, payload);
    case Opcode::abort: {
      const auto abort_status = decode_value<AbortStatus>(payload);
      if (!abort_status || abort_status->failed_rank < 0 || abort_status->failed_rank >= size_) return false;
      responder_.execute(command, payload);
      requester_.close_region(command.key);
      return true;
    }
    case Opcode::response:
    case Opcode::nak:
    case Opcode::ack:
      return requester_.handle_reply(command, payload);
    case Opcode::disconnect:
      mark_lost();
      return true;
    case Opcode::ack_request:
      responder_.acknowledge();
      return true;
    case Opcode::status_update:
    case Opcode::status_ack:
      return status_channel_.receive(command, payload, writer_);
    default:
      return false;
  }
}

// The ack goes first, so that the peer's executed requests have completed when it receives the abort.
void Connection::publish_abort(const LocalRegion& local_region, AbortStatus abort_status) {
  if (!is_lost()) responder_.acknowledge();
  requester_.publish_abort(local_region, abort_status);
  writer_.flush();
}

void Connection::request_ack() {
  requester_.request_ack();
  writer_.flush();
}

void Connection::send_disconnect() {
  if (is_lost()) return;
  responder_.acknowledge();
  writer_.add({.op = Opcode::disconnect});
  writer_.flush();
}

void Connection::mark_lost() {
  if (is_lost()) return;
  requester_.handle_peer_loss();
  // A thread that sees it in is_lost() also sees the peer's last signals.
  lost_.store(true, std::memory_order_release);
}

// After a protocol error or a device failure, the rest of the stream cannot be trusted.
void Connection::abort_connection() {
  if (std::exchange(broken_, true)) return;
  if (!is_lost()) writer_.add({.op = Opcode::disconnect});
  writer_.flush();
  mark_lost();
}

}  // namespace tokenferry::transport
