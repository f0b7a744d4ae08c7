// Writes the metadata of a dispatched batch: everything except its rows and scales.
#pragma once

#include "moe/ops/notify.hpp"
#include "moe/route.hpp"

namespace tokenferry::moe {

// For a row that holds no token.
TOKENFERRY_HD void mark_unused(const RecvMetadata& metadata, int64_t row) {
  metadata.sources[row] = {-1, -1, -1};
  if (metadata.slots_per_row == 0) metadata.weights[row] = 0;
  for (int64_t i = row * metadata.slots_per_row; i < (row + 1) * metadata.slots_per_row; ++i) {
    metadata.weights[i] = 0;
    metadata.expert_ids[i] = -1;
  }
}

namespace detail {

// Copies the routing from the mailboxes to `route` and `metadata`, which outlive them.
template <class Round>
TOKENFERRY_HD void record_recv_tokens(Round& round, const Offsets offsets, const Route& route,
                                      int32_t recv_token_count, const RecvMetadata& metadata) {
  const Mailbox& mailbox = round.context.mailbox;
  const Placement placement = round.context.placement;
  const int64_t bin = placement.get_rank_bin(round.rank);
  const int32_t rank = round.rank;
  const int64_t topk = round.context.params.topk;
  Source* sources = in_global_memory(metadata.sources);
  float* weights = in_global_memory(metadata.weights);
  int32_t* expert_ids = metadata.expert_ids;
  RecvSlot* all_recv_slots = in_global_memory(route.recv_slots);
  RecvToken* recv_tokens = in_global_memory(route.recv_tokens);
  const bool expand = route.row_layout.expand;

  round.executor.for_each(recv_token_count, [&](int64_t index) {
    int32_t source = 0;  // binary search for the last rank whose tokens start at or before `index`
    for (int32_t span = round.ranks; span > 1; span -= span / 2) {
      if (offsets.get_prefix_count(source + span / 2, bin) <= index) source += span / 2;
    }
    const auto send_index = static_cast<int32_t>(index - offsets.get_prefix_count(source, bin));
    const int32_t token = round.mailboxes.get_incoming_array(mailbox.tokens, source)[send_index];
    const SlotRoute* slot_routes =
        round.mailboxes.get_incoming_array(mailbox.slot_routes, source) + send_index * topk;
    RecvSlot* recv_slots = all_recv_slots + index * topk;
    recv_tokens[index] = {source, send_index, token};
    int32_t last_slot = 0;
    for (int32_t slot = 0; slot < topk; ++slot) {
      const SlotRoute slot_route = slot_routes[slot];
      const bool is_local = slot_route.rank == rank;
      int32_t row = -1;
      if (!expand) {
        weights[index * topk + slot] = is_local ? slot_route.weight : 0;
        expert_ids[index * topk + slot] = is_local ? placement.get_local_id(slot_route.expert) : -1;
        if (is_local) last_slot = slot;
      } else if (is_local) {
        row = offsets.get_first_row(source, slot_route.expert) + slot_route.row;
        sources[row] = {source, token, slot};
        weights[row] = slot_route.weight;
      }
      recv_slots[slot] = {row, slot_route.weight};
    }
    if (expand) return;
    sources[index] = {source, token, -1};
    recv_slots[last_slot] = {static_cast<int32_t>(index), 1};
  });
}

template <class Round>
TOKENFERRY_HD void record_experts(Round& round, const Offsets offsets, const Route route,
                                  const BatchCounts counts, const RecvMetadata& metadata) {
  const int32_t* experts = round.context.placement.get_experts(round.rank);
  const int32_t count = round.context.placement.get_expert_count(round.rank);
  round.executor.for_each(count, [=, ranks = round.ranks](int64_t i) {
    const int32_t expert = experts[i];
    const int32_t start = offsets.get_expert_start(expert);
    counts.tokens_per_expert[i] = offsets.get_total(expert);
    for (int32_t source = 0; route.row_layout.expand && source < ranks; ++source)
      counts.ends[i * ranks + source] = start + offsets.get_prefix_count(source + 1, expert);
  });
  const int32_t align = route.row_layout.align;
  if (align == 1) return;
  round.executor.for_each_subgroup(count, align, [&](auto subgroup, int64_t i) {
    const int32_t rows = offsets.get_total(experts[i]);
    const PaddingRange padding{offsets.get_expert_start(experts[i]) + rows,
                               static_cast<int32_t>(Offsets::pad_row_count(rows, align) - rows)};
    if (subgroup.is_leader()) route.padding_ranges[i] = padding;
    subgroup.for_each_2d(padding.first_row, padding.first_row + padding.rows, 1,
                         [&](int64_t row, int32_t) { mark_unused(metadata, row); });
  });
}

}  // namespace detail

template <class Round>
TOKENFERRY_HD void record_send_counts(Round& round, const Route route) {
  const Placement placement = round.context.placement;
  const int32_t* counts = round.get_counts(round.rank);
  round.executor.for_each_subgroup(
      round.ranks, placement.experts / round.ranks, [&](auto subgroup, int64_t owner) {
        const int32_t* experts = placement.get_experts(owner);
        const int32_t tokens = counts[placement.get_rank_bin(owner)];
        const int64_t pairs = subgroup.scan(
            placement.get_expert_count(owner), [=](int64_t i) { return counts[experts[i]]; },
            [](int64_t, int64_t) {});
        if (subgroup.is_leader())
          route.sent_counts[owner] = {tokens, route.row_layout.expand ? static_cast<int32_t>(pairs) : tokens};
      });
}

template <class Round>
TOKENFERRY_HD void record_route(Round& round, const Offsets offsets, const Route& route,
                                const BatchCounts counts, const RecvMetadata& metadata) {
  const int64_t rows = round.local(round.context.output_sizes)[round.rank].rows;
  const int64_t bin = round.context.placement.get_rank_bin(round.rank);
  RouteSummary summary{round.epoch,
                       rows,
                       offsets.get_total(bin),
                       offsets.get_prefix_count(round.rank, bin),
                       get_token_count(round, round.rank, round.rank),
                       0};
  if (round.executor.is_leader()) {
    for (int32_t peer = 0; peer < round.ranks; ++peer) {
      const int32_t count = route.recv_counts[peer] = get_token_count(round, peer, round.rank);
      if (count > summary.max_recv_count) summary.max_recv_count = count;
    }
    *route.summary = summary;
  }
  detail::record_recv_tokens(round, offsets, route, summary.recv_token_count, metadata);
  const bool has_rows = round.get_header(round.rank).payload_format.payload_bytes > 0;
  round.executor.for_each(has_rows ? round.context.placement.experts : 0,
                          [offsets, expert_loads = round.local(round.context.expert_loads)](int64_t expert) {
                            expert_loads[expert] += offsets.get_total(expert);
                          });
  detail::record_experts(round, offsets, route, counts, metadata);
  mark_incomplete_tokens(round, route);
  round.executor.for_each_2d(round.ranks, round.ranks, [&](int64_t source, int32_t owner) {
    counts.rank_ends[source * round.ranks + owner] =
        offsets.get_prefix_count(source + 1, round.context.placement.get_rank_bin(owner));
  });
  round.executor.for_each(route.row_layout.stride > 0 ? 0 : metadata.row_count - rows,
                          [&](int64_t i) { mark_unused(metadata, rows + i); });
}

}  // namespace tokenferry::moe
