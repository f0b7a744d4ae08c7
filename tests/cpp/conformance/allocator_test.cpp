// Results allocated by a user-supplied allocator.
#include "support/small_exchange.hpp"
#include "support/test_allocator.hpp"

namespace tokenferry::test {
namespace {

struct RankFixture {
  RankFixture(const Group& group, Way way) : fixture(group), exchange(group, make_options(group, way)) {}

  ExchangeOptions make_options(const Group& group, Way way) const {
    ExchangeOptions options = SmallExchange::make_options(group, way);
    options.allocator = allocator;
    return options;
  }

  std::shared_ptr<TestAllocator> allocator = std::make_shared<TestAllocator>();
  SmallExchange fixture;
  Exchange exchange;
};

std::vector<Array> list_arrays(const Batch& batch) {
  std::vector<Array> arrays{batch.rows, batch.tokens_per_expert, batch.sources, batch.weights,
                            batch.rank_ends};
  for (const auto& array : {batch.scales, batch.expert_ids, batch.ends, batch.incomplete}) {
    if (array) arrays.push_back(*array);
  }
  return arrays;
}

TEST(Allocators, EachResultIsOneAllocationOfItsOwnSize) {
  run_ranks(2, [](const Group& group) {
    RankFixture rank(group, Way::automatic);
    Exchange& exchange = rank.exchange;
    const Array x = to_device(rank.fixture.x, 2);
    const Array ids = to_device(rank.fixture.ids, 2);
    std::vector<Array> results;
    for (const DispatchOptions& options :
         {DispatchOptions{}, {.static_shape = true}, {.quantize = Quantization::fp8}, {.expand = false}}) {
      results.append_range(list_arrays(exchange.dispatch(x, ids, {}, options)));
      results.append_range(list_arrays(exchange.dispatch_async(x, ids, {}, options).wait()));
    }
    Batch batch = exchange.dispatch(x, ids);
    results.push_back(exchange.redispatch(x, batch).rows);
    results.push_back(exchange.empty_like(batch));
    results.push_back(exchange.combine(batch.rows, batch));
    for (const Gradients& gradients : {exchange.combine_backward(x, batch.rows, batch),
                                       exchange.dispatch_backward(batch.rows, batch.weights, batch)})
      results.append_range(std::array{gradients.rows.value_or(Array()), gradients.weights.value_or(Array())});
    const Layout layout =
        dispatch_layout(ids, 2, 2, {.device = get_test_device(), .allocator = rank.allocator});
    results.push_back(exchange.notify_dispatch(layout).put_offset);
    batch = {};

    results.append_range(std::array{layout.tokens_per_expert, layout.tokens_per_rank, layout.is_token_in_rank,
                                    layout.send_token_idx});
    int64_t total_bytes = 0;
    for (const Array& result : results) {
      EXPECT_GT(result.bytes(), 0);
      EXPECT_EQ(rank.allocator->get_allocated_bytes(result), result.bytes());
      total_bytes += result.bytes();
    }
    EXPECT_EQ(rank.allocator->get_live_bytes(), total_bytes);
  });
}

TEST(Allocators, AnyNumberOfBatchesMayBeAlive) {
  run_ranks(2, [](const Group& group) {
    const auto allocator = std::make_shared<TestAllocator>();
    ExchangeOptions options = on_test_device({2, 1024, 1, 64, DType::float32});
    options.allocator = allocator;
    options.pool_bytes = 4096;  // has no effect, because there is no pool
    Exchange exchange(group, options);
    const Array ids = to_device(Ints(64, 1 - group.rank()), 1);
    std::vector<Batch> batches;
    batches.reserve(24);
    for (int layer = 0; layer < 24; ++layer)
      batches.push_back(
          exchange.dispatch(to_device(Floats(size_t{64} * 1024, static_cast<float>(layer)), 1024), ids));
    for (int layer = 23; layer >= 0; --layer) {
      EXPECT_EQ(to_host<float>(exchange.combine(batches[layer].rows, batches[layer])),
                Floats(size_t{64} * 1024, static_cast<float>(layer)));
    }
    batches.clear();
    EXPECT_EQ(allocator->get_live_bytes(), 0);
  });
}

TEST(Allocators, OneRankThatChoosesDirectPutsAllRowsIntoThePool) {
  run_ranks(2, [](const Group& group) {
    RankFixture rank(group, group.rank() == 0 ? Way::direct : Way::automatic);
    const Batch batch = rank.fixture.dispatch(rank.exchange);
    EXPECT_EQ(rank.allocator->get_allocated_bytes(batch.rows), 0);
    EXPECT_EQ(rank.allocator->get_allocated_bytes(batch.weights), batch.weights.bytes());
    EXPECT_EQ(to_host<float>(rank.exchange.combine(batch.rows, batch)), rank.fixture.get_expected_output());
  });
}

// sent_bytes counts each token once in staged mode, and each row in direct mode.
TEST(Allocators, ASingleRankTransfersDirectlyWithoutAPool) {
  const auto allocator = std::make_shared<TestAllocator>();
  ExchangeOptions options = on_test_device({4, 8, 4, 2, DType::float32});
  options.allocator = allocator;
  Exchange exchange(Group(Bootstrap{}), options);
  const Batch batch = exchange.dispatch(to_device(Floats(8, 1), 8), to_device(Ints{0, 1, 2, 3}, 4));
  EXPECT_EQ(allocator->get_allocated_bytes(batch.rows), 4 * 8 * 4);
  EXPECT_THAT(exchange.statistics().sent_bytes, ElementsAre(4 * 8 * 4));
  options.way = Way::direct;
  EXPECT_EQ(plan_memory(1, options).pool_bytes, 0);
}

class FailedAllocations : public testing::TestWithParam<Way> {};

// If the allocation fails before the header is sent, the peer gets a PeerError; otherwise it gets a complete
// batch.
TEST_P(FailedAllocations, KeepTheRanksSynchronized) {
  std::atomic<int> aborted_count = 0;
  std::atomic<int> completed_count = 0;
  run_ranks(2, [&](const Group& group) {
    RankFixture rank(group, GetParam());
    const int allocation_count = GetParam() == Way::direct ? 7 : 8;
    for (const bool is_async : {false, true}) {
      const auto dispatch = [&] {
        return is_async ? rank.fixture.dispatch_async(rank.exchange).wait()
                        : rank.fixture.dispatch(rank.exchange);
      };
      for (int failing_index = 0; failing_index < allocation_count; ++failing_index) {
        if (group.rank() == 0) {
          rank.allocator->allocations_until_failure = failing_index;
          expect_that(dispatch, throws_message<OutOfMemory>("the test allocator is full"));
        } else {
          try {
            EXPECT_THAT(to_host<float>(dispatch().rows), ElementsAre(1, 1, 1, 1, 2, 2, 2, 2));
            ++completed_count;
          } catch (const PeerError& error) {
            EXPECT_THAT(error.what(), HasSubstr("rank 0 aborted the round: the test allocator is full"));
            ++aborted_count;
          }
        }
        rank.fixture.expect_round_works(rank.exchange);
        EXPECT_EQ(rank.allocator->get_live_bytes(), 0);
      }
    }
  });
  EXPECT_EQ(aborted_count, 8);
  EXPECT_EQ(completed_count, GetParam() == Way::direct ? 6 : 8);
}

TEST_P(FailedAllocations, LeaveALockstepUsable) {
  const auto allocator = std::make_shared<TestAllocator>();
  ExchangeOptions options = on_test_device({2, 2, 1, 1, DType::float32, {}, false, 0, GetParam()});
  options.allocator = allocator;
  Lockstep ranks(2, options);
  const Array x = to_device(Floats{3, 4}, 2);
  const std::array ids{to_device(Ints{1}, 1), to_device(Ints{0}, 1)};
  const auto dispatch = [&] {
    return ranks.dispatch(std::vector<Payload>{x, x}, std::vector<View>{ids[0], ids[1]});
  };
  for (int failing_index = 0; failing_index < 16; ++failing_index) {
    allocator->allocations_until_failure = failing_index;
    expect_that(dispatch, throws_message<OutOfMemory>("full"));
    for (const Batch& batch : dispatch()) EXPECT_THAT(to_host<float>(batch.rows), ElementsAre(3, 4));
    EXPECT_EQ(allocator->get_live_bytes(), 0);
  }
}

INSTANTIATE_TEST_SUITE_P(TransferModes, FailedAllocations, testing::Values(Way::staged, Way::direct),
                         [](const auto& way) { return way.param == Way::staged ? "staged" : "direct"; });

TEST(Allocators, MisalignedMemoryIsRejectedBeforeAKernelUsesIt) {
  RankFixture rank(Group(Bootstrap{}), Way::automatic);
  rank.allocator->misalignment = 4;
  expect_that([&] { rank.fixture.dispatch(rank.exchange); },
              throws_message("expected a non-null multiple of 16"));
  rank.allocator->misalignment = 0;
  rank.fixture.expect_round_works(rank.exchange);
}

TEST(MemoryPlans, MatchTheAllocatedBytes) {
  run_ranks(2, [](const Group& group) {
    const auto allocator = std::make_shared<TestAllocator>();
    ExchangeOptions options = on_test_device({8, 256, 4, 16, DType::float32});
    options.allocator = allocator;
    Exchange exchange(group, options);
    const Batch batch = exchange.dispatch(to_device(Floats(size_t{16} * 256), 256), to_device(Ints(64), 4),
                                          {}, {.static_shape = true});
    const Array out = exchange.combine(batch.rows, batch);
    const MemoryPlan plan = plan_memory(2, options);
    EXPECT_EQ(allocator->get_live_bytes(), plan.batch_bytes + plan.result_bytes);
    EXPECT_EQ(plan.pool_bytes, 0);
  });
}

TEST(MemoryPlans, ReserveNoPoolOnAGpuByDefault) {
  ExchangeOptions options{
      .num_experts = 256, .hidden = 7168, .topk = 8, .max_tokens = 128, .device = Device::cuda()};
  EXPECT_LE(plan_memory(8, options).total_bytes(), 130'000'000);
  options.max_tokens = 4096;
  options.max_in_flight = 1;
  EXPECT_LE(plan_memory(8, options).total_bytes(), 1'200'000'000);
  options.way = Way::direct;
  EXPECT_GE(plan_memory(8, options).pool_bytes, 4 * plan_memory(8, options).batch_bytes);
}

TEST(Layout, WithoutValidationCountsABadIdAsNoExpert) {
  const Layout layout = dispatch_layout(to_device(Ints{0, 9, -2, 3}, 2), 4, 2,
                                        {.device = get_test_device(), .validate = false});
  EXPECT_THAT(to_host(layout.tokens_per_expert), ElementsAre(1, 0, 0, 1));
  EXPECT_THAT(to_host(layout.send_token_idx), ElementsAre(0, -1, -1, 0));
}

}  // namespace
}  // namespace tokenferry::test
