// One-sided operations from a user kernel, with many threads sharing a few shallow queues.
#include <cooperative_groups.h>

#include <algorithm>
#include <numeric>

#include "support/cuda_check.hpp"
#include "support/ranks.hpp"
#include "tokenferry/kernel/device.cuh"

namespace tokenferry::test {
namespace {

constexpr int kThreads = 64;
constexpr int kElementCount = 5000;

struct Arrays {
  Symmetric<int32_t> counter;
  Symmetric<int32_t> counter_values;  // each thread's fetch_add result
  Symmetric<int32_t> received;        // the previous rank's counter_values
  Symmetric<int32_t> outgoing;        // [kElementCount]
  Symmetric<int32_t> incoming;
  Symmetric<int32_t> fetched;
  Symmetric<Signal> ready;
};

// Does not wait for another rank's kernel, because the kernels of thread ranks may not run concurrently.
__global__ void run_all_operations(const DevicePeers all_queues, const Arrays arrays) {
  const auto block = cooperative_groups::this_thread_block();
  const auto thread = static_cast<int32_t>(block.thread_rank());
  const DevicePeers peers = all_queues.on_queue(thread % 2);
  const int32_t next = peers.get_rotated_peer(0);

  *peers.local(arrays.counter_values[thread]) = peers.fetch_add(arrays.counter, 1, 0);
  peers.put_nbi(arrays.received[thread], arrays.counter_values[thread], next);
  if (!peers.quiet()) return;

  int32_t* outgoing = peers.local(arrays.outgoing);
  for (int32_t i = thread; i < kElementCount; i += kThreads) outgoing[i] = i + peers.rank;
  block.sync();
  put(block, all_queues, arrays.incoming, outgoing, next);
  get(block, all_queues, peers.local(arrays.fetched), arrays.incoming, next);
  if (thread == 0) peers.put_signal(arrays.incoming[0], outgoing + 100, arrays.ready, 1, next);
}

TEST(Kernels, AccessEveryPeerWithoutTheHost) {
  constexpr int kRanks = 3;
  Ints all_counter_values(size_t{kRanks} * kThreads);
  run_ranks(kRanks, [&](const Group& group) {
    const int rank = group.rank();
    const int previous = (rank + kRanks - 1) % kRanks;
    // Forces the kernel to load before any rank launches it.
    cudaFuncSetAttribute(run_all_operations, cudaFuncAttributeMaxDynamicSharedMemorySize, 0);
    Heap heap(group, 1 << 20, get_test_device(), {.count = 2, .depth = 8});
    const auto allocate_ints = [&](int64_t count) { return heap.allocate<int32_t>(count); };
    const Arrays arrays{allocate_ints(1),
                        allocate_ints(kThreads),
                        allocate_ints(kThreads),
                        allocate_ints(kElementCount),
                        allocate_ints(kElementCount),
                        allocate_ints(kElementCount),
                        heap.allocate<Signal>(1)};
    cudaLaunchConfig_t launch_config{};
    launch_config.gridDim = dim3(1);
    launch_config.blockDim = dim3(kThreads);
    check_cuda(cudaLaunchKernelEx(&launch_config, run_all_operations, heap.device_peers(), arrays));
    check_cuda(cudaStreamSynchronize(nullptr));
    group.barrier();
    heap.wait(arrays.ready, 1, previous);

    const auto read_array = [&](Symmetric<int32_t> array, int peer) {
      Ints actual(array.count);
      heap.get(actual, array, peer);
      return actual;
    };
    Ints expected(kElementCount);
    std::iota(expected.begin(), expected.end(), rank);
    EXPECT_TRUE(read_array(arrays.fetched, rank) == expected);
    EXPECT_THAT(read_array(arrays.incoming.slice(0, 2), rank), ElementsAre(100 + previous, 1 + previous));
    EXPECT_EQ(read_array(arrays.received, rank), read_array(arrays.counter_values, previous));
    std::ranges::copy(read_array(arrays.counter_values, rank),
                      all_counter_values.begin() + int64_t{rank} * kThreads);
    group.barrier();
  });
  std::ranges::sort(all_counter_values);
  Ints expected(all_counter_values.size());
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(all_counter_values, expected);
}

}  // namespace
}  // namespace tokenferry::test
