// Combine: return rows to their source ranks or publish the offset of `y`, reduce, then wait until no peer
// reads `y`.
//
// An asynchronous rank must not block its peers, so it reads no `y` in place. A peer that exposed its `y`
// sees this in the headers and falls back to sending the rows; the asynchronous rank reduces in the finish
// phase.
#pragma once

#include "moe/ops/weight_gradient_transfer.hpp"

namespace tokenferry::moe {

struct Combine {
  static constexpr bool kWaitsForHeaders = true;
  static constexpr bool kAllocatesAfterPlan = false;
  static constexpr bool kPutsFromUserRows = true;
  static constexpr bool kScattersTokens = false;
  static constexpr int32_t kMaxBiases = 2;

  const std::byte* y;
  // To mapped peers. It is direct only if they can address `y` and `y` is 16-byte aligned.
  TransferMode transfer_mode;
  Route route;
  std::byte* out;  // null if only weight gradients are transferred
  // The backward pass of dispatch is a combine whose weights are all 1.
  bool backward = false;
  WeightGradientTransfer weight_gradients{};
  bool by_rank = false;  // every rank sends partial sums, including to itself
  int32_t bias_count = 0;
  const std::byte* biases[kMaxBiases]{};
  const float* weights = nullptr;  // [T, K] overrides the route's weights
  float* saved_weights = nullptr;  // an asynchronous round's copy of `weights`

  TOKENFERRY_HD Operation operation() const {
    return backward ? Operation::dispatch_backward : Operation::combine;
  }
  const Route* get_route() const { return &route; }
  TOKENFERRY_HD static int64_t staged_bytes(const ExchangeParams& params) { return params.row.bytes; }
  template <class Round>
  TOKENFERRY_HD WorkEstimate estimate_work(const Round& round) const {
    const Context& context = round.context;
    const bool handles_weights = weight_gradients.out != nullptr || saved_weights != nullptr;
    return {handles_weights ? context.get_max_recv_tokens() * context.params.topk : round.ranks,
            sends_rows(round)};
  }

  template <class Round>
  TOKENFERRY_HD void send(Round& round) const {
    weight_gradients.send(round, route);
    if (saved_weights != nullptr) {
      round.executor.for_each(int64_t{route.tokens} * round.context.params.topk,
                              [&](int64_t pair) { saved_weights[pair] = weights[pair]; });
    }
    if (sends_rows(round))
      send_rows(round, [&](int32_t peer) { return get_transfer_mode(round, peer) != TransferMode::direct; });
    round.send_headers(
        [&](int32_t peer) {
          Header header{};
          header.transfer_mode = get_transfer_mode(round, peer);
          header.by_rank = by_rank;
          header.fields.route.epoch = route.summary->epoch;
          header.error_code = route.summary->epoch == 0 ? ErrorCode::failed_batch : ErrorCode::none;
          header.payload_format.payload_bytes =
              out != nullptr ? static_cast<int32_t>(round.mailboxes.row_bytes()) : 0;
          header.fields.route.y_offset =
              transfer_mode == TransferMode::direct ? get_offset(round.get_base(), y) : 0;
          return header;
        },
        [&](int32_t peer) { return weight_gradients.get_mailbox_ranges(round, route, peer); });
  }

  template <class Round>
  TOKENFERRY_HD bool plan(Round& round) const {
    if (!round.is_async() && out != nullptr) find_combine_sources(round);
    return true;
  }

  template <class Round>
  TOKENFERRY_HD void receive(Round& round) const {
    weight_gradients.receive(round, route);
    mark_incomplete_tokens(round, route);
    if (round.is_async() || out == nullptr) return;
    const auto needs_fallback = [&](int32_t peer) {
      return exposes_y(round, peer) && round.get_header(peer).is_async;
    };
    const bool any_needs_fallback = round.executor.any(round.ranks, needs_fallback);
    if (any_needs_fallback) send_rows(round, needs_fallback);
    sum_rows(round);
    if (round.ranks > 1) {
      round.signal(round.context.completion_signals, [&](int32_t peer) {
        return round.get_header(peer).transfer_mode == TransferMode::direct || needs_fallback(peer);
      });
    }
  }

  template <class Round>
  TOKENFERRY_HD bool finish(Round& round) const {
    const auto is_awaited = [&](int32_t peer) {
      const Header& header = round.get_header(peer);
      return round.is_async() ? header.transfer_mode == TransferMode::direct
                              : exposes_y(round, peer) && !header.is_async;
    };
    const auto is_y_intact = [&](int32_t peer) {
      return get_abort_after_direct_read(round, peer).cause == FailureCause::none;
    };
    if (!round.wait(round.context.completion_signals, round.epoch, is_awaited, is_y_intact,
                    [&] { return round.is_async() || check_direct_reads(round); })) {
      return false;
    }
    if (!round.is_async() || out == nullptr) return true;
    find_combine_sources(round);
    sum_rows(round);
    return true;
  }

  template <class Round>
  TOKENFERRY_HD void invalidate_outputs(Round& round) const {
    const ExchangeParams& params = round.context.params;
    if (out != nullptr) round.fill_nan(out, route.tokens * params.row.bytes);
    if (weight_gradients.out != nullptr)
      round.fill_nan(reinterpret_cast<std::byte*>(weight_gradients.out),
                     int64_t{route.tokens} * params.topk * int64_t{sizeof(float)});
  }

  // The transfer mode of rows that are not read in place.
  TOKENFERRY_HD TransferMode get_send_mode(const ExchangeParams& params) const {
    return params.invariant && !by_rank ? TransferMode::unsummed : TransferMode::staged;
  }

 private:
  template <class Round>
  TOKENFERRY_HD bool reads_local_rows(const Round& round) const {
    return !round.is_async() && !by_rank;
  }
  template <class Round>
  TOKENFERRY_HD bool sends_rows(const Round& round) const {
    return out != nullptr && (transfer_mode != TransferMode::direct || round.peers.any_queued()) &&
           (round.ranks > 1 || !reads_local_rows(round));
  }
  template <class Round>
  TOKENFERRY_HD TransferMode get_transfer_mode(const Round& round, int32_t peer) const {
    if (peer == round.rank && reads_local_rows(round)) return TransferMode::direct;
    return round.peers.mapped(peer) ? transfer_mode : get_send_mode(round.context.params);
  }
  template <class Round>
  TOKENFERRY_HD bool exposes_y(const Round& round, int32_t peer) const {
    return transfer_mode == TransferMode::direct && round.peers.mapped(peer);
  }

  // The received tokens, rotated to start at the next rank's. The local tokens are last, or excluded.
  struct RecvTokens {
    RouteSummary summary;
    const RecvToken* recv_tokens;
    const RecvSlot* recv_slots;
    const std::byte* y;
    int64_t row_bytes;
    int32_t topk;
    bool includes_local;
    bool weighted;

    TOKENFERRY_HD int64_t count() const {
      return summary.recv_token_count - (includes_local ? 0 : summary.local_token_count);
    }
    TOKENFERRY_HD RecvToken operator[](int64_t i) const { return recv_tokens[get_index(i)]; }
    TOKENFERRY_HD Term get_term(int64_t i, int64_t slot) const {
      const RecvSlot recv_slot = recv_slots[get_index(i) * topk + slot];
      return {get_row_if(recv_slot.row >= 0, y, recv_slot.row, row_bytes), weighted ? recv_slot.weight : 1};
    }
    TOKENFERRY_HD int64_t get_index(int64_t i) const {
      const int64_t index = summary.local_first_index + summary.local_token_count + i;
      return index < summary.recv_token_count ? index : index - summary.recv_token_count;
    }
  };

  // Returns the rows of the source ranks for which `is_selected(rank)` holds.
  template <class Round, class IsSelected>
  TOKENFERRY_HD void send_rows(Round& round, IsSelected is_selected) const {
    const ExchangeParams& params = round.context.params;
    const RecvTokens tokens{*route.summary,   route.recv_tokens, route.recv_slots,         y,
                            params.row.bytes, params.topk,       !reads_local_rows(round), !backward};
    const int64_t rows =
        tokens.summary.rows - (tokens.includes_local ? 0 : tokens.summary.rows / round.ranks);
    get_send_mode(params) == TransferMode::unsummed ? send_unsummed(round, tokens, rows, is_selected)
                                                    : send_partial_sums(round, tokens, rows, is_selected);
  }

  template <class Round, class IsSelected>
  TOKENFERRY_HD void send_partial_sums(Round& round, const RecvTokens& tokens, int64_t rows,
                                       IsSelected is_selected) const {
    const auto stage_chunk = [&](int64_t first, int64_t last) {
      const int64_t count = last - first;
      round.executor.reduce(
          {round.context.params.row, count, tokens.topk, y, rows * count / tokens.count(),
           round.get_staged_consumer()},
          [&](int64_t i) {
            const RecvToken recv_token = tokens[first + i];
            return is_selected(recv_token.rank)
                       ? round.mailboxes.get_staged_row(recv_token.rank, recv_token.send_index)
                       : nullptr;
          },
          [&](int64_t i, int32_t slot) { return tokens.get_term(first + i, slot); });
    };
    // The last token of each source rank in a chunk puts all of that rank's sums.
    const auto put = [&](int64_t first, int64_t last) {
      round.executor.for_each(last - first, [&](int64_t i) {
        const RecvToken recv_token = tokens[first + i];
        if (round.peers.mapped(recv_token.rank) || !is_selected(recv_token.rank) ||
            (first + i + 1 < last && tokens[first + i + 1].rank == recv_token.rank))
          return;
        round.mailboxes.put_staged_rows(recv_token.rank,
                                        recv_token.send_index < i ? 0 : recv_token.send_index - i,
                                        recv_token.send_index + 1);
      });
    };
    round.stage_in_chunks(tokens.count(), 1, stage_chunk, put);
  }

  template <class Round, class IsSelected>
  TOKENFERRY_HD void send_unsummed(Round& round, const RecvTokens& tokens, int64_t rows,
                                   IsSelected is_selected) const {
    const int32_t topk = tokens.topk;
    const auto get_row = [&](int64_t i, int64_t slot, bool mapped) {
      const int32_t source_rank = tokens[i].rank;
      return round.peers.mapped(source_rank) == mapped && is_selected(source_rank)
                 ? tokens.get_term(i, slot).row
                 : nullptr;
    };
    const auto any_selected = [&](bool mapped) {
      return round.executor.any(
          round.ranks, [&](int32_t peer) { return round.peers.mapped(peer) == mapped && is_selected(peer); });
    };
    if (any_selected(false))
      put_unsummed(round, tokens, [&](int64_t i, int64_t slot) { return get_row(i, slot, false); });
    if (!any_selected(true)) return;
    round.executor.scatter(
        {round.context.params.row, tokens.count() * topk, 1, y, rows, Consumer::peer},
        [&](int64_t pair) { return get_row(pair / topk, pair % topk, true); },
        [&](int64_t pair, int32_t) {
          const RecvToken recv_token = tokens[pair / topk];
          return round.mailboxes.get_unsummed_row(recv_token.rank, pair % topk, recv_token.token);
        });
  }

  // The proxy reads `y` in place only on a host, in a call that waits for every peer. Otherwise rows go
  // through the send buffers. On a GPU those are pinned memory with one row per token, so the top-k slots are
  // sent one at a time.
  template <class Round, class GetRow>
  TOKENFERRY_HD void put_unsummed(Round& round, const RecvTokens& tokens, GetRow get_row) const {
    if (Round::kOnHost && !round.is_async() && !round.peers.masking) {
      return round.executor.for_each_2d(tokens.count(), tokens.topk, [&](int64_t i, int32_t slot) {
        if (const std::byte* row = get_row(i, slot))
          round.mailboxes.put_unsummed_from_user(tokens[i].rank, slot, tokens[i].token, row);
      });
    }
    const int64_t rows_per_slot = Round::kOnHost ? tokens.summary.max_recv_count : 0;
    for (int32_t slot = 0; slot < tokens.topk && (Round::kOnHost || slot == 0 || round.drain()); ++slot) {
      round.executor.scatter(
          {round.context.params.row, tokens.count(), 1, y, tokens.count()},
          [&](int64_t i) { return get_row(i, slot); },
          [&](int64_t i, int32_t) {
            return round.mailboxes.get_staged_row(tokens[i].rank,
                                                  slot * rows_per_slot + tokens[i].send_index);
          });
      round.executor.sync();
      round.executor.for_each(tokens.count(), [&](int64_t i) {
        const RecvToken recv_token = tokens[i];
        if (get_row(i, slot) != nullptr)
          round.mailboxes.put_unsummed_from_send_buffer(recv_token.rank, slot, recv_token.token,
                                                        slot * rows_per_slot + recv_token.send_index);
      });
    }
    round.record_send_buffer_use(tokens.topk * rows_per_slot);
  }

  // Fills Context::combine_sources.
  template <class Round>
  TOKENFERRY_HD void find_combine_sources(Round& round) const {
    CombineSource* combine_sources = round.local(round.context.combine_sources);
    round.executor.for_each(round.ranks, [&](int64_t peer) {
      const Header& header = round.get_header(peer);
      if (round.peers.masked(peer)) {
        combine_sources[peer] = {TransferMode::none, nullptr};
      } else if (round.is_async() || header.transfer_mode != TransferMode::direct) {
        const TransferMode sent = get_send_mode(round.context.params);
        combine_sources[peer] = {sent, sent == TransferMode::unsummed
                                           ? round.mailboxes.get_received_unsummed_rows(peer)
                                           : round.mailboxes.get_received_row(peer, 0)};
      } else {
        combine_sources[peer] = {
            TransferMode::direct,
            peer == round.rank ? y : add_offset(round.peers.bases[peer], header.fields.route.y_offset)};
      }
    });
    round.executor.sync();
  }

  // On a CPU one thread looks up every term, so the common case has an instantiation without the options.
  template <class Round>
  TOKENFERRY_HD void sum_rows(Round& round) const {
    if constexpr (Round::kOnHost) {
      if (bias_count == 0 && weights == nullptr && !by_rank) return sum_terms<false>(round);
    }
    sum_terms<true>(round);
  }

  // A token's terms are the biases, its slots in order, and then the partial sums in rank order. With
  // `by_rank`, a partial sum is instead at the position of its rank's last slot.
  template <bool kWithOptions, class Round>
  TOKENFERRY_HD void sum_terms(Round& round) const {
    const CombineSource* combine_sources = round.local(round.context.combine_sources);
    const int64_t slot_bytes = round.context.recv_buffers.slot_bytes;
    const RowFormat& format = round.context.params.row;
    const int32_t topk = round.context.params.topk;
    const bool has_partial_sums = round.executor.any(round.ranks, [&](int32_t peer) {
      return combine_sources[peer].transfer_mode == TransferMode::staged;
    });
    if (Round::kOnHost && round.executor.any(round.ranks, [&](int32_t peer) {
          return combine_sources[peer].transfer_mode != TransferMode::direct;
        }))
      round.record_recv_buffer_use(route.tokens);
    round.count_bytes(round.context.returned_bytes, [&](int64_t peer) {
      const SendCounts sent = route.sent_counts[peer];
      return (combine_sources[peer].transfer_mode == TransferMode::staged ? sent.tokens : sent.rows) *
             format.bytes;
    });

    const float* override_weights = saved_weights != nullptr ? saved_weights : weights;
    const auto get_slot_term = [&](int64_t token, int32_t slot) {
      const SlotRoute slot_route = route.slot_routes[token * topk + slot];
      if (slot_route.rank < 0) return Term{};
      const CombineSource combine_source = combine_sources[slot_route.rank];
      const float weight = kWithOptions && override_weights != nullptr ? override_weights[token * topk + slot]
                           : backward                                  ? 1
                                                                       : slot_route.weight;
      if (kWithOptions && override_weights != nullptr && weight == 0) return Term{};
      if (combine_source.transfer_mode == TransferMode::unsummed)
        return Term{combine_source.rows + slot * slot_bytes + token * format.bytes, weight};
      return Term{get_row_if(combine_source.transfer_mode == TransferMode::direct, combine_source.rows,
                             slot_route.row, format.bytes),
                  weight};
    };
    const auto get_partial_sum = [&](int64_t token, int32_t peer) {
      const int32_t send_index = route.send_indices[token * round.ranks + peer];
      const bool sent = combine_sources[peer].transfer_mode == TransferMode::staged && send_index >= 0;
      return Term{get_row_if(sent, combine_sources[peer].rows, send_index, format.bytes), 1.0F};
    };
    const auto get_partial_sum_at_slot = [&](int64_t token, int32_t slot) {
      const SlotRoute* slot_routes = route.slot_routes + token * topk;
      bool last = slot_routes[slot].rank >= 0;
      for (int32_t later = slot + 1; later < topk; ++later)
        last &= slot_routes[later].rank != slot_routes[slot].rank;
      return last ? get_partial_sum(token, slot_routes[slot].rank) : Term{};
    };
    const int32_t fanout = bias_count + topk + (has_partial_sums && !by_rank ? round.ranks : 0);
    round.executor.reduce(
        {format, route.tokens, fanout, merge_alignment_bits(y, out, biases[0], biases[1]),
         int64_t{route.tokens} * topk},
        [&](int64_t token) { return out + token * format.bytes; },
        [&](int64_t token, int32_t term) {
          const int32_t j = kWithOptions ? term - bias_count : term;
          if (kWithOptions && j < 0)
            return Term{(term == 0 ? biases[0] : biases[1]) + token * format.bytes, 1.0F};
          if (j >= topk) return get_partial_sum(token, j - topk);
          return kWithOptions && by_rank ? get_partial_sum_at_slot(token, j) : get_slot_term(token, j);
        });
  }

  // A peer that aborted its wait has returned `y` to its caller, possibly before this rank read it. Returns
  // that peer's abort status, or an empty status if the rows that this rank read are valid.
  template <class Round>
  TOKENFERRY_HD static AbortStatus get_abort_after_direct_read(const Round& round, int32_t peer) {
    if (peer == round.rank || round.get_header(peer).transfer_mode != TransferMode::direct) return {};
    const AbortStatus abort_status = round.peers.get_abort_status_after_reads(peer);
    return Peers::is_close(abort_status, peer) ? AbortStatus{} : abort_status;
  }
  template <class Round>
  TOKENFERRY_HD static bool check_direct_reads(const Round& round) {
    for (int32_t peer = 0; peer < round.ranks; ++peer) {
      const AbortStatus abort_status = get_abort_after_direct_read(round, peer);
      if (abort_status.cause == FailureCause::none) continue;
      record_failure(round.peers, peer, abort_status);
      round.peers.publish_abort(abort_status);
      return false;
    }
    return true;
  }
};

}  // namespace tokenferry::moe
