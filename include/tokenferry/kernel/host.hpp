// Unchecked one-sided communication for CPU threads. Heap::peers() returns the HostPeers view.
#pragma once

#include <cstdint>

#include "tokenferry/kernel/calls.hpp"

namespace tokenferry {

// The WaitPolicy of a CPU thread: it spins, or polls the proxy if any peer is queued, and then sleeps.
// kernel/detail/wait.hpp specifies the interface.
class HostWaitPolicy {
 public:
  explicit HostWaitPolicy(const Peers& peers) : peers_(peers), spins_left_(get_spin_count()) {}

  bool spin() {
    if (spins_left_ == 0) return false;
    --spins_left_;
    peers_.any_queued() ? drive_proxy() : pause();
    return true;
  }
  static int64_t now_ns();
  void back_off(int64_t waited_ns);
  bool dead(int32_t peer) const;
  AbortStatus probe(int32_t peer) const {
    return dead(peer) ? AbortStatus{FailureCause::dead, peer} : AbortStatus{};
  }
  bool interrupted() const;
  void report_stall(const StallReport& stall, int64_t earlier_ns) const;
  bool is_blocked(int32_t peer, int64_t waited_ns) const;
  void report_masked(int32_t peer) const;
  void notify() const;
  bool submit_posted_requests() const;

 private:
  static void pause() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  int get_spin_count() const {
    constexpr int kSpinCount = 256;
    constexpr int kProxyPollCount = 32;
    if (peers_.any_queued()) return peers_.oversubscribed ? 1 : kProxyPollCount;
    return peers_.oversubscribed ? 0 : kSpinCount;
  }
  void drive_proxy();
  void sleep(int64_t waited_ns);

  const Peers& peers_;
  int spins_left_;
  int yields_ = 0;
  bool proxy_progressed_ = false;
  int64_t idle_since_ns_ = 0;
  int64_t sleep_ns_ = 0;
};

using HostPeers = Calls<HostWaitPolicy>;

}  // namespace tokenferry
