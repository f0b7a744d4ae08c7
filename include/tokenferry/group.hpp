// The process group: the ranks of a job.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tokenferry/bootstrap.hpp"

namespace tokenferry {

namespace internal {
class GroupImpl;
}

// Creating a group, or a heap or exchange on it, is collective: all ranks do so in the same order. Copies
// share one group, which lives as long as any copy, heap or exchange of it.
class Group {
 public:
  explicit Group(const Bootstrap& bootstrap, const GroupOptions& options = {});

  // Returns the group that `tokenferry run`, mpirun or `srun --mpi=pmix` started, or without a launcher a
  // group of size 1.
  static Group from_env(const GroupOptions& options = {});
  // Returns all `size` ranks of a new group in this process. Each rank needs its own thread.
  static std::vector<Group> for_threads(int size, const GroupOptions& options = {});

  int rank() const;
  int size() const;
  // Describes the transport to `peer`, for display: "self", "shared memory", "loopback", or for example
  // "UCX 1.22.0 tcp/eth0".
  std::string path(int64_t peer) const;
  void barrier() const;
  // Returns every rank's `numbers`, concatenated in rank order. All ranks pass the same count, at most 31.
  std::vector<int64_t> all_gather(std::span<const int64_t> numbers) const;

  // Closes this group and returns a new group of the surviving ranks, all of which must call it. A rank is
  // excluded if it has died or closed, if a wait for it timed out and it has not returned since, if any
  // caller lists it in `without`, or if it does not call shrink() within the timeout. An excluded rank gets
  // PeerError. With `require_majority`, so do the survivors if they are outnumbered by excluded ranks on
  // other hosts that are not known to be dead or closed; in a tie, the side with the lowest rank continues.
  Group shrink(std::span<const int64_t> without = {}, bool require_majority = true) const;
  // The rank of each member before the shrink() that created this group, in ascending order. For any other
  // group it is 0 to size() - 1.
  const std::vector<int>& former_ranks() const;

  // Aborts the next collective setup call, which this rank cannot make. Peers throw PeerError with `reason`.
  void refuse(std::string_view reason) const;

  // Closes the group and its heaps and exchanges. Local and thread-safe; never waits.
  void close() const;

  // Internal.
  explicit Group(std::shared_ptr<internal::GroupImpl> group_impl) : impl_(std::move(group_impl)) {}
  const std::shared_ptr<internal::GroupImpl>& group_impl() const { return impl_; }

 private:
  std::shared_ptr<internal::GroupImpl> impl_;
};

}  // namespace tokenferry
