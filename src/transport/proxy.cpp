// The proxy's progress loop, its thread, and its shutdown.
#include "transport/proxy.hpp"

#include <algorithm>

#include "base/at_exit.hpp"
#include "base/poll.hpp"
#include "tokenferry/kernel/detail/wait.hpp"

namespace tokenferry::transport {
namespace {

// While a rank polls, the proxy thread sleeps and only checks whether that is still so. Each check takes
// about 30 us from the rank's core, so the sleeps grow. kMaxSleepNs also bounds the delay after the rank
// stops.
constexpr int64_t kMinSleepNs = 1'000'000;
constexpr int64_t kMaxSleepNs = 8'000'000;
// Each wakeup preempts a rank that computes during an asynchronous transfer. So on a slow link the thread
// coalesces packets, until each wakeup has about kTargetBusyNs of work.
constexpr int64_t kTargetBusyNs = 200'000;
constexpr int64_t kMaxCoalescingNs = 3'000'000;
// A GPU cannot wake the thread, so it polls: continuously for kDeviceSpinNs, and then every kDevicePollNs.
constexpr int64_t kDeviceSpinNs = 5'000'000;
constexpr int64_t kDevicePollNs = 50'000;
// How long the transport may be idle before a flush or a shutdown stops waiting for it.
constexpr int64_t kFlushTimeoutNs = 100'000'000;
constexpr int64_t kMaxLingerNs = 30'000'000'000;
// The thread runs at least every kProbeIntervalNs, so a gap this long means that the process was suspended.
constexpr int64_t kMinSuspensionNs = 10 * kProbeIntervalNs;
constexpr int64_t kMinConnectionTimeoutNs = 2'000'000'000;

}  // namespace

Proxy::Proxy(std::unique_ptr<Transport> transport, const JobId& job_id, int rank,
             const std::vector<bool>& queued, int64_t timeout_ns)
    : job_id_(job_id),
      rank_(rank),
      timeout_ns_(timeout_ns),
      paths_(queued.size()),
      connections_(queued.size()),
      last_packet_ns_(queued.size()),
      transport_(std::move(transport)) {
  for (int peer = 0; peer < size(); ++peer) {
    if (!queued[peer]) continue;
    connections_[peer] = std::make_unique<Connection>(*transport_, pool_, regions_,
                                                      Connection::Identity{job_id, rank, size(), peer});
    active_connections_.push_back(connections_[peer].get());
    paths_[peer] = transport_->describe_path(peer);
  }
  transport_->set_callbacks({[this](IncomingPacket packet) { receive_packet(std::move(packet)); },
                             [this](int peer, bool was_reset) { record_loss(peer, was_reset); }});
  thread_ = std::jthread([this](const std::stop_token& stop_token) { run_thread(stop_token); });

  // The thread must stop before the transport's shared library is unloaded.
  AtExit<Proxy, &Proxy::stop>::add(this);
}

Proxy::~Proxy() {
  AtExit<Proxy, &Proxy::stop>::remove(this);
  stop();
  for (Connection* connection : active_connections_) connection->clear_held_packets();
}

// Closing a connection may discard data in flight, so this lingers until the peers have acknowledged it.
// Their proxies respond independently of the application, so it is slow only if a process is suspended or a
// link is down.
void Proxy::stop() {
  if (stopping_.exchange(true)) return;
  yield_to_proxy_thread();
  transport_->wake();
  thread_.join();

  const int64_t idle_timeout_ns =
      failed_ || use_short_shutdown_timeout_ ? kFlushTimeoutNs : std::min(timeout_ns_, kMaxLingerNs);
  drive_until(&Connection::is_flushed, idle_timeout_ns);
  drive_until(&Connection::is_acknowledged, idle_timeout_ns);
  {
    const std::lock_guard lock(mutex_);
    for (Connection* connection : active_connections_) connection->send_disconnect();
  }
  drive_until(&Connection::is_transport_idle, kFlushTimeoutNs);
  const std::lock_guard lock(mutex_);
  has_stopped_ = true;
}

// Drops packets of other jobs, and of ranks that are not queued peers.
void Proxy::receive_packet(IncomingPacket packet) {
  const int64_t source = packet.header.source;
  if (packet.header.job_id != job_id_ || source < 0 || source >= size() || !connections_[source]) return;
  ++received_packet_count_;
  last_packet_ns_[source] = heartbeat_ns_.load(std::memory_order_relaxed);
  connections_[source]->receive_packet(std::move(packet));
}

bool Proxy::poll_once(bool receive) {
  if (has_stopped_) return false;
  if (receive) acquired_at_last_receive_ = pool_.acquired_count();
  bool progressed = receive && transport_->progress();
  for (LocalRegion* local_region : local_regions_) {
    const AbortStatus remote_abort_status = std::atomic_ref(*local_region->remote_abort_status).load();
    if (remote_abort_status.cause != FailureCause::none) publish_abort(*local_region, remote_abort_status);
  }
  bool needs_wakeup = false;
  for (Connection* connection : active_connections_) progressed |= connection->progress();
  // On every poll, since a GPU may still be posting entries.
  if (stopping_) std::ranges::for_each(active_connections_, &Connection::request_ack);
  // After progress(), so that the packets that arrived before the loss have been processed.
  for (; !lost_peers_.empty(); lost_peers_.pop_back()) connections_[lost_peers_.back()]->mark_lost();
  for (Connection* connection : active_connections_) needs_wakeup |= connection->take_wakeup();
  for (size_t i = 0; needs_wakeup && i < local_regions_.size(); ++i) {
    uint32_t& sleep_flag = *local_regions_[i]->region.sleep_flag;
    if (std::atomic_ref(sleep_flag).load() != 0) wake_sleepers(sleep_flag);
  }
  return progressed;
}

void Proxy::publish_abort(LocalRegion& local_region, AbortStatus abort_status) {
  if (std::exchange(local_region.abort_sent, true)) return;
  if (!Peers::is_close(abort_status, rank_)) failed_ = true;
  for (Connection* connection : active_connections_) connection->publish_abort(local_region, abort_status);
}

void Proxy::mark_polled() {
  in_background_.store(false, std::memory_order_relaxed);
  last_polled_ns_.store(get_steady_ns(), std::memory_order_relaxed);
  notify();
}

void Proxy::record_heartbeat() {
  const int64_t now_ns = get_steady_ns();
  if (now_ns - heartbeat_ns_ > kMinSuspensionNs) resumed_ns_ = now_ns;
  heartbeat_ns_ = now_ns;
}

// Older versions of UCX, and RDMA, report a dead peer as a timeout. No real timeout follows a packet so
// closely.
void Proxy::record_loss(int peer, bool was_reset) {
  const int64_t now_ns = get_steady_ns();
  const bool has_exited = was_reset || now_ns - last_packet_ns_[peer] < kMinConnectionTimeoutNs;
  // Peers that have excluded a suspended rank close their connections to it, and it may never receive the
  // reason.
  const bool was_suspended =
      now_ns - heartbeat_ns_ > kMinSuspensionNs || now_ns - resumed_ns_ < kMinSuspensionNs;
  if (!is_lost(peer) && (!has_exited || was_suspended)) unreachable_peers_.insert(peer);
  lost_peers_.push_back(peer);
}

bool Proxy::is_exit_confirmed(int peer) {
  const std::lock_guard lock(mutex_);
  return is_lost(peer) && !unreachable_peers_.contains(peer);
}

bool Proxy::try_poll() {
  mark_polled();
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock && poll_once();
}

// Two ranks that alternate between sending and receiving contend for their sockets. If both only send, the
// socket buffers outgrow the caches. So this sends a burst of packets, and then receives what has arrived.
bool Proxy::submit_posted_requests() {
  constexpr uint64_t kBurstPackets = 16;
  mark_polled();
  const std::lock_guard lock(mutex_);
  for (bool progressed = true; progressed;) {
    progressed = poll_once(false);
    if (pool_.acquired_count() - acquired_at_last_receive_ >= kBurstPackets) {
      for (uint64_t i = 0; i < 2 * kBurstPackets && poll_once(); ++i) progressed = true;
    }
    progressed =
        std::ranges::any_of(active_connections_, &Connection::has_entries) && (progressed || poll_once());
  }
  return std::ranges::all_of(active_connections_, &Connection::is_drained);
}

void Proxy::flush_sends() { drive_until(&Connection::is_flushed, kFlushTimeoutNs); }

bool Proxy::is_drained() {
  const std::lock_guard lock(mutex_);
  return std::ranges::all_of(active_connections_, &Connection::is_drained);
}

void Proxy::publish_status(uint32_t topic, Bytes bytes) {
  const StatusPayload payload = std::make_shared<std::vector<std::byte>>(bytes.begin(), bytes.end());
  const std::lock_guard lock(mutex_);
  for (Connection* connection : active_connections_)
    connection->status_channel().publish_status(topic, payload);
  poll_once(false);
  notify();
}

ReceivedStatus Proxy::get_received_status(uint32_t topic, int peer) {
  const std::lock_guard lock(mutex_);
  return connections_[peer]->status_channel().get_received_status(topic);
}

int64_t Proxy::get_unresponsive_ns(int peer) {
  const std::lock_guard lock(mutex_);
  return connections_[peer]->status_channel().get_unresponsive_ns();
}

void Proxy::ignore_peer(int peer) {
  const std::lock_guard lock(mutex_);
  connections_[peer]->ignore_peer();
}

void Proxy::clear_ignored_peers() {
  const std::lock_guard lock(mutex_);
  for (Connection* connection : active_connections_) connection->ignore_peer(false);
}

void Proxy::report_masked(const AbortStatus* remote_abort_status, int peer) {
  const std::lock_guard lock(mutex_);
  connections_[peer]->ignore_peer();
  connections_[peer]->requester().report_masked(remote_abort_status, {FailureCause::late, peer});
  poll_once(false);
  notify();
}

// Polls until `is_done` holds for all connections. Only a sent or received packet resets `idle_timeout_ns`,
// because a transport also reports progress for its own traffic, such as UCX's keepalives.
void Proxy::drive_until(bool (Connection::*is_done)(), int64_t idle_timeout_ns) {
  bool finished = false;
  uint64_t packet_count = 0;
  const auto poll_for_packet = [&](int64_t /*elapsed_ns*/) {
    for (bool progressed = true; progressed;) {
      const std::lock_guard lock(mutex_);
      finished = std::ranges::all_of(active_connections_, is_done);
      if (finished) return true;
      mark_polled();
      progressed = poll_once();
      const uint64_t previous_count =
          std::exchange(packet_count, received_packet_count_ + pool_.released_count());
      if (packet_count != previous_count) return true;
    }
    return false;
  };
  const PollOptions options{
      .timeout_ns = idle_timeout_ns, .spin_ns = kMinSleepNs, .max_sleep_ns = kDevicePollNs};
  while (!finished && poll_until(options, poll_for_packet)) continue;
}

void Proxy::yield_to_proxy_thread(bool in_background) {
  const std::lock_guard lock(sleep_mutex_);
  in_background_.store(in_background, std::memory_order_relaxed);
  last_polled_ns_.store(0, std::memory_order_relaxed);
  wakeup_.notify_one();
}

void Proxy::unpark() {
  if (parked_.exchange(false)) transport_->wake();
}

void Proxy::run_thread(const std::stop_token& stop_token) {
  int64_t progressed_ns = 0;
  int64_t busy_since_ns = -1;
  int64_t coalescing_ns = 0;
  while (!stopping_ && !stop_token.stop_requested()) {
    record_heartbeat();
    sleep_while_driven();
    std::unique_lock lock(mutex_);
    if (poll_once()) {
      progressed_ns = get_steady_ns();
      if (busy_since_ns < 0) busy_since_ns = progressed_ns;
      parked_ = false;
    } else if (const int64_t since_ns = std::exchange(busy_since_ns, -1);
               since_ns >= 0 && in_background_ && polled_endpoint_count_ == 0) {
      const bool is_short_burst = progressed_ns - since_ns < kTargetBusyNs;
      coalescing_ns =
          is_short_burst ? std::min(coalescing_ns + kTargetBusyNs, kMaxCoalescingNs) : coalescing_ns / 2;
      lock.unlock();
      std::unique_lock sleep_lock(sleep_mutex_);
      wakeup_.wait_for(sleep_lock, std::chrono::nanoseconds(coalescing_ns));
    } else if (polled_endpoint_count_ == 0) {
      // Entries posted soon after others accumulate during a short sleep, and do not wake the thread one by
      // one. No fence orders a producer's doorbell store before its load of `parked_`, so the first sleep
      // with `parked_` set is short too.
      const bool is_idle = get_steady_ns() - progressed_ns >= kMinSleepNs && parked_.exchange(true);
      park(lock, is_idle ? kProbeIntervalNs : kMinSleepNs);
    } else if (get_steady_ns() - progressed_ns > kDeviceSpinNs) {
      park(lock, kDevicePollNs);
    } else {
      lock.unlock();
      std::this_thread::yield();
    }
  }
}

void Proxy::sleep_while_driven() {
  std::unique_lock lock(sleep_mutex_);
  for (int64_t sleep_ns = kMinSleepNs; polled_endpoint_count_ == 0 && !stopping_;
       sleep_ns = std::min(2 * sleep_ns, kMaxSleepNs)) {
    if (get_steady_ns() - last_polled_ns_.load(std::memory_order_relaxed) >= kMinSleepNs) return;
    wakeup_.wait_for(lock, std::chrono::nanoseconds(sleep_ns));
    record_heartbeat();
  }
}

void Proxy::park(std::unique_lock<std::mutex>& lock, int64_t timeout_ns) {
  if (!transport_->prepare_sleep()) return;
  lock.unlock();
  transport_->sleep(timeout_ns);
}

}  // namespace tokenferry::transport
