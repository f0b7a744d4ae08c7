// Redispatch: sends new rows along an earlier dispatch's route. It computes no layout and sends no counts;
// the header carries the output's offsets.
#pragma once

#include "moe/ops/token_sender.hpp"

namespace tokenferry::moe {

struct Redispatch {
  static constexpr bool kWaitsForHeaders = true;
  static constexpr bool kAllocatesAfterPlan = false;
  static constexpr bool kPutsFromUserRows = false;
  static constexpr bool kScattersTokens = true;

  TokenSender sender;
  Output output;
  int64_t row_count;

  TOKENFERRY_HD static Operation operation() { return Operation::redispatch; }
  const Route* get_route() const { return &sender.route; }
  TOKENFERRY_HD int64_t staged_bytes(const ExchangeParams&) const {
    return sender.payload_format.staged_bytes();
  }
  TOKENFERRY_HD WorkEstimate estimate_work(const auto& round) const {
    return {round.ranks, sender.has_staged_rows(round)};
  }

  template <class Round>
  TOKENFERRY_HD void send(Round& round) const {
    sender.send_along_route(round, [&](Header& header) {
      header.output.offsets = {get_offset(round.get_base(), output.rows),
                               get_offset(round.get_base(), output.scales)};
    });
  }

  template <class Round>
  TOKENFERRY_HD bool plan(Round& round) const {
    round.executor.for_each(round.ranks, [&](int64_t owner) {
      const Header& header = round.get_header(owner);
      round.local(round.context.output_targets)[owner] =
          sender.make_output_target(round, owner, header.output.offsets);
    });
    round.executor.sync();
    return true;
  }

  template <class Round>
  TOKENFERRY_HD void receive(Round& round) const {
    sender.send_direct_rows(round, [](int32_t) { return true; });
    sender.fill_output(round);
  }

  template <class Round>
  TOKENFERRY_HD bool finish(Round& round) const {
    return round.wait(round.context.completion_signals, round.epoch, [&](int32_t peer) {
      return round.get_header(peer).transfer_mode == TransferMode::direct;
    });
  }

  template <class Round>
  TOKENFERRY_HD void invalidate_outputs(Round& round) const {
    for (int32_t part = 0; part < PayloadFormat::part_count; ++part)
      round.fill_nan(output.get_part_data(part), row_count * sender.payload_format.bytes(part));
  }
};

}  // namespace tokenferry::moe
