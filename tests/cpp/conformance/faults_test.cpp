// Error handling: an invalid call throws on every rank and the next round succeeds, and a missing rank is
// reported.

#include "support/small_exchange.hpp"

namespace tokenferry::test {
namespace {

using namespace std::chrono_literals;

class Faults : public testing::TestWithParam<Way> {
 protected:
  using Call = std::function<void(Exchange&, SmallExchange&)>;

  // Twice in a row, rank 1 of 3 makes `invalid_call` while the other ranks make `valid_call`.
  template <class Error = std::invalid_argument>
  static void expect_call_fails(
      const Call& invalid_call, const std::string& substring,
      const Call& valid_call = [](Exchange& exchange, SmallExchange& fixture) {
        fixture.dispatch(exchange);
      }) {
    run_ranks(3, [&](const Group& group) {
      Exchange exchange(group, SmallExchange::make_options(group, GetParam()));
      const Batch earlier_batch = SmallExchange(group, 7, 1).dispatch(exchange);
      for (int repeat = 0; repeat < 2; ++repeat) {
        SmallExchange fixture(group);
        if (group.rank() == 1) {
          expect_that([&] { invalid_call(exchange, fixture); }, throws_message<Error>(substring));
        } else {
          expect_that([&] { valid_call(exchange, fixture); }, throws_peer_error({1}, substring));
        }
      }
      SmallExchange(group).expect_round_works(exchange);
      EXPECT_THAT(to_host<float>(earlier_batch.rows), ElementsAre(7, 7, 8, 8, 9, 9));
    });
  }

  static void run_valid_combine(Exchange& exchange, SmallExchange& fixture) {
    fixture.expect_round_works(exchange);
  }
};

TEST_P(Faults, BadIds) {
  for (const int64_t id : {int64_t{3}, int64_t{-2}, (int64_t{1} << 32) + 1, INT64_MIN}) {
    expect_call_fails(
        [id](Exchange& exchange, SmallExchange& fixture) {
          fixture.ids[5] = id;
          fixture.dispatch(exchange);
        },
        "expert id " + std::to_string(id) + " at token 1, slot 2");
  }
}

TEST_P(Faults, TooManyTokens) {
  expect_call_fails(
      [](Exchange& exchange, SmallExchange&) {
        exchange.dispatch(to_device(Floats(10), 2), to_device(Ints(15), 3));
      },
      "rank 1 passed 5 tokens, but max_tokens is 4");
}

TEST_P(Faults, BadArrays) {
  expect_call_fails<TypeError>(
      [](Exchange& exchange, SmallExchange& fixture) {
        exchange.dispatch(to_device(Ints(4), 2), to_device(fixture.ids, 3));
      },
      "x is int32, but must be float32");
  expect_call_fails<TypeError>(
      [](Exchange& exchange, SmallExchange& fixture) {
        exchange.dispatch(to_device(fixture.x, 2), to_device(Floats(6), 3));
      },
      "topk_ids is float32, but must be int32 or int64");
  expect_call_fails(
      [](Exchange& exchange, SmallExchange& fixture) {
        exchange.dispatch(to_device(fixture.x, 4), to_device(fixture.ids, 3));
      },
      "x has shape (1, 4)");
  expect_call_fails(
      [](Exchange& exchange, SmallExchange& fixture) {
        exchange.dispatch(to_device(fixture.x, 2), to_device(fixture.ids, 3), to_device(Floats(3), 3));
      },
      "topk_weights has shape (1, 3)");
  expect_call_fails(
      [](Exchange& exchange, SmallExchange& fixture) {
        exchange.dispatch(View{nullptr, DType::float32, 2, 2}, to_device(fixture.ids, 3));
      },
      "null");
  expect_call_fails([](Exchange& exchange, SmallExchange& fixture) { fixture.dispatch(exchange, 0); },
                    "align is 0");
}

TEST_P(Faults, BadCombines) {
  expect_call_fails(
      [](Exchange& exchange, SmallExchange& fixture) {
        exchange.combine(to_device(fixture.x, 2), fixture.dispatch(exchange));
      },
      "y has shape (2, 2)", run_valid_combine);
  expect_call_fails(
      [](Exchange& exchange, SmallExchange& fixture) {
        exchange.combine(fixture.dispatch(exchange).rows, Batch());
      },
      "not made by this exchange", run_valid_combine);
}

TEST_P(Faults, ABatchOfAnotherExchange) {
  run_ranks(1, [](const Group& group) {
    Exchange first(group, SmallExchange::make_options(group));
    Exchange second(group, SmallExchange::make_options(group));
    const Batch batch = SmallExchange(group).dispatch(first);
    expect_that([&] { second.combine(batch.rows, batch); }, throws_message("not made by this exchange"));
    expect_that([&] { second.empty_like(batch); }, throws_message("not made by this exchange"));
  });
}

TEST_P(Faults, RanksThatDisagreeOnACall) {
  run_ranks(2, [](const Group& group) {
    Exchange exchange(group, SmallExchange::make_options(group, GetParam()));
    const SmallExchange fixture(group);
    const Batch batches[] = {fixture.dispatch(exchange), fixture.dispatch(exchange)};
    const Batch& own_batch = batches[group.rank()];
    const int other = 1 - group.rank();
    expect_that([&] { exchange.combine(own_batch.rows, own_batch); },
                throws_peer_error({other}, "passed the batch of round"));
    expect_that(
        [&] {
          group.rank() == 0 ? void(fixture.dispatch(exchange))
                            : void(exchange.combine(own_batch.rows, own_batch));
        },
        throws_peer_error({other}, group.rank() == 0 ? "called combine instead" : "called dispatch instead"));
    expect_that([&] { fixture.dispatch(exchange, 1 + group.rank()); }, throws_message("align=2"));
    fixture.expect_round_works(exchange);
  });
}

TEST_P(Faults, OverflowThrowsOnAllRanksAndWritesNothing) {
  run_ranks(2, [](const Group& group) {
    // On a GPU the exchange has a pool only if some rank uses Way::direct.
    const Way way = group.rank() == 1 ? Way::direct : GetParam();
    Exchange exchange(group, on_test_device({2, 256, 1, 8, DType::float32, {}, false, 11 << 10, way}));
    const auto send_to_rank_1 = [&](size_t tokens) {
      return exchange.dispatch(to_device(Floats(tokens * 256, static_cast<float>(tokens)), 256),
                               to_device(Ints(tokens, 1), 1));
    };
    const Batch earlier_batch = send_to_rank_1(1);
    expect_that([&] { send_to_rank_1(5); }, throws_peer_error({1}, "rank 1 would receive 10 rows"));
    EXPECT_EQ(to_host<float>(send_to_rank_1(4).rows), Floats(size_t{2048} * group.rank(), 4));
    EXPECT_EQ(to_host<float>(earlier_batch.rows), Floats(size_t{512} * group.rank(), 1));
  });
}

// The late rank must not sum rows that the timed-out rank has already returned to its caller.
TEST_P(Faults, ALateRankIsReportedAndGetsNoStaleRows) {
  Latch timed_out(1);
  run_ranks(
      2,
      [&](const Group& group) {
        Exchange exchange(group, SmallExchange::make_options(group, GetParam()));
        const SmallExchange fixture(group);
        const Batch batch = fixture.dispatch(exchange);
        const auto combine = [&] { return exchange.combine(batch.rows, batch); };
        if (group.rank() == 0) {
          expect_that(combine, throws_peer_error<Timeout>(
                                   {1}, "combine in round 2 failed: rank 1 did not arrive within 1 s"));
          copy_to_device(batch.rows, Floats(8, -1));
          timed_out.count_down();
        } else {
          timed_out.wait();
          const bool staged = GetParam() == Way::staged || get_selected_path() != Path::mapped;
          if (staged && !get_test_device().is_cuda()) {  // rank 0 has already sent it the rows
            EXPECT_EQ(to_host<float>(combine()), fixture.get_expected_output());
          }
          expect_that(combine, throws_peer_error<Timeout>({1}, "rank 1 timed out, so rank 0 aborted"));
        }
        expect_that([&] { fixture.dispatch(exchange); }, throws_peer_error<Timeout>({1}, "rank 1"));
      },
      1);
}

INSTANTIATE_TEST_SUITE_P(TransferModes, Faults, testing::Values(Way::staged, Way::direct),
                         [](const auto& way) { return way.param == Way::staged ? "staged" : "direct"; });

TEST(PeerFailures, ADelayWithinTheTimeoutSucceeds) {
  run_ranks(2, [](const Group& group) {
    Exchange exchange(group, SmallExchange::make_options(group));
    if (group.rank() == 1) std::this_thread::sleep_for(300ms);
    SmallExchange(group).expect_round_works(exchange);
  });
}

// Rank 0 waits for rank 1, which waits for rank 2. Both must report rank 2.
TEST(PeerFailures, ARankBlockedByTheFailedRankIsNotReported) {
  Latch finished(2);
  run_ranks(
      3,
      [&](const Group& group) {
        Heap heap(group, 4096);
        const auto signal = heap.allocate<Signal>(1);
        if (group.rank() == 2) return finished.wait();
        expect_that([&] { heap.wait(signal, 7, group.rank() + 1); },
                    throws_peer_error<Timeout>({2}, "wait in round 7 failed: rank 2"));
        finished.arrive_and_wait();
      },
      1.5);
}

TEST(PeerFailures, DeadlockedRanksReportThePeersCall) {
  Latch finished(2);
  run_ranks(
      2,
      [&](const Group& group) {
        Exchange exchange(group, SmallExchange::make_options(group));
        if (group.rank() == 0) {
          expect_that([&] { SmallExchange(group).dispatch(exchange); },
                      throws_peer_error<Timeout>({1}, "(it waits for rank 0 in barrier in round"));
        } else {
          expect_that([&] { group.barrier(); },
                      throws_peer_error<Timeout>({0}, "(it waits for rank 1 in dispatch in round 1)"));
        }
        finished.arrive_and_wait();
      },
      1.5);
}

TEST(PeerFailures, ARankThatAbortedOnAPeerFailureIsNotReported) {
  Latch finished(2);
  run_ranks(3, [&](const Group& group) {
    Exchange first(group, SmallExchange::make_options(group));
    Exchange second(group, SmallExchange::make_options(group));
    group.barrier();
    if (group.rank() == 2) first.close();
    if (group.rank() == 2) return finished.wait();
    expect_that([&] { SmallExchange(group).dispatch(group.rank() == 1 ? first : second); },
                throws_peer_error({2}, "rank 2 has closed the group, heap or exchange"));
    second.close();
    finished.arrive_and_wait();
  });
}

TEST(PeerFailures, AClosedRankIsReported) {
  run_ranks(3, [](const Group& group) {
    Exchange exchange(group, SmallExchange::make_options(group));
    const auto dispatch = [&] { SmallExchange(group).dispatch(exchange); };
    if (group.rank() == 2) {
      group.close();
      expect_that(dispatch, throws_message<std::runtime_error>("is closed"));
    } else {
      expect_that(dispatch, throws_peer_error({2}, "rank 2 has closed the group, heap or exchange"));
    }
  });
}

TEST(PeerFailures, ClosingFromAnotherThreadAbortsAWait) {
  Latch finished(1);
  run_ranks(2, [&](const Group& group) {
    Exchange exchange(group, SmallExchange::make_options(group));
    if (group.rank() == 1) return finished.wait();
    const std::jthread close_thread([&] {
      std::this_thread::sleep_for(200ms);
      exchange.close();
    });
    EXPECT_THROW(SmallExchange(group).dispatch(exchange), std::runtime_error);
    finished.count_down();
  });
}

TEST(Config, RanksMustAgree) {
  using Change = std::function<void(ExchangeOptions&)>;
  const std::pair<const char*, Change> changes[] = {
      {"num_experts: rank 0 has 2, but rank 1 has 3", [](auto& options) { ++options.num_experts; }},
      {"hidden", [](auto& options) { ++options.hidden; }},
      {"topk", [](auto& options) { ++options.topk; }},
      {"max_tokens", [](auto& options) { ++options.max_tokens; }},
      {"dtype: rank 0 has float32, but rank 1 has float16",
       [](auto& options) { options.dtype = DType::float16; }},
      {"invariant", [](auto& options) { options.invariant = true; }},
      {"mask_lost", [](auto& options) { options.mask_lost = true; }},
      {"pool_bytes", [](auto& options) { options.pool_bytes = 1 << 20; }},
      {"capacity", [](auto& options) { options.capacity = 9; }},
      {"max_in_flight", [](auto& options) { options.max_in_flight = 2; }},
      {"placement", [](auto& options) { options.placement = {1, 0}; }}};
  run_ranks(2, [&](const Group& group) {
    for (const auto& [substring, change] : changes) {
      ExchangeOptions options = SmallExchange::make_options(group);
      if (group.rank() == 1) change(options);
      expect_that([&] { Exchange(group, options); },
                  throws_message(std::string("ranks disagree on ") + substring));
    }
    Exchange exchange(group, SmallExchange::make_options(group));
    SmallExchange(group).expect_round_works(exchange);
  });
}

TEST(Config, AnInvalidOptionOnOneRankFailsAllRanks) {
  run_ranks(2, [](const Group& group) {
    ExchangeOptions options = SmallExchange::make_options(group);
    if (group.rank() == 0) {
      expect_that([&] { Exchange(group, options); }, throws_peer_error({1}, "placement[1] is 2"));
    } else {
      options.placement = {0, 2};
      expect_that([&] { Exchange(group, options); }, throws_message("placement[1] is 2"));
    }
    expect_that([&] { Exchange(group, on_test_device({2, 8, 8, int64_t{1} << 28})); },
                throws_message("max_tokens is 268435456"));
    expect_that([&] { Exchange(group, on_test_device({2, 1 << 24, 1, 1 << 29})); },
                throws_message<OutOfMemory>("1073741824 rows"));
    expect_that(
        [&] { Exchange(group, on_test_device({2, 1 << 24, 1, 1 << 20})); },
        throws_message<OutOfMemory>(get_test_device().is_cuda() ? "bytes on the GPU" : "address space"));
  });
}

}  // namespace
}  // namespace tokenferry::test
