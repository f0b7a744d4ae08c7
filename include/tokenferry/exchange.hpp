// The MoE all-to-all: dispatch sends tokens to their experts, and combine returns and sums the outputs.
//
// Shapes use T for this rank's tokens, N for the rows of its batch, E for all experts, L for its local
// experts and R for ranks. A slot is one of a token's `topk` expert choices. A round is one collective call.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tokenferry/allocator.hpp"
#include "tokenferry/batch.hpp"
#include "tokenferry/group.hpp"
#include "tokenferry/layout.hpp"
#include "tokenferry/statistics.hpp"

namespace tokenferry {

namespace internal {
class Backend;
class RoundScheduler;
struct PendingCall;
}  // namespace internal

// The transfer mode of a rank's rows. All modes give the same batch, and ranks may choose different ones.
enum class Way : int32_t {
  automatic,  // chosen by size; always staged between separate ranks if the exchange has no pool
  staged,     // copied through the peer's receive buffer, one row per (token, rank)
  // Dispatch stores rows at their final address, and combine reads `y` in place if it is in the pool. If any
  // rank of a multi-rank Exchange chooses this, all ranks take their batch rows from a pool in the symmetric
  // heap instead of the allocator.
  direct,
};

struct ExchangeOptions {
  // Must be the same on all ranks.
  int64_t num_experts = 0;
  int64_t hidden = 0;                // elements per row
  int64_t topk = 0;                  // slots per token
  int64_t max_tokens = 0;            // per rank and call
  DType dtype = DType::bfloat16;     // of rows: bfloat16, float16 or float32
  std::vector<int64_t> placement{};  // [E] the rank of each expert; empty assigns contiguous blocks
  bool invariant = false;  // combine is bitwise reproducible across rank counts, placements and processors
  int64_t pool_bytes = 0;  // size of the batch pool, if there is one; 0 selects the default in docs/api.md

  // May differ between ranks.
  Way way = Way::automatic;
  int64_t workers = 0;  // CPU threads; 0 selects the rank's share of the cores, up to 16
  std::string simd{};   // one of simd_targets(); empty selects the first
  Device device{};      // of all arrays; its kind must be the same on all ranks
  // The maximum number of SMs per kernel. 0 selects all SMs for a single rank or a Lockstep. Otherwise 0
  // selects half of them, divided among the ranks on that GPU, which leaves SMs for NCCL.
  int64_t sms = 0;

  // Must be the same on all ranks.
  int64_t capacity = 0;  // maximum rows per batch, including padding; 0 selects the worst case
  int64_t max_in_flight =
      4;  // maximum incomplete asynchronous calls; each needs two banks of receive buffers
  // Continue without a rank that has died, closed or timed out. Its experts contribute nothing to combine;
  // see Batch::incomplete.
  bool mask_lost = false;

  // May differ between ranks.
  // Null selects the library's allocator, which on a CPU puts batch rows in a pool for direct transfer.
  std::shared_ptr<Allocator> allocator{};
  // The error of a round that fails on a GPU is logged if no call throws it within 0.5 s. If this is true,
  // the process then also exits with status 1.
  bool exit_on_error = false;
};

// The data that a dispatch sends for each token. With `scales`, both arrays may have any dtype and width, and
// are sent as raw bytes.
struct Payload {
  Payload(View rows) : rows(rows) {}
  Payload(const Array& rows) : rows(rows) {}
  Payload(View rows, View scales) : rows(rows), scales(scales) {}

  View rows;                   // [T, hidden] of the exchange's dtype, unless there are scales
  std::optional<View> scales;  // [T, any]
};

// The layout of the fp8 scales in a batch with a stride. Grouped GEMMs read `columns` or `ue8m0`.
enum class ScaleLayout : int32_t {
  rows,     // [L * stride, blocks] float32
  columns,  // [L * blocks, stride] float32
  ue8m0,    // [L * ceil(blocks / 4), stride] int32, each four exponents from the lowest byte; needs fp8_pow2
};

// align, quantize, expand, stride and token_limit must be the same on all ranks.
struct DispatchOptions {
  int64_t align = 1;  // each expert's first row is a multiple of this; padding rows are zero
  // Allocate the batch for the worst case, with the valid rows first. The call then never waits for the GPU,
  // and can be captured in a CUDA graph.
  bool static_shape = false;
  Stream stream = nullptr;
  Quantization quantize = Quantization::none;
  bool expand = true;       // true gives one row per (token, slot); false gives one per (token, rank)
  uint8_t round_flags = 0;  // see Exchange::get_round_flags
  // If not 0, the batch is static with exactly this many rows. Receiving more throws on every rank.
  int64_t static_rows = 0;
  // If not 0, the batch is static, and the rows of local expert i start at i * stride. More than `stride`
  // rows for one expert throws on every rank. Unused rows and their `sources` are not written.
  int64_t stride = 0;
  ScaleLayout scale_layout = ScaleLayout::rows;
  // If not 0, this call's limit on T, at most max_tokens. For callers that derive shapes or indices from it.
  int64_t token_limit = 0;
  // Zero the unused rows and scales of a static batch, and mark them in `sources` and `weights`. Otherwise
  // they may be NaN, which would reach the gradients of the experts' parameters.
  bool zero_unused_rows = false;
};

// by_rank must be the same on all ranks.
struct CombineOptions {
  Stream stream = nullptr;
  uint8_t round_flags = 0;  // see Exchange::get_round_flags
  // [T, topk] float32 that replace the weights of the dispatch. The token's source rank applies them, which
  // requires `invariant`. A weight of 0 skips its slot, whatever the row contains.
  std::optional<View> topk_weights{};
  // Each [T, hidden] of the exchange's dtype; they initialize the float32 sum. Not for combine_async.
  std::array<std::optional<View>, 2> bias{};
  // [T, hidden] of the exchange's dtype, used as the result. combine_async keeps it alive until it is
  // written.
  std::optional<Array> out{};
  // Each rank sums and rounds its own slots of a token, and that partial sum is added at the position of the
  // last of those slots. The result bits then depend on the placement, but not on `way` or the transport.
  bool by_rank = false;
};

struct RedispatchOptions {
  Quantization quantize = Quantization::none;
  Stream stream = nullptr;
  uint8_t round_flags = 0;        // see Exchange::get_round_flags
  bool zero_unused_rows = false;  // see DispatchOptions
};

// The routing state of a batch, for a framework that copies or offloads what a backward pass needs. The
// tables may be replaced by copies at a multiple of 16 bytes on the same device, but must not be modified.
struct RouteTables {
  Array send_tables;        // uint8
  Array recv_tables;        // uint8
  int64_t token_count = 0;  // T
  int64_t row_count = 0;    // N
  // Of the dispatch.
  int64_t align = 1;
  bool expand = true;
  bool is_static = false;
  int64_t stride = 0;
};

// Returns the instruction sets for which this CPU can run the row kernels, fastest first.
std::vector<std::string> simd_targets();

// The result of notify_dispatch. A row is a (token, slot) pair, and all arrays are int32.
struct Notification {
  Array send_offset;  // [E] exclusive prefix sum of this rank's tokens_per_expert
  Array recv_count;   // [L * R] inclusive prefix sum of received rows, at local_expert * R + source
  Array recv_offset;  // [L * R] the source rank's send_offset for that expert
  // [E * R] at expert * R + source: that source's first row in the batch of the expert's rank.
  Array put_offset;
  Array recv_tokens_per_expert;  // [L]
  int64_t total_recv_tokens = 0;
  int64_t max_batch = 0;  // maximum of T over all ranks
};

// The result of combine_backward or dispatch_backward.
struct Gradients {
  std::optional<Array> rows;     // of the exchange's dtype
  std::optional<Array> weights;  // float32
};

// An asynchronous call that has sent its rows. Its arguments may be reused. No peer waits for it, so it may
// be destroyed without a call to wait().
template <class Result>
class Pending {
 public:
  // Returns the result or throws the round's error; repeatable. On a GPU the result is ready on `stream`.
  Result wait(Stream stream = nullptr) const;

  // Returns the result's arrays, whose contents are undefined until wait() returns. Local. A batch must be
  // static.
  Result unfilled() const;

  // After wait(), returns what Exchange::get_round_flags would have returned after this round. On a GPU,
  // request_round_flags() must be called before the next call on the exchange; the wait then synchronizes.
  uint8_t get_round_flags() const;
  void request_round_flags() const;

  // Internal.
  Pending(std::shared_ptr<internal::RoundScheduler> scheduler, std::shared_ptr<internal::PendingCall> call)
      : scheduler_(std::move(scheduler)), call_(std::move(call)) {}

 private:
  std::shared_ptr<internal::RoundScheduler> scheduler_;
  std::shared_ptr<internal::PendingCall> call_;
};

// Methods are collective unless marked local: all ranks make the same calls in the same order, one at a time.
// An invalid call throws on every rank, and the exchange stays usable. A failed wait for a peer shuts the
// exchange down. On a GPU, work is queued on the stream, and the first call that observes a kernel's error
// throws it.
class Exchange {
 public:
  Exchange(const Group& group, const ExchangeOptions& options);
  Exchange(Exchange&&) noexcept = default;
  Exchange& operator=(Exchange&&) noexcept = default;
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  ~Exchange() = default;

  // Sends each token to the ranks of its experts, and returns the rows for this rank's experts.
  //   x             [T, hidden] of the exchange's dtype; see Payload
  //   topk_ids      [T, topk] int32 or int64 expert ids; -1 selects no expert
  //   topk_weights  [T, topk] float32, applied by combine; 1 if omitted
  Batch dispatch(const Payload& x, View topk_ids, std::optional<View> topk_weights = {},
                 const DispatchOptions& options = {});

  // Sends `x`, [T, hidden], with the routing of the dispatch that returned `batch`.
  Batch redispatch(const Payload& x, const Batch& batch, const RedispatchOptions& options = {});

  // Returns [T, hidden] with out[t] = the sum over k of topk_weights[t, k] * y[row of (t, k)]. `y` is
  // [N, hidden] of the exchange's dtype. If `batch` is not expanded, the token's rows are summed unweighted.
  Array combine(View y, const Batch& batch, const CombineOptions& options = {});

  // Asynchronous versions, which send and return without waiting for peers. Each rank chooses independently
  // between these and the blocking calls, and may wait in any order.
  Pending<Batch> dispatch_async(const Payload& x, View topk_ids, std::optional<View> topk_weights = {},
                                const DispatchOptions& options = {});
  Pending<Batch> redispatch_async(const Payload& x, const Batch& batch,
                                  const RedispatchOptions& options = {});
  Pending<Array> combine_async(View y, const Batch& batch, const CombineOptions& options = {});

  // Returns the gradient of combine's `y`, [N, hidden], and if `y` is given that of batch.weights, [N].
  //   out_gradient  [T, hidden] gradient of combine's result
  //   y             [N, hidden] input of combine; requires an expanded batch
  Gradients combine_backward(View out_gradient, std::optional<View> y, const Batch& batch,
                             Stream stream = nullptr);

  // Returns the gradients of dispatch's `x`, [T, hidden], and of `topk_weights`, [T, topk].
  //   rows_gradient     [N, hidden] gradient of batch.rows, summed per token; given by all ranks or by none
  //   weights_gradient  float32 gradient of batch.weights; zero on a rank that omits it
  Gradients dispatch_backward(std::optional<View> rows_gradient, std::optional<View> weights_gradient,
                              const Batch& batch, const CombineOptions& options = {});

  // Asynchronous versions. They never throw because of max_in_flight, but complete older calls instead. `y`
  // is read until the call completes, and must not be modified before then.
  Pending<Gradients> combine_backward_async(View out_gradient, const std::optional<Array>& y,
                                            const Batch& batch, Stream stream = nullptr);
  Pending<Gradients> dispatch_backward_async(std::optional<View> rows_gradient,
                                             std::optional<View> weights_gradient, const Batch& batch,
                                             const CombineOptions& options = {});

  // Convert between the route of a batch and its tables, without copying. Local. The imported batch has none
  // of the public arrays, except `incomplete`.
  RouteTables export_route(const Batch& batch) const;
  Batch import_route(const RouteTables& tables, Stream stream = nullptr) const;

  // Returns the number of rounds that this rank has started, except in graph replays. Local.
  uint64_t get_round_count() const;
  // Returns the number of the latest blocking round that failed or that this rank aborted, or 0. Local.
  uint64_t get_failed_round() const;

  // Returns the bitwise OR of all ranks' `round_flags` in the last round that finished on this rank. The
  // flags carry state such as whether a gradient is needed, without an extra collective. Local; waits for
  // `stream`.
  uint8_t get_round_flags(Stream stream = nullptr);

  // Local. Both wait for asynchronous calls and for `stream`, unless the exchange has shut down.
  Statistics statistics(Stream stream = nullptr);
  std::vector<int> masked_ranks(Stream stream = nullptr);

  // Returns the ranks that are masked now. Local; never waits.
  std::vector<int> peek_masked_ranks() const;

  // Excludes `rank` from later rounds; the other ranks do the same once they are notified. Requires
  // mask_lost. Local; waits for `stream`.
  void mask(int64_t rank, Stream stream = nullptr);

  // Returns uninitialized [N, hidden] of the exchange's dtype, which combine can read in place. Local.
  Array empty_like(const Batch& batch, Stream stream = nullptr) const;

  // Exchanges only the counts of `layout`: the second stage of a dispatch, after dispatch_layout().
  Notification notify_dispatch(const Layout& layout, Stream stream = nullptr);

  // Aborts the next round, in place of a call that this rank cannot make. Peers throw PeerError with
  // `reason`.
  void refuse(std::string_view reason, Stream stream = nullptr);

  // Waits for asynchronous calls and for `stream`, and throws the error of a round that failed on the GPU.
  // Local.
  void check(Stream stream = nullptr);

  // Sets ExchangeOptions::sms for later calls. Local.
  void set_sms(int64_t sms);

  // Makes later replays fail for every graph that has captured this exchange so far. Call it before replacing
  // the exchange. Local; waits for `stream`.
  void invalidate_graphs(Stream stream = nullptr);

  Device device() const;

  // [L] the ids of this rank's experts, in ascending order.
  const std::vector<int32_t>& local_experts() const;
  // [E] the rank of each expert.
  std::vector<int64_t> placement() const;

  // Closes the exchange. Local and thread-safe. Results stay valid, and queued work still finishes. On a CPU
  // it never waits. On a GPU it waits up to 1 s for queued rounds and for replays on `stream`, and throws any
  // error that no call has thrown. The destructor neither waits nor throws.
  void close(Stream stream = nullptr);

 private:
  internal::Backend& get_backend() const;

  std::shared_ptr<internal::RoundScheduler> scheduler_;
};

}  // namespace tokenferry
