// Weak scaling: an exchange's time and memory as the rank count grows, with constant work per rank.
#include <iostream>

#include "assertions.hpp"
#include "exchange/heap_layout.hpp"
#include "process_group.hpp"
#include "resource_usage.hpp"
#include "tests.hpp"
#include "tokenferry/lockstep.hpp"
#include "workload.hpp"

namespace tokenferry::stress {
namespace {

// The warm-up uses every mailbox bank. The remaining batches are timed.
constexpr int kWarmBatches = 4;
constexpr int kBatches = 9;

TestPattern make_pattern(int seed, int ranks) {
  return {.seed = static_cast<uint64_t>(seed),
          .ranks = ranks,
          .experts = 256,
          .hidden = 256,
          .topk = 8,
          .max_tokens = 32,
          .ragged = false};
}

// Returns the mean bytes of metadata that a rank sends in one dispatch, computed from the mailbox layout and
// the number of remote tokens. A direct dispatch sends two signals.
int64_t estimate_control_bytes(const TestPattern& pattern, const Batch& batch) {
  const int64_t ranks = pattern.ranks;
  const moe::Mailbox mailbox =
      internal::HeapLayout(internal::make_config(ranks, 1, pattern.make_options(), /*lockstep=*/false),
                           pattern.ranks, false)
          .context.mailbox;
  const std::span<int32_t> ends = batch.rank_ends.values<int32_t>();
  int64_t remote_token_count = 0;
  for (int64_t destination = 0; destination < ranks; ++destination) {
    const int32_t local_token_count = ends[destination * ranks + destination] -
                                      (destination > 0 ? ends[(destination - 1) * ranks + destination] : 0);
    remote_token_count += ends[(ranks - 1) * ranks + destination] - local_token_count;
  }
  const int64_t bytes_per_peer =
      mailbox.header.as_bytes().count + mailbox.counts.as_bytes().count + 2 * int64_t{sizeof(uint64_t)};
  const int64_t bytes_per_token =
      (mailbox.tokens.as_bytes().count + mailbox.slot_routes.as_bytes().count) / pattern.max_tokens;
  return (ranks - 1) * bytes_per_peer + remote_token_count * bytes_per_token / ranks;
}

double compute_median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void measure_lockstep(const TestPattern& pattern) {
  const int ranks = pattern.ranks;
  const ResourceUsage before;
  int64_t start_ns = get_steady_ns();
  Lockstep lockstep(ranks, pattern.make_options());
  const double set_up_seconds = get_elapsed_seconds(start_ns);

  int64_t control_bytes = 0;
  std::vector<double> dispatch_seconds;
  std::vector<double> combine_seconds;
  for (int batch_index = 0; batch_index < kBatches; ++batch_index) {
    std::vector<Input> inputs;
    std::vector<Payload> x;
    std::vector<View> ids, weights, y;
    for (int rank = 0; rank < ranks; ++rank) {
      const Input& input = inputs.emplace_back(pattern.make_input(batch_index, rank));
      x.emplace_back(view(input.x, pattern.hidden));
      ids.push_back(view(input.ids, pattern.topk));
      weights.push_back(view(input.weights, pattern.topk));
    }
    start_ns = get_steady_ns();
    const std::vector<Batch> batches = lockstep.dispatch(x, ids, weights);
    if (batch_index >= kWarmBatches) dispatch_seconds.push_back(get_elapsed_seconds(start_ns));

    for (int rank = 0; rank < ranks; ++rank) {
      assert_no_mismatch(pattern.find_batch_mismatch(batch_index, rank, batches[rank]));
      pattern.run_experts(rank, batches[rank], batches[rank].rows.values<float>());
      y.push_back(batches[rank].rows);
    }
    start_ns = get_steady_ns();
    const std::vector<Array> outputs = lockstep.combine(y, batches);
    if (batch_index >= kWarmBatches) combine_seconds.push_back(get_elapsed_seconds(start_ns));
    for (int rank = 0; rank < ranks; ++rank)
      assert_no_mismatch(pattern.find_output_mismatch(batch_index, rank, batches[rank], outputs[rank]));
    control_bytes = estimate_control_bytes(pattern, batches[0]);
  }

  const ResourceUsage now;
  const auto get_kib_per_rank = [&](int64_t ResourceUsage::* bytes) {
    return (now.*bytes - before.*bytes) / 1024 / ranks;
  };
  std::cout << "| " << ranks << " | " << control_bytes << " | "
            << get_kib_per_rank(&ResourceUsage::shared_bytes) << " | "
            << get_kib_per_rank(&ResourceUsage::private_bytes) << " | "
            << now.descriptors.size() - before.descriptors.size() << " | " << set_up_seconds * 1e3 << " | "
            << compute_median(dispatch_seconds) * 1e6 / ranks << " | "
            << compute_median(combine_seconds) * 1e6 / ranks << " |\n";
}

// Reports rank 0, which is the host leader and so holds the most resources.
void run_rank(const Bootstrap& bootstrap, const TestPattern& pattern) {
  const ResourceUsage before;
  {
    wait_for_all_ranks(bootstrap);
    int64_t start_ns = get_steady_ns();
    const Group group(bootstrap, {std::chrono::seconds(120)});
    Workload workload(group, pattern, pattern.make_options(), CallMode::synchronous, [] {});
    const double set_up_seconds = get_elapsed_seconds(start_ns);

    while (workload.round_count() < int64_t{2} * kWarmBatches) workload.run_step();
    const int64_t warm_rounds = workload.round_count();
    start_ns = get_steady_ns();
    while (workload.round_count() < int64_t{2} * kBatches) workload.run_step();
    group.barrier();
    const double round_seconds =
        get_elapsed_seconds(start_ns) / static_cast<double>(workload.round_count() - warm_rounds);

    if (const ResourceUsage now; group.rank() == 0) {
      std::cout << "| " << pattern.ranks << " | " << now.shared_bytes / 1024 / pattern.ranks << " | "
                << (now.private_bytes - before.private_bytes) / 1024 << " | "
                << (now.page_table_bytes - before.page_table_bytes) / 1024 << " | "
                << now.descriptors.size() - before.descriptors.size() << " | " << now.thread_count << " | "
                << set_up_seconds * 1e3 << " | " << round_seconds * 1e6 / pattern.ranks << " |\n";
    }
    group.barrier();
  }
  assert_no_leaks(before);
}

}  // namespace

void test_scale(int seed, int max_ranks, int max_processes) {
  std::cout
      << "\n| Ranks in one process | Control bytes per rank and dispatch | Shared KiB per rank | Private KiB "
         "per rank | Descriptors | Set-up ms | us per rank: dispatch | combine |\n"
         "|--:|--:|--:|--:|--:|--:|--:|--:|\n";
  // Each size runs in a new process, so that it inherits no warm memory.
  for (int ranks = 2; ranks <= max_ranks; ranks *= 2) {
    ProcessGroup(std::format("{} ranks", ranks), 1, kPaths[0], 0, [&](const Bootstrap&) {
      measure_lockstep(make_pattern(seed, ranks));
    }).wait_for_exit(240);
  }
  std::cout << "\n| Processes | Shared KiB per rank | Rank 0: private KiB | page table KiB | descriptors | "
               "threads | "
               "Set-up ms | us per rank and round, with the checks |\n|--:|--:|--:|--:|--:|--:|--:|--:|\n";
  for (int ranks = 2; ranks <= max_processes; ranks *= 2) {
    ProcessGroup(std::format("{} processes", ranks), ranks, kPaths[0], 120, [&](const Bootstrap& bootstrap) {
      run_rank(bootstrap, make_pattern(seed, ranks));
    }).wait_for_exit(240);
  }
}

}  // namespace tokenferry::stress
