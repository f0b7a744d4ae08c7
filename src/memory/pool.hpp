// A first-fit allocator for a range of this rank's heap. Low addresses are preferred, since they are
// resident.
#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "memory/extent.hpp"
#include "memory/fork_snapshot.hpp"
#include "memory/mapping.hpp"
#include "memory/page_reclaimer.hpp"

namespace tokenferry::internal {

class CgroupMonitor;

// The memory returns to its pool when the last copy is destroyed, on any thread. It stays mapped until then.
using Lease = std::shared_ptr<std::byte>;

class Pool : public std::enable_shared_from_this<Pool> {
 public:
  static constexpr int64_t kAlignment = 256;

  struct Memory {
    std::byte* heap_base;
    Extent range;
    // Rounds leases up, so that the next batch, whose size differs slightly, reuses the same pages. For pools
    // with ample address space; it applies only while less than half of the pool is leased.
    bool overallocate;
    std::function<void(Extent)> discard;  // releases pages
    // If set, non-resident pages are leased only within the cgroup's available memory.
    std::shared_ptr<CgroupMonitor> cgroup_monitor{};
    int ranks_on_host = 1;  // the ranks that share that memory
    // Of host memory. After retire(), it keeps the pages of the remaining leases mapped.
    std::shared_ptr<Mapping> mapping{};
    bool is_shared = false;  // between processes, so that a forked child needs copies of the leases
  };

  explicit Pool(Memory memory);

  // A static batch may leave most of its lease untouched. If `written_bytes` is less than `bytes`, only that
  // many count against the cgroup's limit.
  Lease lease(int64_t bytes, int64_t written_bytes = INT64_MAX);
  // Null if the pool or the cgroup has insufficient memory.
  Lease try_lease(int64_t bytes, int64_t written_bytes = INT64_MAX);
  // Moves the bytes of `lease` from `offset` on, a multiple of kAlignment, to a lease of their own.
  Lease split(const Lease& lease, int64_t offset);
  // How many of `bytes` at `first` the cgroup can hold. `sent_bytes` is as for reserve().
  int64_t get_writable_bytes(std::byte* first, int64_t bytes, int64_t sent_bytes) const;

  int64_t get_offset(const Lease& lease) const { return lease.get() - memory_.heap_base; }
  bool contains(const void* first, int64_t bytes) const {
    const auto offset = static_cast<int64_t>(reinterpret_cast<uintptr_t>(first) -
                                             reinterpret_cast<uintptr_t>(memory_.heap_base));
    return offset >= memory_.range.offset && offset <= memory_.range.end() - bytes;
  }

  // Reserves the best extents for an output of at most `max_bytes`, until lease_reserved() or
  // cancel_reservation(). A reservation that a lost peer may still write to is never released. `sent_bytes`
  // is the size of the rows that this rank sends: if the cgroup can hold that much from every rank, one rank
  // may reserve all available memory.
  Reservation reserve(int64_t max_bytes, int64_t sent_bytes = INT64_MAX);
  // Leases `bytes` of the extent that Reservation::find_extent selects, and frees the remainder.
  Lease lease_reserved(const Reservation& reservation, int64_t bytes);
  void cancel_reservation(const Reservation& reservation);

  // Advances the page reclaimer's clock, for an owner whose calls may lease nothing.
  void note_idle_call();
  // Releases the pages that are currently free.
  void release_free_pages();
  // Releases the pages that are currently free, and the others as they become free.
  void retire();

 private:
  struct LeaseRecord {
    Extent used;
    Extent spare;  // overallocated, after `used`
  };
  struct LeaseDeleter {
    std::shared_ptr<Pool> pool;
    std::list<LeaseRecord>::iterator record;
    ForkGuard fork_guard{};

    void operator()(std::byte*) const {
      if (!fork_guard.is_forked_child()) pool->release(record);
    }
  };

  ByteRange get_range(Extent extent) const {
    return {memory_.heap_base + extent.offset, static_cast<size_t>(extent.bytes)};
  }
  int64_t get_allocation_bytes(int64_t bytes) const;
  void take_front(std::vector<Extent>::iterator free_extent, int64_t bytes);
  void add_free_extent(Extent extent);
  void reclaim_if_due();
  bool is_resident(Extent extent) const {
    return reclaimer_.get_prefix_bytes_within_budget(extent, 0) == extent.bytes;
  }
  int64_t get_reservable_nonresident_bytes(int64_t sent_bytes) const;
  bool commit(Extent extent);
  Lease make_lease(std::unique_lock<std::mutex> lock, Extent extent, int64_t used_bytes, bool is_sparse);
  Lease share_record(std::unique_lock<std::mutex> lock, LeaseRecord record);
  void release(std::list<LeaseRecord>::iterator record);
  std::vector<ByteRange> get_leased_ranges();

  Memory memory_;
  std::mutex mutex_;
  std::vector<Extent> free_extents_;  // ascending, and never adjacent
  PageReclaimer reclaimer_;
  int64_t leased_bytes_ = 0;
  std::list<LeaseRecord> leases_;
  bool retired_ = false;
  std::optional<ForkSnapshot> fork_snapshot_;
};

}  // namespace tokenferry::internal
