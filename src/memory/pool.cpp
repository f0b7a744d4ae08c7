// The pool's free list, reservations and cgroup accounting.
#include "memory/pool.hpp"

#include <algorithm>
#include <bit>
#include <format>

#include "memory/cgroup.hpp"
#include "tokenferry/error.hpp"

namespace tokenferry::internal {

Pool::Pool(Memory memory)
    : memory_(std::move(memory)), free_extents_{memory_.range}, reclaimer_(memory_.range.offset) {
  if (memory_.is_shared) fork_snapshot_.emplace([this] { return get_leased_ranges(); });
}

int64_t Pool::get_allocation_bytes(int64_t bytes) const {
  bytes = round_up(std::max<int64_t>(bytes, 1), kAlignment);
  return memory_.overallocate && leased_bytes_ < memory_.range.bytes / 2
             ? static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes + bytes / 4)))
             : bytes;
}

void Pool::take_front(std::vector<Extent>::iterator free_extent, int64_t bytes) {
  *free_extent = {free_extent->offset + bytes, free_extent->bytes - bytes};
  if (free_extent->bytes == 0) free_extents_.erase(free_extent);
}

void Pool::add_free_extent(Extent extent) {
  if (extent.bytes == 0) return;
  auto next = std::ranges::lower_bound(free_extents_, extent.offset, {}, &Extent::offset);
  if (next != free_extents_.end() && next->offset == extent.end()) {
    *next = {extent.offset, extent.bytes + next->bytes};
  } else {
    next = free_extents_.insert(next, extent);
  }
  if (next != free_extents_.begin() && next[-1].end() == next->offset) {
    next[-1].bytes += next->bytes;
    free_extents_.erase(next);
  }
}

Lease Pool::lease(int64_t bytes, int64_t written_bytes) {
  if (Lease lease = try_lease(bytes, written_bytes)) return lease;
  const std::lock_guard lock(mutex_);
  if (memory_.cgroup_monitor &&
      std::ranges::any_of(free_extents_, [&](const Extent& candidate) { return candidate.bytes >= bytes; })) {
    throw OutOfMemory(std::format("a result needs {} bytes, but {}, hold fewer results, or send fewer tokens",
                                  std::min(bytes, written_bytes),
                                  memory_.cgroup_monitor->measure().description));
  }
  throw OutOfMemory(
      std::format("a result of {} bytes does not fit into what is left of a pool of {}: hold fewer results, "
                  "or raise pool_bytes",
                  bytes, memory_.range.bytes));
}

Lease Pool::try_lease(int64_t bytes, int64_t written_bytes) {
  std::unique_lock lock(mutex_);
  reclaim_if_due();
  const auto free_extent =
      std::ranges::find_if(free_extents_, [&](const Extent& candidate) { return candidate.bytes >= bytes; });
  if (free_extent == free_extents_.end()) return nullptr;
  const bool is_sparse = written_bytes < bytes;
  if (is_sparse ? get_writable_bytes(memory_.heap_base + free_extent->offset, written_bytes, written_bytes) <
                      written_bytes
                : !commit({free_extent->offset, bytes}))
    return nullptr;
  const Extent extent{free_extent->offset, std::min(free_extent->bytes, get_allocation_bytes(bytes))};
  take_front(free_extent, extent.bytes);
  return make_lease(std::move(lock), extent, bytes, is_sparse);
}

// The reclaimer does not know which pages of a sparse lease were written, so near the limit this asks the
// kernel.
int64_t Pool::get_writable_bytes(std::byte* first, int64_t bytes, int64_t sent_bytes) const {
  constexpr int64_t kMinBudgetBytesWithoutScan = int64_t{1} << 30;
  const int64_t budget_bytes = get_reservable_nonresident_bytes(sent_bytes);
  if (budget_bytes >= bytes) return bytes;
  if (budget_bytes >= kMinBudgetBytesWithoutScan && sent_bytes <= budget_bytes / memory_.ranks_on_host)
    return budget_bytes;
  return std::min(bytes, budget_bytes + count_resident_prefix_bytes({first, static_cast<size_t>(bytes)}));
}

// Returns false if the cgroup cannot hold the pages of `extent`. If the host's ranks together might exceed
// the limit, the pages are committed now, in steps, so that each rank observes the usage of the others.
bool Pool::commit(Extent extent) {
  constexpr int64_t kStepBytes = int64_t{2} << 20;
  if (!memory_.cgroup_monitor || is_resident(extent)) return true;
  for (Extent remainder = extent; remainder.bytes > 0;) {
    const int64_t available_bytes = memory_.cgroup_monitor->measure().free_bytes;
    if (reclaimer_.get_prefix_bytes_within_budget(remainder, available_bytes / memory_.ranks_on_host) ==
        remainder.bytes)
      break;
    if (reclaimer_.get_prefix_bytes_within_budget(remainder, available_bytes) < remainder.bytes) {
      reclaimer_.use({extent.offset, remainder.offset - extent.offset});  // so that they can be reclaimed
      return false;
    }
    const int64_t step = std::min(kStepBytes, remainder.bytes);
    commit_pages(get_range({remainder.offset, step}));
    remainder = {remainder.offset + step, remainder.bytes - step};
  }
  return true;
}

int64_t Pool::get_reservable_nonresident_bytes(int64_t sent_bytes) const {
  if (!memory_.cgroup_monitor) return INT64_MAX;
  const int64_t available_bytes = memory_.cgroup_monitor->get_cached_free_bytes();
  const int64_t bytes_per_rank = available_bytes / memory_.ranks_on_host;
  return sent_bytes <= bytes_per_rank ? available_bytes : bytes_per_rank;
}

Reservation Pool::reserve(int64_t max_bytes, int64_t sent_bytes) {
  const std::lock_guard lock(mutex_);
  reclaim_if_due();
  const int64_t nonresident_bytes = get_reservable_nonresident_bytes(sent_bytes);
  // Keeps the largest extents up to the first that fits `max_bytes`; a later one would never be selected.
  Reservation reservation{};
  for (Extent free_extent : free_extents_) {
    free_extent.bytes = reclaimer_.get_prefix_bytes_within_budget(
        {free_extent.offset, std::min(free_extent.bytes, get_allocation_bytes(max_bytes))},
        nonresident_bytes);
    Extent* smallest = std::ranges::min_element(reservation.extents, {}, &Extent::bytes);
    if (free_extent.bytes > smallest->bytes) {
      std::shift_left(smallest, std::end(reservation.extents), 1);
      reservation.extents[Reservation::kExtents - 1] = free_extent;
    }
    if (free_extent.bytes >= max_bytes) break;
  }
  for (const Extent& extent : reservation.extents) {
    if (extent.bytes == 0) continue;
    take_front(std::ranges::lower_bound(free_extents_, extent.offset, {}, &Extent::offset), extent.bytes);
  }
  return reservation;
}

Lease Pool::lease_reserved(const Reservation& reservation, int64_t bytes) {
  std::unique_lock lock(mutex_);
  Reservation remainder = reservation;
  Extent& chosen = remainder.extents[reservation.find_extent(bytes)];
  const Extent extent{chosen.offset, std::min(chosen.bytes, get_allocation_bytes(bytes))};
  chosen = {extent.end(), chosen.bytes - extent.bytes};
  for (const Extent& unused : remainder.extents) add_free_extent(unused);
  return make_lease(std::move(lock), extent, bytes, /*is_sparse=*/false);
}

void Pool::cancel_reservation(const Reservation& reservation) {
  const std::lock_guard lock(mutex_);
  for (const Extent& extent : reservation.extents) add_free_extent(extent);
  if (!memory_.cgroup_monitor) return;
  reclaimer_.release_free_pages(free_extents_, memory_.discard);  // the round may have run out of memory
  memory_.cgroup_monitor->invalidate();
}

Lease Pool::make_lease(std::unique_lock<std::mutex> lock, Extent extent, int64_t used_bytes, bool is_sparse) {
  if (extent.bytes > 0 && reclaimer_.use({extent.offset, used_bytes}, is_sparse) && memory_.cgroup_monitor)
    memory_.cgroup_monitor->invalidate();
  leased_bytes_ += extent.bytes;
  const Extent used{extent.offset, std::min(round_up(used_bytes, kAlignment), extent.bytes)};
  return share_record(std::move(lock), {used, {used.end(), extent.bytes - used.bytes}});
}

Lease Pool::share_record(std::unique_lock<std::mutex> lock, LeaseRecord record) {
  const auto position = leases_.insert(leases_.end(), record);
  lock.unlock();  // the shared_ptr constructor calls the deleter if it throws
  return {memory_.heap_base + record.used.offset, LeaseDeleter{shared_from_this(), position}};
}

Lease Pool::split(const Lease& lease, int64_t offset) {
  std::unique_lock lock(mutex_);
  Extent& front = std::get_deleter<LeaseDeleter>(lease)->record->used;
  const Extent back{front.offset + offset, front.bytes - offset};
  front.bytes = offset;
  return share_record(std::move(lock), {back, {}});
}

void Pool::release(std::list<LeaseRecord>::iterator record) {
  std::unique_lock<std::recursive_mutex> fork_lock;
  std::unique_lock lock(mutex_);
  if (retired_) {  // this may unmap pages that a fork is copying
    lock.unlock();
    fork_lock = std::unique_lock(get_fork_mutex());
    lock.lock();
  }
  const auto [used, spare] = *record;
  leases_.erase(record);
  if (retired_) {
    memory_.discard(used);
    if (memory_.mapping) memory_.mapping->release(get_range(used));
    return;
  }
  add_free_extent(spare);
  add_free_extent(used);
  leased_bytes_ -= used.bytes + spare.bytes;
}

std::vector<ByteRange> Pool::get_leased_ranges() {
  const std::lock_guard lock(mutex_);
  std::vector<ByteRange> ranges;
  ranges.reserve(leases_.size());
  for (const LeaseRecord& record : leases_) ranges.push_back(get_range(record.used));
  return ranges;
}

void Pool::reclaim_if_due() {
  if (reclaimer_.is_sweep_due()) reclaimer_.sweep(free_extents_, memory_.discard);
}

void Pool::note_idle_call() {
  const std::lock_guard lock(mutex_);
  reclaimer_.use({memory_.range.offset, 0});
  reclaim_if_due();
}

void Pool::release_free_pages() {
  const std::lock_guard lock(mutex_);
  reclaimer_.release_free_pages(free_extents_, memory_.discard);
}

void Pool::retire() {
  const std::lock_guard lock(mutex_);
  memory_.cgroup_monitor = nullptr;  // outstanding leases must not keep its thread running
  retired_ = true;
  for (const auto& [used, spare] : leases_) {
    add_free_extent(spare);
    if (memory_.mapping) memory_.mapping->retain(get_range(used));
  }
  for (const Extent& free_extent : free_extents_) memory_.discard(free_extent);
}

}  // namespace tokenferry::internal
