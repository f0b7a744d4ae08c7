// The results of a dispatch: its output's layout, and the route that later calls reuse.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/offset_allocator.hpp"
#include "moe/context.hpp"

namespace tokenferry::moe {

// A token received by this rank. Received tokens are ordered by source rank, then by token index.
struct RecvToken {
  int32_t rank;
  int32_t send_index;
  int32_t token;
};

// One top-k slot of a received token.
struct RecvSlot {
  int32_t row;  // -1 if the slot has no row on this rank
  float weight;
};

struct Source {
  int32_t rank;
  int32_t token;
  int32_t slot;
};

// The padding after an expert's rows.
struct PaddingRange {
  int32_t first_row;
  int32_t rows;
};

// What this rank sent to one peer.
struct SendCounts {
  int32_t tokens;
  int32_t rows;  // that those tokens occupy in the peer's output
};

// The arrangement of a rank's output rows.
struct RowLayout {
  int32_t align;
  // One row per pair, grouped by expert. Otherwise one row per received token, which belongs to the token's
  // last slot on this rank and has a weight of 1.
  bool expand;
  int32_t stride;  // rows between the experts' first rows; 0 if they are packed
};

inline constexpr int64_t kLeaseAlignment = 256;

// The layout of a batch in one lease of the pool: all rows, then all scales.
struct PooledOutput {
  int64_t scales_offset;
  int64_t bytes;

  TOKENFERRY_HD PooledOutput(const PayloadFormat& payload_format, int64_t rows)
      : scales_offset(round_up(rows * payload_format.payload_bytes, kLeaseAlignment)),
        bytes(round_up(scales_offset + rows * payload_format.scale_bytes, kLeaseAlignment)) {}
};

// The count tables of a batch. They are the caller's arrays, and no later kernel reads them.
struct BatchCounts {
  int32_t* tokens_per_expert;  // [L]
  int32_t* ends;               // [L, R]; null unless expanded
  int32_t* rank_ends;          // [R, R]
};

// The caller's arrays whose size depends on the routing. No later kernel reads them.
struct RecvMetadata {
  int64_t row_count;
  int32_t slots_per_row;  // K, or 0 if expanded
  Source* sources;        // [row_count]
  float* weights;         // [row_count], or [row_count, K] unless expanded
  int32_t* expert_ids;    // [row_count, K] unless expanded
};

struct RouteSummary {
  uint64_t epoch;  // 0 if the dispatch failed
  int64_t rows;    // including padding, excluding the unused rows of a static batch
  int32_t recv_token_count;
  int32_t local_first_index;  // the index of this rank's first token among the received tokens
  int32_t local_token_count;
  int32_t max_recv_count;  // from any one rank
};

// Pointers into the two allocations of a route. Neither allocation contains a pointer, so a copy of them is
// the same route. The size of the send tables is known before the dispatch, and that of the receive tables
// after it.
struct Route {
  int32_t tokens;
  RowLayout row_layout;
  RouteSummary* summary;
  int32_t* recv_counts;          // [R] tokens received from each rank
  SendCounts* sent_counts;       // [R]
  PaddingRange* padding_ranges;  // [L] if align > 1
  SlotRoute* slot_routes;        // [T, K]
  int32_t* send_indices;         // [T, R]
  bool* incomplete;              // [T] the caller's array, if ranks can be masked
  // The receive tables.
  RecvSlot* recv_slots;    // [recv_token_count, K]
  RecvToken* recv_tokens;  // [recv_token_count]

  static int64_t get_recv_bytes_per_token(int64_t topk) {
    return topk * int64_t{sizeof(RecvSlot)} + int64_t{sizeof(RecvToken)};
  }
  void set_recv_tables(std::byte* base, int64_t bytes, int64_t topk) {
    recv_slots = reinterpret_cast<RecvSlot*>(base);
    recv_tokens = reinterpret_cast<RecvToken*>(recv_slots + bytes / get_recv_bytes_per_token(topk) * topk);
  }

  static int64_t get_bytes(const Context& context, int64_t local_experts, int64_t tokens) {
    OffsetAllocator offsets;
    allocate_offsets(offsets, nullptr, context, local_experts, tokens, {});
    return offsets.bytes();
  }
  static Route from_memory(std::byte* base, const Context& context, int64_t local_experts, int64_t tokens,
                           RowLayout row_layout) {
    OffsetAllocator offsets;
    return allocate_offsets(offsets, base, context, local_experts, tokens, row_layout);
  }

 private:
  static Route allocate_offsets(OffsetAllocator& offsets, std::byte* base, const Context& context,
                                int64_t local_experts, int64_t tokens, RowLayout row_layout) {
    const auto take = [&]<class T>(T*& array, int64_t count) {
      const Symmetric<T> range = offsets.allocate<T>(count);
      array = base != nullptr ? range.in(base) : nullptr;
    };
    Route route{};
    route.tokens = static_cast<int32_t>(tokens);
    route.row_layout = row_layout;
    take(route.summary, 1);
    take(route.slot_routes, tokens * context.params.topk);
    take(route.send_indices, tokens * context.placement.ranks);
    take(route.recv_counts, context.placement.ranks);
    take(route.sent_counts, context.placement.ranks);
    take(route.padding_ranges, local_experts);
    return route;
  }
};

// Marks the tokens that have an expert on a masked rank.
template <class Round>
TOKENFERRY_HD void mark_incomplete_tokens(Round& round, const Route& route) {
  const int32_t topk = round.context.params.topk;
  round.executor.for_each(round.context.params.masking ? route.tokens : 0, [&](int64_t token) {
    bool is_incomplete = false;
    for (const SlotRoute* slot_route = route.slot_routes + token * topk;
         slot_route < route.slot_routes + (token + 1) * topk; ++slot_route)
      is_incomplete |=
          slot_route->expert >= 0 && round.peers.masked(round.context.placement.owner(slot_route->expert));
    route.incomplete[token] = is_incomplete;
  });
}

}  // namespace tokenferry::moe
