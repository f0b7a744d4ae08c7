// Allocates results from the pool or the allocator, and records the streams that use them.
#include "exchange/result_memory.hpp"

namespace tokenferry::internal {

ResultMemory::ResultMemory(Backend& backend, Device device, std::shared_ptr<Allocator> allocator)
    : backend_(backend),
      device_(device),
      user_allocator_(std::move(allocator)),
      allocator_(user_allocator_ ? *user_allocator_ : backend.get_default_allocator()) {}

Array ResultMemory::allocate_rows(int64_t row_count, int64_t written_row_count, Stream stream) const {
  const moe::ExchangeParams& params = backend_.context().params;
  const ArraySpec spec{params.row.dtype, row_count, params.row.hidden};
  if (!params.uses_pool) return allocate(spec, stream);
  return {backend_.lease_from_pool(spec.bytes(), written_row_count * params.row.bytes, stream), device_,
          spec.dtype, row_count, params.row.hidden};
}

moe::Output ResultMemory::allocate_output(Batch& batch, const moe::PayloadFormat& payload_format,
                                          int64_t row_count, int64_t written_row_count, Stream stream,
                                          const Reservation* reservation) const {
  if (backend_.context().params.uses_pool) {
    const moe::PooledOutput layout(payload_format, row_count);
    Lease lease =
        reservation != nullptr
            ? backend_.adopt_lease(backend_.batch_pool().lease_reserved(*reservation, layout.bytes), stream)
            : backend_.lease_from_pool(layout.bytes,
                                       moe::PooledOutput(payload_format, written_row_count).bytes, stream);
    if (batch.scales)
      batch.scales = batch.scales->with_memory(backend_.split_lease(lease, layout.scales_offset), row_count);
    batch.rows = batch.rows.with_memory(std::move(lease), row_count);
  } else {
    const auto reallocate = [&](Array& array) {
      const auto columns = array.dimensions() == 2 ? std::optional(array.columns()) : std::nullopt;
      array = allocate({array.dtype(), row_count, columns}, stream);
    };
    reallocate(batch.rows);
    if (batch.scales) reallocate(*batch.scales);
  }
  return {get_kernel_pointer(batch.rows), batch.scales ? get_kernel_pointer(*batch.scales) : nullptr};
}

void ResultMemory::record_use(const std::shared_ptr<void>& memory, AllocationSite site, Stream stream) const {
  if (!device_.is_cuda() || memory == nullptr) return;
  if (const uint64_t id = backend_.get_capture_id(stream); id != 0 && id != site.capture_id)
    return backend_.retain_in_graph(memory, stream);
  if (stream == site.stream) return;
  backend_.get_default_allocator().record_stream(memory, stream);  // also covers pool leases
  if (user_allocator_) user_allocator_->record_stream(memory, stream);
}

}  // namespace tokenferry::internal
