// The network interface of the proxy. Supporting a new network needs a new Transport and its selection in
// group/transport_setup.cpp.
//
// A transport delivers each packet exactly once and intact, after any delay and in any order, or reports the
// peer as lost. It may read a packet at any time until it destroys it. Calls are serialized, except as noted.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "transport/packet.hpp"

namespace tokenferry::transport {

// Keeps memory from being unmapped.
using KeepAlive = std::shared_ptr<const void>;

struct Packet {
  PacketHeader header;
  Bytes body;
  KeepAlive keep_alive;
};

// The deleter notifies the proxy that the packet has been sent.
using OutgoingPacket = std::unique_ptr<Packet, std::function<void(Packet*)>>;

// A body that is still in the sender's memory, so that an RDMA NIC can transfer it without a copy.
class RendezvousHandle {
 public:
  RendezvousHandle() = default;
  RendezvousHandle(const RendezvousHandle&) = delete;
  RendezvousHandle& operator=(const RendezvousHandle&) = delete;
  virtual ~RendezvousHandle() = default;

  // Called at most once. The transport holds `keep_alive` for as long as it may write to `to`.
  virtual void fetch(std::byte* to, KeepAlive keep_alive) = 0;
  virtual bool is_complete() = 0;
};

struct IncomingPacket {
  PacketHeader header{};
  int64_t bytes = 0;
  const std::byte* body = nullptr;                 // valid only during Callbacks::on_packet
  std::unique_ptr<RendezvousHandle> rendezvous{};  // set instead of `body`
};

class Transport {
 public:
  // The callbacks may call send(), and do not throw.
  struct Callbacks {
    std::function<void(IncomingPacket)> on_packet;
    // `was_reset` is whether the peer's host closed the connection, as it does when the process dies.
    std::function<void(int peer, bool was_reset)> on_peer_lost;
  };

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual std::vector<std::byte> get_address() const = 0;
  virtual void connect(int peer, Bytes address) = 0;
  virtual void set_callbacks(Callbacks callbacks) = 0;
  // A human-readable description of the path to `peer`.
  virtual std::string describe_path(int peer) const = 0;
  // The preferred body size for the path to `peer`; at least kMaxBatchBytes.
  virtual int64_t get_packet_bytes(int peer) const = 0;

  virtual void send(int peer, OutgoingPacket packet) = 0;
  // Returns true if it made progress.
  virtual bool progress() = 0;

  // Returns false if work is pending. Otherwise the next sleep() returns as soon as work arrives.
  virtual bool prepare_sleep() = 0;
  // These two may run concurrently with any other call. A wake() before a sleep() ends that sleep.
  virtual void sleep(int64_t timeout_ns) = 0;
  virtual void wake() = 0;
};

}  // namespace tokenferry::transport
