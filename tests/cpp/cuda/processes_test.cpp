// Two processes whose kernels synchronize over CUDA IPC. The last test terminates one of them. Run with
// `tokenferry run -n 2 gpu-tests --gtest_filter=Processes.*`. See also peers_test.cu.
#include <unistd.h>

#include "support/graph.hpp"
#include "support/processes.hpp"
#include "support/small_exchange.hpp"

namespace tokenferry::test {
namespace {

using namespace std::chrono_literals;

TEST_F(Processes, ExchangeInEveryTransferMode) {
  const Group group = Group::from_env({60s});
  for (const Way way : {Way::staged, Way::direct}) {
    Exchange exchange(group, SmallExchange::make_options(group, way));
    for (int round = 0; round < 10; ++round) {
      SmallExchange(group, static_cast<float>(round), (round + group.rank()) % 5)
          .expect_round_works(exchange);
    }
  }
}

TEST_F(Processes, ReplayGraphs) {
  const Group group = Group::from_env({60s});
  const TestStream stream;
  Exchange exchange(group, SmallExchange::make_options(group, Way::direct));
  const Array x = to_device(SmallExchange(group).x, 2);
  const Array ids = to_device(SmallExchange(group).ids, 2);
  Array out;
  const Graph graph(stream, [&] {
    const Batch batch = exchange.dispatch(x, ids, {}, {1, true, stream});
    out = exchange.combine(batch.rows, batch, {stream});
  });
  for (int round = 0; round < 10; ++round) {
    const SmallExchange fixture(group, static_cast<float>(round));
    copy_to_device(x, fixture.x, stream);
    graph.replay();
    EXPECT_EQ(to_host<float>(out, stream), fixture.get_expected_output());
  }
}

TEST_F(Processes, OverlapAsyncCalls) {
  const Group group = Group::from_env({60s});
  Exchange exchange(group, SmallExchange::make_options(group, Way::direct));
  for (int round = 0; round < 6; ++round) {
    const SmallExchange a(group, static_cast<float>(round));
    const SmallExchange b(group, 50, 3);
    const Pending<Batch> pending[] = {a.dispatch_async(exchange), b.dispatch_async(exchange)};
    pending[group.rank()].wait();
    const Batch first = pending[0].wait();
    const Batch second = pending[1].wait();
    const Pending<Array> second_output = exchange.combine_async(second.rows, second);
    const Array out = group.rank() == round % 2 ? exchange.combine(first.rows, first)
                                                : exchange.combine_async(first.rows, first).wait();
    EXPECT_EQ(to_host<float>(out), a.get_expected_output());
    EXPECT_EQ(to_host<float>(second_output.wait()), b.get_expected_output());
  }
}

// Rank 0 enqueues three more calls before it sees the error; rank 1 enqueues none.
TEST_F(Processes, StaySynchronizedWhenRanksSeeAnErrorAtDifferentCalls) {
  const Group group = Group::from_env({60s});
  const TestStream stream;
  Exchange exchange(group, SmallExchange::make_options(group, Way::direct));
  SmallExchange fixture(group);
  fixture.expect_round_works(exchange);
  const Array x = to_device(fixture.x, 2);
  const Array ids = to_device(group.rank() == 0 ? fixture.ids : std::vector<int64_t>{0, 1, 1, 7}, 2);

  auto unblock = stream.block();
  for (int call = 0; call < (group.rank() == 0 ? 4 : 1); ++call)
    exchange.dispatch(x, ids, {}, {1, true, stream});
  unblock.set_value();
  if (group.rank() == 0) {
    expect_that([&] { exchange.check(stream); },
                throws_peer_error({1}, "round 3 failed: rank 1 passed expert id 7"));
  } else {
    expect_that([&] { exchange.check(stream); }, throws_message("expert id 7"));
  }
  fixture.expect_round_works(exchange);
}

TEST_F(Processes, DetectAnAbortedRound) {
  const Group group = Group::from_env({60s});
  Exchange exchange(group, SmallExchange::make_options(group));
  const SmallExchange fixture(group);
  const Batch batch = fixture.dispatch(exchange);
  if (group.rank() == 0) {
    exchange.combine(batch.rows, batch);
    expect_that([&] { fixture.dispatch(exchange); },
                throws_peer_error({1}, "combine in round 2 failed: rank 1 aborted the round: y has"));
  } else {
    expect_that([&] { exchange.combine(to_device(fixture.x, 2), batch); }, throws_message("y has shape"));
  }
  fixture.expect_round_works(exchange);
}

TEST_F(Processes, FinishQueuedWorkAfterClosing) {
  const Group group = Group::from_env({60s});
  const TestStream stream;
  std::optional<Exchange> exchange(std::in_place, group, SmallExchange::make_options(group, Way::direct));
  const SmallExchange fixture(group);
  Batch batch = fixture.dispatch(*exchange);
  auto unblock = stream.block();
  const Array out = exchange->combine(batch.rows, batch, {stream});
  if (group.rank() == 1) {
    batch = {};
    exchange.reset();
    std::this_thread::sleep_for(300ms);
  }
  unblock.set_value();
  EXPECT_EQ(to_host<float>(out, stream), fixture.get_expected_output());
  if (group.rank() == 0)
    expect_that([&] { fixture.dispatch(*exchange); },
                throws_peer_error({1}, "rank 1 has closed the group, heap or exchange"));
  group.barrier();
}

TEST_F(Processes, AbortAKernelWaitOnTimeoutOrInterrupt) {
  const Group control_group = Group::from_env({60s});
  for (const bool interrupt : {false, true}) {
    bool interrupt_requested = false;
    const Group group = Group::from_env({interrupt ? 60s : 3s, [&] { return interrupt_requested; }});
    Exchange exchange(group, SmallExchange::make_options(group));
    interrupt_requested = interrupt;
    const auto dispatch = [&] { SmallExchange(group).dispatch(exchange); };
    if (group.rank() == 0 && interrupt) expect_that(dispatch, throws_message<Interrupted>("was interrupted"));
    if (group.rank() == 0 && !interrupt)
      expect_that(dispatch, throws_peer_error<Timeout>({1}, "dispatch in round 1 failed"));
    check_cuda(cudaDeviceSynchronize());
    control_group.barrier();
  }
}

TEST_F(Processes, WarnOfAnUnresponsivePeerAndMaskItInTheKernel) {
  const Group control_group = Group::from_env({60s});
  std::atomic<bool> warned = false;
  const auto warn = [&](const std::string& message) {
    if (message.find("for rank 1 in dispatch in round 3") != std::string::npos) warned = true;
  };
  const Group group = Group::from_env({3s, {}, 1s, warn});
  ExchangeOptions options = SmallExchange::make_options(group);
  options.mask_lost = true;
  Exchange exchange(group, options);
  const SmallExchange fixture(group);
  fixture.expect_round_works(exchange);
  if (group.rank() == 1) control_group.barrier();
  for (int round = 0; round < 2; ++round) {
    const Batch batch = fixture.dispatch(exchange);
    EXPECT_EQ(to_host<float>(exchange.combine(batch.rows, batch)), fixture.x);
    EXPECT_THAT(to_host<uint8_t>(batch.incomplete.value_or(Array())), ElementsAre(1, 1));
  }
  EXPECT_THAT(exchange.masked_ranks(), ElementsAre(1 - group.rank()));
  EXPECT_EQ(warned, group.rank() == 0);
  if (group.rank() == 0) control_group.barrier();
  control_group.barrier();
}

TEST_F(Processes, ReportADeadPeer) {
  const Group group = Group::from_env({60s});
  Exchange exchange(group, SmallExchange::make_options(group));
  if (group.rank() == 1) _exit(testing::UnitTest::GetInstance()->Failed() ? 1 : 0);
  expect_that([&] { SmallExchange(group).dispatch(exchange); }, throws_peer_error({1}, "rank 1 has died"));
}

}  // namespace
}  // namespace tokenferry::test
