// Group::shrink, which forms a smaller group from the surviving ranks.
#include <numeric>

#include "support/small_exchange.hpp"

namespace tokenferry::test {
namespace {

void expect_group_works(const Group& group, const std::vector<int>& former_ranks, int former_rank) {
  EXPECT_EQ(group.former_ranks(), former_ranks);
  EXPECT_EQ(group.former_ranks().at(group.rank()), former_rank);
  Exchange exchange(group, SmallExchange::make_options(group));
  SmallExchange(group).expect_round_works(exchange);
  group.barrier();
}

TEST(Shrink, SurvivorsShrinkRepeatedly) {
  run_ranks(4, [](Group group) {
    // The leader fails first, then the last rank, then one of the remaining two.
    for (const int failed_rank : {0, 2, 1}) {
      Exchange exchange(group, SmallExchange::make_options(group));
      if (group.rank() == failed_rank) return group.close();
      expect_that([&] { SmallExchange(group).dispatch(exchange); },
                  throws_peer_error({failed_rank}, "has closed the group, heap or exchange"));
      std::vector<int> survivors = group.former_ranks();
      std::iota(survivors.begin(), survivors.end(), 0);
      std::erase(survivors, failed_rank);
      const Group old_group = std::exchange(group, group.shrink());
      expect_group_works(group, survivors, old_group.rank());
      expect_that([&] { old_group.shrink(); }, throws_message<std::runtime_error>("closed"));
    }
  });
}

TEST(Shrink, ATimedOutRankIsExcludedAndGetsAnError) {
  Latch shrunk(2);
  Latch finished(3);
  run_ranks(
      3,
      [&](const Group& group) {
        Exchange exchange(group, SmallExchange::make_options(group));
        if (group.rank() == 1) {
          shrunk.wait();
          expect_that([&] { group.shrink(); }, throws_peer_error({1}, "rank 1 has been left out"));
        } else {
          expect_that([&] { SmallExchange(group).dispatch(exchange); },
                      throws_peer_error<Timeout>({1}, "rank 1"));
          expect_group_works(group.shrink(), {0, 2}, group.rank());
          shrunk.count_down();
        }
        finished.arrive_and_wait();
      },
      1.5);
}

TEST(Shrink, ARankThatNeverCallsIsExcludedOnTimeout) {
  Latch shrunk(2);
  run_ranks(
      3,
      [&](const Group& group) {
        if (group.rank() == 0) return shrunk.wait();
        expect_group_works(group.shrink(), {1, 2}, group.rank());
        shrunk.count_down();
      },
      1.5);
}

TEST(Shrink, OneRankCanExcludeAnother) {
  run_ranks(4, [](const Group& group) {
    const std::vector<int64_t> excluded =
        group.rank() == 3 ? std::vector<int64_t>{1} : std::vector<int64_t>{};
    expect_that([&] { group.shrink(std::array<int64_t, 1>{4}); },
                throws_message("is 4, but must be between 0 and 3"));
    if (group.rank() == 1) return expect_that([&] { group.shrink(); }, throws_peer_error({1}, "left out"));
    expect_group_works(group.shrink(excluded), {0, 2, 3}, group.rank());
  });
}

TEST(Shrink, AbortsTheWaitsOfRanksThatHaveNotCalledIt) {
  run_ranks(3, [](const Group& group) {
    Exchange exchange(group, SmallExchange::make_options(group));
    if (group.rank() != 0) expect_that([&] { SmallExchange(group).dispatch(exchange); }, Throws<PeerError>());
    expect_group_works(group.shrink(), {0, 1, 2}, group.rank());
  });
}

// Ranks 1 and 2 are on one side of a partition, and do not learn of the other side's call before they decide.
TEST(Shrink, OnlyTheSideWithTheLowestRankContinuesAfterAnEvenPartition) {
  Latch minority_done(2);
  Latch all_done(4);
  run_ranks(
      4,
      [&](const Group& group) {
        if (group.rank() == 1 || group.rank() == 2) {
          expect_that([&] { group.shrink(std::array<int64_t, 2>{0, 3}); },
                      throws_peer_error({0, 3}, "are not a majority"));
          minority_done.count_down();
        } else {
          minority_done.wait();
          expect_group_works(group.shrink(std::array<int64_t, 2>{1, 2}), {0, 3}, group.rank());
        }
        all_done.arrive_and_wait();
      },
      0.7, Path::loopback);
}

TEST(Shrink, ARankDoesNotContinueAloneAfterTheOthersHaveFormedAGroupWithoutIt) {
  for (const Path path : {Path::mapped, Path::loopback}) {
    Latch shrunk(2);
    Latch all_done(3);
    run_ranks(
        3,
        [&](const Group& group) {
          if (group.rank() == 0) {
            shrunk.wait();
            expect_that([&] { group.shrink(std::array<int64_t, 2>{1, 2}); },
                        throws_peer_error({0}, "has been left out"));
          } else {
            expect_group_works(group.shrink(std::array<int64_t, 1>{0}), {1, 2}, group.rank());
            shrunk.count_down();
          }
          all_done.arrive_and_wait();
        },
        60, path);
  }
}

TEST(Shrink, AMinorityContinuesIfItOptsOutOrTheOthersCannotMissItsDecision) {
  for (const Path path : {Path::mapped, Path::loopback}) {
    Latch shrunk(1);
    run_ranks(
        3,
        [&](const Group& group) {
          if (group.rank() != 2) return shrunk.wait();
          const std::array<int64_t, 2> others{0, 1};
          expect_group_works(group.shrink(others, /*require_majority=*/path == Path::mapped), {2}, 2);
          shrunk.count_down();
        },
        60, path);
  }
}

}  // namespace
}  // namespace tokenferry::test
