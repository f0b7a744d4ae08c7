// Dispatch: compute the layout and send the counts, derive row offsets, store the rows, and wait for the
// peers' rows.
#pragma once

#include "moe/layout.hpp"
#include "moe/ops/notify.hpp"
#include "moe/ops/recv_metadata.hpp"
#include "moe/ops/scale_columns.hpp"
#include "moe/ops/token_sender.hpp"

namespace tokenferry::moe {

struct Dispatch {
  static constexpr bool kWaitsForHeaders = true;
  static constexpr bool kAllocatesAfterPlan = true;
  static constexpr bool kPutsFromUserRows = false;
  static constexpr bool kScattersTokens = true;

  TokenSender sender;
  Routing routing;
  BatchCounts counts;
  int32_t token_limit;
  // If not 0, the fixed row count of `output` and `metadata`. Otherwise the host allocates them after the
  // plan phase, with the rows from `reservation` if `params.uses_pool`.
  int32_t static_rows = 0;
  Output output{};
  int64_t writable_bytes = INT64_MAX;  // of a static output
  internal::Reservation reservation{};
  RecvMetadata metadata{};
  bool allocation_failed = false;  // if set, the rank does only the work that its peers wait for
  ScaleColumns columns{};

  TOKENFERRY_HD static Operation operation() { return Operation::dispatch; }
  const Route* get_route() const { return &sender.route; }
  TOKENFERRY_HD int64_t staged_bytes(const ExchangeParams&) const {
    return sender.payload_format.staged_bytes();
  }
  template <class Round>
  TOKENFERRY_HD WorkEstimate estimate_work(const Round& round) const {
    const Placement& placement = round.context.placement;
    return {get_layout_iterations(placement, routing) + int64_t{round.ranks} * placement.get_bin_count() / 8,
            sender.has_staged_rows(round)};
  }

  template <class Round>
  TOKENFERRY_HD void send(Round& round) const {
    const Context& context = round.context;
    const Route& route = sender.route;
    int32_t* bins = round.local(context.counts);
    round.executor.run_in_block(estimate_work(round).iterations, [&] {
      compute_layout(round.executor, context.placement, routing,
                     {route.slot_routes, route.send_indices, bins, round.local(context.histograms),
                      &round.get_counters().bad_pair});
      send_counts(round, bins, context.placement.get_bin_count());
      send_slot_routes(round);
      return true;
    });
    sender.stage(round);
    const auto make_header = [&](int32_t peer) {
      Header header = sender.make_header(round, peer);
      header.fields.dispatch = {route.row_layout.align, 0};
      header.stride = route.row_layout.stride;
      header.static_rows = static_rows;
      header.token_limit = token_limit;
      if (static_rows > 0) {
        header.output = {
            {get_offset(round.get_base(), output.rows), get_offset(round.get_base(), output.scales)},
            writable_bytes};
      } else {
        header.reservation = reservation;
      }
      if (const int32_t pair = round.get_counters().bad_pair; pair != kNoBadPair) {
        header.error_code = ErrorCode::bad_id;
        header.bad_pair = pair;
        header.fields.dispatch.bad_id = routing.id(pair);
      }
      return header;
    };
    round.send_headers(make_header, [&](int32_t peer) {
      const int64_t token_count = bins[context.placement.get_rank_bin(peer)];
      return MailboxRanges{context.mailbox.tokens[token_count].offset_bytes,
                           context.mailbox.slot_routes.slice(0, token_count * routing.topk).as_bytes()};
    });
  }

  template <class Round>
  TOKENFERRY_HD bool plan(Round& round) const {
    const Offsets offsets(round);
    if (!locate_outputs(round, offsets)) return false;
    resolve_slot_routes(round, offsets);
    record_send_counts(round, sender.route);
    if (static_rows == 0 && round.executor.is_leader()) {
      round.context.report->rows = round.local(round.context.output_sizes)[round.rank].rows;
      round.context.report->recv_tokens = offsets.get_total(round.context.placement.get_rank_bin(round.rank));
    }
    round.executor.sync();
    return true;
  }

  template <class Round>
  TOKENFERRY_HD void bind_outputs(Round& round) const {
    if (round.context.params.uses_pool) return;
    round.executor.for_each(round.ranks, [&](int64_t owner) {
      round.local(round.context.output_targets)[owner] =
          sender.make_output_target(round, owner, round.context.outputs[owner]);
    });
    round.executor.sync();
  }

  template <class Round>
  TOKENFERRY_HD void receive(Round& round) const {
    if (!allocation_failed) record_route(round, Offsets(round), sender.route, counts, metadata);
    sender.send_direct_rows(round,
                            [&](int32_t peer) { return get_token_count(round, round.rank, peer) > 0; });
    if (!allocation_failed) sender.fill_output(round);
  }

  template <class Round>
  TOKENFERRY_HD bool finish(Round& round) const {
    const bool arrived = round.wait(round.context.completion_signals, round.epoch, [&](int32_t peer) {
      return round.get_header(peer).transfer_mode == TransferMode::direct &&
             get_token_count(round, peer, round.rank) > 0;
    });
    if (!arrived || columns.out == nullptr) return arrived;
    round.executor.sync();
    const std::byte* scales = round.local(round.context.output_targets)[round.rank].output.scales;
    columns.fill(round, reinterpret_cast<const uint32_t*>(scales),
                 sender.payload_format.scale_bytes / int32_t{sizeof(float)}, sender.route.row_layout.stride);
    return true;
  }

  // Produces an empty batch.
  template <class Round>
  TOKENFERRY_HD void invalidate_outputs(Round& round) const {
    const Route& route = sender.route;
    round.executor.for_each_2d(round.context.placement.get_expert_count(round.rank), round.ranks,
                               [&](int64_t i, int32_t source) {
                                 if (route.row_layout.expand) counts.ends[i * round.ranks + source] = 0;
                                 if (source == 0) counts.tokens_per_expert[i] = 0;
                               });
    round.executor.for_each(int64_t{round.ranks} * round.ranks, [&](int64_t i) { counts.rank_ends[i] = 0; });
    round.executor.for_each(metadata.row_count, [&](int64_t row) { mark_unused(metadata, row); });
    if (!round.executor.is_leader()) return;
    *route.summary = {};
    round.context.report->rows = round.epoch == 0 ? Report::kNotStarted : Report::kFailed;
  }

 private:
  // Writes each token's index and slot routes to the mailbox of every rank that receives it.
  template <class Round>
  TOKENFERRY_HD void send_slot_routes(Round& round) const {
    const Mailbox& mailbox = round.context.mailbox;
    const Route& route = sender.route;
    const int64_t topk = routing.topk;
    round.executor.for_each_2d(routing.tokens, round.ranks, [&](int64_t token, int32_t peer) {
      const int32_t send_index = route.send_indices[token * round.ranks + peer];
      if (send_index < 0) return;
      round.mailboxes.get_outgoing_array(mailbox.tokens, peer)[send_index] = static_cast<int32_t>(token);
      SlotRoute* to = round.mailboxes.get_outgoing_array(mailbox.slot_routes, peer) + send_index * topk;
      const SlotRoute* from = route.slot_routes + token * topk;
      for (int32_t slot = 0; slot < topk; ++slot) to[slot] = from[slot];
    });
  }

  // Computes the size and address of each rank's output. Returns false if one does not fit.
  template <class Round>
  TOKENFERRY_HD bool locate_outputs(Round& round, const Offsets& offsets) const {
    const Context& context = round.context;
    const RowLayout row_layout = sender.route.row_layout;
    OutputSize* output_sizes = round.local(context.output_sizes);
    offsets.compute(round, row_layout.align, row_layout.stride,
                    [&](int64_t owner, int64_t expanded_row_count, bool exceeds_stride) {
                      const Header& header = round.get_header(owner);
                      const int64_t recv_tokens = offsets.get_total(context.placement.get_rank_bin(owner));
                      const int64_t rows = row_layout.expand ? expanded_row_count : recv_tokens;
                      const bool is_static = header.static_rows > 0;
                      const PooledOutput pooled_output(sender.payload_format, rows);
                      bool fits = !exceeds_stride &&
                                  rows <= (is_static ? header.static_rows : context.params.capacity);
                      OutputTarget target{};
                      if (is_static) {
                        fits &= pooled_output.bytes <= header.output.writable_bytes;
                        target = sender.make_output_target(round, owner, header.output.offsets);
                      } else if (context.params.uses_pool) {
                        const int extent_index = header.reservation.find_extent(pooled_output.bytes);
                        fits &= extent_index >= 0;
                        if (fits) {
                          const int64_t offset = header.reservation.extents[extent_index].offset;
                          target = sender.make_output_target(
                              round, owner, OutputOffsets{offset, offset + pooled_output.scales_offset});
                        }
                      }
                      output_sizes[owner] = {rows, pooled_output.bytes, fits || round.peers.masked(owner)};
                      round.local(context.output_targets)[owner] = target;
                    });
    return round.validate_ranks([&](int32_t owner) {
      const OutputSize size = output_sizes[owner];
      if (size.fits) return RankError{};
      for (int32_t i = 0; row_layout.stride > 0 && i < context.placement.get_expert_count(owner); ++i) {
        const int32_t expert = context.placement.get_experts(owner)[i];
        if (offsets.get_total(expert) > row_layout.stride)
          return RankError{ErrorCode::stride_exceeded,
                           {expert, offsets.get_total(expert), row_layout.stride}};
      }
      if (size.rows > context.params.capacity)
        return RankError{ErrorCode::capacity_exceeded, {size.rows, context.params.capacity}};
      const Header& header = round.get_header(owner);
      if (header.static_rows > 0 && size.rows > header.static_rows)
        return RankError{ErrorCode::capacity_exceeded, {size.rows, header.static_rows, 1}};
      return RankError{
          ErrorCode::pool_exhausted,
          {size.rows, size.bytes,
           header.static_rows > 0 ? header.output.writable_bytes : header.reservation.get_largest_bytes()}};
    });
  }

  // Converts each SlotRoute::row to the row in the owner's output.
  template <class Round>
  TOKENFERRY_HD void resolve_slot_routes(Round& round, const Offsets offsets) const {
    SlotRoute* slot_routes = sender.route.slot_routes;
    const int32_t rank = round.rank;
    if (sender.route.row_layout.expand) {
      return round.executor.for_each(int64_t{routing.tokens} * routing.topk, [=](int64_t pair) {
        SlotRoute& slot_route = slot_routes[pair];
        if (slot_route.expert >= 0) slot_route.row += offsets.get_first_row(rank, slot_route.expert);
      });
    }
    const Placement placement = round.context.placement;
    const int32_t* send_indices = sender.route.send_indices;
    round.executor.for_each_2d(
        routing.tokens, routing.topk, [=, topk = routing.topk](int64_t token, int32_t slot) {
          SlotRoute& slot_route = slot_routes[token * topk + slot];
          if (slot_route.expert < 0) return;
          const int32_t owner = slot_route.rank;
          slot_route.row = offsets.get_prefix_count(rank, placement.get_rank_bin(owner)) +
                           send_indices[token * placement.ranks + owner];
          slot_route.weight = 1;
          // Other threads modify the later slots concurrently, but not their `expert`.
          for (int32_t later = slot + 1; later < topk && slot_route.rank >= 0; ++later) {
            const int32_t expert = slot_routes[token * topk + later].expert;
            if (expert >= 0 && placement.owner(expert) == owner) slot_route.rank = -1;
          }
        });
  }
};

}  // namespace tokenferry::moe
