// One rank's proxy, a NIC in software: it executes the send entries of its queue pairs over a Transport, and
// serves the requests of its peers.
//
// A waiting CPU rank drives progress itself, which saves two context switches per message and leaves no
// spinning thread to compete with it. The proxy thread takes over whenever no rank has polled recently.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <set>
#include <thread>

#include "base/posix.hpp"
#include "transport/connection.hpp"

namespace tokenferry::transport {

class Proxy {
 public:
  // `transport` must be connected to each peer for which `queued` ([size]) is true.
  Proxy(std::unique_ptr<Transport> transport, const JobId& job_id, int rank, const std::vector<bool>& queued,
        int64_t timeout_ns);
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(connections_.size()); }
  bool queued(int peer) const { return connections_[peer] != nullptr; }
  bool is_lost(int peer) const { return connections_[peer]->is_lost(); }
  // Whether a lost peer is known to have exited or disconnected, and not merely to be unreachable.
  bool is_exit_confirmed(int peer);
  const std::string& path(int peer) const { return paths_[peer]; }

  // Polls once on the calling thread, unless another thread is polling. Returns true if it made progress.
  bool try_poll();
  // Starts all posted entries, and forwards abort statuses to the peers. Returns is_drained().
  bool submit_posted_requests();
  // Ensures that the posted entries start soon.
  void notify() {
    if (parked_.load(std::memory_order_relaxed)) unpark();
  }
  // For a thread that stops polling while work may still arrive. `in_background` means that no caller waits
  // for that work, so the proxy thread may coalesce it.
  void yield_to_proxy_thread(bool in_background = false);
  // Polls until the transport has sent all posted entries, or stalls. The process may then exit without
  // losing them.
  void flush_sends();
  bool is_drained();

  // Replaces this rank's status for `topic` on all queued peers.
  void publish_status(uint32_t topic, Bytes bytes);
  ReceivedStatus get_received_status(uint32_t topic, int peer);
  // How long `peer`'s proxy has not acknowledged a status update.
  int64_t get_unresponsive_ns(int peer);

  // Neither flush_sends() nor shutdown waits for `peer` until clear_ignored_peers().
  void ignore_peer(int peer);
  void clear_ignored_peers();
  // Set until the group's set-up has succeeded: shutdown then uses a short timeout instead of lingering.
  void set_short_shutdown_timeout(bool enabled) { use_short_shutdown_timeout_ = enabled; }
  // Ignores `peer`, drops its entries in the heap that owns `remote_abort_status`, and sends it an abort.
  void report_masked(const AbortStatus* remote_abort_status, int peer);

 private:
  friend class HeapEndpoint;

  void stop();
  void run_thread(const std::stop_token& stop_token);
  void sleep_while_driven();
  void park(std::unique_lock<std::mutex>& lock, int64_t timeout_ns);
  void unpark();
  void mark_polled();
  void record_heartbeat();
  void record_loss(int peer, bool was_reset);
  bool poll_once(bool receive = true);
  void receive_packet(IncomingPacket packet);
  void publish_abort(LocalRegion& local_region, AbortStatus abort_status);
  void drive_until(bool (Connection::*is_done)(), int64_t idle_timeout_ns);

  JobId job_id_;
  int rank_;
  int64_t timeout_ns_;
  std::vector<std::string> paths_;

  std::mutex mutex_;          // guards the members from here to `transport_`
  bool has_stopped_ = false;  // at exit, a rank may still poll while the transport's library is unloaded
  Regions regions_;
  std::vector<LocalRegion*> local_regions_;
  PacketPool pool_;
  uint64_t received_packet_count_ = 0;
  uint64_t acquired_at_last_receive_ = 0;  // pool_.acquired_count() when the transport was last polled
  std::vector<std::unique_ptr<Connection>> connections_;  // by rank
  std::vector<int64_t> last_packet_ns_;                   // by rank; as precise as `heartbeat_ns_`
  std::vector<Connection*> active_connections_;
  std::vector<int> lost_peers_;
  std::set<int> unreachable_peers_;       // lost, but possibly alive
  std::unique_ptr<Transport> transport_;  // destroyed before the connections, whose packets it holds

  std::atomic<int64_t> last_polled_ns_ = 0;              // when a rank last polled
  std::atomic<int64_t> heartbeat_ns_ = get_steady_ns();  // when the proxy thread last ran
  std::atomic<int64_t> resumed_ns_ = INT64_MIN / 2;      // when it last did after a long gap
  std::atomic<bool> in_background_ = false;
  std::atomic<bool> parked_ = false;            // the proxy thread sleeps in the transport
  std::atomic<int> polled_endpoint_count_ = 0;  // endpoints whose doorbells a GPU rings
  std::atomic<bool> failed_ = false;            // a call has failed, so a peer may never respond
  std::atomic<bool> use_short_shutdown_timeout_ = false;
  std::atomic<bool> stopping_ = false;
  std::mutex sleep_mutex_;
  std::condition_variable wakeup_;
  std::jthread thread_;
};

}  // namespace tokenferry::transport
