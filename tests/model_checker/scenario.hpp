// A scenario: the calls that the ranks make, and the fault that may be injected.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace model_checker {

// Bit r represents rank r.
using RankSet = uint32_t;
inline constexpr RankSet kAllRanks = ~RankSet{0};
constexpr bool contains_rank(RankSet ranks, int rank) { return (ranks >> rank & 1) != 0; }
constexpr RankSet make_rank_bit(int rank) { return RankSet{1} << rank; }

// Every kind of call except `mask` is one round.
struct Call {
  enum Kind {
    dispatch,
    redispatch,
    combine,
    combine_backward,
    dispatch_backward,
    notify,
    bad_width,  // `calling_ranks` pass rows of the wrong width; the others dispatch
    bad_id,     // `calling_ranks` pass an expert id that is out of range
    mask,       // `calling_ranks` mask `faulty_rank`
  };

  Kind kind;
  int batch = 0;              // 0 or 1: the batch that the call creates or uses
  RankSet async_ranks = 0;    // these call asynchronously and wait as late as possible
  RankSet calling_ranks = 0;  // exactly one rank for bad_width and bad_id
};

enum class FaultKind {
  none,
  crash,              // `faulty_rank` may die at any point
  stall,              // it may stall at any point until its peers time out, and resume at any later point
  cascading_timeout,  // like stall, but ranks that are only blocked by it also count as timed out
};

struct Scenario {
  std::string name;
  int ranks = 2;
  std::vector<Call> calls{};
  RankSet direct_ranks = 0;  // use Way::direct, with `y` in the heap to be read in place
  RankSet empty_ranks = 0;   // have no tokens
  bool invariant = false;
  int max_in_flight = 2;
  int max_pending_signals = 0;  // undelivered signals that a rank may have and still run
  FaultKind fault_kind = FaultKind::none;
  int faulty_rank = -1;
  bool mask_lost = false;
  uint64_t seed = 1;       // for the routing
  int schedule_count = 0;  // the number of random schedules; 0 for an exhaustive search
};

// Returns the scenarios of the test suite, or the extended list if `thorough`.
std::vector<Scenario> make_scenarios(bool thorough);

}  // namespace model_checker
