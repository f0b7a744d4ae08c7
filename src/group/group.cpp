// The public Group class, which forwards to GroupImpl.
#include "tokenferry/group.hpp"

#include "base/limits.hpp"
#include "base/rank_threads.hpp"
#include "bootstrap/launchers.hpp"
#include "group/shrink.hpp"

namespace tokenferry {

Group::Group(const Bootstrap& bootstrap, const GroupOptions& options)
    : impl_(internal::GroupImpl::create(bootstrap, options)) {}

Group Group::from_env(const GroupOptions& options) {
  Group group(bootstrap::from_env(options), options);
  // Destroying the bootstrap may finalize PMIx, which would fail a fence that a faster rank has begun.
  group.barrier();
  return group;
}

std::vector<Group> Group::for_threads(int size, const GroupOptions& options) {
  return internal::make_thread_groups(size, options, {});
}

std::vector<Group> internal::make_thread_groups(
    int size, const GroupOptions& options,
    const std::function<TransportConfig(int rank)>& get_transport_config) {
  check_range("size", size, 1, kMaxRanks);
  const std::vector<Bootstrap> bootstraps = bootstrap::for_threads(size);
  return run_on_rank_threads(size, [&](int rank) {
    const auto transport_config =
        get_transport_config ? std::optional(get_transport_config(rank)) : std::nullopt;
    return Group(GroupImpl::create(bootstraps[rank], options, transport_config));
  });
}

int Group::rank() const { return impl_->rank(); }

int Group::size() const { return impl_->size(); }

std::string Group::path(int64_t peer) const {
  return impl_->path(static_cast<int>(check_range("peer", peer, 0, size() - 1)));
}

void Group::barrier() const {
  impl_->agree("barrier", [] {});
}

std::vector<int64_t> Group::all_gather(std::span<const int64_t> numbers) const {
  struct Contribution {
    int64_t count;
    std::array<int64_t, 31> numbers;
  };
  const std::vector<Contribution> contributions = impl_->agree("all_gather", [&] {
    Contribution contribution{};
    contribution.count =
        check_range("the count of numbers", std::ssize(numbers), 0, std::ssize(contribution.numbers));
    std::ranges::copy(numbers, contribution.numbers.begin());
    return contribution;
  });
  bootstrap::check_same(contributions, "the count of numbers", &Contribution::count);
  std::vector<int64_t> all;
  for (const Contribution& contribution : contributions)
    all.insert(all.end(), contribution.numbers.begin(), contribution.numbers.begin() + contribution.count);
  return all;
}

Group Group::shrink(std::span<const int64_t> without, bool require_majority) const {
  return Group(internal::shrink_group(*impl_, without, require_majority));
}

const std::vector<int>& Group::former_ranks() const { return impl_->former_ranks(); }

void Group::refuse(std::string_view reason) const { impl_->refuse(reason); }

void Group::close() const { impl_->close(); }

}  // namespace tokenferry
