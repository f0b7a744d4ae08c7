// Reads an exchange's counters and masks from its heap, on any device.
#include "backend/backend.hpp"

namespace tokenferry::internal {

Statistics Backend::get_statistics() const {
  Statistics statistics;
  statistics.rounds = static_cast<int64_t>(heap().read(context_.round_counters).front().started_epoch);
  for (const WaitCounters& counters : get_wait_counters()) {
    statistics.waits.push_back(counters.waits);
    statistics.waited_ns.push_back(counters.waited_ns);
    statistics.longest_wait_ns.push_back(counters.longest_ns);
  }
  statistics.sent_bytes = heap().read(context_.sent_bytes);
  statistics.returned_bytes = heap().read(context_.returned_bytes);
  statistics.rows_per_expert = heap().read(context_.expert_loads);
  return statistics;
}

std::vector<int> Backend::get_masked_ranks() const {
  const std::vector<Mask> masks = heap().read(context_.peers.masks);
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(masks); ++rank) {
    if (masks[rank] != Mask::none) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace tokenferry::internal
