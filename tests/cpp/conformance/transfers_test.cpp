// Puts and gets: their ordering, and their behavior when a rank closes.
#include <numeric>

#include "support/ranks.hpp"

namespace tokenferry::test {
namespace {

using namespace std::chrono_literals;

Ints make_sequence(int64_t count, int32_t first) {
  Ints array(count);
  std::iota(array.begin(), array.end(), first);
  return array;
}

TEST(Transfers, SupportAnyLengthAndByteOffset) {
  run_ranks(3, [](const Group& group) {
    Heap heap(group, 4 << 20, get_test_device());
    const auto buffer = heap.allocate<uint8_t>(3 << 20);
    const int next = (group.rank() + 1) % 3;
    std::vector<uint8_t> expected(buffer.count);
    int64_t first = 0;
    for (const int64_t bytes : {1, 7, 8, 8, 4097, 49152, 126951, 126952, 126953, 2'500'003}) {
      std::vector<uint8_t> sent(bytes);
      for (int64_t i = 0; i < bytes; ++i)
        expected[first + i] = sent[i] = static_cast<uint8_t>(i % 251 + bytes + next);
      heap.put(buffer.slice(first, bytes), sent, next);
      first += bytes + 1;
    }
    std::vector<uint8_t> actual(buffer.count);
    heap.get(actual, buffer, next);
    EXPECT_TRUE(actual == expected);
    heap.barrier();
  });
}

TEST(Transfers, ABarrierMakesPutsVisibleToAllRanks) {
  run_ranks(3, [](const Group& group) {
    Heap heap(group, 1 << 20, get_test_device());
    const auto array = heap.allocate<int32_t>(100'000);
    for (int round = 0; round < 10; ++round) {
      const Ints sent = make_sequence(array.count, round + group.rank());
      heap.put_nbi(array, sent, (group.rank() + 1) % 3);
      heap.barrier();
      Ints actual(array.count);
      heap.get_nbi(actual, array, (group.rank() + 2) % 3);
      heap.quiet();
      ASSERT_TRUE(actual == make_sequence(array.count, round + (group.rank() + 1) % 3));
      heap.barrier();
    }
  });
}

TEST(Transfers, AFenceOrdersASmallPutAfterALargeOne) {
  run_ranks(2, [](const Group& group) {
    Heap heap(group, 2 << 20, get_test_device());
    const auto array = heap.allocate<int32_t>(400'000);
    const Ints large(array.count, 1);
    const Ints small{2};
    heap.put_nbi(array, large, 1 - group.rank());
    heap.fence();
    heap.put_nbi(array[array.count - 1], small, 1 - group.rank());
    heap.barrier();
    Ints tail(2);
    heap.get(tail, array.slice(array.count - 2, 2), group.rank());
    EXPECT_THAT(tail, ElementsAre(1, 2));
  });
}

TEST(Transfers, AFullQueueAppliesBackpressure) {
  run_ranks(2, [](const Group& group) {
    Heap heap(group, 1 << 20, get_test_device(), {.depth = 4});
    const auto array = heap.allocate<int32_t>(int64_t{10} * get_race_round_count());
    const Ints sent = make_sequence(array.count, group.rank());
    for (int64_t i = 0; i < array.count; ++i) heap.put_nbi(array[i], {&sent[i], 1}, 1 - group.rank());
    heap.barrier();
    Ints actual(array.count);
    heap.get(actual, array, group.rank());
    EXPECT_TRUE(actual == make_sequence(array.count, 1 - group.rank()));
  });
}

TEST(Transfers, ProgressWhileTheTargetRankIsBusy) {
  Latch done(1);
  run_ranks(2, [&](const Group& group) {
    Heap heap(group, 4096, get_test_device());
    const auto word = heap.allocate<int32_t>(1);
    if (group.rank() == 1) return done.wait();
    std::this_thread::sleep_for(20ms);
    heap.put(word, Ints{7}, 1);
    EXPECT_EQ(heap.fetch_add(word, 1, 1), 7);
    done.count_down();
  });
}

// The receiver closes as soon as it has the data, and the sender as soon as it has issued its operations.
TEST(Transfers, DataSentBeforeCloseIsDelivered) {
  for (int repeat = 0; repeat < 6; ++repeat) {
    run_ranks(2, [repeat](const Group& group) {
      const Ints sent = make_sequence(300'000, repeat);
      Heap heap(group, 2 << 20, get_test_device());
      const auto array = heap.allocate<int32_t>(std::ssize(sent));
      const auto ready = heap.allocate<Signal>(1);
      if (group.rank() == 1) {
        heap.wait(ready, 1, 0);
        Ints actual(array.count);
        heap.get(actual, array, 1);
        EXPECT_TRUE(actual == sent);
      } else if (repeat % 3 == 0) {
        heap.put_signal(array, sent, ready, 1, 1);
      } else {
        heap.put_nbi(array, sent, 1);
        heap.signal(ready, 1, 1);
        if (repeat % 3 == 1) {
          std::this_thread::sleep_for(50ms);
          heap.quiet();
        }
      }
      group.close();
    });
  }
}

TEST(Transfers, ReadingFromAClosedQueuedPeerReportsIt) {
  for (const bool atomically : {false, true})
    run_ranks(2, [=](const Group& group) {
      Heap heap(group, 4096, get_test_device());
      const auto word = heap.allocate<int64_t>(1);
      if (group.rank() == 1) return;
      if (heap.at(word, 1).data() != nullptr) {
        EXPECT_EQ(group.path(1), "shared memory");
        return;
      }
      const auto read_until_error = [&] {
        for (int64_t actual = 0;;) atomically ? void(heap.fetch(word, 1)) : heap.get({&actual, 1}, word, 1);
      };
      expect_that(read_until_error,
                  throws_peer_error({1}, "failed: rank 1 has closed the group, heap or exchange"));
      expect_that([&] { heap.quiet(); },
                  throws_peer_error({1}, "rank 1 has closed the group, heap or exchange"));
    });
}

TEST(Transfers, WritesToAPeerThatHasClosedAreHarmless) {
  Latch closed(1);
  run_ranks(2, [&](const Group& group) {
    Heap heap(group, 4096, get_test_device(), {.depth = 4});
    const auto word = heap.allocate<int32_t>(1);
    const auto credit = heap.allocate<Signal>(1);
    if (group.rank() == 1) return heap.close(), closed.count_down();
    closed.wait();
    for (int epoch = 1; epoch < 20; ++epoch) {
      EXPECT_NO_THROW(heap.put_signal(word, Ints{epoch}, credit, epoch, 1));
      heap.add(word, 1, 1);
      EXPECT_NO_THROW(heap.quiet());
      std::this_thread::sleep_for(2ms);
    }
    expect_that([&] { heap.barrier(); },
                throws_peer_error({1}, "rank 1 has closed the group, heap or exchange"));
  });
}

TEST(Transfers, CheckTheirArguments) {
  run_ranks(2, [](const Group& group) {
    expect_that([&] { Heap(group, 64, get_test_device(), {.count = 0}); },
                throws_message("the number of queues is 0"));
    expect_that([&] { Heap(group, 64, get_test_device(), {.depth = 48}); }, throws_message("power of two"));
    expect_that([&] { Heap(group, 64, get_test_device(), {.depth = 1 << 17}); },
                throws_message("depth is 131072"));
    Heap heap(group, 4096, get_test_device());
    const auto words = heap.allocate<int64_t>(16);
    const int other = 1 - group.rank();
    std::vector<int64_t> three_words(3);
    expect_that([&] { heap.get_nbi(three_words, words.slice(14, 3), other); }, throws_message("outside"));
    expect_that([&] { heap.get(three_words, words, other); }, throws_message("16 elements into 3"));
    expect_that([&] { heap.put_nbi(words.slice(0, -1), {}, other); }, throws_message("outside"));
    expect_that([&] { heap.fetch(words, other); }, throws_message("16 were given"));
    expect_that([&] { heap.add(words[16], 1, other); }, throws_message("outside"));
    expect_that([&] { heap.add(Symmetric<int64_t>{words.offset_bytes + 4, 1}, 1, other); },
                throws_message("misaligned"));
    expect_that([&] { heap.set(words[0], 1, -1); }, throws_message("peer is -1"));
    heap.barrier();
    EXPECT_EQ(heap.fetch(words[0], group.rank()), 0);
  });
}

}  // namespace
}  // namespace tokenferry::test
