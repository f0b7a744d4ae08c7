// Computes the memory use of an exchange without creating one.
#pragma once

#include <cstdint>

#include "tokenferry/exchange.hpp"

namespace tokenferry {

// Sizes for one rank under worst-case routing. A GPU allocates `buffer_bytes` and `pool_bytes` at
// construction; a CPU commits only the pages that it accesses.
struct MemoryPlan {
  int64_t buffer_bytes;  // receive buffers and tables
  int64_t batch_bytes;   // per batch that is held or in flight
  // 0 if the exchange has no pool. Otherwise ExchangeOptions::pool_bytes, or if that is 0, one batch on a CPU
  // and four on a GPU.
  int64_t pool_bytes;
  int64_t result_bytes;   // one route and one combined output
  int64_t network_bytes;  // in host memory, if any peer is queued

  int64_t total_bytes() const { return buffer_bytes + pool_bytes + result_bytes + network_bytes; }
};

struct PlanOptions {
  int64_t align = 1;    // maximum DispatchOptions::align that will be used
  bool queued = false;  // whether any peer is on another host
};

// Local. Allocates no buffers, and needs no GPU.
MemoryPlan plan_memory(int64_t num_ranks, const ExchangeOptions& options, const PlanOptions& plan = {});

}  // namespace tokenferry
