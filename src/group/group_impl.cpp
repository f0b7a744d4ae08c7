// Group creation, heap creation, and the all-gather over the control heap.
#include "group/group_impl.hpp"

#include <sched.h>

#include <algorithm>
#include <cstring>
#include <format>
#include <fstream>
#include <numeric>

#include "base/limits.hpp"
#include "tokenferry/error.hpp"

namespace tokenferry::internal {
namespace {

using bootstrap::StepResult;

constexpr std::string_view kCreateGroup = "making a group (tokenferry " TOKENFERRY_VERSION ")";

// What each rank contributes to the first all-gather.
struct RankInfo {
  int rank;
  TransportConfig::Kind transport;
  int shm_domain;
  std::array<char, 36> boot_id;
  cpu_set_t cpus;
};

// Each core counts as 1 / (the number of ranks on this machine whose affinity mask includes it).
double get_core_share(const std::vector<RankInfo>& infos, const RankInfo& local_info) {
  double core_share = 0;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    const auto may_run = [&](const RankInfo& info) {
      return info.boot_id == local_info.boot_id && CPU_ISSET(cpu, &info.cpus);
    };
    if (may_run(local_info)) core_share += 1.0 / static_cast<double>(std::ranges::count_if(infos, may_run));
  }
  return core_share + 1e-6;  // so that 1/3 + 1/3 + 1/3 truncates to 1
}

}  // namespace

GroupImpl::GroupImpl(const Bootstrap& bootstrap, const GroupOptions& options,
                     std::optional<TransportConfig> transport_config, std::vector<int> former_ranks)
    : rank_(bootstrap.rank),
      size_(bootstrap.size),
      wait_context_{options},
      former_ranks_(std::move(former_ranks)) {
  check_range("size", size_, 1, kMaxRanks);
  check_range("rank", rank_, 0, size_ - 1);
  if (size_ > 1 && !bootstrap.all_gather) throw std::invalid_argument("several ranks need an all_gather");
  if (former_ranks_.empty()) {
    former_ranks_.resize(size_);
    std::iota(former_ranks_.begin(), former_ranks_.end(), 0);
  }
  discover_peers(bootstrap, std::move(transport_config));

  OffsetAllocator offsets = make_offset_allocator(size_);
  step_results_ = offsets.allocate<StepResult>(int64_t{2} * size_);
  const auto slots = offsets.allocate<StatusTable::StatusSlots>(1);
  const int64_t bytes = round_up(offsets.bytes(), kChunkBytes);
  wait_context_.control_segment =
      local_peers_->share_segment(bootstrap, kCreateGroup, bytes * local_peers_->get_host_rank_count(rank_));
  // Closing any descriptor of a file releases the process's locks on it. So the lock is taken in a later
  // step, after ranks that are threads have closed their duplicates.
  bootstrap::agree(bootstrap, kCreateGroup, [&] { wait_context_.control_segment->lock_liveness(rank_); });
  // If any rank has a queued peer, every rank has one.
  if (std::ranges::count(queued_, true) > 0) {
    wait_context_.proxy =
        start_proxy(bootstrap, kCreateGroup, transport_config_, *local_peers_, queued_, wait_context_);
    wait_context_.proxy->set_short_shutdown_timeout(true);
  }
  std::vector<StatusTable::StatusSlots*> all_slots;
  for (std::byte* base : get_heap_bases(*wait_context_.control_segment, bytes))
    all_slots.push_back(base != nullptr ? slots.in(base) : nullptr);
  wait_context_.failure_detector = std::make_shared<FailureDetector>(
      std::make_shared<StatusTable>(rank_, all_slots, wait_context_.control_segment, wait_context_.proxy),
      options);
  heap_ = open_heap(bootstrap, kCreateGroup, wait_context_.control_segment, bytes, {});
}

// The queued group shares the parent's control heap and status table, but has its own proxy.
GroupImpl::GroupImpl(GroupImpl& parent, std::string_view call)
    : rank_(parent.rank_),
      size_(parent.size_),
      cores_(parent.cores_),
      ranks_on_machine_(parent.ranks_on_machine_),
      transport_config_(parent.transport_config_),
      wait_context_(parent.wait_context_),
      local_peers_(parent.local_peers_),
      queued_(size_, true),
      former_ranks_(parent.former_ranks_),
      step_results_(parent.step_results_),
      heap_(parent.heap_) {
  queued_[rank_] = false;
  if (local_peers_->get_host_rank_count(rank_) == size_)
    transport_config_.kind = TransportConfig::Kind::loopback;
  wait_context_.proxy = start_proxy(parent.make_heap_bootstrap(call), call, transport_config_, *local_peers_,
                                    queued_, wait_context_);
}

GroupImpl& GroupImpl::get_queued_group(std::string_view call, std::string_view reason) {
  if (queued_group_) return *queued_group_;
  std::unique_ptr<GroupImpl> group_impl(new GroupImpl(*this, call));
  if (rank_ == 0)
    wait_context_.failure_detector->warn(
        std::format("{}, so GPU transfers go through host memory, which is slower", reason));
  const std::lock_guard lock(mutex_);
  return *(queued_group_ = std::move(group_impl));
}

std::shared_ptr<GroupImpl> GroupImpl::create(const Bootstrap& bootstrap, const GroupOptions& options,
                                             std::optional<TransportConfig> transport_config) {
  auto group_impl = make_fork_safe<GroupImpl>(bootstrap, options, std::move(transport_config));
  group_impl->heap_->barrier(kCreateGroup);
  group_impl->mark_established();
  return group_impl;
}

void GroupImpl::discover_peers(const Bootstrap& bootstrap, std::optional<TransportConfig> transport_config) {
  const std::vector<RankInfo> infos = bootstrap::agree(bootstrap, kCreateGroup, [&] {
    for (const auto& [name, duration] : {std::pair("timeout", wait_context_.options.timeout),
                                         {"warn_after", wait_context_.options.warn_after}}) {
      if (!(duration.count() > 0))
        throw std::invalid_argument(
            std::format("{} is {:g} s, but must be positive", name, duration.count()));
    }
    transport_config_ = transport_config ? std::move(*transport_config) : TransportConfig::from_env(rank_);
    RankInfo info{rank_, transport_config_.kind, transport_config_.shm_domain, {}, {}};
    std::ifstream("/proc/sys/kernel/random/boot_id").read(info.boot_id.data(), info.boot_id.size());
    check_syscall(::sched_getaffinity(0, sizeof(info.cpus), &info.cpus), "sched_getaffinity");
    return info;
  });
  for (int rank = 0; rank < size_; ++rank) {
    if (infos[rank].rank == rank) continue;
    throw std::invalid_argument(
        std::format("all_gather returned rank {} at index {}; expected rank order", infos[rank].rank, rank));
  }
  bootstrap::check_same(infos, "TOKENFERRY_TRANSPORT", [](const RankInfo& info) {
    return TransportConfig::get_env_value(info.transport, info.shm_domain);
  });
  const double core_share = get_core_share(infos, infos[rank_]);
  cores_ = std::max(1, static_cast<int>(core_share));
  wait_context_.oversubscribed = core_share < 1;
  ranks_on_machine_ = static_cast<int>(std::ranges::count(infos, infos[rank_].boot_id, &RankInfo::boot_id));

  local_peers_ = std::make_shared<LocalPeers>(bootstrap, kCreateGroup);
  for (const RankInfo& info : infos)
    queued_.push_back(!local_peers_->includes(info.rank) || info.shm_domain != transport_config_.shm_domain);
}

std::string GroupImpl::path(int peer) const {
  return peer == rank_ ? "self" : mapped(peer) ? "shared memory" : wait_context_.proxy->path(peer);
}

// The heaps of a host's ranks are contiguous in `segment`, in rank order.
std::vector<std::byte*> GroupImpl::get_heap_bases(const Segment& segment, int64_t bytes) const {
  std::vector<std::byte*> bases(size_);
  std::byte* next = segment.base();
  for (int peer = 0; peer < size_; ++peer) {
    if (mapped(peer)) bases[peer] = next;
    if (local_peers_->includes(peer)) next += bytes;
  }
  return bases;
}

std::shared_ptr<HostHeap> GroupImpl::open_heap(const Bootstrap& bootstrap, std::string_view call,
                                               std::shared_ptr<const Segment> segment, int64_t bytes,
                                               transport::RingConfig rings) {
  std::vector<std::byte*> bases = get_heap_bases(*segment, bytes);
  auto heap = make_fork_safe<HostHeap>(std::move(segment), std::move(bases), rank_, wait_context_);
  if (wait_context_.proxy)
    heap->set_attachment(attach(
        bootstrap, call, [&] { return heap->get_region(bytes); }, rings,
        transport::HeapEndpoint::allocate_host_memory));
  return heap;
}

Attachment GroupImpl::attach(std::string_view call,
                             const std::function<transport::MemoryRegion()>& make_region,
                             transport::RingConfig rings, const transport::HeapEndpoint::Allocate& allocate) {
  return wait_context_.proxy ? attach(make_heap_bootstrap(call), call, make_region, rings, allocate)
                             : Attachment();
}

Attachment GroupImpl::attach(const Bootstrap& bootstrap, std::string_view call,
                             const std::function<transport::MemoryRegion()>& make_region,
                             transport::RingConfig rings,
                             const transport::HeapEndpoint::Allocate& allocate) const {
  rings.initial_ring_index = transport_config_.initial_ring_index;
  return internal::attach(bootstrap, call, [&] {
    return std::make_unique<transport::HeapEndpoint>(wait_context_.proxy, make_region(), rings, allocate);
  });
}

Bootstrap GroupImpl::make_heap_bootstrap(std::string_view call) {
  heap_->check_open();
  const auto all_gather = [this, call](std::span<const std::byte> local, std::span<std::byte> all) {
    const HostPeers& peers = heap_->peers();
    for (size_t offset = 0; offset < local.size(); offset += sizeof(StepResult)) {
      const auto bytes = static_cast<int64_t>(std::min(local.size() - offset, sizeof(StepResult)));
      const auto bank =
          step_results_.slice(static_cast<int64_t>(peers.barriers_entered() % 2) * size_, size_);
      for (int peer = 0; peer < size_; ++peer)
        peers.put_nbi(bank[rank_].as_bytes().slice(0, bytes), local.data() + offset, peer);
      heap_->barrier(call);
      for (int peer = 0; peer < size_; ++peer)
        std::memcpy(all.data() + peer * local.size() + offset, peers.local(bank[peer]), bytes);
    }
    wait_context_.failure_detector->clear_failures();
    if (wait_context_.proxy) wait_context_.proxy->clear_ignored_peers();
  };
  return {rank_, size_, all_gather};
}

std::shared_ptr<HostHeap> GroupImpl::make_heap(std::string_view call, int64_t bytes_per_rank,
                                               const transport::RingConfig& rings) {
  if (const int max_host_ranks = local_peers_->get_host_size_range().second;
      bytes_per_rank > kMaxHeapBytes / max_host_ranks) {
    throw OutOfMemory(
        std::format("{} needs {} bytes of address space for each of a host's {} ranks, but the limit is {} "
                    "for all together",
                    call, bytes_per_rank, max_host_ranks, kMaxHeapBytes));
  }
  const int64_t bytes = round_up(bytes_per_rank, kChunkBytes);
  const Bootstrap bootstrap = make_heap_bootstrap(call);
  auto segment =
      local_peers_->share_segment(bootstrap, call, bytes * local_peers_->get_host_rank_count(rank_));
  auto heap = open_heap(bootstrap, call, std::move(segment), bytes, rings);
  // This barrier may fail on some ranks only. They then notify the others by closing the new heap.
  heap_->barrier(call);
  const std::lock_guard lock(mutex_);
  std::erase_if(heaps_, [](const auto& other) { return other.expired(); });
  heaps_.push_back(heap);
  return heap;
}

void GroupImpl::refuse(std::string_view reason) {
  bootstrap::all_gather_step(make_heap_bootstrap("an aborted call"),
                             {.failure = FixedString(std::format("failed: {}", reason))});
}

void GroupImpl::revoke() {
  if (fork_guard_.is_forked_child()) throw std::runtime_error("a forked child cannot use its parent's group");
  if (closed_.exchange(true)) throw std::runtime_error("this group is closed");
  close_heaps();
}

void GroupImpl::close() {
  if (fork_guard_.is_forked_child()) return;
  closed_ = true;
  wait_context_.failure_detector->report_close();
  close_heaps();
}

void GroupImpl::close_heaps() {
  heap_->close();
  const std::lock_guard lock(mutex_);
  for (const auto& other : heaps_) {
    if (const auto heap = other.lock()) heap->close();
  }
  if (queued_group_) queued_group_->close_heaps();
}

}  // namespace tokenferry::internal
