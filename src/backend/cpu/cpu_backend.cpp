// The CPU backend: sizes and owns the heap and its pools, runs rounds, and reclaims idle pages.
#include "backend/cpu/cpu_backend.hpp"

#include <algorithm>
#include <cstring>

#include "backend/allocation.hpp"
#include "backend/cpu/executor.hpp"
#include "backend/cpu/float_mode.hpp"
#include "backend/cpu/staging_memory.hpp"
#include "exchange/heap_layout.hpp"
#include "memory/cgroup.hpp"

namespace tokenferry::internal {
namespace {

// Untouched pages cost nothing, so a pool may exceed the host's memory. The address space must still hold the
// heaps of all ranks many times over.
int64_t get_default_pool_bytes(const ExchangeConfig& config, int64_t ranks, int64_t ranks_on_host) {
  constexpr int64_t kAddressBudgetBytes = int64_t{1} << 38;
  const moe::ExchangeParams& params = config.params;
  const int64_t worst_batch_bytes = ranks * params.max_tokens * params.topk * params.row.bytes;
  const int64_t per_rank_bytes = config.memory_bytes / ranks_on_host * 3 / 2;
  return std::min(4 * config.memory_bytes,
                  std::max({kAddressBudgetBytes / ranks_on_host, 4 * worst_batch_bytes, per_rank_bytes}));
}

struct PoolSizes {
  int64_t batch_bytes, local_bytes;
  bool can_overallocate;
};

// Under a limit that also counts untouched pages, the default pools use at most half of what remains after
// the fixed buffers.
PoolSizes get_pool_sizes(const ExchangeConfig& config, const HeapLayout& layout, int64_t default_bytes) {
  const int64_t spare_bytes = config.heap_free_bytes - layout.heap_and_send_buffer_offsets.bytes();
  const int64_t configured_bytes = config.pool_bytes;
  if (const int64_t local_bytes = std::max(configured_bytes, default_bytes);
      !config.is_strict_overcommit && local_bytes <= spare_bytes / 4) {
    return {configured_bytes > 0 ? configured_bytes : default_bytes, local_bytes, true};
  }
  const int64_t preferred_bytes =
      layout.get_default_gpu_pool_bytes() * (config.is_strict_overcommit ? 1 : 16);
  const int64_t batch_bytes = configured_bytes > 0
                                  ? configured_bytes
                                  : std::max(std::min(preferred_bytes, spare_bytes / 3), kChunkBytes);
  const int64_t local_bytes =
      std::min(std::max(configured_bytes, preferred_bytes) / 2, (spare_bytes - batch_bytes) / 4);
  return {batch_bytes, std::max(local_bytes, kChunkBytes), false};
}

class CpuBackend final : public Backend, HostAllocator {
 public:
  CpuBackend(GroupImpl& group_impl, const ExchangeConfig& config);
  ~CpuBackend() override;

  HeapInterface& heap() const override { return *heap_; }
  int64_t get_max_staged_bytes() const override { return 2048; }
  int64_t get_max_cached_bytes() const override { return executor_.streaming_bytes(); }
  Allocator& get_default_allocator() override { return *this; }
  Lease lease_from_pool(int64_t bytes, int64_t written_bytes, Stream) override {
    return lease(*batch_pool_, bytes, written_bytes);
  }
  Lease split_lease(const Lease& lease, int64_t offset) override { return batch_pool_->split(lease, offset); }
  void fill(const Array& array, uint8_t byte, Stream) override {
    std::memset(array.data(), byte, array.bytes());
  }
  bool is_memory_limited() const override { return cgroup_monitor_ != nullptr; }
  void check_staging_memory(const RankCall& rank_call, bool is_async) const override {
    if (cgroup_monitor_)
      cpu::check_staging_memory(context_, rank_call, is_async, *cgroup_monitor_, ranks_on_host_);
  }
  bool run(std::span<const RankCall> rank_calls, moe::PhaseRange phases, Stream) override;
  void resume(Stream) override { get_counters().halted = moe::Halt::none; }
  void reclaim_pages() override;
  void mask(int32_t peer) override { tokenferry::mask<HostWaitPolicy>(context_.peers, peer); }

 private:
  moe::RoundCounters& get_counters() const { return *context_.peers.local(context_.round_counters); }
  // Large results come from `local_pool_`, which is private memory. Unlike those of malloc, its pages stay
  // resident and are checked against memory limits.
  std::shared_ptr<void> allocate(const ArraySpec& spec, Device device, Stream stream) override {
    constexpr int64_t kPageBytes = 4096;
    return spec.bytes() < kPageBytes ? HostAllocator::allocate(spec, device, stream)
                                     : lease(*local_pool_, spec.bytes());
  }
  Lease lease(Pool& pool, int64_t bytes, int64_t written_bytes = INT64_MAX) const;
  std::shared_ptr<Pool> make_pool(Symmetric<std::byte> range, bool overallocate, bool is_shared) const;
  moe::MailboxView<HostWaitPolicy> get_mailboxes(uint64_t epoch) const { return {context_, epoch, false, 0}; }
  void reclaim_send_buffer_pages();
  template <class IsSelected>
  void reclaim_idle_pages(PageReclaimer& reclaimer, int64_t& used_bytes, const moe::RowBuffers& buffers,
                          int64_t bank, IsSelected is_selected) const;

  std::vector<int32_t> placement_table_;
  moe::Report report_{};
  std::vector<moe::RankError> rank_errors_;
  std::vector<moe::Output> outputs_;
  std::shared_ptr<HostHeap> heap_;
  std::shared_ptr<Pool> local_pool_;
  std::shared_ptr<CgroupMonitor> cgroup_monitor_ = is_strict_overcommit() ? nullptr : CgroupMonitor::shared();
  int ranks_on_host_ = 1;
  std::vector<PageReclaimer> recv_buffer_reclaimers_;  // [banks]
  std::vector<PageReclaimer> send_buffer_reclaimers_;
  cpu::Executor executor_;
};

CpuBackend::CpuBackend(GroupImpl& group_impl, const ExchangeConfig& config)
    : placement_table_(config.placement_table),
      rank_errors_(group_impl.size()),
      outputs_(group_impl.size()),
      recv_buffer_reclaimers_(config.params.get_bank_count()),
      send_buffer_reclaimers_(config.params.get_bank_count()),
      executor_({config.workers, moe::Combine::kMaxBiases + config.params.topk + group_impl.size(),
                 config.kernels, cpu::get_streaming_threshold_bytes(group_impl.ranks_on_machine())}) {
  const HeapLayout layout(config, group_impl.size(), group_impl.any_queued());
  context_ = layout.context;
  context_.placement.table = placement_table_.data();
  context_.report = &report_;
  context_.rank_errors = rank_errors_.data();
  context_.outputs = outputs_.data();

  OffsetAllocator offsets = layout.heap_and_send_buffer_offsets;
  const auto take_pool = [&](int64_t bytes) {
    return offsets.allocate<std::byte>(round_up(bytes, Pool::kAlignment), kChunkBytes);
  };
  const PoolSizes sizes =
      get_pool_sizes(config, layout,
                     get_default_pool_bytes(config, group_impl.size(),
                                            group_impl.local_peers().get_host_size_range().first));
  const auto batch_range = take_pool(sizes.batch_bytes);
  const auto local_range = take_pool(sizes.local_bytes);

  heap_ = group_impl.make_heap(kCreateExchange, offsets.bytes());
  context_.peers = heap_->peers();
  context_.peers.masking = config.params.masking;
  executor_.set_local_heap({heap_->base(), static_cast<size_t>(offsets.bytes())});
  get_counters() = {};
  ranks_on_host_ = group_impl.local_peers().get_host_rank_count(group_impl.rank());
  batch_pool_ = make_pool(batch_range, sizes.can_overallocate && config.pool_bytes == 0, /*is_shared=*/true);
  const int64_t max_private_bytes = round_up(get_free_data_bytes() / 4 + 1, kChunkBytes);
  local_pool_ = make_pool(local_range.slice(0, std::min(local_range.count, max_private_bytes)),
                          sizes.can_overallocate, /*is_shared=*/false);
}

// Results and peers may keep the segment alive indefinitely, so all other pages are released now.
CpuBackend::~CpuBackend() {
  heap_->close();
  const int64_t first = context_.scales.offset_bytes;
  const Symmetric<std::byte> last =
      context_.peers.any_queued() ? context_.send_buffers.all : context_.recv_buffers.all;
  if (heap_->is_drained()) heap_->discard(first, last.offset_bytes + last.count - first);
  batch_pool_->retire();
  local_pool_->retire();
}

Lease CpuBackend::lease(Pool& pool, int64_t bytes, int64_t written_bytes) const {
  if (Lease lease = pool.try_lease(bytes, written_bytes)) return lease;
  // Under a cgroup limit, the pools' free but resident pages may be what prevents the allocation.
  batch_pool_->release_free_pages();
  local_pool_->release_free_pages();
  if (cgroup_monitor_) cgroup_monitor_->invalidate();
  return pool.lease(bytes, written_bytes);
}

std::shared_ptr<Pool> CpuBackend::make_pool(Symmetric<std::byte> range, bool overallocate,
                                            bool is_shared) const {
  if (!is_shared) Segment::make_private({range.in(heap_->base()), static_cast<size_t>(range.count)});
  const auto discard = [base = heap_->base(), is_shared](Extent extent) {
    (is_shared ? Segment::discard
               : Segment::discard_private)({base + extent.offset, static_cast<size_t>(extent.bytes)});
  };
  return std::make_shared<Pool>(Pool::Memory{heap_->base(),
                                             {range.offset_bytes, range.count},
                                             overallocate,
                                             discard,
                                             cgroup_monitor_,
                                             ranks_on_host_,
                                             heap_->mapping(),
                                             is_shared});
}

bool CpuBackend::run(std::span<const RankCall> rank_calls, moe::PhaseRange phases, Stream) {
  const cpu::DefaultFloatMode float_mode;
  for (moe::PhaseRange step = rank_calls.size() == 1 ? phases : phases.slice_until_next_wait(phases.first);
       !step.empty(); step = phases.slice_until_next_wait(step.last)) {
    for (const RankCall& rank_call : rank_calls) {
      auto& rank = static_cast<CpuBackend&>(*rank_call.backend);
      std::visit([&](const auto& call) { moe::run_phases(rank.executor_, rank.context_, call, step); },
                 rank_call.call);
    }
  }
  if (!context_.peers.any_queued() || report_.result == moe::RoundStatus::exchange_failed) return true;
  if (phases.first == moe::kSend) reclaim_send_buffer_pages();
  if (phases.last == moe::kReceive) return true;  // the rest of the round follows immediately
  // Rows of later rounds may be queued behind this round's; the proxy thread sends those.
  if (get_counters().received_epoch == get_counters().started_epoch || !phases.is_async())
    heap_->flush_sends();
  if (get_counters().received_epoch < get_counters().started_epoch) heap_->yield_to_proxy_thread();
  return true;
}

// A sender does not write to the bank that it used in the round that just ended until it has this rank's next
// header, so that bank is safe to reclaim. It may be writing to its other banks.
void CpuBackend::reclaim_pages() {
  local_pool_->note_idle_call();
  const auto mailboxes = get_mailboxes(get_counters().received_epoch);
  reclaim_idle_pages(recv_buffer_reclaimers_[mailboxes.bank()], report_.recv_buffer_bytes,
                     context_.recv_buffers, mailboxes.bank(), [&](int64_t slot) {
                       return context_.params.invariant ||
                              mailboxes.get_sender_bank(slot) == mailboxes.bank();
                     });
}

// The bank was free before this round, and the range that this round wrote counts as used. A masked peer's
// slot is skipped, since the transport may still read it.
void CpuBackend::reclaim_send_buffer_pages() {
  const int32_t bank = get_mailboxes(get_counters().started_epoch).bank();
  reclaim_idle_pages(
      send_buffer_reclaimers_[bank], report_.send_buffer_bytes, context_.send_buffers, bank,
      [&](int64_t slot) { return !context_.peers.masked(slot + (slot >= context_.peers.rank ? 1 : 0)); });
}

template <class IsSelected>
void CpuBackend::reclaim_idle_pages(PageReclaimer& reclaimer, int64_t& used_bytes,
                                    const moe::RowBuffers& buffers, int64_t bank,
                                    IsSelected is_selected) const {
  reclaimer.use({0, std::min(std::exchange(used_bytes, 0), buffers.slot_bytes)});
  if (!reclaimer.is_sweep_due()) return;
  const Extent whole_slot{0, buffers.slot_bytes};
  reclaimer.sweep({&whole_slot, 1}, [&](Extent idle) {
    for (int64_t slot = 0; slot < buffers.slot_count; ++slot) {
      if (is_selected(slot)) heap_->discard(buffers.offset(bank, slot) + idle.offset, idle.bytes);
    }
  });
}

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(GroupImpl& group_impl, const ExchangeConfig& config) {
  return std::make_unique<CpuBackend>(group_impl, config);
}

}  // namespace tokenferry::internal
