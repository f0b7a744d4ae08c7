// Status updates between two proxies, independent of any heap. Only the latest value of each topic is kept.
//
// Updates therefore reach a rank whose heaps have failed, and do not accumulate for a peer that is not
// reading.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "transport/packet_writer.hpp"

namespace tokenferry::transport {

inline constexpr uint32_t kTopicCount = 4;

using StatusPayload = std::shared_ptr<const std::vector<std::byte>>;

struct ReceivedStatus {
  std::vector<std::byte> bytes;  // empty before the first update
  int64_t received_ns = 0;
};

class StatusChannel {
 public:
  void publish_status(uint32_t topic, StatusPayload bytes) {
    unsent_.at(topic) = std::move(bytes);
    has_unsent_ = true;
    if (unacknowledged_since_ns_ == 0) unacknowledged_since_ns_ = get_steady_ns();
  }
  // Lower topics go first.
  void send(PacketWriter& writer) {
    // Above the requester's limit, so that requests cannot starve updates.
    constexpr int kMaxPendingPackets = 8;
    if (!has_unsent_ || writer.pending_packet_count() >= kMaxPendingPackets) return;
    for (uint32_t topic = 0; topic < kTopicCount; ++topic) {
      if (const StatusPayload bytes = std::move(unsent_[topic]))
        writer.add({.op = Command::Opcode::status_update, .key = topic}, *bytes);
    }
    has_unsent_ = false;
  }
  bool has_unsent() const { return has_unsent_; }

  // Handles a status_update or a status_ack. Returns false if it is malformed.
  bool receive(const Command& command, Bytes payload, PacketWriter& writer) {
    unacknowledged_since_ns_ = 0;
    if (command.op == Command::Opcode::status_ack) return true;
    if (command.key >= kTopicCount) return false;
    received_[command.key] = {{payload.begin(), payload.end()}, get_steady_ns()};
    writer.add({.op = Command::Opcode::status_ack});
    return true;
  }
  const ReceivedStatus& get_received_status(uint32_t topic) const { return received_.at(topic); }
  // A proxy acknowledges independently of its application, so a long time means a suspended process or a
  // failed link.
  int64_t get_unresponsive_ns() const {
    return unacknowledged_since_ns_ == 0 ? 0 : get_steady_ns() - unacknowledged_since_ns_;
  }

 private:
  std::array<StatusPayload, kTopicCount> unsent_;
  std::array<ReceivedStatus, kTopicCount> received_;
  int64_t unacknowledged_since_ns_ = 0;
  bool has_unsent_ = false;
};

}  // namespace tokenferry::transport
