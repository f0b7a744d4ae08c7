// The receive side of a connection: restores the send order of packets, and fetches rendezvous bodies.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "transport/transport.hpp"

namespace tokenferry::transport {

class ReorderBuffer {
 public:
  struct FetchTarget {
    std::byte* address = nullptr;
    KeepAlive keep_alive{};
  };
  struct Handlers {
    // Where the body of the header's command may be written directly; a null address if nowhere.
    std::function<FetchTarget(const Command&)> get_fetch_target;
    // The body has been written to that target.
    std::function<void(const Command&)> on_fetched;
    // For a body that arrived inline, or was fetched into a temporary buffer.
    std::function<void(const Command&, Bytes body)> on_body;
  };

  explicit ReorderBuffer(Handlers handlers) : handlers_(std::move(handlers)) {}

  // Returns false for a duplicate sequence number or an oversized body.
  bool receive_packet(IncomingPacket packet);
  // Processes the held packets that are next in sequence. Returns true if it made progress.
  bool progress() { return !held_.empty() && process_held(); }
  void clear() { held_.clear(); }

 private:
  struct HeldPacket {
    IncomingPacket packet;
    std::shared_ptr<std::byte[]> copy{};
    bool fetching = false;
  };

  bool process_held();
  void fetch(HeldPacket& held) const;

  Handlers handlers_;
  uint64_t next_sequence_ = 0;
  std::map<uint64_t, HeldPacket> held_;
};

}  // namespace tokenferry::transport
