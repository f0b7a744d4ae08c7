// Root-cause analysis from the stalls that ranks have published.
#include "fault/failure_detector.hpp"

#include "support/ranks.hpp"

namespace tokenferry::test {
namespace {

// Rank 0 waits for rank 1, which waits for rank 2. Rank 2 was stopped, has resumed, and now waits for rank 1.
TEST(FailureDetector, ACycleNamesTheRankThatHasJustResumed) {
  using internal::StatusTable;
  constexpr int64_t kLongWaitNs = 10'000'000'000;
  std::vector<StatusTable::StatusSlots> slots(3);
  const auto make_detector = [&](int rank) {
    return internal::FailureDetector(
        std::make_shared<StatusTable>(rank, std::vector{slots.data(), &slots[1], &slots[2]}, nullptr,
                                      nullptr),
        {});
  };
  make_detector(1).report_stall({kLongWaitNs, 1, 2, Operation::dispatch}, kLongWaitNs);
  make_detector(2).report_stall({kLongWaitNs / 100, 1, 1, Operation::combine}, 0);
  EXPECT_EQ(make_detector(0).find_root_cause({FailureCause::late, 1}, kLongWaitNs).abort_status.failed_rank,
            2);
}

}  // namespace
}  // namespace tokenferry::test
