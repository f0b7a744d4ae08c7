// Asynchronous calls: waits in any order, discarded calls, errors, and exceeding max_in_flight.
#include <algorithm>
#include <deque>
#include <random>

#include "support/small_exchange.hpp"

namespace tokenferry::test {
namespace {

using namespace std::chrono_literals;

class Async : public testing::TestWithParam<Way> {};

// The rows that each of three ranks receives when every rank sends one token with `base_value`.
Floats make_expected_rows(float base_value) {
  return {base_value, base_value, base_value + 1, base_value + 1, base_value + 2, base_value + 2};
}

TEST_P(Async, TwoMicroBatchesOverlap) {
  run_ranks(3, [](const Group& group) {
    Exchange exchange(group, SmallExchange::make_options(group, GetParam()));
    const SmallExchange a(group, 10, 3);
    const SmallExchange b(group, 20, 1);
    const Pending<Batch> first = a.dispatch_async(exchange);
    const Batch second = b.dispatch_async(exchange).wait();
    const Pending<Array> second_out = exchange.combine_async(second.rows, second);
    const Pending<Array> first_out = exchange.combine_async(first.wait().rows, first.wait());
    EXPECT_EQ(to_host<float>(first_out.wait()), a.get_expected_output());
    EXPECT_EQ(to_host<float>(second_out.wait()), b.get_expected_output());
  });
}

// All ranks make the same calls, but each chooses independently when, and whether, to wait for them.
TEST_P(Async, RanksWaitInAnyOrderOrNever) {
  for (const auto& [max_in_flight, invariant] : {std::pair{4, false}, {4, true}, {1, false}, {3, false}}) {
    run_ranks(3, [&](const Group& group) {
      ExchangeOptions options = SmallExchange::make_options(group, GetParam());
      options.max_in_flight = max_in_flight;
      options.invariant = invariant;
      Exchange exchange(group, options);
      const Batch route = SmallExchange(group, 0, 1).dispatch(exchange).route();
      std::mt19937 shared_random(1);
      std::mt19937 rank_random(group.rank());
      std::deque<std::function<void()>> waits;
      const auto wait_or_discard_one = [&] {
        const auto position = waits.begin() + static_cast<int64_t>(rank_random() % waits.size());
        if (rank_random() % 4 != 0) (*position)();
        waits.erase(position);
      };
      for (int round = 0; round < get_race_round_count(); ++round) {
        while (std::ssize(waits) == max_in_flight || (!waits.empty() && rank_random() % 4 == 0))
          wait_or_discard_one();
        if (rank_random() % 32 == 0) std::this_thread::sleep_for(rank_random() % 300 * 1us);
        const auto base_value = static_cast<float>(round * 3);
        const SmallExchange fixture(group, base_value, 1);
        const bool is_blocking = rank_random() % 8 == 0;
        const auto check_rows = [=](const Batch& batch) {
          EXPECT_EQ(to_host<float>(batch.rows), make_expected_rows(base_value));
        };
        const auto check_out = [=](const Array& out) {
          EXPECT_EQ(to_host<float>(out), fixture.get_expected_output());
        };
        if (shared_random() % 2 == 0) {
          if (is_blocking) check_rows(fixture.dispatch(exchange));
          if (!is_blocking)
            waits.emplace_back(
                [=, pending = fixture.dispatch_async(exchange)] { check_rows(pending.wait()); });
          continue;
        }
        const Array y = exchange.empty_like(route);
        copy_to_device(y, make_expected_rows(base_value));
        if (is_blocking) check_out(exchange.combine(y, route));
        if (!is_blocking)
          waits.emplace_back([=, pending = exchange.combine_async(y, route)] { check_out(pending.wait()); });
      }
      exchange.check();
    });
  }
}

TEST_P(Async, ACallReturnsBeforeThePeersHaveMadeIt) {
  Latch sent[] = {Latch(1), Latch(1), Latch(1)};
  run_ranks(3, [&](const Group& group) {
    Exchange exchange(group, SmallExchange::make_options(group, GetParam()));
    for (Latch& first_has_sent : sent) {
      if (group.rank() != 0) first_has_sent.wait();
      std::vector<Pending<Batch>> pending;
      pending.reserve(4);
      for (int i = 0; i < 4; ++i)
        pending.push_back(SmallExchange(group, static_cast<float>(i), 1).dispatch_async(exchange));
      if (group.rank() == 0) first_has_sent.count_down();
      for (int i = 3; i >= 0; --i)
        EXPECT_EQ(to_host<float>(pending[i].wait().rows), make_expected_rows(static_cast<float>(i)));
    }
  });
}

TEST_P(Async, ADiscardedCallDoesNotBlockPeers) {
  Latch done[] = {Latch(2), Latch(2)};
  run_ranks(3, [&](const Group& group) {
    Exchange exchange(group, SmallExchange::make_options(group, GetParam()));
    const SmallExchange fixture(group, 5, 1);
    const Batch batch = fixture.dispatch(exchange);
    if (group.rank() == 1) {
      exchange.combine_async(batch.rows, batch);
      done[0].wait();
      fixture.dispatch_async(exchange);
      done[1].wait();
    } else {
      EXPECT_EQ(to_host<float>(exchange.combine(batch.rows, batch)), fixture.get_expected_output());
      done[0].count_down();
      EXPECT_EQ(to_host<float>(fixture.dispatch(exchange).rows), make_expected_rows(5));
      done[1].count_down();
    }
    fixture.expect_round_works(exchange);
  });
}

TEST_P(Async, ExceedingMaxInFlightThrowsImmediatelyAndFailsOnlyThatRound) {
  Latch error_thrown(1);
  run_ranks(3, [&](const Group& group) {
    Exchange exchange(group, SmallExchange::make_options(group, GetParam()));
    const SmallExchange fixture(group, 1, 1);
    if (group.rank() != 0) error_thrown.wait();
    std::vector<Pending<Batch>> pending;
    pending.reserve(4);
    for (int i = 0; i < 4; ++i) pending.push_back(fixture.dispatch_async(exchange));
    if (group.rank() == 2) pending[0].wait();  // frees one async slot
    const auto make_fifth_call = [&] { fixture.dispatch_async(exchange).wait(); };
    if (group.rank() == 2) {
      expect_that(make_fifth_call, throws_peer_error({0, 1}, "max_in_flight is 4"));
    } else {
      expect_that(make_fifth_call, throws_message<std::runtime_error>("max_in_flight is 4"));
    }
    if (group.rank() == 0) error_thrown.count_down();
    for (const auto& call : pending) EXPECT_EQ(to_host<float>(call.wait().rows), make_expected_rows(1));
    fixture.expect_round_works(exchange);
  });
}

TEST_P(Async, AnErrorAffectsOnlyItsOwnCall) {
  run_ranks(3, [](const Group& group) {
    Exchange exchange(group, SmallExchange::make_options(group, GetParam()));
    const SmallExchange good(group, 7, 1);
    SmallExchange bad(group, 9, 1);
    if (group.rank() == 1) bad.ids[2] = 3;
    for (int repeat = 0; repeat < 5; ++repeat) {
      const Pending<Batch> before = good.dispatch_async(exchange);
      const Pending<Batch> failed = bad.dispatch_async(exchange);
      std::optional<Pending<Batch>> aborted;
      group.rank() == 2 ? exchange.refuse("no reason") : void(aborted = good.dispatch_async(exchange));
      EXPECT_EQ(to_host<float>(good.dispatch_async(exchange).wait().rows), make_expected_rows(7));
      for (int attempt = 0; attempt < 2; ++attempt)
        expect_that([&] { failed.wait(); }, throws_message<std::exception>("expert id 3"));
      if (aborted) expect_that([&] { aborted->wait(); }, throws_peer_error({2}, "no reason"));
      EXPECT_EQ(to_host<float>(before.wait().rows), make_expected_rows(7));
    }
  });
}

TEST_P(Async, AWaitReportsAClosedRank) {
  run_ranks(2, [](const Group& group) {
    Exchange exchange(group, SmallExchange::make_options(group, GetParam()));
    const SmallExchange fixture(group, 1, 1);
    const Pending<Batch> first = fixture.dispatch_async(exchange);
    EXPECT_EQ(first.wait().rows.rows(), 2);
    if (group.rank() == 0) {
      const Pending<Batch> second = fixture.dispatch_async(exchange);
      expect_that([&] { second.wait(); }, throws_peer_error({1}, "rank 1 has closed"));
    }
    exchange.close();
    EXPECT_THAT(to_host<float>(first.wait().rows), ElementsAre(1, 1, 2, 2));
  });
}

INSTANTIATE_TEST_SUITE_P(TransferModes, Async, testing::Values(Way::staged, Way::direct),
                         [](const auto& way) { return way.param == Way::staged ? "staged" : "direct"; });

TEST(AsyncRounds, KeepTheirOwnFlagsWhenLaterRoundsCompleteFirst) {
  run_ranks(2, [](const Group& group) {
    Exchange exchange(group, SmallExchange::make_options(group));
    const Batch batch = SmallExchange(group).dispatch(exchange);
    std::vector<Pending<Array>> calls;
    for (int call = 0; call < 3; ++call) {
      calls.push_back(exchange.combine_async(
          batch.rows, batch, {.round_flags = static_cast<uint8_t>((1 + group.rank()) << (2 * call))}));
      calls.back().request_round_flags();
    }
    for (const int call : {2, 0, 1}) {
      calls[call].wait();
      EXPECT_EQ(calls[call].get_round_flags(), 3 << (2 * call));
    }
  });
}

TEST(AsyncRounds, BackwardCallsDoNotCountAgainstMaxInFlight) {
  run_ranks(2, [](const Group& group) {
    ExchangeOptions options = SmallExchange::make_options(group);
    options.max_in_flight = 1;
    Exchange exchange(group, options);
    const SmallExchange fixture(group);
    const Batch batch = fixture.dispatch(exchange);
    const std::array backward_calls{exchange.dispatch_backward_async(batch.rows, {}, batch),
                                    exchange.dispatch_backward_async(batch.rows, {}, batch)};
    const Pending<Array> forward_call = exchange.combine_async(batch.rows, batch);
    for (const auto& call : backward_calls)
      EXPECT_EQ(to_host<float>(call.wait().rows.value_or(Array())), fixture.get_expected_output());
    EXPECT_EQ(to_host<float>(forward_call.wait()), fixture.get_expected_output());
  });
}

}  // namespace
}  // namespace tokenferry::test
