// Tests hardware configurations and failures that only the simulated GPU can reproduce on demand.
#include "support/graph.hpp"
#include "support/processes.hpp"
#include "support/small_exchange.hpp"
#include "support/warning_log.hpp"

namespace tokenferry::test {
namespace {

using namespace std::chrono_literals;
using simulated::get_settings;

// Runs two ranks as threads, each on its own GPU.
class TwoGpus : public testing::Test {
 protected:
  void TearDown() override {
    std::destroy_at(&get_settings());
    std::construct_at(&get_settings());
  }

  void run_ranks(const std::function<void(const Group&, const ExchangeOptions&)>& body) const {
    GroupOptions group_options = log.make_options();
    group_options.timeout = 10s;
    std::vector<std::jthread> threads;
    for (const Group& group : Group::for_threads(2, group_options)) {
      threads.emplace_back([&body, group] {
        ExchangeOptions options = SmallExchange::make_options(group);
        options.device = Device::cuda(group.rank());
        cudaSetDevice(group.rank());
        EXPECT_NO_THROW(body(group, options));
      });
    }
  }

  static void expect_rounds_succeed(const Group& group, ExchangeOptions options) {
    for (const Way way : {Way::automatic, Way::direct}) {
      options.way = way;
      Exchange exchange(group, options);
      for (int round = 0; round < 3; ++round)
        SmallExchange(group, static_cast<float>(round)).expect_round_works(exchange);
      group.barrier();
    }
  }

  static void expect_atomics_succeed(const Group& group, const ExchangeOptions& options) {
    Heap heap(group, 4096, options.device);
    const auto counter = heap.allocate<int64_t>(1);
    heap.fetch_add(counter, int64_t{1} + group.rank(), 0);
    heap.barrier();
    EXPECT_EQ(heap.fetch_add(counter, int64_t{0}, 0), 3);
    heap.barrier();
  }

  WarningLog log;
};

TEST_F(TwoGpus, RoundsSucceedWithBlockingLaunches) {
  get_settings().launch_blocking = true;
  run_ranks(expect_rounds_succeed);
}

TEST_F(TwoGpus, ExchangeIsMappedAndHeapIsQueuedWithoutPeerAtomics) {
  get_settings().peer_atomics = false;
  run_ranks(expect_rounds_succeed);
  EXPECT_EQ(log.wait_for("", 0ms), "");
  run_ranks(expect_atomics_succeed);
  EXPECT_THAT(log.wait_for("", 0ms), HasSubstr("rank 0 has no peer atomics to the GPU of rank 1"));
}

TEST_F(TwoGpus, FallsBackToHostMemoryWithoutPeerAccess) {
  get_settings().peer_access = false;
  run_ranks([](const Group& group, const ExchangeOptions& options) {
    expect_rounds_succeed(group, options);
    Exchange exchange(group, options);
    if (group.rank() == 1) return group.close();
    expect_that([&] { SmallExchange(group).dispatch(exchange); },
                throws_peer_error({1}, "rank 1 has closed the group, heap or exchange"));
  });
  EXPECT_EQ(log.wait_for("", 0ms),
            "rank 0 has no peer access to the GPU of rank 1, so GPU transfers go through host memory, which "
            "is slower\n");
}

TEST_F(TwoGpus, QueuedHeapRejectsLazyModuleLoading) {
  get_settings().peer_access = false;
  setenv("CUDA_MODULE_LOADING", "LAZY", 1);
  run_ranks([](const Group& group, const ExchangeOptions& options) {
    expect_that([&] { expect_atomics_succeed(group, options); },
                throws_message<std::runtime_error>("set CUDA_MODULE_LOADING=EAGER"));
    expect_rounds_succeed(group, options);
  });
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);
}

TEST_F(TwoGpus, LaunchFailurePropagatesToPeer) {
  for (const bool in_combine : {false, true}) {
    get_settings().failing_device = -1;
    run_ranks([&](const Group& group, const ExchangeOptions& options) {
      Exchange exchange(group, options);
      const SmallExchange inputs(group);
      const Batch batch = inputs.dispatch(exchange);
      exchange.check();
      const auto call = [&] {
        in_combine ? void(exchange.combine(batch.rows, batch)) : void(inputs.dispatch_async(exchange));
        exchange.check();
      };
      if (group.rank() == 1) {
        get_settings().failing_device = 1;
        expect_that(call, throws_message<std::runtime_error>("launching a round failed"));
      }
      expect_that(call, throws_peer_error({1}, "rank 1 had a CUDA error"));
      group.barrier();
    });
  }
}

TEST_F(TwoGpus, UsesHalfOfTheSmsByDefault) {
  run_ranks([](const Group& group, ExchangeOptions options) {
    options.max_tokens = 1 << 16;
    Exchange exchange(group, options);
    for (const auto& [sms, expected] : {std::pair(0, 2), {1, 1}, {3, 3}, {100, 4}, {0, 2}}) {
      exchange.set_sms(sms);
      SmallExchange(group).expect_round_works(exchange);
      EXPECT_EQ(get_settings().latest_block_count, expected);
      group.barrier();
    }
  });
}

TEST_F(TwoGpus, RoundFitsInGreenContext) {
  get_settings().context_sm_count = 1;
  run_ranks([](const Group& group, ExchangeOptions options) {
    options.max_tokens = 1 << 16;
    expect_rounds_succeed(group, options);
  });
}

// Each process sees only its own GPU, as under Ray or Slurm.
class InvisiblePeerProcesses : public Processes, public testing::WithParamInterface<bool> {};

TEST_P(InvisiblePeerProcesses, PeerIsMappedOnlyIfIpcHandleOpens) {
  const WarningLog log;
  const Group group = Group::from_env(log.make_options());
  setenv("CUDA_VISIBLE_DEVICES", group.rank() == 0 ? "0" : "1", 1);
  get_settings().ipc_handles_open = GetParam() || group.rank() == 0;
  Exchange exchange(group, SmallExchange::make_options(group, Way::direct));
  SmallExchange(group).expect_round_works(exchange);
  // Only a mapped peer uses the direct transfer mode, which sends two rows for this token.
  exchange.dispatch(to_device(Floats{1, 2}, 2), to_device(Ints(2, 1 - group.rank()), 2));
  EXPECT_EQ(exchange.statistics().sent_bytes.at(1 - group.rank()), GetParam() ? 4 * 8 : 3 * 8);
  EXPECT_EQ(log.wait_for("", 0ms).contains("rank 1 has no IPC access"), !GetParam() && group.rank() == 0);
  group.barrier();
}

INSTANTIATE_TEST_SUITE_P(Handles, InvisiblePeerProcesses, testing::Bool());

}  // namespace
}  // namespace tokenferry::test
