// Tests of cgroup limits read from a fake file system tree, and of pools that respect them.
#include "memory/cgroup.hpp"

#include <cstring>
#include <filesystem>
#include <format>
#include <fstream>

#include "base/poll.hpp"
#include "memory/pool.hpp"
#include "memory/segment.hpp"
#include "support/ranks.hpp"

namespace tokenferry::test {
namespace {

using internal::Cgroup;
using internal::Lease;
using internal::Reservation;

constexpr int64_t kMb = 1 << 20;
constexpr int64_t kLimit = 1024 * kMb;
constexpr int64_t kReserve = kLimit / 32;

class CgroupLimits : public testing::Test {
 protected:
  void SetUp() override {
    write_file("/proc/meminfo", "MemTotal: 8388608 kB\nSwapFree: 0 kB\n");
    write_file("/proc/self/cgroup", "0::/\n");
  }
  void TearDown() override { std::filesystem::remove_all(root); }

  template <class Content>
  void write_file(const std::string& path, const Content& content) const {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + "/new") << content << '\n';
    std::filesystem::rename(root + "/new", root + path);
  }
  int64_t get_free_bytes() const { return Cgroup(root).get_limit().free_bytes; }
  void set_free_bytes(int64_t bytes) const {
    write_file("/sys/fs/cgroup/memory.max", kLimit);
    write_file("/sys/fs/cgroup/memory.current", kLimit - kReserve - bytes);
  }

  // The pool of one of four ranks on a host.
  std::shared_ptr<internal::Pool> make_pool(int64_t free_bytes) {
    set_free_bytes(free_bytes);
    cgroup_monitor = std::make_shared<internal::CgroupMonitor>(Cgroup(root));
    const auto segment = internal::Segment::map(internal::Segment::create(kLimit));
    const auto discard = [this, segment](internal::Extent extent) { discarded_bytes += extent.bytes; };
    return std::make_shared<internal::Pool>(
        internal::Pool::Memory{segment->base(), {0, kLimit}, true, discard, cgroup_monitor, 4});
  }

  const std::string root = testing::TempDir() + "tokenferry-" + std::string(make_random_id().data(), 16);
  std::shared_ptr<internal::CgroupMonitor> cgroup_monitor;
  int64_t discarded_bytes = 0;
};

TEST_F(CgroupLimits, IsUnlimitedWithoutLimitBelowHostMemory) {
  EXPECT_FALSE(Cgroup(root).is_limited());
  for (const std::string limit : {"max", "9223372036854771712", "8589934592"}) {
    write_file("/sys/fs/cgroup/memory.max", limit);
    EXPECT_FALSE(Cgroup(root).is_limited()) << limit;
    EXPECT_EQ(get_free_bytes(), INT64_MAX);
  }
}

TEST_F(CgroupLimits, UsesTightestAncestorAndCountsPageCacheAsFree) {
  write_file("/proc/self/cgroup", "0::/job/step/task");
  write_file("/sys/fs/cgroup/job/step/task/memory.max", "max");
  write_file("/sys/fs/cgroup/job/step/memory.max", kLimit / 2);
  write_file("/sys/fs/cgroup/job/memory.max", kLimit);
  write_file("/sys/fs/cgroup/job/memory.current", kLimit);
  write_file("/sys/fs/cgroup/job/memory.stat",
             std::format("file {}\nshmem {}\ninactive_file {}\nactive_file {}\nslab_reclaimable 5", 900 * kMb,
                         800 * kMb, 70 * kMb, 30 * kMb));
  EXPECT_EQ(get_free_bytes(), 100 * kMb + 5 - kReserve);

  write_file("/proc/meminfo", "MemTotal: 8388608 kB\nSwapFree: 51200 kB\n");
  EXPECT_EQ(get_free_bytes(), 150 * kMb + 5 - kReserve);
  write_file("/sys/fs/cgroup/job/memory.swap.max", 30 * kMb);
  write_file("/sys/fs/cgroup/job/memory.swap.current", 10 * kMb);
  EXPECT_EQ(get_free_bytes(), 120 * kMb + 5 - kReserve);
}

TEST_F(CgroupLimits, ReadsVersion1InContainer) {
  write_file("/proc/self/cgroup", "9:name=systemd:/\n4:memory:/docker/3f\n1:cpu,cpuacct:/docker/3f\n0::/");
  write_file("/sys/fs/cgroup/memory/memory.limit_in_bytes", kLimit);
  write_file("/sys/fs/cgroup/memory/memory.usage_in_bytes", 900 * kMb);
  write_file("/sys/fs/cgroup/memory/memory.stat",
             std::format("active_file 9\ntotal_active_file {}", 6 * kMb));
  EXPECT_EQ(get_free_bytes(), 130 * kMb - kReserve);

  write_file("/proc/meminfo", "MemTotal: 8388608 kB\nSwapFree: 8388608 kB\n");
  write_file("/sys/fs/cgroup/memory/memory.memsw.limit_in_bytes", kLimit + 50 * kMb);
  write_file("/sys/fs/cgroup/memory/memory.memsw.usage_in_bytes", 910 * kMb);
  EXPECT_EQ(get_free_bytes(), 170 * kMb - kReserve);
}

TEST_F(CgroupLimits, ReservationIsResidentPagesPlusShareOfFreeMemory) {
  const auto pool = make_pool(40 * kMb);
  const auto get_reserved_bytes = [&](int64_t sent_bytes) {
    const Reservation reservation = pool->reserve(kLimit, sent_bytes);
    pool->lease_reserved(reservation, 8 * kMb);
    return reservation.get_largest_bytes();
  };
  EXPECT_EQ(get_reserved_bytes(11 * kMb), 10 * kMb);
  EXPECT_EQ(get_reserved_bytes(11 * kMb), 18 * kMb);
  EXPECT_EQ(get_reserved_bytes(10 * kMb), 48 * kMb);  // the rows of all ranks fit, however they are routed

  set_free_bytes(0);
  poll_until({.timeout_ns = 60'000'000'000, .max_sleep_ns = 10'000'000},
             [&](int64_t) { return get_reserved_bytes(1) == 8 * kMb; });
  EXPECT_EQ(get_reserved_bytes(1), 8 * kMb);

  pool->cancel_reservation(pool->reserve(kLimit));
  EXPECT_EQ(discarded_bytes, 8 * kMb);
}

TEST_F(CgroupLimits, LeaseIsLimitedToFreeMemory) {
  const auto pool = make_pool(40 * kMb);
  expect_that([&] { pool->lease(41 * kMb); },
              throws_message<OutOfMemory>(
                  "needs 42991616 bytes, but the cgroup's memory limit of 1073741824 leaves 41943040"));
  pool->lease(40 * kMb);
  set_free_bytes(0);
  const Lease resident = pool->lease(40 * kMb);
  EXPECT_EQ(pool->try_lease(kMb), nullptr);
}

TEST_F(CgroupLimits, OnlyTheWrittenBytesOfALeaseCountAgainstLimit) {
  const auto pool = make_pool(40 * kMb);
  EXPECT_EQ(pool->try_lease(500 * kMb, 60 * kMb), nullptr);
  {
    const Lease lease = pool->lease(500 * kMb, 8 * kMb);
    std::memset(lease.get(), 1, 8 * kMb);
    EXPECT_EQ(pool->get_writable_bytes(lease.get(), 500 * kMb, 11 * kMb), (8 + 10) * kMb);
  }
  EXPECT_EQ(pool->try_lease(60 * kMb), nullptr);  // the untouched pages do not count as resident
}

}  // namespace
}  // namespace tokenferry::test
