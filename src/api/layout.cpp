// dispatch_layout(): counts the tokens per expert and per rank, without communication.
#include "tokenferry/layout.hpp"

#include "backend/allocation.hpp"
#include "backend/cuda/cuda_support.hpp"
#include "backend/local_executor.hpp"
#include "base/limits.hpp"
#include "base/offset_allocator.hpp"
#include "exchange/validation.hpp"

namespace tokenferry {
namespace {

// Offsets of the call's temporary tables in one allocation.
struct ScratchLayout {
  OffsetAllocator offsets;
  Symmetric<std::byte> barrier;
  Symmetric<int32_t> bad_pair, owners, counts, histograms, send_indices;
  Symmetric<moe::SlotRoute> slot_routes;

  ScratchLayout(const moe::Placement& placement, const moe::Routing& routing, int32_t max_partitions)
      : barrier(offsets.allocate<std::byte>(internal::LocalExecutor::kBarrierBytes)),
        bad_pair(offsets.allocate<int32_t>(1)),
        owners(offsets.allocate<int32_t>(placement.experts)),
        counts(offsets.allocate<int32_t>(placement.get_bin_count())),
        histograms(offsets.allocate<int32_t>(max_partitions * moe::get_histogram_stride(placement))),
        send_indices(offsets.allocate<int32_t>(int64_t{routing.tokens} * placement.ranks)),
        slot_routes(offsets.allocate<moe::SlotRoute>(int64_t{routing.tokens} * routing.topk)) {}
};

// Throws if the kernel recorded an out-of-range expert id.
void check_ids(internal::LocalExecutor& executor, const moe::LayoutCall& call) {
  int32_t pair_index = 0;
  executor.copy(&pair_index, call.tables.bad_pair, sizeof(pair_index));
  if (pair_index == moe::kNoBadPair) return;
  int64_t id = 0;
  const moe::Routing& routing = call.routing;
  const int64_t id_bytes = routing.has_int64_ids ? sizeof(int64_t) : sizeof(int32_t);
  executor.copy(&id, static_cast<const std::byte*>(routing.ids) + pair_index * id_bytes, id_bytes);
  if (!routing.has_int64_ids) id = static_cast<int32_t>(id);
  throw std::invalid_argument("topk_ids has " + internal::describe_bad_id(pair_index / routing.topk,
                                                                          pair_index % routing.topk, id,
                                                                          call.placement.experts));
}

}  // namespace

Layout dispatch_layout(View topk_ids, int64_t num_experts, int64_t num_ranks, const LayoutOptions& options) {
  moe::Placement placement{static_cast<int32_t>(check_range("num_experts", num_experts, 1, kMaxExperts)),
                           static_cast<int32_t>(check_range("num_ranks", num_ranks, 1, kMaxRanks)), nullptr};
  const bool has_placement = !options.placement.empty();
  const std::vector<int32_t> host_table =
      has_placement ? moe::make_placement_table(num_experts, num_ranks, options.placement)
                    : std::vector<int32_t>();
  const int64_t topk = check_range("topk", topk_ids.columns, 1, kMaxTopk);
  const moe::Routing routing = internal::validate_routing(topk_ids, {}, topk);
  check_range("workers", options.workers, 0, kMaxWorkers);
  const Device device = internal::resolve_device(options.device);
  const std::unique_ptr<internal::LocalExecutor> executor =
      internal::make_local_executor(device, options.stream, options.workers);
  if ((options.validate || has_placement) && executor->is_capturing()) {
    throw std::invalid_argument(
        "dispatch_layout waits for the stream, so it cannot be captured unless validate is false and "
        "placement is the default");
  }

  Allocator& allocator = options.allocator ? *options.allocator : executor->get_default_allocator();
  const auto allocate = [&](const ArraySpec& spec) {
    return internal::allocate_array(allocator, device, spec, options.stream);
  };
  Layout layout{allocate({DType::int32, num_experts}), allocate({DType::int32, num_ranks}),
                allocate({DType::boolean, routing.tokens, num_ranks}),
                allocate({DType::int32, routing.tokens, topk})};
  const ScratchLayout scratch(placement, routing, executor->get_max_partitions(placement.get_bin_count()));
  const Array scratch_memory = allocate({DType::uint8, scratch.offsets.bytes()});
  std::byte* base = internal::get_kernel_pointer(scratch_memory);
  placement.table = scratch.owners.in(base);
  if (has_placement) executor->copy(scratch.owners.in(base), host_table.data(), scratch.owners.bytes());

  const moe::LayoutCall call{
      placement,
      has_placement ? nullptr : scratch.owners.in(base),
      routing,
      {scratch.slot_routes.in(base), scratch.send_indices.in(base), scratch.counts.in(base),
       scratch.histograms.in(base), scratch.bad_pair.in(base)},
      internal::get_kernel_pointer<int32_t>(layout.tokens_per_expert),
      internal::get_kernel_pointer<int32_t>(layout.tokens_per_rank),
      internal::get_kernel_pointer<bool>(layout.is_token_in_rank),
      internal::get_kernel_pointer<int32_t>(layout.send_token_idx)};
  executor->run(call, scratch.barrier.in(base));
  if (options.validate) check_ids(*executor, call);
  return layout;
}

}  // namespace tokenferry
