// The only library code that the model checker replaces: how a waiting thread backs off, detects peer
// failures and is woken. These definitions replace src/heap/host_wait_policy.cpp, and the linker's --wrap
// redirects the other functions. Setup runs on ordinary threads, without a timeout.
#include <thread>

#include "backend/cpu/cpu_backend.hpp"
#include "memory/cgroup.hpp"
#include "simulator.hpp"

using model_checker::Fiber;
using model_checker::Simulator;

namespace tokenferry {

int64_t HostWaitPolicy::now_ns() { return Fiber::is_running() ? Simulator::get_instance().now_ns() : 0; }

void HostWaitPolicy::back_off(int64_t waited_ns) {
  if (Fiber::is_running()) return Simulator::get_instance().back_off(yields_++ == 0, waited_ns);
  std::this_thread::sleep_for(std::chrono::microseconds(50));
}

bool HostWaitPolicy::dead(int32_t peer) const {
  return Fiber::is_running() && Simulator::get_instance().is_dead(peer);
}

bool HostWaitPolicy::interrupted() const { return false; }

// The simulator tracks which ranks are blocked, so no status is published to peers.
void HostWaitPolicy::report_stall(const StallReport&, int64_t) const {}
bool HostWaitPolicy::is_blocked(int32_t peer, int64_t) const {
  return Simulator::get_instance().is_blocked(peer);
}
void HostWaitPolicy::report_masked(int32_t) const {}

// All peers are mapped, so there is no proxy.
void HostWaitPolicy::drive_proxy() {}
void HostWaitPolicy::notify() const {}
bool HostWaitPolicy::submit_posted_requests() const { return true; }

void wrapped_wake(uint32_t&) asm("__wrap_" WAKE_SLEEPERS);
void wrapped_wake(uint32_t&) {
  if (Fiber::is_running()) Fiber::suspend();
}

// Disables the cgroup monitor: it has a thread and is shared by all ranks, so it cannot be rolled back.
decltype(internal::CgroupMonitor::shared) wrapped_get_monitor asm("__wrap_" CGROUP_MONITOR);
std::shared_ptr<internal::CgroupMonitor> wrapped_get_monitor() { return nullptr; }

decltype(internal::make_cpu_backend) real_make_backend asm("__real_" MAKE_CPU_BACKEND);
decltype(internal::make_cpu_backend) wrapped_make_backend asm("__wrap_" MAKE_CPU_BACKEND);
std::unique_ptr<internal::Backend> wrapped_make_backend(internal::GroupImpl& group_impl,
                                                        const internal::ExchangeConfig& config) {
  std::unique_ptr<internal::Backend> backend = real_make_backend(group_impl, config);
  Simulator::get_instance().register_context(backend->context());
  return backend;
}

}  // namespace tokenferry
