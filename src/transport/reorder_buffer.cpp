// Holds packets that arrive out of order, until their predecessors have been processed.
#include "transport/reorder_buffer.hpp"

#include <algorithm>

namespace tokenferry::transport {
namespace {

constexpr int64_t kMaxBodyBytes = 16 << 20;

}  // namespace

bool ReorderBuffer::receive_packet(IncomingPacket packet) {
  const uint64_t sequence = packet.header.sequence;
  if (sequence < next_sequence_ || held_.contains(sequence) || packet.bytes > kMaxBodyBytes) return false;
  if (sequence == next_sequence_ && !packet.rendezvous) {
    ++next_sequence_;
    handlers_.on_body(packet.header.command, {packet.body, static_cast<size_t>(packet.bytes)});
    return true;
  }
  HeldPacket& held = held_[sequence] = {std::move(packet)};
  if (!held.packet.rendezvous) {
    held.copy = std::make_shared_for_overwrite<std::byte[]>(held.packet.bytes);
    std::copy_n(held.packet.body, held.packet.bytes, held.copy.get());
  }
  return true;
}

bool ReorderBuffer::process_held() {
  bool progressed = false;
  while (!held_.empty() && held_.begin()->first == next_sequence_) {
    if (HeldPacket& first = held_.begin()->second; first.packet.rendezvous) {
      if (!first.fetching) {
        fetch(first);
        progressed = true;
      }
      if (!first.packet.rendezvous->is_complete()) break;
    }
    const HeldPacket held = std::move(held_.extract(next_sequence_++).mapped());
    const Command& command = held.packet.header.command;
    held.copy ? handlers_.on_body(command, {held.copy.get(), static_cast<size_t>(held.packet.bytes)})
              : handlers_.on_fetched(command);
    progressed = true;
  }
  return progressed;
}

void ReorderBuffer::fetch(HeldPacket& held) const {
  const Command& command = held.packet.header.command;
  FetchTarget target =
      command.bytes == held.packet.bytes ? handlers_.get_fetch_target(command) : FetchTarget{};
  if (target.address == nullptr) {
    held.copy = std::make_shared_for_overwrite<std::byte[]>(held.packet.bytes);
    target = {held.copy.get(), held.copy};
  }
  held.fetching = true;
  held.packet.rendezvous->fetch(target.address, std::move(target.keep_alive));
}

}  // namespace tokenferry::transport
