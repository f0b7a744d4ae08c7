// The connection between this rank's proxy and one peer's proxy: an ordered command stream in each direction.
#pragma once

#include <atomic>

#include "transport/requester.hpp"
#include "transport/responder.hpp"
#include "transport/status_channel.hpp"

namespace tokenferry::transport {

class Connection {
 public:
  struct Identity {
    JobId job_id;
    int rank;
    int size;
    int peer;
  };

  Connection(Transport& transport, PacketPool& pool, const Regions& regions, const Identity& identity);

  Requester& requester() { return requester_; }
  StatusChannel& status_channel() { return status_channel_; }

  void receive_packet(IncomingPacket packet);
  // Processes held packets, serves send entries, and flushes the open batch. Returns true if it made
  // progress.
  bool progress();
  // Whether waiting threads must be woken. Clears that state.
  bool take_wakeup() {
    return static_cast<int>(requester_.take_wakeup()) + static_cast<int>(responder_.take_wakeup()) > 0;
  }

  void publish_abort(const LocalRegion& local_region, AbortStatus abort_status);
  void request_ack();
  // Tells the peer that this proxy is stopping.
  void send_disconnect();
  // Fails all outstanding and future requests to the peer.
  void mark_lost();
  // While the peer is ignored, neither flushing nor shutdown waits for it.
  void ignore_peer(bool ignored = true) { ignored_ = ignored; }
  // Drops the packets that refer to the transport, before that is destroyed.
  void clear_held_packets() { reorder_buffer_.clear(); }

  // Thread-safe.
  bool is_lost() const { return lost_.load(std::memory_order_acquire); }

  bool has_entries() { return requester_.has_entries(); }
  bool is_drained() {
    return is_lost() ||
           (writer_.pending_packet_count() == 0 && !has_entries() && !status_channel_.has_unsent());
  }
  bool is_flushed() { return ignored_ || is_drained(); }
  bool is_acknowledged() { return ignored_ || is_lost() || requester_.is_acknowledged(); }
  bool is_transport_idle() { return writer_.pending_packet_count() == 0; }

 private:
  void dispatch_packet(const Command& command, Bytes body);
  bool handle_command(const Command& command, Bytes payload);
  void abort_connection();

  int size_;
  PacketWriter writer_;
  Requester requester_;
  Responder responder_;
  ReorderBuffer reorder_buffer_;
  StatusChannel status_channel_;
  bool broken_ = false;
  bool ignored_ = false;
  std::atomic<bool> lost_ = false;
};

}  // namespace tokenferry::transport
