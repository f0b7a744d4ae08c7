// dispatch_layout: computes each pair's index within its expert, and each token's send index for each rank.
#pragma once

#include <cstdint>

#include "moe/executor.hpp"
#include "moe/placement.hpp"
#include "tokenferry/kernel/detail/numbers.hpp"

namespace tokenferry::moe {

// The router's output for this rank's tokens.
struct Routing {
  int32_t tokens;
  int32_t topk;
  const void* ids;
  bool has_int64_ids;    // int64, not int32
  const float* weights;  // null for all ones

  TOKENFERRY_HD int64_t id(int64_t pair) const {
    return has_int64_ids ? static_cast<const int64_t*>(ids)[pair] : static_cast<const int32_t*>(ids)[pair];
  }
};

// The destination of one (token, slot) pair. `rank` is -1 if the pair has no row.
struct alignas(16) SlotRoute {
  int32_t expert;
  int32_t rank;
  // After the layout: the index among this rank's pairs for `expert`. After the plan phase: the row in the
  // owner's output.
  int32_t row;
  float weight;
};

inline constexpr int32_t kNoBadPair = INT32_MAX;

struct LayoutTables {
  SlotRoute* slot_routes;  // [T, K]
  int32_t* send_indices;   // [T, R] -1 if the token is not sent to the rank
  int32_t* counts;         // [bins]
  int32_t* histograms;     // [max_partitions, histogram_stride] scratch
  int32_t* bad_pair;       // atomic minimum of kNoBadPair and the pairs whose id is out of range
};

// Padded to whole cache lines, since each histogram has a different writer.
TOKENFERRY_HD int64_t get_histogram_stride(const Placement& placement) {
  return round_up(placement.get_bin_count(), 32);
}

namespace detail {

TOKENFERRY_HD void atomic_min(int32_t& word, int32_t value) {
  const AtomicRef<int32_t> atomic_word(word);
  int32_t current = atomic_word.load(memory::memory_order_relaxed);
  while (value < current &&
         !atomic_word.compare_exchange_weak(current, value, memory::memory_order_relaxed)) {
  }
}

// Lays out tokens [first, last) with indices from 0. An id out of range is recorded and treated as -1.
template <Subgroup G>
TOKENFERRY_HD void count_partition(G subgroup, const Placement placement, const Routing routing,
                                   const LayoutTables out, int64_t first, int64_t last, int32_t* histogram) {
  const int32_t ranks = placement.ranks;
  subgroup.fill(histogram, 0, placement.get_bin_count() * int64_t{sizeof(int32_t)});
  subgroup.fill(out.send_indices + first * ranks, 0, (last - first) * ranks * int64_t{sizeof(int32_t)});
  subgroup.sync();
  subgroup.for_each_2d(first, last, routing.topk, [&](int64_t token, int32_t slot) {
    const int64_t pair = token * routing.topk + slot;
    const int64_t id = routing.id(pair);
    const bool routed = id >= 0 && id < placement.experts;
    SlotRoute slot_route{-1, -1, subgroup.allocate_index(histogram[routed ? id : 0], routed), 0};
    if (routed) {
      slot_route.expert = static_cast<int32_t>(id);
      slot_route.rank = placement.owner(id);
      slot_route.weight = routing.weights != nullptr ? routing.weights[pair] : 1.0F;
      out.send_indices[token * ranks + slot_route.rank] = 1;
    } else if (id != -1) {
      atomic_min(*out.bad_pair, static_cast<int32_t>(pair));
    }
    out.slot_routes[pair] = slot_route;
  });
  subgroup.sync();
  subgroup.for_each_2d(first, last, ranks, [&](int64_t token, int32_t rank) {
    int32_t& send_index = out.send_indices[token * ranks + rank];
    send_index = subgroup.allocate_index(histogram[placement.get_rank_bin(rank)], send_index != 0);
  });
}

// Adds the counts of the preceding partitions to the indices of tokens [first, last).
template <Subgroup G>
TOKENFERRY_HD void offset_partition(G subgroup, const Placement placement, int32_t topk,
                                    const LayoutTables out, int64_t first, int64_t last,
                                    const int32_t* prefix_counts) {
  subgroup.for_each_2d(first, last, topk, [&](int64_t token, int32_t slot) {
    SlotRoute& slot_route = out.slot_routes[token * topk + slot];
    if (slot_route.expert >= 0) slot_route.row += prefix_counts[slot_route.expert];
  });
  subgroup.for_each_2d(first, last, placement.ranks, [&](int64_t token, int32_t rank) {
    int32_t& send_index = out.send_indices[token * placement.ranks + rank];
    if (send_index >= 0) send_index += prefix_counts[placement.get_rank_bin(rank)];
  });
}

}  // namespace detail

TOKENFERRY_HD int64_t get_layout_iterations(const Placement& placement, const Routing& routing) {
  return int64_t{routing.tokens} * (routing.topk + placement.ranks);
}

// Each subgroup counts a contiguous partition of the tokens, a scan runs over the partitions, and a second
// pass offsets the indices. The result is independent of the partition count.
template <Executor T>
TOKENFERRY_HD void compute_layout(T& executor, const Placement& placement, const Routing& routing,
                                  const LayoutTables& out) {
  const int64_t iterations = get_layout_iterations(placement, routing);
  const int32_t partitions = executor.get_partition_count(iterations);
  const auto get_first_token = [&](int64_t partition) { return routing.tokens * partition / partitions; };
  const auto get_histogram = [&](int64_t partition) {
    return partition == partitions - 1 ? out.counts
                                       : out.histograms + partition * get_histogram_stride(placement);
  };

  executor.for_each_subgroup(partitions, iterations / partitions, [&](auto subgroup, int64_t partition) {
    detail::count_partition(subgroup, placement, routing, out, get_first_token(partition),
                            get_first_token(partition + 1), get_histogram(partition));
  });
  executor.sync();
  if (partitions == 1) return;

  executor.scan_rows(partitions, placement.get_bin_count(), get_histogram, get_histogram);
  executor.sync();
  executor.for_each_subgroup(
      partitions - 1, iterations / partitions, [&](auto subgroup, int64_t previous_partition) {
        detail::offset_partition(subgroup, placement, routing.topk, out,
                                 get_first_token(previous_partition + 1),
                                 get_first_token(previous_partition + 2), get_histogram(previous_partition));
      });
  executor.sync();
}

// The standalone layout call, with outputs in the format of the public API.
struct LayoutCall {
  Placement placement;      // only the owners in its table are read
  int32_t* default_owners;  // if not null, it aliases `placement.table`, and the call fills it
  Routing routing;
  LayoutTables tables;
  int32_t* tokens_per_expert;
  int32_t* tokens_per_rank;
  bool* is_token_in_rank;
  int32_t* send_token_idx;

  template <Executor T>
  TOKENFERRY_HD void run(T& executor) const {
    const int32_t experts = placement.experts;
    const DefaultPlacement blocks(experts, placement.ranks);
    executor.for_each(default_owners != nullptr ? experts : 0, [&](int64_t expert) {
      default_owners[expert] = blocks.get_owner(static_cast<int32_t>(expert));
    });
    if (executor.is_leader()) *tables.bad_pair = kNoBadPair;
    executor.sync();
    compute_layout(executor, placement, routing, tables);
    executor.for_each(experts, [&](int64_t expert) { tokens_per_expert[expert] = tables.counts[expert]; });
    executor.for_each(placement.ranks, [&](int64_t rank) {
      tokens_per_rank[rank] = tables.counts[placement.get_rank_bin(rank)];
    });
    executor.for_each(int64_t{routing.tokens} * placement.ranks,
                      [&](int64_t i) { is_token_in_rank[i] = tables.send_indices[i] >= 0; });
    executor.for_each(int64_t{routing.tokens} * routing.topk,
                      [&](int64_t i) { send_token_idx[i] = tables.slot_routes[i].row; });
  }
};

}  // namespace tokenferry::moe
