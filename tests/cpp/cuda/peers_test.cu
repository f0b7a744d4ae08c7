// A rank whose peer runs other kernels, replays graphs, closes its exchange or hits a GPU fault. Each suite
// needs its own pair of processes.
#include "support/graph.hpp"
#include "support/processes.hpp"
#include "support/small_exchange.hpp"
#include "tokenferry/kernel/device.cuh"

namespace tokenferry::test {
namespace {

using namespace std::chrono_literals;

class PeerProcesses : public Processes {};
class FaultingProcesses : public Processes {};

struct Flags {
  uint32_t started;
  uint32_t released;
};

// Models an NCCL kernel that waits for a peer. While one of its threads runs, no block of the round kernel
// fits on that multiprocessor.
__global__ void occupy_multiprocessors(Flags* flags) {
  if (threadIdx.x != 0) return;
  AtomicRef<uint32_t>(flags->started).store(1);
  while (AtomicRef<uint32_t>(flags->released).load() == 0) __nanosleep(1000);
}

__global__ void trigger_fault(int) { __trap(); }

template <class Argument>
void launch_kernel(void (*kernel)(Argument), int block_count, Stream stream, Argument argument) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(block_count);
  config.blockDim = dim3(512);
  config.stream = stream;
  check_cuda(cudaLaunchKernelEx(&config, kernel, argument));
}

// A captured static dispatch and combine.
struct CapturedRound {
  CapturedRound(const Group& group, Exchange& exchange, Stream stream)
      : fixture(group), x(to_device(fixture.x, 2)), ids(to_device(fixture.ids, 2)), graph(stream, [&] {
          const Batch batch = exchange.dispatch(x, ids, {}, {1, true, stream});
          out = exchange.combine(batch.rows, batch, {stream});
        }) {}

  SmallExchange fixture;
  Array x, ids, out;
  Graph graph;
};

TEST_F(PeerProcesses, RunARoundWhileAnotherKernelOccupiesMultiprocessors) {
  const Group group = Group::from_env({10s});
  const TestStream stream;
  const TestStream other_stream;
  // Large enough that the round kernel could use every multiprocessor.
  Exchange exchange(group, on_test_device({2, 4096, 2, 2048, DType::float32}));
  const Array x = to_device(Floats(4096, 3), 4096);
  const Array ids = to_device(Ints{0, 1}, 2);
  const auto run_round = [&] {
    const Batch batch = exchange.dispatch(x, ids, {}, {.stream = stream});
    return to_host<float>(exchange.combine(batch.rows, batch, {stream}), stream);
  };
  run_round();

  void* memory = nullptr;
  check_cuda(cudaHostAlloc(&memory, sizeof(Flags), cudaHostAllocMapped));
  Flags* flags = new (memory) Flags{};
  int sm_count = 0;
  check_cuda(cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, 0));
  if (group.rank() == 0) {
    launch_kernel(occupy_multiprocessors, sm_count / 4, other_stream, flags);
    while (std::atomic_ref<uint32_t>(flags->started).load() == 0) std::this_thread::yield();
  }
  // Rank 1 times out if rank 0's kernel cannot start.
  std::future<Floats> round = std::async(std::launch::async, run_round);
  EXPECT_EQ(round.wait_for(15s), std::future_status::ready);
  std::atomic_ref<uint32_t>(flags->released).store(1);
  EXPECT_EQ(round.get(), Floats(4096, 6));
  check_cuda(cudaStreamSynchronize(other_stream));
  check_cuda(cudaFreeHost(memory));
}

TEST_F(PeerProcesses, DetectACloseWhileAGraphExists) {
  const Group group = Group::from_env({10s});
  const TestStream stream;
  Exchange exchange(group, SmallExchange::make_options(group));
  const CapturedRound round(group, exchange, stream);
  for (int replay = 0; replay < 5; ++replay) round.graph.replay();
  if (group.rank() == 1) exchange.close(stream);
  EXPECT_EQ(to_host<float>(round.out, stream), round.fixture.get_expected_output());
  if (group.rank() == 0)
    expect_that([&] { round.fixture.dispatch(exchange); },
                throws_peer_error({1}, "rank 1 has closed the group, heap or exchange"));
  group.barrier();
}

TEST_F(PeerProcesses, DetectADestroyedExchangeAndGraphWhileRowsAreReferenced) {
  const Group group = Group::from_env({10s});
  const TestStream stream;
  std::optional<Exchange> exchange(std::in_place, group, SmallExchange::make_options(group, Way::direct));
  const Array rows = SmallExchange(group).dispatch(*exchange).rows;
  std::ignore = CapturedRound(group, *exchange, stream);
  if (group.rank() == 1) exchange.reset();
  if (group.rank() == 0)
    expect_that([&] { SmallExchange(group).dispatch(*exchange); },
                throws_peer_error({1}, "rank 1 has closed the group, heap or exchange"));
  group.barrier();
}

TEST_F(PeerProcesses, DetectACallThatCouldNotBeOrdered) {
  const Group group = Group::from_env({10s});
  const TestStream stream;
  Exchange exchange(group, SmallExchange::make_options(group));
  const SmallExchange fixture(group);
  const Array x = to_device(fixture.x, 2);
  const Array ids = to_device(fixture.ids, 2);
  exchange.dispatch(x, ids, {}, {.stream = stream});
  const auto dispatch = [&] { exchange.dispatch(x, ids); };
  if (group.rank() == 0) {
    expect_that(dispatch, throws_peer_error({1}, "rank 1 aborted the round: this call must follow"));
  } else {
    const Graph empty(stream, [&] { expect_that(dispatch, throws_message("now being captured")); });
  }
  fixture.expect_round_works(exchange);
}

TEST_F(PeerProcesses, ReplayAGraphAfterItsExchangeIsDestroyed) {
  const Group group = Group::from_env({10s});
  const TestStream stream;
  std::optional<Exchange> exchange(std::in_place, group, SmallExchange::make_options(group));
  const CapturedRound round(group, *exchange, stream);
  exchange.reset();
  if (group.rank() == 1) std::this_thread::sleep_for(1s);  // longer than the grace period of close()
  round.graph.replay();
  EXPECT_EQ(to_host<float>(round.out, stream), round.fixture.get_expected_output());
}

// Whether or not a rank has thrown the error, each replay must match the same replay on the peer, or fail.
TEST_F(PeerProcesses, StaySynchronizedAfterAFailedReplay) {
  const Group group = Group::from_env({10s});
  const TestStream stream;
  Exchange exchange(group, SmallExchange::make_options(group));
  const CapturedRound round(group, exchange, stream);
  const auto expect_bad_id = [&] {
    expect_that([&] { exchange.check(stream); }, throws_message<std::exception>("expert id 7"));
  };
  for (const bool rank_0_checks_early : {false, true}) {
    if (group.rank() == 1) copy_to_device(round.ids, std::vector<int64_t>{0, 1, 1, 7}, stream);
    round.graph.replay();
    copy_to_device(round.ids, round.fixture.ids, stream);
    if (rank_0_checks_early && group.rank() == 0) expect_bad_id();

    round.graph.replay();
    if (rank_0_checks_early) {
      EXPECT_THAT(to_host<float>(round.out, stream), testing::Each(testing::IsNan()));
    } else {
      EXPECT_EQ(to_host<float>(round.out, stream), round.fixture.get_expected_output());
    }
    if (rank_0_checks_early && group.rank() == 0) {
      expect_that([&] { exchange.check(stream); },
                  throws_peer_error({1}, "rank 1 has not raised the error of an earlier"));
    } else {
      expect_bad_id();
    }
    round.graph.replay();
    EXPECT_EQ(to_host<float>(round.out, stream), round.fixture.get_expected_output());
  }
}

TEST_F(PeerProcesses, KeepThePoolRowsOfAGraphUntilItIsDestroyed) {
  const Group group = Group::from_env({10s});
  const TestStream stream;
  ExchangeOptions options = SmallExchange::make_options(group, Way::direct);
  options.pool_bytes = 256;  // one static batch
  Exchange exchange(group, options);
  Batch batch;
  {
    const CapturedRound round(group, exchange, stream);
    round.graph.replay();
    EXPECT_EQ(to_host<float>(round.out, stream), round.fixture.get_expected_output());
    expect_that([&] { round.fixture.dispatch(exchange); }, throws_peer_error({0, 1}, "raise pool_bytes"));
  }
  // CUDA reports a graph's destruction asynchronously.
  for (int attempt = 0; attempt < 500 && batch.rows.rows() == 0; ++attempt) {
    try {
      batch = SmallExchange(group).dispatch(exchange);
    } catch (const PeerError&) {
      std::this_thread::sleep_for(10ms);
    }
  }
  EXPECT_EQ(batch.rows.rows(), 4);
}

TEST_F(FaultingProcesses, ReportAPeerWhoseGpuHasFaulted) {
  const Group group = Group::from_env({10s});
  Exchange exchange(group, SmallExchange::make_options(group));
  const SmallExchange fixture(group);
  fixture.expect_round_works(exchange);
  group.barrier();
  if (group.rank() == 1) launch_kernel(trigger_fault, 1, nullptr, 0);
  if (group.rank() == 0)
    expect_that([&] { fixture.dispatch(exchange); }, throws_peer_error({1}, "rank 1 had a CUDA error"));
  group.barrier();
}

}  // namespace
}  // namespace tokenferry::test
