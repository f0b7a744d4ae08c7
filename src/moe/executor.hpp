// The contract between the MoE algorithms and the executors (backend/cpu, backend/cuda) that run them.
//
// An Executor is all the threads that work for one rank. Code outside its loops may run on one thread or on
// all of them, so it must write only under is_leader() and take the same branches on every thread. What a
// loop wrote may be read, or signalled to a peer, only after sync().
//
// An `iterations` argument estimates work, as a count of metadata loop iterations.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "base/quantize.hpp"
#include "base/rows.hpp"

namespace tokenferry::moe {

// The estimate for run_in_block() of a body that moves rows, which needs the whole executor.
inline constexpr int64_t kUnboundedIterations = INT64_MAX;

namespace archetype {

// The archetype of a callback with this signature, for the concepts below. It is never called.
template <class Result, class... Arguments>
struct Callback {
  TOKENFERRY_HD Result operator()(Arguments...) const { return Result(); }
};

using IndexBody = Callback<void, int64_t>;
using RowColumnBody = Callback<void, int64_t, int32_t>;
using Predicate = Callback<bool, int32_t>;
using GetSource = Callback<const std::byte*, int64_t>;
using GetDestination = Callback<std::byte*, int64_t, int32_t>;

}  // namespace archetype

// Threads that execute each statement together: one thread on a CPU, a warp on a GPU.
template <class T>
concept Subgroup =
    requires(T subgroup, int64_t count, int64_t first_row, int64_t last_row, int32_t width, int32_t& counter,
             bool is_needed, int32_t* to, const int32_t* from, uint8_t byte) {
      // Calls body(row, column) for rows [first_row, last_row) and columns [0, width).
      subgroup.for_each_2d(first_row, last_row, width, archetype::RowColumnBody());
      // Inside for_each_2d: returns counter++ in row-major order if `is_needed`, and -1 otherwise.
      { subgroup.allocate_index(counter, is_needed) } -> std::same_as<int32_t>;
      // Exclusive scan: calls store(i, sum of value(j) for j < i), and returns the total.
      {
        subgroup.scan(count, archetype::Callback<int64_t, int64_t>(),
                      archetype::Callback<void, int64_t, int64_t>())
      } -> std::same_as<int64_t>;
      // `count` is in elements for copy, and in bytes for fill.
      subgroup.copy(to, from, count);
      subgroup.fill(to, byte, count);
      { subgroup.is_leader() } -> std::same_as<bool>;
      subgroup.sync();
    };

// Parallel loops over metadata.
template <class T>
concept LoopExecutor = requires(T executor, int64_t count, int64_t iterations, int32_t rows, int32_t width) {
  // Calls body(i) for i < count.
  executor.for_each(count, archetype::IndexBody());
  // Calls body(row, column) for row < count and column < width.
  executor.for_each_2d(count, width, archetype::RowColumnBody());
  // Calls body(subgroup, i) for i < count. `iterations` estimates the work of one call.
  requires Subgroup<typename T::Subgroup>;
  executor.for_each_subgroup(count, iterations, archetype::Callback<void, typename T::Subgroup, int64_t>());
  // The number of partitions into which to split the loop of a histogram.
  { executor.get_partition_count(iterations) } -> std::same_as<int32_t>;
  // Inclusive scan over rows of counts: to(row) becomes the sum of from(0) to from(row). It may run in place.
  executor.scan_rows(rows, width, archetype::Callback<const int32_t*, int32_t>(),
                     archetype::Callback<int32_t*, int32_t>());
  // Whether predicate(i) holds for any i < rows. Every thread gets the result without a sync.
  { executor.any(rows, archetype::Predicate()) } -> std::same_as<bool>;
};

// The row operations that base/rows.hpp specifies.
template <class T>
concept RowExecutor = requires(T executor, const RowJob& job, Quantization quantization, float* scales) {
  executor.scatter(job, archetype::GetSource(), archetype::GetDestination());
  executor.quantize(job, quantization, scales, archetype::GetSource(), archetype::GetDestination());
  executor.reduce(job, archetype::Callback<std::byte*, int64_t>(),
                  archetype::Callback<Term, int64_t, int32_t>());
  executor.scatter_scaled(job, archetype::GetSource(), archetype::Callback<ScaledTarget, int64_t, int32_t>());
};

// Synchronisation among the executor's threads.
template <class T>
concept SyncExecutor = requires(T executor, int64_t iterations, int32_t count) {
  // True on exactly one thread.
  { executor.is_leader() } -> std::same_as<bool>;
  executor.sync();
  // Runs compute() on the leader, syncs, and returns its result on every thread.
  { executor.broadcast_result(archetype::Callback<bool>()) } -> std::same_as<bool>;
  // The leader's fast path for a wait, which may always return false. It returns true only if, for every
  // i < count, has_arrived(i) held and then can_skip_check(i) held.
  { executor.poll_arrivals(count, archetype::Predicate(), archetype::Predicate()) } -> std::same_as<bool>;
  // Returns body() on every thread. If `iterations` is small, a subset of the threads runs it as the whole
  // executor.
  { executor.run_in_block(iterations, archetype::Callback<bool>()) } -> std::same_as<bool>;
  // On the leader inside run_in_block: waits until the threads outside the subset have reached that call.
  executor.wait_for_blocks();
};

// The number of rows to stage before they are put to queued peers.
template <class T>
concept ChunkingExecutor = requires(T executor, int64_t row_bytes) {
  { executor.get_rows_per_chunk(row_bytes) } -> std::same_as<int64_t>;
};

template <class T>
concept Executor = LoopExecutor<T> && RowExecutor<T> && SyncExecutor<T> && requires {
  // See tokenferry/kernel/detail/wait.hpp.
  typename T::WaitPolicy;
  // Whether it runs on the host, where the proxy can read its memory.
  { T::kOnHost } -> std::convertible_to<bool>;
} && (!T::kOnHost || ChunkingExecutor<T>);

}  // namespace tokenferry::moe
