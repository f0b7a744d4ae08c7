// Sends tokens along a route, either staged through receive buffers or directly to their output rows.
#pragma once

#include "moe/round.hpp"
#include "moe/route.hpp"

namespace tokenferry::moe {

struct TokenSender {
  const std::byte* x;
  const std::byte* scales;  // supplied by the caller, or null
  PayloadFormat payload_format;
  TransferMode transfer_mode;        // to mapped peers; queued peers get staged rows
  TransferMode local_transfer_mode;  // staged only if `transfer_mode` is
  Route route;

  template <class Round>
  TOKENFERRY_HD TransferMode get_transfer_mode(const Round& round, int64_t peer) const {
    return peer == round.rank         ? local_transfer_mode
           : round.peers.mapped(peer) ? transfer_mode
                                      : TransferMode::staged;
  }

  template <class Round>
  TOKENFERRY_HD Header make_header(const Round& round, int64_t peer) const {
    Header header{};
    header.transfer_mode = get_transfer_mode(round, peer);
    header.expand = route.row_layout.expand;
    header.payload_format = payload_format;
    return header;
  }

  template <class Round>
  TOKENFERRY_HD OutputTarget make_output_target(const Round& round, int64_t owner, Output output) const {
    return {output, output.rows != nullptr && get_transfer_mode(round, owner) == TransferMode::direct};
  }
  // For an output at `offsets` from the heap base of `owner`.
  template <class Round>
  TOKENFERRY_HD OutputTarget make_output_target(const Round& round, int64_t owner,
                                                OutputOffsets offsets) const {
    if (!round.peers.mapped(owner)) return {};
    const std::byte* base = round.peers.bases[owner];
    return make_output_target(round, owner,
                              Output{add_offset(base, offsets.rows), add_offset(base, offsets.scales)});
  }

  template <class Round>
  TOKENFERRY_HD bool has_staged_rows(const Round& round) const {
    return local_transfer_mode == TransferMode::staged || round.peers.any_queued() ||
           (transfer_mode == TransferMode::staged && round.ranks > 1);
  }

  // Writes one copy of each token for each destination rank that is staged. Call it before sending headers.
  template <class Round>
  TOKENFERRY_HD void stage(Round& round) const {
    if (!has_staged_rows(round)) return;
    const int32_t fanout = local_transfer_mode == TransferMode::staged ? round.ranks : round.ranks - 1;
    const int32_t topk = round.context.params.topk;
    const auto get_send_index = [&](int64_t token, int32_t peer) {
      return route.send_indices[token * round.ranks + peer];
    };
    const auto stage_chunk = [&](int64_t first, int64_t last) {
      const int64_t copies = (last - first) * (fanout < topk ? fanout : topk);
      write_rows(round, first, {{}, last - first, fanout, nullptr, copies, round.get_staged_consumer()},
                 [&](int64_t token, int32_t step, int32_t part) {
                   const int32_t peer = round.peers.get_rotated_peer(step);
                   const int32_t send_index = get_send_index(token, peer);
                   std::byte* row = send_index < 0 || get_transfer_mode(round, peer) == TransferMode::direct
                                        ? nullptr
                                        : round.mailboxes.get_staged_row(peer, send_index);
                   return get_row_if(row != nullptr, row, 1, payload_format.get_staged_offset(part));
                 });
    };
    // Send indices increase with the token index, so those of a chunk are one contiguous range per peer.
    const auto put = [&](int64_t first, int64_t last) {
      round.executor.for_each(round.ranks - 1, [&](int64_t step) {
        const int32_t peer = round.peers.get_rotated_peer(step);
        if (round.peers.mapped(peer)) return;
        int64_t low = first;
        int64_t high = last;
        while (low < high && get_send_index(low, peer) < 0) ++low;
        while (low < high && get_send_index(high - 1, peer) < 0) --high;
        if (low < high)
          round.mailboxes.put_staged_rows(peer, get_send_index(low, peer),
                                          get_send_index(high - 1, peer) + 1);
      });
    };
    round.stage_in_chunks(route.tokens, divide_up(round.ranks, topk), stage_chunk, put);
  }

  // The send phase of a call that reuses a route. `fill_header(header)` sets the operation's own fields.
  template <class Round, class FillHeader>
  TOKENFERRY_HD void send_along_route(Round& round, FillHeader fill_header) const {
    const uint64_t route_epoch = route.summary->epoch;
    if (route_epoch != 0) stage(round);
    round.send_headers(
        [&](int32_t peer) {
          Header header = make_header(round, peer);
          header.fields.route.epoch = route_epoch;
          header.error_code = route_epoch == 0 ? ErrorCode::failed_batch : ErrorCode::none;
          fill_header(header);
          return header;
        },
        [](int32_t) { return MailboxRanges{}; });
  }

  // Stores the direct rows, once Context::output_targets is filled. `expects_rows(peer)` is whether `peer`
  // waits for them. Ends with a sync if fill_output() needs one.
  template <class Round, class ExpectsRows>
  TOKENFERRY_HD void send_direct_rows(Round& round, ExpectsRows expects_rows) const {
    if (local_transfer_mode == TransferMode::direct) store_direct_rows(round);
    if (transfer_mode == TransferMode::direct && round.ranks > 1) {
      round.signal(round.context.completion_signals,
                   [&](int32_t peer) { return round.peers.mapped(peer) && expects_rows(peer); });
    } else if (round.ranks > 1 || local_transfer_mode == TransferMode::staged || route.row_layout.align > 1) {
      round.executor.sync();
    }
    count_bytes(round);
  }

  // Writes the staged rows and the padding of this rank's batch. Call it after send_direct_rows().
  template <class Round>
  TOKENFERRY_HD void fill_output(Round& round) const {
    expand_staged_rows(round);
    zero_padding(round, round.local(round.context.output_targets)[round.rank].output);
  }

  template <class Round>
  TOKENFERRY_HD void count_bytes(Round& round) const {
    round.count_bytes(round.context.sent_bytes, [&](int64_t peer) {
      const SendCounts sent = route.sent_counts[peer];
      return int64_t{get_transfer_mode(round, peer) == TransferMode::direct ? sent.rows : sent.tokens} *
             (payload_format.payload_bytes + payload_format.scale_bytes);
    });
  }

  template <class Round>
  TOKENFERRY_HD void zero_padding(Round& round, const Output output) const {
    if (route.row_layout.align == 1) return;
    round.executor.for_each_subgroup(
        round.context.placement.get_expert_count(round.rank),
        route.row_layout.align * payload_format.staged_bytes() / 128, [&](auto subgroup, int64_t i) {
          const PaddingRange padding = route.padding_ranges[i];
          for (int32_t part = 0; part < PayloadFormat::part_count; ++part) {
            const int64_t bytes = payload_format.bytes(part);
            subgroup.fill(output.get_part_data(part) + padding.first_row * bytes, 0, padding.rows * bytes);
          }
        });
  }

 private:
  // Copies or quantises `job.count` tokens, starting at `first`, to each `to(token, j, part)`.
  template <class Round, class To>
  TOKENFERRY_HD void write_rows(Round& round, int64_t first, RowJob job, To to) const {
    const bool quantizes = payload_format.quantization != Quantization::none;
    float* const computed_scales = round.local(round.context.scales);
    if (quantizes) {
      job.format = round.context.params.row;
      job.alignment_bits = x;
      round.executor.quantize(
          job, payload_format.quantization, computed_scales,
          [&](int64_t i) { return x + (first + i) * job.format.bytes; },
          [&](int64_t i, int32_t j) { return to(first + i, j, PayloadFormat::payload); });
      round.executor.sync();
    }
    for (int32_t part = quantizes ? PayloadFormat::scales : PayloadFormat::payload;
         part < PayloadFormat::part_count; ++part) {
      const int64_t bytes = payload_format.bytes(part);
      if (bytes == 0) continue;
      const std::byte* rows = quantizes ? reinterpret_cast<const std::byte*>(computed_scales)
                                        : (part == PayloadFormat::payload ? x : scales) + first * bytes;
      job.format = RowFormat::make_opaque(bytes);
      job.alignment_bits = rows;
      round.executor.scatter(
          job, [=](int64_t i) { return rows + i * bytes; },
          [=](int64_t i, int32_t j) { return to(first + i, j, part); });
    }
  }

  // Stores this rank's tokens to their output rows on every rank whose target is direct.
  template <class Round>
  TOKENFERRY_HD void store_direct_rows(Round& round) const {
    const OutputTarget* output_targets = round.local(round.context.output_targets);
    const int32_t topk = round.context.params.topk;
    const int64_t copies =
        int64_t{route.tokens} * (route.row_layout.expand || topk < round.ranks ? topk : round.ranks);
    const bool is_all_direct = transfer_mode == TransferMode::direct && !round.peers.any_queued();
    write_rows(round, 0, {{}, route.tokens, topk, nullptr, is_all_direct ? copies : copies / round.ranks},
               [=, slot_routes = route.slot_routes, payload_format = payload_format](
                   int64_t token, int32_t slot, int32_t part) {
                 const SlotRoute slot_route = slot_routes[token * topk + slot];
                 const OutputTarget& target = output_targets[slot_route.rank < 0 ? 0 : slot_route.rank];
                 return get_row_if((slot_route.rank >= 0) & target.direct, target.output.get_part_data(part),
                                   slot_route.row, payload_format.bytes(part));
               });
  }

  // Copies the staged tokens from the receive buffers to their output rows.
  template <class Round>
  TOKENFERRY_HD void expand_staged_rows(Round& round) const {
    const auto is_staged = [&](int32_t peer) {
      return round.get_header(peer).transfer_mode == TransferMode::staged;
    };
    if (!round.executor.any(round.ranks, is_staged)) return;

    const RouteSummary summary = *route.summary;
    const int32_t topk = round.context.params.topk;
    round.record_recv_buffer_use(summary.max_recv_count);
    for (int32_t part = 0; part < PayloadFormat::part_count; ++part) {
      const int64_t bytes = payload_format.bytes(part);
      if (bytes == 0) continue;
      std::byte* rows = round.local(round.context.output_targets)[round.rank].output.get_part_data(part);
      round.executor.scatter(
          {RowFormat::make_opaque(bytes), summary.recv_token_count, topk, nullptr, summary.rows},
          [&](int64_t index) -> const std::byte* {
            const RecvToken recv_token = route.recv_tokens[index];
            return is_staged(recv_token.rank)
                       ? round.mailboxes.get_received_row(recv_token.rank, recv_token.send_index) +
                             payload_format.get_staged_offset(part)
                       : nullptr;
          },
          [&](int64_t index, int32_t slot) {
            const int32_t row = route.recv_slots[index * topk + slot].row;
            return get_row_if(row >= 0, rows, row, bytes);
          });
    }
  }
};

}  // namespace tokenferry::moe
