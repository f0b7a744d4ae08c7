// The send side of a connection: coalesces small commands into batches, and assigns sequence numbers.
#pragma once

#include <memory>
#include <vector>

#include "transport/region.hpp"

namespace tokenferry::transport {

// Packets with a batch buffer, shared by all connections. Reuse is LIFO, so the buffer is likely in cache.
class PacketPool {
 public:
  struct BatchPacket : Packet {
    alignas(64) std::array<std::byte, kMaxBatchBytes> batch;
  };

  std::unique_ptr<BatchPacket> acquire();
  void release(std::unique_ptr<BatchPacket> packet);
  uint64_t acquired_count() const { return acquired_count_; }
  uint64_t released_count() const { return released_count_; }

 private:
  uint64_t acquired_count_ = 0;
  uint64_t released_count_ = 0;
  std::vector<std::unique_ptr<BatchPacket>> free_packets_;
};

class PacketWriter {
 public:
  PacketWriter(Transport& transport, PacketPool& pool, const JobId& job_id, int rank, int peer);
  PacketWriter(const PacketWriter&) = delete;
  PacketWriter& operator=(const PacketWriter&) = delete;
  ~PacketWriter() = default;

  // Appends `command`. Returns the destination for its payload, which is valid until the next call.
  std::byte* add(const Command& command) {
    if (!open_batch_ || used_bytes_ + command.batch_bytes() > kMaxBatchBytes) start_batch();
    std::byte* destination = open_batch_->batch.data() + used_bytes_;
    used_bytes_ += command.batch_bytes();
    // Field by field: copying a Command that was just built would stall on store forwarding.
    new (destination) Command{command.op, command.status, {}, command.key, command.bytes, command.address};
    // The padding must not leak the buffer's previous contents.
    if (command.payload_bytes() % 8 != 0) std::memset(open_batch_->batch.data() + used_bytes_ - 8, 0, 8);
    return destination + sizeof(command);
  }
  void add(Command command, Bytes payload);
  // Appends `command` with a payload copied from `from`, which is in `device` or, if that is null, in host
  // memory. Returns false and appends nothing if the copy fails.
  bool add(const Command& command, const std::byte* from, const std::shared_ptr<DeviceMemory>& device) {
    std::byte* to = add(command);
    if (device) return read_from_device(Command(command), to, from, device);
    // 8 bytes is the most common payload size, and a constant size avoids the call to memcpy.
    command.bytes == 8 ? std::memcpy(to, from, 8) : std::memcpy(to, from, command.bytes);
    return true;
  }
  // The largest payload that fits into the open batch, or into a new batch if little space remains.
  int64_t get_payload_capacity() const {
    constexpr int64_t kMaxPayloadBytes = kMaxBatchBytes - sizeof(Command);
    constexpr int64_t kMinPayloadBytes = 4096;
    return open_batch_ && kMaxPayloadBytes - used_bytes_ >= kMinPayloadBytes ? kMaxPayloadBytes - used_bytes_
                                                                             : kMaxPayloadBytes;
  }
  // Sends a write as its own packet. The transport reads the payload directly from `from`.
  void send_zero_copy(const Command& command, const std::byte* from, KeepAlive keep_alive);

  // No packet is sent until the operations issued on `device` have completed.
  void add_device_dependency(const std::shared_ptr<DeviceMemory>& device);
  // Waits for those operations. Returns false if a device has failed; no data is sent from then on.
  bool synchronize_devices();
  void flush();

  uint64_t packet_count() const { return header_.sequence; }
  // Packets that the transport has not released yet.
  int pending_packet_count() const { return pending_packet_count_; }

 private:
  bool read_from_device(const Command& command, std::byte* to, const std::byte* from,
                        const std::shared_ptr<DeviceMemory>& device);
  void start_batch();
  void send(std::unique_ptr<PacketPool::BatchPacket> packet, const Command& command, Bytes body);

  Transport& transport_;
  PacketPool& pool_;
  PacketHeader header_;
  int peer_;
  std::unique_ptr<PacketPool::BatchPacket> open_batch_;
  int64_t used_bytes_ = 0;
  int pending_packet_count_ = 0;
  bool devices_ok_ = true;
  std::vector<std::shared_ptr<DeviceMemory>> pending_devices_;
};

}  // namespace tokenferry::transport
