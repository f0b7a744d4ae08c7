// Allocation of an exchange's results, and their lifetime across streams and graphs.
#pragma once

#include <memory>

#include "backend/allocation.hpp"
#include "backend/backend.hpp"
#include "tokenferry/batch.hpp"

namespace tokenferry::internal {

// The stream on which memory was allocated, and the id of its graph capture at that time, or 0.
struct AllocationSite {
  Stream stream;
  uint64_t capture_id;
};

class ResultMemory {
 public:
  // A null `allocator` selects the backend's default.
  ResultMemory(Backend& backend, Device device, std::shared_ptr<Allocator> allocator);

  AllocationSite get_allocation_site(Stream stream) const {
    return {stream, backend_.get_capture_id(stream)};
  }

  Array allocate(const ArraySpec& spec, Stream stream) const {
    return allocate_array(allocator_, device_, spec, stream);
  }
  // Allocates [row_count, hidden] rows that combine can read in place: from the pool if the exchange has one.
  // Only `written_row_count` of them count against a memory limit.
  Array allocate_rows(int64_t row_count, int64_t written_row_count, Stream stream) const;
  // Replaces `batch.rows` and `batch.scales`, which give the dtypes and widths, by arrays of `row_count`
  // rows. With a pool, they are leased from `reservation`, unless it is null.
  moe::Output allocate_output(Batch& batch, const moe::PayloadFormat& payload_format, int64_t row_count,
                              int64_t written_row_count, Stream stream,
                              const Reservation* reservation = nullptr) const;
  // Sets every byte of `array`.
  void fill(const std::optional<Array>& array, uint8_t byte, Stream stream) const {
    if (array && array->bytes() > 0) backend_.fill(*array, byte, stream);
  }

  // Must be called before work that uses `memory` is queued or captured on `stream`. Delays the reuse of
  // `memory` until that work has finished.
  void record_use(const std::shared_ptr<void>& memory, AllocationSite site, Stream stream) const;

 private:
  Backend& backend_;
  Device device_;
  std::shared_ptr<Allocator> user_allocator_;
  Allocator& allocator_;
};

}  // namespace tokenferry::internal
