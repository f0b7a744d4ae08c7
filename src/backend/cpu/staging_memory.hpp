// Checks the rows that a call stages in receive and send buffers against a cgroup's memory limit.
#pragma once

#include "backend/backend.hpp"
#include "memory/cgroup.hpp"

namespace tokenferry::cpu {

// Throws OutOfMemory if `rank_call`, as the next round, would commit more pages than this rank's share of the
// free memory. Far from the limit it only compares an upper bound.
void check_staging_memory(const moe::Context& context, const internal::RankCall& rank_call, bool is_async,
                          internal::CgroupMonitor& cgroup_monitor, int ranks_on_host);

}  // namespace tokenferry::cpu
