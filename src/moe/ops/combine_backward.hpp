// The backward pass of combine. Each token's gradient is staged along the dispatch route. On the expert's
// rank, a row's gradient is that gradient times the row's weight, and a weight's gradient is its dot product
// with the row of `y`.
#pragma once

#include "moe/ops/token_sender.hpp"

namespace tokenferry::moe {

struct CombineBackward {
  static constexpr bool kWaitsForHeaders = true;
  static constexpr bool kAllocatesAfterPlan = false;
  static constexpr bool kPutsFromUserRows = false;
  static constexpr bool kScattersTokens = true;

  TokenSender sender;  // staged, except for this rank's own tokens in a blocking call
  int64_t rows;
  std::byte* y_gradient;
  const std::byte* y;       // null if no weight needs a gradient
  float* weights_gradient;  // [rows]

  TOKENFERRY_HD static Operation operation() { return Operation::combine_backward; }
  const Route* get_route() const { return &sender.route; }
  TOKENFERRY_HD int64_t staged_bytes(const ExchangeParams&) const {
    return sender.payload_format.staged_bytes();
  }
  TOKENFERRY_HD static WorkEstimate estimate_work(const auto&) { return {.sends_rows = true}; }

  template <class Round>
  TOKENFERRY_HD void send(Round& round) const {
    if (y != nullptr) round.executor.for_each(rows, [&](int64_t row) { weights_gradient[row] = 0; });
    if (rows > sender.route.summary->rows)
      round.fill(y_gradient, 0, rows * round.context.params.row.bytes);  // a static batch has unused rows
    sender.send_along_route(round, [](Header&) {});
  }

  TOKENFERRY_HD static bool plan(auto&) { return true; }

  template <class Round>
  TOKENFERRY_HD void receive(Round& round) const {
    const RouteSummary summary = *sender.route.summary;
    const RowFormat& format = round.context.params.row;
    const int32_t topk = round.context.params.topk;
    const auto get_gradient = [&](int64_t index) {
      const RecvToken recv_token = sender.route.recv_tokens[index];
      if (recv_token.rank == round.rank && sender.local_transfer_mode == TransferMode::direct)
        return sender.x + recv_token.token * format.bytes;
      return round.mailboxes.get_received_row(recv_token.rank, recv_token.send_index);
    };
    round.record_recv_buffer_use(summary.max_recv_count);
    round.executor.scatter_scaled(
        {format, summary.recv_token_count, topk, merge_alignment_bits(y, sender.x), summary.rows},
        get_gradient, [&](int64_t index, int32_t slot) {
          const auto [row, weight] = sender.route.recv_slots[index * topk + slot];
          if (row < 0) return ScaledTarget{};
          return ScaledTarget{y_gradient + row * format.bytes, weight,
                              get_row_if(y != nullptr, y, row, format.bytes), weights_gradient + row};
        });
    sender.count_bytes(round);
    sender.zero_padding(round, {y_gradient, nullptr});
  }

  TOKENFERRY_HD static bool finish(auto&) { return true; }

  template <class Round>
  TOKENFERRY_HD void invalidate_outputs(Round& round) const {
    round.fill_nan(y_gradient, rows * round.context.params.row.bytes);
    if (y != nullptr)
      round.fill_nan(reinterpret_cast<std::byte*>(weights_gradient), rows * int64_t{sizeof(float)});
  }
};

}  // namespace tokenferry::moe
