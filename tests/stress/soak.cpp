// The soak test: many rounds with timing jitter, checking every result and that memory use does not grow.
#include <atomic>
#include <iostream>
#include <thread>

#include "assertions.hpp"
#include "process_group.hpp"
#include "resource_usage.hpp"
#include "tests.hpp"
#include "workload.hpp"

namespace tokenferry::stress {
namespace {

constexpr int kRanks = 3;
constexpr int kSamples = 20;
// Rare batch shapes may first occur late in the run and touch a few more pages.
constexpr int64_t kSlackBytes = 512 << 10;

struct MemoryUsage {
  int64_t shared_bytes = 0;
  int64_t private_bytes = 0;
};

struct SoakState {
  std::atomic<int64_t> last_step = INT64_MAX;
  std::atomic<int64_t> round_count = 0;
  std::atomic<int> samples = 0;  // the number of memory samples requested so far
  // Peak memory in the first and the last quarter of the run.
  std::array<MemoryUsage, kRanks> early;
  std::array<MemoryUsage, kRanks> late;
};

void inject_jitter(test::RandomGenerator& random) {
  const int sample = random.next_int(4096);
  if (sample == 0) std::this_thread::sleep_for(std::chrono::microseconds(random.next_int(8000)));
  if (sample >= 512) return;
  for (const int64_t end_ns = get_steady_ns() + random.next_int(20'000); get_steady_ns() < end_ns;) continue;
}

void run_soak_rank(const Bootstrap& bootstrap, const TestPattern& pattern, int64_t round_count,
                   double seconds, SoakState& state) {
  const int rank = bootstrap.rank;
  ExchangeOptions options = pattern.make_options();
  options.way = static_cast<Way>(rank % 3);
  test::RandomGenerator random(pattern.hash_seed(-5, rank));
  Workload workload(Group(bootstrap, {std::chrono::seconds(60)}), pattern, options, CallMode::mixed,
                    [&] { inject_jitter(random); });

  const int64_t start_ns = get_steady_ns();
  for (int samples = 0; workload.step_count() < state.last_step;) {
    if (rank == 0 && state.samples < kSamples) {
      const double progress =
          std::max(static_cast<double>(workload.round_count()) / static_cast<double>(round_count),
                   get_elapsed_seconds(start_ns) / seconds);
      if (progress * kSamples >= state.samples + 1) ++state.samples;
      if (state.samples == kSamples) state.last_step = workload.step_count() + 2;
    }
    workload.run_step();
    if (rank == 0) state.round_count = workload.round_count();
    for (; samples < state.samples; ++samples) {
      if (samples >= kSamples / 4 && samples < kSamples * 3 / 4) continue;
      const ResourceUsage now;
      MemoryUsage& peak = (samples < kSamples / 4 ? state.early : state.late).at(rank);
      peak = {std::max(peak.shared_bytes, now.shared_bytes), std::max(peak.private_bytes, now.private_bytes)};
    }
  }
}

MemoryUsage get_peak_memory(const std::array<MemoryUsage, kRanks>& ranks) {
  return {std::ranges::max(ranks, {}, &MemoryUsage::shared_bytes).shared_bytes,
          std::ranges::max(ranks, {}, &MemoryUsage::private_bytes).private_bytes};
}

void run_soak(const Path& path, const TestPattern& pattern, int64_t round_count, double seconds) {
  const auto shared = allocate_shared_array<SoakState>(1);
  SoakState& state = shared[0];
  const int64_t start_ns = get_steady_ns();
  ProcessGroup processes(path.name, kRanks, path, 60, [&](const Bootstrap& bootstrap) {
    run_soak_rank(bootstrap, pattern, round_count, seconds, state);
  });
  // A hang ends with the group's timeout.
  processes.wait_for_exit(INFINITY, [&, last_report_ns = start_ns]() mutable {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    if (get_elapsed_seconds(last_report_ns) < 10) return;
    last_report_ns = get_steady_ns();
    std::cerr << std::format("{}: {} rounds\n", path.name, state.round_count.load());
  });

  const MemoryUsage early = get_peak_memory(state.early);
  const MemoryUsage late = get_peak_memory(state.late);
  std::cout << "| " << path.name << " | " << state.round_count << " | " << get_elapsed_seconds(start_ns)
            << " | " << early.shared_bytes / 1024 << " | " << late.shared_bytes / 1024 << " | "
            << early.private_bytes / 1024 << " | " << late.private_bytes / 1024 << " |\n";
  assert_true(late.shared_bytes <= early.shared_bytes + kSlackBytes, "the heaps grew");
  for (int rank = 0; rank < kRanks; ++rank) {
    assert_true(state.late.at(rank).private_bytes <= state.early.at(rank).private_bytes + kSlackBytes,
                "the private memory of rank {} grew", rank);
  }
}

}  // namespace

void test_soak(int seed, int64_t round_count, double queued_seconds) {
  assert_true(round_count > 0 && queued_seconds > 0, "ROUNDS and QUEUED_SECONDS must be positive");
  const TestPattern pattern{.seed = static_cast<uint64_t>(seed),
                            .ranks = kRanks,
                            .experts = 8,
                            .hidden = 48,
                            .topk = 3,
                            .max_tokens = 16,
                            .ragged = true};
  std::cout
      << "\n| Path | Rounds | s | KiB of all heaps: early | late | Private KiB of a rank: early | late |\n"
         "|---|--:|--:|--:|--:|--:|--:|\n";
  for (const Path& path : kPaths)
    run_soak(path, pattern, round_count, &path == kPaths.data() ? INFINITY : queued_seconds);
}

}  // namespace tokenferry::stress
