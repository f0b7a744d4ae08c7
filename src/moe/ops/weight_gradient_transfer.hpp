// Returns one float per pair, such as its weight's gradient, to the source rank during a combine. It reuses
// the mailbox array that holds the slot routes in a dispatch.
#pragma once

#include "moe/round.hpp"
#include "moe/route.hpp"

namespace tokenferry::moe {

struct WeightGradientTransfer {
  const float* gradients;  // shaped like the batch's weights; null for zeros
  float* out;              // [T, K]; null disables the transfer

  template <class Round>
  TOKENFERRY_HD void send(Round& round, const Route& route) const {
    if (out == nullptr) return;
    const RouteSummary summary = *route.summary;
    const int32_t topk = round.context.params.topk;
    round.executor.for_each_2d(summary.recv_token_count, topk, [&](int64_t index, int32_t slot) {
      const RecvToken recv_token = route.recv_tokens[index];
      const int64_t source_index =
          route.row_layout.expand ? route.recv_slots[index * topk + slot].row : index * topk + slot;
      round.mailboxes.get_outgoing_array(get_mailbox_array(round),
                                         recv_token.rank)[int64_t{recv_token.send_index} * topk + slot] =
          gradients != nullptr && source_index >= 0 ? gradients[source_index] : 0;
    });
  }

  template <class Round>
  TOKENFERRY_HD MailboxRanges get_mailbox_ranges(const Round& round, const Route& route, int32_t peer) const {
    if (out == nullptr || route.summary->epoch == 0) return {};
    return {.extra_range = get_mailbox_array(round)
                               .slice(0, int64_t{route.recv_counts[peer]} * round.context.params.topk)
                               .as_bytes()};
  }

  // Without `expand`, each slot's result is the sum over all ranks that received the token.
  template <class Round>
  TOKENFERRY_HD void receive(Round& round, const Route& route) const {
    if (out == nullptr) return;
    const int32_t topk = round.context.params.topk;
    round.executor.for_each_2d(route.tokens, topk, [&](int64_t token, int32_t slot) {
      const auto get_gradient = [&](int32_t peer) {
        const int64_t send_index = peer < 0 ? -1 : route.send_indices[token * round.ranks + peer];
        return send_index < 0 ? 0.0F
                              : round.mailboxes.get_incoming_array(get_mailbox_array(round),
                                                                   peer)[send_index * topk + slot];
      };
      float sum = route.row_layout.expand ? get_gradient(route.slot_routes[token * topk + slot].rank) : 0;
      for (int32_t peer = 0; !route.row_layout.expand && peer < round.ranks; ++peer)
        sum += get_gradient(peer);
      out[token * topk + slot] = sum;
    });
  }

 private:
  template <class Round>
  TOKENFERRY_HD static Symmetric<float> get_mailbox_array(const Round& round) {
    return {round.context.mailbox.slot_routes.offset_bytes, round.context.mailbox.slot_routes.count};
  }
};

}  // namespace tokenferry::moe
