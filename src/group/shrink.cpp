// The shrink protocol. Each rank publishes the set of excluded ranks. That set only grows, and absorbs the
// sets of all ranks that are still included, so the sets converge. The ranks then create the new group, and
// retry if the set grows meanwhile. The sets on which one rank has agreed are nested, so their size
// identifies the attempt.
//
// After a network partition each side would agree on its own set. So only a majority of the ranks that may
// belong to another group continues.
#include "group/shrink.hpp"

#include <bitset>
#include <format>

#include "base/limits.hpp"
#include "base/poll.hpp"
#include "tokenferry/error.hpp"

namespace tokenferry::internal {
namespace {

using RankSet = std::bitset<kMaxRanks>;

struct ExclusionSet {
  RankSet excluded;
  bool ready;  // the publisher has created the group of all ranks that are not excluded
};

// A chunk of one rank's all-gather input. A rank is at most one chunk ahead, so two topics alternate.
struct GatherChunk {
  uint64_t attempt;
  uint64_t sequence;
  std::array<std::byte, StatusTable::kMaxValueBytes - 16> bytes;
};

// Not a std::exception, which bootstrap::agree would catch as a failure of its step.
struct RetryShrink {};

constexpr int64_t kMaxShrinkSleepNs = 5'000'000;

[[noreturn]] void throw_left_out(int rank) {
  throw PeerError(std::format("shrink failed: rank {} has been left out of the new group", rank), {rank});
}

class ShrinkProtocol {
 public:
  ShrinkProtocol(const GroupImpl& group_impl, RankSet excluded, bool require_majority)
      : impl_(group_impl),
        failure_detector_(*group_impl.wait_context().failure_detector),
        status_table_(failure_detector_.status_table()),
        local_set_{excluded, false},
        require_majority_(require_majority) {}

  std::shared_ptr<GroupImpl> try_shrink();

 private:
  std::optional<ExclusionSet> read_exclusion_set(int peer) const {
    const auto entry = status_table_.read<ExclusionSet>(Topic::exclusion_set, peer);
    return entry ? std::optional(entry->value) : std::nullopt;
  }
  template <class HasArrived>
  void wait_for_peers(HasArrived has_arrived);
  void exclude_ranks(const RankSet& ranks);
  std::vector<int> find_unreachable_ranks() const;
  void check_majority(const std::vector<int>& ranks) const;
  void check_not_excluded() const;
  void all_gather(const std::vector<int>& ranks, std::span<const std::byte> local, std::span<std::byte> all);

  const GroupImpl& impl_;
  FailureDetector& failure_detector_;
  StatusTable& status_table_;
  ExclusionSet local_set_;
  bool require_majority_;
  uint64_t chunk_count_ = 0;
};

std::shared_ptr<GroupImpl> ShrinkProtocol::try_shrink() {
  local_set_.ready = false;
  chunk_count_ = 0;
  status_table_.publish(Topic::exclusion_set, local_set_);
  if (local_set_.excluded[status_table_.rank()]) throw_left_out(status_table_.rank());
  wait_for_peers([&](int peer, const std::optional<ExclusionSet>& exclusion_set) {
    return exclusion_set && exclusion_set->excluded == local_set_.excluded &&
           !failure_detector_.is_dead_or_closed(peer);
  });

  std::vector<int> ranks;
  for (int rank = 0; rank < status_table_.size(); ++rank) {
    if (!local_set_.excluded[rank]) ranks.push_back(rank);
  }
  if (require_majority_) check_majority(ranks);
  const Bootstrap bootstrap{static_cast<int>(std::ranges::find(ranks, status_table_.rank()) - ranks.begin()),
                            static_cast<int>(ranks.size()),
                            [&](auto local, auto all) { all_gather(ranks, local, all); }};
  std::shared_ptr<GroupImpl> new_group;
  try {
    new_group =
        make_fork_safe<GroupImpl>(bootstrap, impl_.wait_context().options, impl_.transport_config(), ranks);
  } catch (const Interrupted&) {
    throw;
  } catch (const std::exception&) {
    // If the step failed because a rank has just died, this all-gather throws RetryShrink.
    std::vector<std::byte> all(ranks.size());
    all_gather(ranks, std::array<std::byte, 1>{}, all);
    throw;
  }

  // A rank that fails from here on may have published `ready` to only some peers. So all ranks keep it in the
  // new group, and the next call detects the failure.
  local_set_.ready = true;
  status_table_.publish(Topic::exclusion_set, local_set_);
  if (require_majority_) check_not_excluded();
  wait_for_peers([](int, const std::optional<ExclusionSet>& exclusion_set) {
    return exclusion_set && exclusion_set->ready;
  });
  new_group->mark_established();
  for (int peer = 0; peer < status_table_.size(); ++peer) {
    if (local_set_.excluded[peer] && !impl_.mapped(peer)) impl_.wait_context().proxy->ignore_peer(peer);
  }
  return new_group;
}

// Waits until `has_arrived(peer, its exclusion set)` has been true for every included peer. Excludes a peer
// that is dead, closed or times out. Also excludes one that timed out in an earlier call, unless it has since
// published a set that keeps this rank.
template <class HasArrived>
void ShrinkProtocol::wait_for_peers(HasArrived has_arrived) {
  const WaitContext& wait_context = impl_.wait_context();
  std::vector<int> missing;
  for (int peer = 0; peer < status_table_.size(); ++peer) {
    if (peer != status_table_.rank() && !local_set_.excluded[peer]) missing.push_back(peer);
  }
  int64_t previous_elapsed_ns = 0;
  int64_t waited_ns = 0;  // excludes long periods in which this rank did not run
  int64_t probed_ns = 0;
  poll_until({.max_sleep_ns = kMaxShrinkSleepNs}, [&](int64_t elapsed_ns) {
    waited_ns += std::min(elapsed_ns - std::exchange(previous_elapsed_ns, elapsed_ns), kMaxStepNs);
    const bool probe = waited_ns - probed_ns >= kProbeIntervalNs;
    while (wait_context.proxy && wait_context.proxy->try_poll()) continue;
    RankSet lost;
    std::erase_if(missing, [&](int peer) {
      // Read before the exclusion set, since the peer's final set may explain why it closed.
      const bool is_unavailable = failure_detector_.is_dead_or_closed(peer);
      const std::optional<ExclusionSet> exclusion_set = read_exclusion_set(peer);
      if (failure_detector_.has_timed_out(peer) &&
          (!exclusion_set || exclusion_set->excluded[status_table_.rank()]))
        exclude_ranks(RankSet().set(peer));
      if (exclusion_set) exclude_ranks(exclusion_set->excluded);
      if (has_arrived(peer, exclusion_set)) return true;
      lost[peer] =
          is_unavailable || is_timed_out(waited_ns, wait_context.timeout_ns(), status_table_.size(),
                                         [&] { return failure_detector_.is_blocked(peer, waited_ns); });
      if (probe) failure_detector_.report_stall({waited_ns, 0, peer, Operation::shrink}, probed_ns);
      return local_set_.ready && lost[peer];
    });
    if (!local_set_.ready) exclude_ranks(lost);
    if (missing.empty()) return true;
    if (probe) probed_ns = waited_ns;
    if (probe && (failure_detector_.is_dead_or_closed(status_table_.rank()) ||
                  (wait_context.options.interrupted && wait_context.options.interrupted())))
      throw Interrupted("shrink was interrupted");
    return false;
  });
}

// The excluded ranks that may form a group of their own. A mapped peer cannot miss this rank's set, so it is
// one only while its own set excludes this rank.
std::vector<int> ShrinkProtocol::find_unreachable_ranks() const {
  std::vector<int> unreachable_ranks;
  for (int peer = 0; peer < status_table_.size(); ++peer) {
    if (!local_set_.excluded[peer] || failure_detector_.has_closed(peer)) continue;
    // After a timeout, a closed connection may also mean that the peer has continued without this rank.
    if (status_table_.is_exit_confirmed(peer) &&
        (impl_.mapped(peer) || !failure_detector_.has_timed_out(peer)))
      continue;
    const std::optional<ExclusionSet> exclusion_set = read_exclusion_set(peer);
    if (exclusion_set && exclusion_set->excluded[peer]) continue;
    if (!impl_.mapped(peer) || (exclusion_set && exclusion_set->excluded[status_table_.rank()]))
      unreachable_ranks.push_back(peer);
  }
  return unreachable_ranks;
}

// In a tie, the side with the lowest rank continues. This rank may have learned of an exclusion before it has
// seen the connection close, so it waits briefly for that.
void ShrinkProtocol::check_majority(const std::vector<int>& ranks) const {
  constexpr int64_t kMaxGraceNs = 1'000'000'000;
  const WaitContext& wait_context = impl_.wait_context();
  std::vector<int> unreachable_ranks;
  const bool is_majority = poll_until(
      {.timeout_ns = std::min(kMaxGraceNs, wait_context.timeout_ns()), .max_sleep_ns = kMaxShrinkSleepNs},
      [&](int64_t) {
        unreachable_ranks = find_unreachable_ranks();
        return ranks.size() > unreachable_ranks.size() ||
               (ranks.size() == unreachable_ranks.size() && ranks.front() < unreachable_ranks.front());
      });
  check_not_excluded();
  if (is_majority) return;
  throw PeerError(
      std::format("shrink failed: ranks {} are not a majority, since ranks {} are not known to be dead or "
                  "closed and may continue as another group; require_majority=false skips this check",
                  ranks, unreachable_ranks),
      unreachable_ranks);
}

// Throws if another group has formed, or is about to, without this rank. It does not matter whether the ranks
// of that group have since closed this one.
void ShrinkProtocol::check_not_excluded() const {
  // Of two ranks that publish `ready` and then read each other's set, at least one sees the other's.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  const int rank = status_table_.rank();
  for (int peer = 0; peer < status_table_.size(); ++peer) {
    if (!local_set_.excluded[peer]) continue;
    const std::optional<ExclusionSet> exclusion_set = read_exclusion_set(peer);
    if (exclusion_set && exclusion_set->ready && exclusion_set->excluded[rank]) throw_left_out(rank);
  }
}

void ShrinkProtocol::exclude_ranks(const RankSet& ranks) {
  if ((ranks & ~local_set_.excluded).none()) return;
  local_set_.excluded |= ranks;
  throw RetryShrink();
}

void ShrinkProtocol::all_gather(const std::vector<int>& ranks, std::span<const std::byte> local,
                                std::span<std::byte> all) {
  for (size_t offset = 0; offset < local.size(); offset += sizeof(GatherChunk::bytes)) {
    const size_t bytes = std::min(local.size() - offset, sizeof(GatherChunk::bytes));
    GatherChunk chunk{local_set_.excluded.count(), ++chunk_count_, {}};
    std::ranges::copy(local.subspan(offset, bytes), chunk.bytes.begin());
    const Topic topic = chunk.sequence % 2 == 0 ? Topic::even_chunk : Topic::odd_chunk;
    status_table_.publish(topic, chunk);
    const auto try_receive_chunk = [&](int rank, const std::optional<ExclusionSet>&) {
      const auto entry = status_table_.read<GatherChunk>(topic, rank);
      if (!entry || entry->value.attempt != chunk.attempt || entry->value.sequence != chunk.sequence)
        return false;
      const auto index = static_cast<size_t>(std::ranges::lower_bound(ranks, rank) - ranks.begin());
      std::memcpy(&all[index * local.size() + offset], entry->value.bytes.data(), bytes);
      return true;
    };
    try_receive_chunk(status_table_.rank(), {});
    wait_for_peers(try_receive_chunk);
  }
}

}  // namespace

std::shared_ptr<GroupImpl> shrink_group(GroupImpl& group_impl, std::span<const int64_t> without,
                                        bool require_majority) {
  RankSet excluded;
  for (const int64_t rank : without)
    excluded.set(check_range("a rank in `without`", rank, 0, group_impl.size() - 1));
  group_impl.revoke();
  // The old group is closed on every exit path, so that no peer waits for this rank afterwards.
  const std::unique_ptr<GroupImpl, void (*)(GroupImpl*)> close_guard(
      &group_impl, [](GroupImpl* old_group) { old_group->close(); });
  for (ShrinkProtocol protocol(group_impl, excluded, require_majority);;) {
    try {
      return protocol.try_shrink();
    } catch (const RetryShrink&) {
      continue;
    }
  }
}

}  // namespace tokenferry::internal
