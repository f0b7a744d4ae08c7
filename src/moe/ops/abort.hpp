// Aborts a round on all ranks. It does not wait for headers; Round::begin() waits in a later round instead.
#pragma once

#include "moe/round.hpp"

namespace tokenferry::moe {

struct AbortOp {
  static constexpr bool kWaitsForHeaders = false;
  static constexpr bool kAllocatesAfterPlan = false;
  static constexpr bool kPutsFromUserRows = false;
  static constexpr bool kScattersTokens = false;

  FixedString reason;

  TOKENFERRY_HD static Operation operation() { return Operation::dispatch; }
  static const Route* get_route() { return nullptr; }
  TOKENFERRY_HD static int64_t staged_bytes(const ExchangeParams&) { return 0; }
  TOKENFERRY_HD static WorkEstimate estimate_work(const auto&) { return {}; }

  template <class Round>
  TOKENFERRY_HD void send(Round& round) const {
    round.executor.for_each_subgroup(round.ranks, 1, [&](auto subgroup, int64_t peer) {
      subgroup.copy(
          reinterpret_cast<char*>(round.mailboxes.get_outgoing_array(round.context.mailbox.reason, peer)),
          reinterpret_cast<const char*>(&reason), sizeof(reason));
    });
    round.send_headers(
        [](int32_t) {
          Header header{};
          header.error_code = ErrorCode::aborted;
          return header;
        },
        [&](int32_t) { return MailboxRanges{.extra_range = round.context.mailbox.reason.as_bytes()}; });
  }
  TOKENFERRY_HD static bool plan(auto&) { return true; }
  TOKENFERRY_HD static void receive(auto&) {}
  TOKENFERRY_HD static bool finish(auto&) { return true; }
  TOKENFERRY_HD static void invalidate_outputs(auto&) {}
};

}  // namespace tokenferry::moe
