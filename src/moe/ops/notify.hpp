// notify_dispatch: an all-gather of the counts, from which every rank derives all row offsets.
#pragma once

#include "moe/round.hpp"

namespace tokenferry::moe {

// Sends the first `bins` of `counts` to every rank.
template <class Round>
TOKENFERRY_HD void send_counts(Round& round, const int32_t* counts, int32_t bins) {
  round.executor.for_each_subgroup(round.ranks, bins / 16, [&](auto subgroup, int64_t step) {
    subgroup.copy(
        round.mailboxes.get_outgoing_array(round.context.mailbox.counts, round.peers.get_rotated_peer(step)),
        counts, bins);
  });
}

// The number of tokens that rank `from` sends to rank `to`.
template <class Round>
TOKENFERRY_HD int32_t get_token_count(const Round& round, int32_t from, int32_t to) {
  return round.get_counts(from)[round.context.placement.get_rank_bin(to)];
}

// Prefix sums of the gathered counts.
class Offsets {
 public:
  template <class Round>
  TOKENFERRY_HD explicit Offsets(const Round& round)
      : prefix_counts_(round.local(round.context.prefix_counts)),
        starts_(round.local(round.context.expert_starts)),
        bins_(round.context.placement.get_bin_count()),
        ranks_(round.ranks) {}

  // The sum of `bin` over the ranks below `source`.
  TOKENFERRY_HD int32_t get_prefix_count(int64_t source, int64_t bin) const {
    return prefix_counts_[source * bins_ + bin];
  }
  TOKENFERRY_HD int32_t get_total(int64_t bin) const { return get_prefix_count(ranks_, bin); }
  TOKENFERRY_HD int32_t get_expert_start(int64_t expert) const { return starts_[expert]; }
  // put_offset: the first row of `source` for `expert`, in the output of the expert's owner.
  TOKENFERRY_HD int32_t get_first_row(int64_t source, int64_t expert) const {
    return get_expert_start(expert) + get_prefix_count(source, expert);
  }

  // Fills the tables, and calls `on_size(rank, rows, exceeds_stride)` with each rank's row count and whether
  // one of its experts has more than `stride` rows.
  template <class Round, class OnSize>
  TOKENFERRY_HD void compute(Round& round, int32_t align, int32_t stride, OnSize on_size) const {
    const Offsets self = *this;
    // Row 0 stays zero.
    round.executor.scan_rows(
        round.ranks, round.context.placement.get_bin_count(),
        [&](int32_t source) { return round.get_counts(source); },
        [=](int32_t source) { return self.prefix_counts_ + (source + 1) * self.bins_; });
    round.executor.sync();

    const Placement placement = round.context.placement;
    round.executor.for_each_subgroup(ranks_, placement.experts / ranks_, [&](auto subgroup, int64_t owner) {
      const int32_t* experts = placement.get_experts(owner);
      const int64_t rows = subgroup.scan(
          placement.get_expert_count(owner),
          [=](int64_t i) { return pad_row_count(self.get_total(experts[i]), align); },
          [=](int64_t i, int64_t start) {
            self.starts_[experts[i]] = static_cast<int32_t>(stride > 0 ? i * stride : start);
          });
      const int64_t exceeds_stride = subgroup.scan(
          stride > 0 ? placement.get_expert_count(owner) : 0,
          [=](int64_t i) { return self.get_total(experts[i]) > stride ? 1 : 0; }, [](int64_t, int64_t) {});
      if (subgroup.is_leader()) on_size(owner, rows, exceeds_stride > 0);
    });
    round.executor.sync();
  }

  TOKENFERRY_HD static int64_t pad_row_count(int64_t rows, int32_t align) {
    return align == 1 ? rows : round_up(rows, align);
  }

 private:
  int32_t* prefix_counts_;
  int32_t* starts_;
  int64_t bins_;
  int64_t ranks_;
};

// The standalone notify call, with outputs in the format of the public API.
struct Notify {
  static constexpr bool kWaitsForHeaders = true;
  static constexpr bool kAllocatesAfterPlan = false;
  static constexpr bool kPutsFromUserRows = false;
  static constexpr bool kScattersTokens = false;

  int32_t tokens;
  const int32_t* tokens_per_expert;
  int32_t* send_offset;
  int32_t* recv_count;
  int32_t* recv_offset;
  int32_t* put_offset;
  int32_t* recv_tokens_per_expert;

  TOKENFERRY_HD static Operation operation() { return Operation::notify; }
  static const Route* get_route() { return nullptr; }
  TOKENFERRY_HD static int64_t staged_bytes(const ExchangeParams&) { return 0; }
  TOKENFERRY_HD static WorkEstimate estimate_work(const auto&) { return {}; }

  template <class Round>
  TOKENFERRY_HD void send(Round& round) const {
    send_counts(round, tokens_per_expert, round.context.placement.experts);
    round.send_headers(
        [&](int32_t) {
          Header header{};
          header.tokens = tokens;
          return header;
        },
        [&](int32_t) { return MailboxRanges{round.context.mailbox.tokens.offset_bytes}; });
  }

  TOKENFERRY_HD static bool plan(auto&) { return true; }

  template <class Round>
  TOKENFERRY_HD void receive(Round& round) const {
    const Placement& placement = round.context.placement;
    const int32_t ranks = round.ranks;
    const Offsets offsets(round);
    offsets.compute(round, 1, 0, [&](int64_t owner, int64_t rows, bool) {
      if (owner != round.rank) return;
      Report& report = *round.context.report;
      report.rows = rows;
      report.max_batch = 0;
      for (int32_t peer = 0; peer < ranks; ++peer) {
        if (round.get_header(peer).tokens > report.max_batch)
          report.max_batch = round.get_header(peer).tokens;
      }
    });

    // `put_offset` first serves as scratch for all ranks' send offsets, which have the same shape.
    round.executor.for_each_subgroup(ranks, placement.experts, [&](auto subgroup, int64_t source) {
      subgroup.scan(
          placement.experts, [&](int64_t expert) { return round.get_counts(source)[expert]; },
          [&](int64_t expert, int64_t sum) {
            put_offset[expert * ranks + source] = static_cast<int32_t>(sum);
          });
    });
    round.executor.sync();
    round.executor.for_each(placement.experts, [&](int64_t expert) {
      send_offset[expert] = put_offset[expert * ranks + round.rank];
    });
    round.executor.for_each_2d(
        placement.get_expert_count(round.rank), ranks, [&](int64_t local, int32_t source) {
          const int64_t expert = placement.get_experts(round.rank)[local];
          recv_offset[local * ranks + source] = put_offset[expert * ranks + source];
          recv_count[local * ranks + source] = offsets.get_first_row(source + 1, expert);
          if (source == 0) recv_tokens_per_expert[local] = offsets.get_total(expert);
        });
    round.executor.sync();
    round.executor.for_each_2d(placement.experts, ranks, [&](int64_t expert, int32_t source) {
      put_offset[expert * ranks + source] = offsets.get_first_row(source, expert);
    });
  }

  TOKENFERRY_HD static bool finish(auto&) { return true; }
  TOKENFERRY_HD static void invalidate_outputs(auto& round) {
    if (round.executor.is_leader()) round.context.report->rows = Report::kFailed;
  }
};

}  // namespace tokenferry::moe
