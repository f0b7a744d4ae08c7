// Runs the calls of one rank and compares their results with the reference.
#include "actor.hpp"

#include <algorithm>
#include <cstring>
#include <format>

#include "memory_snapshot.hpp"

namespace model_checker {
namespace {

using namespace tokenferry;

constexpr int kRetainedRounds = 2;  // after that the pools reuse the memory

// The invalid row width or expert id of a bad call. Every rank's error message must contain it.
int get_invalid_value(int round) { return 9000 + round; }

ExchangeOptions make_options(const Scenario& scenario, int rank) {
  return {.num_experts = int64_t{scenario.ranks} * kLocalExperts,
          .hidden = kHidden,
          .topk = kTopk,
          .max_tokens = kMaxTokens,
          .dtype = DType::float32,
          .invariant = scenario.invariant,
          .way = contains_rank(scenario.direct_ranks, rank) ? Way::direct : Way::staged,
          .workers = 1,
          .max_in_flight = scenario.max_in_flight,
          .mask_lost = scenario.mask_lost};
}

template <class T>
Array make_array(const std::vector<T>& values, int64_t columns) {
  const auto copy = std::make_shared<std::vector<T>>(values);
  return {{copy, copy->data()}, {}, dtype_of<T>(), std::ssize(values) / columns, columns};
}

std::span<std::byte> get_bytes(const Array& array) {
  return {static_cast<std::byte*>(array.data()), static_cast<size_t>(array.bytes())};
}

std::string format_array(const Array& array) {
  std::string list;
  const auto add = [&](const auto& values) {
    for (const auto value : values) list += std::format(" {}", +value);
  };
  array.dtype() == DType::float32 ? add(array.values<float>())
  : array.dtype() == DType::int32 ? add(array.values<int32_t>())
                                  : add(std::span(static_cast<uint8_t*>(array.data()), array.bytes()));
  return std::format("[{} ]", list);
}

RankSet make_rank_set(const std::vector<int>& ranks) {
  RankSet set = 0;
  for (const int rank : ranks) set |= make_rank_bit(rank);
  return set;
}

}  // namespace

struct Actor::Output {
  template <class T>
  Output(const char* name, const std::optional<Array>& actual, const std::vector<T>& expected,
         bool is_retained = true)
      : name(name),
        actual(actual.value_or(Array())),
        expected(make_array(expected, 1)),
        is_retained(is_retained) {}

  bool is_mismatch() const { return !std::ranges::equal(get_bytes(actual), get_bytes(expected)); }

  const char* name;
  Array actual;
  Array expected;
  bool is_retained;  // must not change after the call
};

// An argument that is filled with NaN when its call returns or throws. A late read then produces a wrong
// result, and check_retained_arrays() detects a late write.
class Actor::Argument {
 public:
  Argument(Actor& actor, Array array) : actor_(actor), array_(std::move(array)) {}
  Argument(const Argument&) = delete;
  Argument& operator=(const Argument&) = delete;
  ~Argument() {
    std::ranges::fill(get_bytes(array_), std::byte{0xff});
    actor_.retain_array("argument", array_);
  }

  View view() const { return array_; }

 private:
  Actor& actor_;
  Array array_;
};

Actor::Actor(const Scenario& scenario, const Group& group, SchedulerHooks& scheduler)
    : scenario_(scenario),
      scheduler_(scheduler),
      rank_(group.rank()),
      exchange_(group, make_options(scenario, rank_)) {}

void Actor::run() {
  try {
    for (const Call& call : scenario_.calls) {
      scheduler_.record_event(++round_);
      retained_arrays_.erase(retained_arrays_.begin(),
                             retained_arrays_.lower_bound(round_ - kRetainedRounds));
      run_call(call);
    }
    while (!pending_calls_.empty()) complete_call(pending_calls_.rbegin()->first);
    exchange_.check();
  } catch (const PeerError& error) {
    verify_peer_failure(error);
  } catch (const std::exception& error) {
    scheduler_.report_violation("wrong error", error.what());
  }
  exchange_.close();
}

void Actor::run_call(const Call& call) {
  switch (call.kind) {
    case Call::redispatch:
      return redispatch(call);
    case Call::combine:
      return combine(call);
    case Call::combine_backward:
      return combine_backward(call);
    case Call::dispatch_backward:
      return dispatch_backward(call);
    case Call::notify:
      return notify();
    case Call::mask:
      return contains_rank(call.calling_ranks, rank_) ? exchange_.mask(scenario_.faulty_rank) : void();
    default:
      return dispatch(call);
  }
}

// At max_in_flight, even ranks first wait for their oldest pending call and odd ranks for their newest.
template <class BlockingCall, class AsyncCall, class Verify>
void Actor::run_blocking_or_async(const Call& call, BlockingCall blocking_call, AsyncCall async_call,
                                  Verify verify) {
  if (!contains_rank(call.async_ranks, rank_))
    return expect_failure(call, round_, [&] { verify(blocking_call()); });
  if (std::ssize(pending_calls_) == scenario_.max_in_flight)
    complete_call(rank_ % 2 == 0 ? pending_calls_.begin()->first : pending_calls_.rbegin()->first);
  if (call.kind == Call::bad_width && contains_rank(call.calling_ranks, rank_))
    return expect_failure(call, round_, async_call);
  pending_calls_[round_] = [this, &call, verify, round = round_, pending = async_call()] {
    expect_failure(call, round, [&] { verify(pending.wait()); });
  };
}

void Actor::complete_call(int round) {
  if (const auto pending_call = pending_calls_.extract(round)) pending_call.mapped()();
}

void Actor::dispatch(const Call& call) {
  const Reference reference(scenario_, round_);
  const bool makes_bad_call = contains_rank(call.calling_ranks, rank_);
  std::vector<int32_t> experts = reference.get_ids(rank_);
  if (makes_bad_call && call.kind == Call::bad_id) experts.at(0) = get_invalid_value(round_);
  if (call.kind == Call::dispatch) {
    complete_call(dispatches_[call.batch].round);
    dispatches_[call.batch] = {round_, reference, {}, {}};
  }
  const Argument x(*this, make_array(reference.get_x(rank_, round_), kHidden));
  View rows = x.view();
  if (makes_bad_call && call.kind == Call::bad_width) rows.columns = get_invalid_value(round_);
  const Argument ids(*this, make_array(experts, kTopk));
  const Argument weights(*this, make_array(reference.get_weights(rank_), kTopk));
  run_blocking_or_async(
      call, [&] { return exchange_.dispatch(rows, ids.view(), weights.view()); },
      [&] { return exchange_.dispatch_async(rows, ids.view(), weights.view()); },
      [this, &call, start = get_call_start()](const Batch& batch) {
        if (call.kind == Call::dispatch) verify_batch(call, start, batch);
      });
}

void Actor::verify_batch(const Call& call, CallStart start, const Batch& batch) {
  DispatchState& state = dispatches_[call.batch];
  state.batch = batch.route();
  verify_outputs(start, [&](RankSet active) -> std::vector<Output> {
    state.pairs = state.reference.get_recv_pairs(rank_, active);
    std::vector<int32_t> sources;
    for (const auto [rank, token, slot] : state.pairs) sources.insert(sources.end(), {rank, token, slot});
    return {{"sources", batch.sources, sources},
            {"weights", batch.weights, Reference::get_weights(state.pairs)},
            {"rows", batch.rows, Reference::get_rows(state.pairs, start.round, active)}};
  });
}

Actor::DispatchState& Actor::complete_dispatch(const Call& call) {
  complete_call(dispatches_[call.batch].round);
  return dispatches_[call.batch];
}

Array Actor::make_rows(const DispatchState& state, const Floats& elements) {
  if (!contains_rank(scenario_.direct_ranks, rank_)) return make_array(elements, kHidden);
  Array rows = exchange_.empty_like(state.batch);
  std::ranges::copy(elements, rows.values<float>().begin());
  return rows;
}

void Actor::redispatch(const Call& call) {
  const DispatchState& state = complete_dispatch(call);
  const Argument x(*this, make_array(state.reference.get_x(rank_, round_), kHidden));
  run_blocking_or_async(
      call, [&] { return exchange_.redispatch(x.view(), state.batch); },
      [&] { return exchange_.redispatch_async(x.view(), state.batch); },
      [this, pairs = state.pairs, start = get_call_start()](const Batch& batch) {
        verify_outputs(start, [&](RankSet active) -> std::vector<Output> {
          return {{"rows", batch.rows, Reference::get_rows(pairs, start.round, active)}};
        });
      });
}

void Actor::combine(const Call& call) {
  DispatchState& state = complete_dispatch(call);
  // A later combine updates batch.incomplete, so the earlier combine is verified first.
  if (scenario_.mask_lost) complete_call(state.combine_round);
  state.combine_round = round_;
  const Argument y(*this, make_rows(state, Reference::get_y(state.pairs, round_)));
  run_blocking_or_async(
      call, [&] { return exchange_.combine(y.view(), state.batch); },
      [&] { return exchange_.combine_async(y.view(), state.batch); },
      [this, reference = state.reference, flags = state.batch.incomplete,
       start = get_call_start()](const Array& out) {
        verify_outputs(start, [&](RankSet active) {
          std::vector<Output> outputs{{"sums", out, reference.get_sums(rank_, start.round, true, active)}};
          if (scenario_.mask_lost)
            outputs.emplace_back("flags", flags, reference.get_incomplete_flags(rank_, active), false);
          return outputs;
        });
      });
}

void Actor::combine_backward(const Call& call) {
  const DispatchState& state = complete_dispatch(call);
  const CallStart call_start = get_call_start();
  const Floats outputs = Reference::get_y(state.pairs, round_);
  const Argument gradient(*this, make_array(state.reference.get_x(rank_, round_), kHidden));
  const Argument y(*this, make_rows(state, outputs));
  const Gradients gradients = exchange_.combine_backward(gradient.view(), y.view(), state.batch);
  verify_outputs(call_start, [&](RankSet active) -> std::vector<Output> {
    const Floats weights = Reference::get_weights(state.pairs);
    Floats rows = Reference::get_rows(state.pairs, round_, active);
    Floats products(weights.size());
    for (size_t i = 0; i < rows.size(); ++i) {
      products[i / kHidden] += rows[i] * outputs[i];
      rows[i] *= weights[i / kHidden];
    }
    return {{"gradients of y", gradients.rows, rows}, {"gradients of weights", gradients.weights, products}};
  });
}

void Actor::dispatch_backward(const Call& call) {
  const DispatchState& state = complete_dispatch(call);
  if (scenario_.mask_lost) complete_call(state.combine_round);
  const CallStart call_start = get_call_start();
  const Argument rows(*this, make_rows(state, Reference::get_y(state.pairs, round_)));
  const Argument weights(*this, make_array(Reference::get_weights(state.pairs), 1));
  const Gradients gradients = exchange_.dispatch_backward(rows.view(), weights.view(), state.batch);
  verify_outputs(call_start, [&](RankSet active) -> std::vector<Output> {
    return {{"gradients of x", gradients.rows, state.reference.get_sums(rank_, round_, false, active)},
            {"gradients of weights", gradients.weights, state.reference.get_routed_weights(rank_, active)}};
  });
}

void Actor::notify() {
  const Reference reference(scenario_, round_);
  const CallStart call_start = get_call_start();
  const Notification notification = exchange_.notify_dispatch(
      dispatch_layout(make_array(reference.get_ids(rank_), kTopk), int64_t{scenario_.ranks} * kLocalExperts,
                      scenario_.ranks, {.workers = 1}));
  verify_outputs(call_start, [&](RankSet active) -> std::vector<Output> {
    return {{"counts", notification.recv_count, reference.get_recv_counts(rank_, active)}};
  });
}

// A bad call must fail on every rank that has not masked the rank that made it. Other calls run unchecked.
void Actor::expect_failure(const Call& call, int round, const std::function<void()>& invoke_call) {
  if (call.calling_ranks == 0) return invoke_call();
  const auto contains_invalid_value = [&](std::string_view message) {
    return message.find(std::to_string(get_invalid_value(round))) != message.npos;
  };
  RankSet reported_ranks = 0;
  try {
    invoke_call();
  } catch (const std::invalid_argument& error) {
    if (contains_rank(call.calling_ranks, rank_) && contains_invalid_value(error.what())) return;
    throw;
  } catch (const PeerError& error) {
    reported_ranks = make_rank_set(error.ranks());
    if (contains_rank(call.calling_ranks, rank_) || reported_ranks != call.calling_ranks ||
        !contains_invalid_value(error.what()))
      throw;
  }
  scheduler_.record_event(reported_ranks);
  if ((call.calling_ranks & ~reported_ranks & ~scheduler_.get_masked_ranks()) != 0)
    scheduler_.report_violation("wrong result", "an invalid call did not throw");
}

// Unlike a validation error, a peer failure is permanent, so check() must throw too.
void Actor::verify_peer_failure(const PeerError& error) {
  const bool reports_wrong_rank =
      scenario_.fault_kind == FaultKind::crash && error.ranks() != std::vector{scenario_.faulty_rank};
  if (scenario_.fault_kind != FaultKind::none && !scenario_.mask_lost && !reports_wrong_rank) {
    try {
      exchange_.check();
    } catch (const PeerError&) {
      return;
    }
  }
  scheduler_.report_violation("wrong error", error.what());
}

// All outputs must match the reference for one set of active ranks. That set excludes the ranks masked before
// the call, and may exclude any ranks masked since.
void Actor::verify_outputs(CallStart start,
                           const std::function<std::vector<Output>(RankSet active)>& get_outputs) {
  const RankSet masked = scheduler_.get_masked_ranks();
  if (scenario_.fault_kind != FaultKind::cascading_timeout && rank_ != scenario_.faulty_rank && masked != 0 &&
      (scenario_.faulty_rank < 0 || masked != make_rank_bit(scenario_.faulty_rank))) {
    scheduler_.report_violation("wrong result", "a healthy rank was masked");
  }
  const RankSet newly_masked = masked & ~start.masked;
  for (RankSet excluded = newly_masked;; excluded = (excluded - 1) & newly_masked) {
    const std::vector<Output> outputs = get_outputs(~(start.masked | excluded));
    const auto mismatch = std::ranges::find_if(outputs, &Output::is_mismatch);
    if (mismatch == outputs.end()) {
      scheduler_.record_event(hash_combine(start.round, excluded));
      for (const Output& output : outputs) {
        if (output.is_retained) retain_array(output.name, output.actual);
      }
      return;
    }
    if (excluded != 0) continue;
    scheduler_.report_violation(
        "wrong result",
        std::format("the {} of call {} are\n  {}, but should be\n  {}{}", mismatch->name, start.round,
                    format_array(mismatch->actual), format_array(mismatch->expected),
                    newly_masked != 0 ? ", and no masked rank explains that" : ""));
  }
}

void Actor::retain_array(const char* name, const Array& array) {
  const std::span<std::byte> bytes = get_bytes(array);
  retained_arrays_.emplace(round_, RetainedArray{array, {bytes.begin(), bytes.end()}, name});
}

void Actor::check_retained_arrays() const {
  for (const auto& [round, retained] : retained_arrays_) {
    if (std::memcmp(retained.array.data(), retained.bytes.data(), retained.bytes.size()) == 0) continue;
    scheduler_.report_violation(
        "retained array modified",
        std::format("the {} that rank {} retained in call {}", retained.name, rank_, round));
  }
}

}  // namespace model_checker
