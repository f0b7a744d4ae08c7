// Tests of the pool's allocation and page reclamation, with and without overallocation.
#include "memory/pool.hpp"

#include <sys/mman.h>

#include <map>
#include <random>

#include "memory/segment.hpp"
#include "support/ranks.hpp"

namespace tokenferry::test {
namespace {

using internal::Extent;
using internal::kChunkBytes;
using internal::Lease;
using internal::Reservation;

class Pool : public testing::TestWithParam<bool> {
 protected:
  static constexpr int64_t kBytes = int64_t{1} << 30;
  const std::shared_ptr<internal::Segment> segment =
      internal::Segment::map(internal::Segment::create(kChunkBytes + kBytes));
  std::vector<Extent> discarded;
  const std::shared_ptr<internal::Pool> pool = std::make_shared<internal::Pool>(
      internal::Pool::Memory{segment->base(), {kChunkBytes, kBytes}, GetParam(), [this](Extent extent) {
                               discarded.push_back(extent);
                             }});

  int64_t get_offset(const Lease& lease) const { return lease.get() - segment->base(); }
};

TEST_P(Pool, LeasesNeverOverlapAndAreAllFreed) {
  std::mt19937 random(3);
  std::map<int64_t, std::pair<int64_t, Lease>> held;  // start offset -> (end offset, lease)
  const auto overlaps = [&](Extent extent) {
    const auto after = held.lower_bound(extent.end());
    return after != held.begin() && std::prev(after)->second.first > extent.offset;
  };
  for (int step = 0; step < 20'000; ++step) {
    if (random() % 100 < held.size()) {
      held.erase(std::next(held.begin(), static_cast<int64_t>(random() % held.size())));
      continue;
    }
    const auto bytes = static_cast<int64_t>(1 + random() % (1 << random() % 23));
    Lease lease;
    if (random() % 2 == 0) {
      lease = pool->lease(bytes);
    } else {
      const Reservation reservation = pool->reserve(1 << 22);
      for (const Extent& extent : reservation.extents) ASSERT_FALSE(overlaps(extent));
      lease = pool->lease_reserved(reservation, bytes);
      ASSERT_EQ(get_offset(lease), reservation.extents[reservation.find_extent(bytes)].offset);
    }
    for (const Extent& extent : std::exchange(discarded, {})) ASSERT_FALSE(overlaps(extent));
    ASSERT_FALSE(overlaps({get_offset(lease), bytes}));
    held[get_offset(lease)] = {get_offset(lease) + bytes, lease};
  }
  held.clear();
  EXPECT_EQ(get_offset(pool->lease(kBytes)), kChunkBytes);
}

TEST_P(Pool, ReservedExtentsAreNotLeased) {
  const Reservation reservation = pool->reserve(kBytes);
  expect_that([&] { pool->lease(1); }, throws_message<OutOfMemory>("raise pool_bytes"));
  pool->cancel_reservation(reservation);
  EXPECT_EQ(get_offset(pool->lease(1)), kChunkBytes);
}

TEST_P(Pool, ReclaimsPagesOfOneLargeLease) {
  pool->lease(64 << 20);
  for (int i = 0; i < 100; ++i) pool->lease(100);
  ASSERT_EQ(discarded.size(), 1);
  EXPECT_EQ(discarded[0].bytes, (64 << 20) - kChunkBytes);
}

TEST_P(Pool, RetainsPagesOfPeriodicWorkload) {
  const auto run_cycle = [&] {
    discarded.clear();
    pool->lease(64 << 20);
    for (int i = 0; i < 1000; ++i) pool->lease(100);
  };
  for (int i = 0; i < 8; ++i) run_cycle();
  for (int i = 0; i < 8; ++i) {
    run_cycle();
    EXPECT_TRUE(discarded.empty());
  }
}

INSTANTIATE_TEST_SUITE_P(Overallocation, Pool, testing::Bool());

TEST(Mapping, KeepsExactlyThePagesOfTheLeasesThatOutliveTheirSegment) {
  const int64_t page_bytes = ::getpagesize();
  auto segment = internal::Segment::map(internal::Segment::create(kChunkBytes));
  std::byte* const base = segment->base();
  const auto pool = std::make_shared<internal::Pool>(
      internal::Pool::Memory{base, {0, kChunkBytes}, false, [](Extent) {}, nullptr, 1, segment->mapping()});
  Lease first = pool->lease(page_bytes + 256);
  Lease second = pool->lease(2 * page_bytes);  // shares page 1 with `first`
  Lease third = pool->split(second, 2 * page_bytes - 256);
  pool->retire();
  segment.reset();
  const auto get_mapped_pages = [&] {
    Ints pages;
    for (int32_t page = 0; page < 5; ++page) {
      if (::msync(base + page * page_bytes, page_bytes, MS_ASYNC) == 0) pages.push_back(page);
    }
    return pages;
  };
  EXPECT_THAT(get_mapped_pages(), ElementsAre(0, 1, 2, 3));
  second.reset();
  EXPECT_THAT(get_mapped_pages(), ElementsAre(0, 1, 3));
  first.reset();
  EXPECT_THAT(get_mapped_pages(), ElementsAre(3));
  third.reset();
  EXPECT_THAT(get_mapped_pages(), ElementsAre());
}

}  // namespace
}  // namespace tokenferry::test
