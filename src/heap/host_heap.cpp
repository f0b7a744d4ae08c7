// The control words, waits and failure handling of a heap in host memory.
#include "heap/host_heap.hpp"

#include <algorithm>
#include <cstring>

#include "fault/peer_error.hpp"
#include "tokenferry/error.hpp"

namespace tokenferry::internal {
namespace {

OffsetAllocator allocate_control_words(Peers& peers) {
  OffsetAllocator offsets;
  peers.barriers = offsets.allocate<Signal>(peers.size);
  peers.abort_statuses = offsets.allocate<AbortStatus>(peers.size);
  peers.sleep_flag = offsets.allocate<uint32_t>(1);
  peers.wait_counters = offsets.allocate<WaitCounters>(peers.size);
  peers.masks = offsets.allocate<Mask>(peers.size);
  return offsets;
}

}  // namespace

OffsetAllocator make_offset_allocator(int size) {
  Peers peers{};
  peers.size = size;
  return allocate_control_words(peers);
}

HostHeap::HostHeap(std::shared_ptr<const Segment> segment, std::vector<std::byte*> bases, int rank,
                   WaitContext wait_context)
    : segment_(std::move(segment)),
      wait_context_(std::move(wait_context)),
      bases_(std::move(bases)),
      failure_causes_(bases_.size()) {
  peers_.rank = rank;
  peers_.size = static_cast<int32_t>(bases_.size());
  peers_.bases = bases_.data();
  peers_.timeout_ns = wait_context_.timeout_ns();
  peers_.failure_causes = failure_causes_.data();
  peers_.host = &wait_context_;
  peers_.oversubscribed = wait_context_.oversubscribed;
  allocate_control_words(peers_);
}

HostHeap::~HostHeap() { close(); }

transport::MemoryRegion HostHeap::get_region(int64_t bytes) const {
  return {base(), bytes, segment_, nullptr, peers_.abort_statuses, peers_.local(peers_.sleep_flag)};
}

void HostHeap::set_attachment(Attachment attachment) {
  attachment_ = std::move(attachment);
  peers_.queues = attachment_.queues.data();
  peers_.queue_count = static_cast<int32_t>(attachment_.queues.size()) / peers_.size;
  peers_.transport_base = base();
  peers_.remote_abort_status = attachment_.endpoint->remote_abort_status();
}

void HostHeap::copy(void* to, const void* from, int64_t bytes) { std::memmove(to, from, bytes); }

void HostHeap::wait(Symmetric<Signal> word, uint64_t epoch, int writer) {
  check_open();
  if (!peers_.wait(word, epoch, writer)) throw_failure("wait", epoch);
}

void HostHeap::barrier(std::string_view call) {
  check_open();
  if (!peers_.barrier()) throw_failure(call, peers_.barriers_entered());
  flush_sends();
}

void HostHeap::throw_unusable() {
  if (fork_guard_.is_forked_child()) throw std::runtime_error("a forked child cannot use its parent's group");
  {
    const std::lock_guard lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
  }
  if (Peers::is_close(peers_.get_abort_status(peers_.rank), peers_.rank))
    throw std::runtime_error("this group, heap or exchange is closed");
  throw_failure("an earlier call", 0);
}

void HostHeap::throw_failure(std::string_view call, uint64_t round) {
  throw_failure(failure_causes_.data(), call, round, attachment_.fault());
}

void HostHeap::throw_failure(AbortStatus* failure_causes, std::string_view call, uint64_t round,
                             Status fault) {
  const int rank = peers_.rank;
  std::vector<AbortStatus> causes(peers_.size);
  for (int peer = 0; peer < peers_.size; ++peer) causes[peer] = std::atomic_ref(failure_causes[peer]).load();
  if (fault != Status::ok) causes[rank] = {FailureCause::transfer_failed, rank};
  const auto first = std::ranges::find_if(
      causes, [](AbortStatus abort_status) { return abort_status.cause != FailureCause::none; });
  const AbortStatus reason =
      first != causes.end() ? *first : causes[rank] = {FailureCause::interrupted, rank};

  const std::string call_description = format_call(call, round);
  const std::lock_guard lock(mutex_);
  publish_abort<HostWaitPolicy>(peers_, reason);  // a wait on a GPU has aborted only the GPU heap
  if (listener_) listener_(reason);
  if (causes[rank].cause == FailureCause::interrupted) {
    failure_ = std::make_exception_ptr(
        std::runtime_error(call_description + " was interrupted; the heap is no longer usable"));
    throw Interrupted(call_description + " was interrupted");
  }
  failure_ = make_peer_error(causes, call_description, wait_context_, fault);
  std::rethrow_exception(failure_);
}

void HostHeap::close() {
  if (fork_guard_.is_forked_child()) return;
  publish_abort<HostWaitPolicy>(peers_, {FailureCause::closed, peers_.rank});
  const std::lock_guard lock(mutex_);
  if (listener_) listener_({FailureCause::closed, peers_.rank});
}

void HostHeap::set_abort_listener(std::function<void(AbortStatus)> listener) {
  const std::lock_guard lock(mutex_);
  listener_ = std::move(listener);
}

}  // namespace tokenferry::internal
