// The list of scenarios.
#include <format>
#include <random>

#include "scenario.hpp"

namespace model_checker {
namespace {

using Calls = std::vector<Call>;

constexpr RankSet kEvenRanks = 0x55555555;
constexpr RankSet kOddRanks = ~kEvenRanks;
constexpr int kUnlimitedSignals = 1000;

Calls repeat_calls(int repeat_count, const Calls& calls) {
  Calls result;
  while (repeat_count-- > 0) result.insert(result.end(), calls.begin(), calls.end());
  return result;
}

Calls make_blocking_calls() { return {{Call::dispatch}, {Call::combine}}; }

// Dispatch A, dispatch B, combine B, combine A.
Calls make_nested_calls(RankSet async_dispatch_ranks, RankSet async_combine_ranks) {
  return {{Call::dispatch, 0, async_dispatch_ranks},
          {Call::dispatch, 1, async_dispatch_ranks},
          {Call::combine, 1, async_combine_ranks},
          {Call::combine, 0, async_combine_ranks}};
}

// Two alternating micro-batches, one of which is always in flight.
Calls make_staggered_calls(RankSet async_ranks) {
  return {{Call::dispatch, 0, async_ranks},
          {Call::dispatch, 1, async_ranks},
          {Call::combine, 0, async_ranks},
          {Call::combine, 1, async_ranks}};
}

Calls make_training_calls() {
  return {{Call::notify},     {Call::dispatch},         {Call::combine},
          {Call::redispatch}, {Call::combine_backward}, {Call::dispatch_backward}};
}

// A rank that aborts a round does not wait for its peers, so it could run ahead by more rounds than there are
// banks.
Calls make_aborting_calls(RankSet async_ranks) {
  Calls calls = repeat_calls(4, {{Call::bad_width, 0, async_ranks, make_rank_bit(0)}});
  calls.insert(calls.begin(), {Call::dispatch, 0, async_ranks});
  calls.insert(
      calls.end(),
      {{Call::combine, 0, async_ranks}, {Call::bad_id, 0, async_ranks, make_rank_bit(1)}, {Call::combine}});
  return calls;
}

// With max_in_flight = 2 there are four banks, so eight rounds reuse each of them.
std::vector<Scenario> make_healthy_scenarios(int repeat_count) {
  const Calls blocking_calls = repeat_calls(4 * repeat_count, make_blocking_calls());
  const Calls async_calls = repeat_calls(2 * repeat_count, make_nested_calls(kAllRanks, kAllRanks));
  const Calls mixed_calls = repeat_calls(2 * repeat_count, make_nested_calls(kEvenRanks, kOddRanks));
  const Calls training_calls = repeat_calls(2 * repeat_count, make_training_calls());
  return {
      {.name = "staged", .calls = blocking_calls},
      {.name = "direct", .calls = blocking_calls, .direct_ranks = kAllRanks},
      {.name = "both-ways", .calls = blocking_calls, .direct_ranks = kEvenRanks},
      {.name = "invariant", .calls = blocking_calls, .direct_ranks = make_rank_bit(1), .invariant = true},
      {.name = "empty-rank",
       .calls = blocking_calls,
       .direct_ranks = kAllRanks,
       .empty_ranks = make_rank_bit(1)},
      {.name = "one-in-flight", .calls = async_calls, .max_in_flight = 1},
      {.name = "two-in-flight", .calls = async_calls},
      {.name = "staggered-invariant",
       .calls = repeat_calls(2 * repeat_count, make_staggered_calls(kAllRanks)),
       .invariant = true},
      {.name = "plain-and-detached", .calls = mixed_calls, .direct_ranks = kAllRanks},
      {.name = "plain-and-detached-invariant",
       .calls = mixed_calls,
       .direct_ranks = kAllRanks,
       .invariant = true},
      {.name = "backward-staged", .calls = training_calls},
      {.name = "backward-direct", .calls = training_calls, .direct_ranks = kAllRanks},
      {.name = "aborts",
       .calls = repeat_calls(repeat_count, make_aborting_calls(0)),
       .direct_ranks = make_rank_bit(0)},
      {.name = "aborts-in-flight", .calls = repeat_calls(repeat_count, make_aborting_calls(kAllRanks))},
  };
}

std::vector<Scenario> make_fault_scenarios() {
  const Calls blocking_calls = repeat_calls(3, make_blocking_calls());
  const Calls async_calls = repeat_calls(2, make_staggered_calls(kAllRanks));
  return {
      {.name = "direct", .calls = repeat_calls(2, make_blocking_calls()), .direct_ranks = kAllRanks},
      {.name = "plain-and-detached",
       .calls = make_nested_calls(kEvenRanks, kOddRanks),
       .direct_ranks = kAllRanks},
      {.name = "backward", .calls = make_training_calls(), .direct_ranks = kOddRanks},
      {.name = "masked", .calls = blocking_calls, .mask_lost = true},
      {.name = "masked-invariant",
       .calls = blocking_calls,
       .invariant = true,
       .max_in_flight = 1,
       .mask_lost = true},
      {.name = "masked-in-flight", .calls = async_calls, .mask_lost = true},
      {.name = "masked-backward", .calls = make_training_calls(), .mask_lost = true},
      {.name = "masked-aborts", .calls = make_aborting_calls(0), .mask_lost = true},
  };
}

// Rank 0 masks rank 1 while rounds are in flight and the other ranks still communicate with both.
Scenario make_mask_scenario() {
  Calls calls = repeat_calls(2, make_staggered_calls(kAllRanks));
  calls.insert(calls.begin() + 3, {Call::mask, 0, 0, make_rank_bit(0)});
  return {.name = "mask-call", .calls = calls, .faulty_rank = 1, .mask_lost = true};
}

Scenario make_random_scenario(int ranks, uint64_t seed, int round_count, int schedule_count) {
  std::mt19937_64 random(seed * 64 + ranks);
  const auto next_int = [&](int limit) { return static_cast<int>(random() % limit); };
  const auto next_rank_set = [&] {
    return next_int(3) == 0 ? kAllRanks * next_int(2) : static_cast<RankSet>(random());
  };
  Scenario scenario{.name = std::format("random/{}/{}", ranks, seed),
                    .ranks = ranks,
                    .seed = seed,
                    .schedule_count = schedule_count};
  scenario.fault_kind = seed % 2 == 0 ? FaultKind::none : static_cast<FaultKind>(1 + next_int(3));
  scenario.faulty_rank = scenario.fault_kind == FaultKind::none ? -1 : next_int(ranks);
  scenario.mask_lost = scenario.fault_kind != FaultKind::none && next_int(3) > 0;
  scenario.direct_ranks = scenario.mask_lost ? 0 : next_rank_set();
  scenario.empty_ranks = next_int(2) == 0 ? make_rank_bit(1 + next_int(ranks - 1)) : 0;
  scenario.invariant = next_int(2) == 0;
  scenario.max_in_flight = 1 + next_int(4);
  scenario.max_pending_signals = next_int(3) == 0 ? 0 : kUnlimitedSignals;

  constexpr Call::Kind kKinds[] = {Call::dispatch,         Call::dispatch,          Call::dispatch,
                                   Call::combine,          Call::combine,           Call::combine,
                                   Call::combine_backward, Call::dispatch_backward, Call::notify,
                                   Call::redispatch,       Call::bad_width,         Call::bad_id};
  for (int round = 0; round < round_count; ++round) {
    const Call::Kind kind = round < 2 ? Call::dispatch : kKinds[next_int(std::size(kKinds))];
    const RankSet calling_ranks = kind == Call::bad_width ? make_rank_bit(next_int(ranks))
                                  : kind == Call::bad_id  ? make_rank_bit(0)
                                                          : 0;
    scenario.calls.push_back({kind, round < 2 ? round : next_int(2), next_rank_set(), calling_ranks});
  }
  return scenario;
}

}  // namespace

std::vector<Scenario> make_scenarios(bool thorough) {
  std::vector<Scenario> result;
  const auto add_scenario = [&](std::string_view group, int ranks, int max_pending_signals,
                                Scenario scenario) {
    scenario.name = std::format("{}/{}/{}", group, ranks, scenario.name);
    scenario.ranks = ranks;
    scenario.max_pending_signals = max_pending_signals;
    result.push_back(std::move(scenario));
  };
  for (const int ranks : {2, 3}) {
    const int max_pending_signals = ranks == 2 || thorough ? kUnlimitedSignals : 0;
    for (const Scenario& scenario : make_healthy_scenarios(thorough ? 2 : 1))
      add_scenario("healthy", ranks, max_pending_signals, scenario);
    add_scenario("healthy", ranks, max_pending_signals, make_mask_scenario());
  }
  const auto add_fault_scenarios = [&](std::string_view group, FaultKind fault_kind, int ranks,
                                       int faulty_rank) {
    for (Scenario scenario : make_fault_scenarios()) {
      if (fault_kind == FaultKind::cascading_timeout && !scenario.mask_lost) continue;
      if (!thorough && ranks == 3 && fault_kind != FaultKind::crash && scenario.calls.size() > 6) continue;
      scenario.fault_kind = fault_kind;
      scenario.faulty_rank = faulty_rank;
      scenario.seed = faulty_rank;
      if (thorough) scenario.name += std::format("/rank{}", faulty_rank);
      add_scenario(group, ranks,
                   ranks == 2                     ? kUnlimitedSignals
                   : thorough && faulty_rank == 1 ? 1
                                                  : 0,
                   scenario);
    }
  };
  for (const int ranks : {2, 3}) {
    for (int faulty_rank = 0; faulty_rank < ranks; ++faulty_rank) {
      if (!thorough && faulty_rank != 1) continue;
      add_fault_scenarios("crash", FaultKind::crash, ranks, faulty_rank);
      add_fault_scenarios("stall", FaultKind::stall, ranks, faulty_rank);
      if (ranks == 3)
        add_fault_scenarios("cascading_timeout", FaultKind::cascading_timeout, ranks, faulty_rank);
    }
  }
  for (int ranks = 4; ranks <= 8; ++ranks) {
    for (int seed = 0; seed < (thorough ? 24 : 4); ++seed)
      result.push_back(make_random_scenario(ranks, seed, thorough ? 60 : 24, thorough ? 10 : 3));
  }
  return result;
}

}  // namespace model_checker
