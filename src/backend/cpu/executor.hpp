// The CPU executor (see moe/executor.hpp). A phase runs on the calling thread, which distributes each
// sufficiently large loop over the thread pool.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#include "backend/cpu/row_kernels.hpp"
#include "backend/cpu/thread_pool.hpp"
#include "base/rows.hpp"
#include "moe/executor.hpp"
#include "tokenferry/kernel/host.hpp"

namespace tokenferry::cpu {

// On a CPU a subgroup is one thread.
struct Subgroup {
  template <class Body>
  static void for_each_2d(int64_t first_row, int64_t last_row, int32_t width, Body body) {
    for (int64_t row = first_row; row < last_row; ++row) {
      for (int32_t column = 0; column < width; ++column) body(row, column);
    }
  }
  static int32_t allocate_index(int32_t& counter, bool is_needed) {
    const int32_t index = counter;
    counter = index + (is_needed ? 1 : 0);
    return index | (is_needed ? 0 : -1);
  }
  template <class Value, class Store>
  static int64_t scan(int64_t count, Value value, Store store) {
    int64_t sum = 0;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t next = sum + value(i);
      store(i, sum);
      sum = next;
    }
    return sum;
  }
  template <class T>
  static void copy(T* to, const T* from, int64_t count) {
    std::copy_n(from, count, to);
  }
  static void fill(void* to, uint8_t byte, int64_t bytes) {
    std::fill_n(static_cast<uint8_t*>(to), bytes, byte);
  }
  static bool is_leader() { return true; }
  static void sync() {}
};

// More threads only compete for memory bandwidth.
inline constexpr int kMaxDefaultWorkers = 16;

// A `requested` count of 0 selects one worker per core, up to kMaxDefaultWorkers.
inline int resolve_worker_count(int64_t requested, int cores) {
  return requested > 0 ? static_cast<int>(requested) : std::min(cores, kMaxDefaultWorkers);
}

// The size of one rank's row operation above which streaming (non-temporal) stores beat cached ones.
int64_t get_streaming_threshold_bytes(int ranks_on_host);

class Executor {
 public:
  using Subgroup = cpu::Subgroup;
  using WaitPolicy = HostWaitPolicy;
  static constexpr bool kOnHost = true;

  struct Options {
    int workers;
    int32_t max_fanout = 0;
    const RowKernels* kernels = nullptr;
    int64_t streaming_bytes = 0;
  };

  explicit Executor(const Options& options);

  // Stores outside `local_heap` are treated as stores to a peer.
  void set_local_heap(std::span<const std::byte> local_heap) { local_heap_ = local_heap; }

  int64_t streaming_bytes() const { return options_.streaming_bytes; }
  int32_t get_max_partitions() const { return options_.workers; }
  int32_t get_partition_count(int64_t iterations) const {
    return static_cast<int32_t>(
        std::clamp<int64_t>(iterations / kIterationsPerWorker, 1, get_max_partitions()));
  }

  template <class Body>
  void for_each_subgroup(int64_t count, int64_t iterations_per_call, Body body) {
    thread_pool_.parallel_for(count, count * iterations_per_call / kIterationsPerWorker,
                              [&](int64_t first, int64_t last, int) {
                                for (int64_t i = first; i < last; ++i) body(Subgroup(), i);
                              });
  }
  template <class Body>
  void for_each_2d(int64_t rows, int32_t width, Body body) {
    thread_pool_.parallel_for(
        rows, rows * width / kIterationsPerWorker,
        [&](int64_t first, int64_t last, int) { Subgroup::for_each_2d(first, last, width, body); });
  }
  template <class Body>
  void for_each(int64_t count, Body body) {
    for_each_2d(count, 1, [&](int64_t i, int32_t) { body(i); });
  }
  template <class From, class To>
  void scan_rows(int32_t rows, int32_t width, From from, To to) {
    thread_pool_.parallel_for(
        width, int64_t{rows} * width / kIterationsPerWorker, [&](int64_t first, int64_t last, int) {
          std::memmove(to(0) + first, from(0) + first, (last - first) * sizeof(int32_t));
          for (int32_t row = 1; row < rows; ++row)
            std::transform(from(row) + first, from(row) + last, to(row - 1) + first, to(row) + first,
                           std::plus());
        });
  }
  template <class Predicate>
  static bool any(int32_t count, Predicate predicate) {
    bool found = false;
    for (int32_t i = 0; i < count; ++i) found |= predicate(i);
    return found;
  }
  static bool is_leader() { return true; }
  static void sync() {}

  // One thread runs the phase, so the synchronisation functions are trivial.
  template <class Body>
  static bool run_in_block(int64_t, Body body) {
    return body();
  }
  static void wait_for_blocks() {}
  static bool poll_arrivals(int32_t, auto, auto) { return false; }
  template <class Compute>
  static bool broadcast_result(Compute compute) {
    return compute();
  }
  int64_t get_rows_per_chunk(int64_t row_bytes) const {
    const int64_t bytes = options_.workers == 1 ? kChunkBytes : options_.workers * kBytesPerWorker;
    return std::max<int64_t>(bytes / std::max<int64_t>(row_bytes, 1), 1);
  }

  template <class From, class To>
  void scatter(const RowJob& job, From from, To to) {
    const int64_t bytes = job.format.bytes;
    for_each_row_chunk(
        job, bytes, [&](int64_t first, int64_t last, WorkerScratch& scratch, Streaming streaming) {
          for (int64_t i = first; i < last; ++i) {
            const std::byte* row = from(i);
            if (row == nullptr) continue;
            const auto destinations =
                gather(scratch.destinations.data(), job.fanout, [&](int32_t j) { return to(i, j); });
            copy_to_all(destinations, row, bytes, streaming, row + bytes);
          }
        });
  }

  template <class From, class To>
  void quantize(const RowJob& job, Quantization quantization, float* scales, From from, To to) {
    const int64_t bytes = job.format.hidden;
    const int64_t blocks = divide_up(bytes, get_scale_block_size(quantization, bytes));
    // Streaming pays off at a smaller size than in scatter, hence the factor of 2.
    for_each_row_chunk(
        job, 2 * bytes, [&](int64_t first, int64_t last, WorkerScratch& scratch, Streaming streaming) {
          scratch.row.resize(bytes);
          for (int64_t i = first; i < last; ++i) {
            const auto destinations =
                gather(scratch.destinations.data(), job.fanout, [&](int32_t j) { return to(i, j); });
            if (destinations.empty()) continue;
            // Streaming stores are fused with the conversion if the destinations are cache-line aligned and,
            // for several destinations, each vector is a whole line. Up to four cached stores are fused too.
            // For the remaining destinations, copying is faster.
            const auto can_stream = [&](const std::byte* destination) {
              return streaming.applies_to(destination) && get_bytes_to_cache_line(destination) == 0;
            };
            const bool streamed = (options_.kernels->vector_fills_line || destinations.size() == 1) &&
                                  std::ranges::all_of(destinations, can_stream);
            const size_t direct_count = streamed           ? destinations.size()
                                        : streaming.remote ? 0
                                                           : std::min<size_t>(destinations.size(), 4);
            std::byte* const source = direct_count > 0 ? destinations[0] : scratch.row.data();
            options_.kernels->quantize(
                {job.format, quantization, from(i),
                 direct_count > 0 ? destinations.first(direct_count) : std::span(&source, 1), streamed,
                 scales + i * blocks});
            copy_to_all(destinations.subspan(direct_count), source, bytes, streaming, source);
          }
        });
  }

  void dequantize(const Dequantization& job) {
    thread_pool_.parallel_for(job.rows, job.rows * job.hidden * 2 / kBytesPerWorker,
                              [&](int64_t first, int64_t last, int) {
                                for (int64_t row = first; row < last; ++row)
                                  options_.kernels->dequantize(job, row);
                              });
  }

  template <class To, class GetTerm>
  void reduce(const RowJob& job, To to, GetTerm term) {
    for_each_row_chunk(
        job, job.format.bytes, [&](int64_t first, int64_t last, WorkerScratch& scratch, Streaming streaming) {
          for_each_with_lookahead(
              first, last, scratch.terms, job.fanout, term, [&](int64_t i, auto terms, auto next) {
                if (std::byte* destination = to(i))
                  options_.kernels->sum(
                      {job.format, destination, terms, next, streaming.applies_to(destination)});
              });
        });
  }

  template <class From, class GetTarget>
  void scatter_scaled(const RowJob& job, From from, GetTarget get_target) {
    for_each_row_chunk(
        job, 3 * job.format.bytes,
        [&](int64_t first, int64_t last, WorkerScratch& scratch, Streaming streaming) {
          for_each_with_lookahead(
              first, last, scratch.targets, job.fanout, get_target, [&](int64_t i, auto targets, auto next) {
                const std::byte* row = from(i);
                for (const ScaledTarget& target : targets) {
                  const ScaledTarget& next_target = &target != &targets.back() ? (&target)[1]
                                                    : next.empty()             ? target
                                                                               : next[0];
                  store_scaled(job.format, row, target,
                               next_target.dot_operand != nullptr ? next_target.dot_operand : row,
                               streaming.applies_to(target.destination), scratch.row);
                }
              });
        });
  }

 private:
  // The minimum work that justifies waking a thread.
  static constexpr int64_t kIterationsPerWorker = 16 << 10;
  static constexpr int64_t kBytesPerWorker = 1 << 20;

  // Four TCP packets, which fit in a core's private cache.
  static constexpr int64_t kChunkBytes = 508 << 10;
  static constexpr int64_t kMinStreamedRowBytes = 256;

  // Whether stores bypass the caches, for destinations inside and outside the local heap.
  struct Streaming {
    bool local;
    bool remote;
    std::span<const std::byte> local_heap;

    bool applies_to(const std::byte* destination) const {
      return reinterpret_cast<uintptr_t>(destination) - reinterpret_cast<uintptr_t>(local_heap.data()) <
                     local_heap.size()
                 ? local
                 : remote;
    }
  };

  struct WorkerScratch {
    std::vector<std::byte*> destinations;
    std::vector<Term> terms[2];
    std::vector<ScaledTarget> targets[2];
    std::vector<std::byte> row;
  };

  // The last copy prefetches `next`.
  void copy_to_all(std::span<std::byte* const> destinations, const std::byte* row, int64_t bytes,
                   Streaming streaming, const std::byte* next) const {
    for (std::byte* const& destination : destinations) {
      if (!streaming.applies_to(destination)) {
        std::memcpy(destination, row, bytes);  // the C library's string instructions beat any vector loop
      } else {
        options_.kernels->copy_streaming(destination, row, bytes,
                                         &destination == &destinations.back() ? next : row);
      }
    }
  }

  // The kernel streams only to a cache-line aligned destination, so others go through `buffer`.
  void store_scaled(const RowFormat& format, const std::byte* row, ScaledTarget target, const std::byte* next,
                    bool streaming, std::vector<std::byte>& buffer) const {
    if (!streaming || get_bytes_to_cache_line(target.destination) == 0)
      return options_.kernels->scale_row(format, row, target, next, streaming);
    buffer.resize(format.bytes);
    std::byte* const destination = std::exchange(target.destination, buffer.data());
    options_.kernels->scale_row(format, row, target, next, false);
    options_.kernels->copy_streaming(destination, buffer.data(), format.bytes, next);
  }

  static bool is_present(const std::byte* destination) { return destination != nullptr; }
  static bool is_present(const ScaledTarget& target) { return target.destination != nullptr; }
  static bool is_present(const Term& term) { return term.row != nullptr; }

  // Compacts the present entries into `list` without a branch, since routing is unpredictable.
  template <class Entry, class GetEntry>
  static std::span<Entry> gather(Entry* list, int32_t fanout, GetEntry get_entry) {
    size_t count = 0;
    for (int32_t j = 0; j < fanout; ++j) {
      const Entry entry = get_entry(j);
      list[count] = entry;
      count += is_present(entry) ? 1 : 0;
    }
    return {list, count};
  }

  // Calls `body(i, entries, next)` with the entries of rows i and i + 1, so that a kernel can prefetch the
  // latter.
  template <class Entry, class GetEntry, class Body>
  static void for_each_with_lookahead(int64_t first, int64_t last, std::vector<Entry> (&scratch)[2],
                                      int32_t fanout, GetEntry get_entry, Body body) {
    const auto list = [&](int64_t i) {
      return gather(scratch[i % 2].data(), fanout, [&](int32_t j) { return get_entry(i, j); });
    };
    std::span<Entry> next = list(first);
    for (int64_t i = first; i < last; ++i) {
      const std::span<Entry> entries = next;
      next = i + 1 < last ? list(i + 1) : std::span<Entry>();
      body(i, entries, next);
    }
  }

  template <class Body>
  void for_each_row_chunk(const RowJob& job, int64_t fanout_bytes, Body body) {
    if (job.count == 0) return;
    const int64_t bytes = job.count * job.format.bytes + job.fanout_rows * fanout_bytes;
    const bool long_rows = fanout_bytes >= kMinStreamedRowBytes;
    const bool large = long_rows && job.consumer != Consumer::transport && bytes > options_.streaming_bytes;
    // A cached store to a peer's receive buffer must first invalidate each line in the core that last read
    // it.
    const Streaming streaming{large, large || (long_rows && job.consumer == Consumer::peer), local_heap_};
    thread_pool_.parallel_for(job.count, bytes / kBytesPerWorker,
                              [&](int64_t first, int64_t last, int worker) {
                                body(first, last, scratch_[worker], streaming);
                                if (streaming.remote) options_.kernels->finish_streaming();
                              });
  }

  Options options_;
  std::span<const std::byte> local_heap_;
  std::vector<WorkerScratch> scratch_;  // [workers]
  ThreadPool thread_pool_;
};
static_assert(moe::Executor<Executor>);

}  // namespace tokenferry::cpu
