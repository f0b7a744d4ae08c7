// Argument types of the row operations that every executor implements. In all of them i < job.count and
// j < job.fanout.
//
//   scatter(job, from, to)  copies row from(i) to every to(i, j)
//   reduce(job, to, term)   stores at to(i) the weighted sum of term(i, j), accumulated in the order of j
//   quantize(job, quantization, scales, from, to)
//                           is scatter with quantization; the scales of row i go to row i of `scales`
//   scatter_scaled(job, from, target)
//                           stores from(i) * target(i, j).weight at target(i, j).destination, and the dot
//                           product of from(i) and target(i, j).dot_operand at target(i, j).dot_product
//
// A null pointer from `from` or `to`, or in a Term, skips that row. A sum of no terms is zero.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tokenferry/kernel/detail/numbers.hpp"

namespace tokenferry {

struct RowFormat {
  DType dtype;
  int64_t hidden;
  int64_t bytes;

  // Untyped rows, for scatter, which only copies bytes.
  TOKENFERRY_HD static RowFormat make_opaque(int64_t bytes) { return {DType::uint8, bytes, bytes}; }
};

// Calls `body` with a value of the C++ type of `dtype`: bfloat16, float16 or float32.
template <class Body>
TOKENFERRY_HD void visit_element_type(DType dtype, Body body) {
  if (dtype == DType::bfloat16) return body(BFloat16());
  if (dtype == DType::float16) return body(Float16());
  body(float());
}

// The next reader of a job's output. It selects between cached and streaming stores.
enum class Consumer : uint8_t {
  user,
  peer,       // a mapped peer, which reads its receive buffer
  transport,  // the transport, which reads the send buffer immediately
};

struct RowJob {
  RowFormat format;
  int64_t count;
  int32_t fanout;
  const void* alignment_bits;  // an address with the lowest alignment of any row; or null
  // Performance hints; results do not depend on them.
  int64_t fanout_rows;  // estimate of how many of the count * fanout rows are not skipped
  Consumer consumer = Consumer::user;
};

// Returns an `alignment_bits` value for several arrays: it has their minimum alignment, and is never
// dereferenced.
template <class... Bytes>
TOKENFERRY_HD const void* merge_alignment_bits(Bytes*... arrays) {
  return reinterpret_cast<const void*>((reinterpret_cast<uintptr_t>(arrays) | ...));
}

// Returns row `index` of `rows` if `condition` holds, else null. Branch-free, since routing is unpredictable.
template <class Byte>
TOKENFERRY_HD Byte* get_row_if(bool condition, Byte* rows, int64_t index, int64_t row_bytes) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(rows) + index * row_bytes;
  return reinterpret_cast<Byte*>(address & -static_cast<uintptr_t>(condition));
}

struct Term {
  const std::byte* row;
  float weight;
};

struct ScaledTarget {
  std::byte* destination;
  float weight;
  const std::byte* dot_operand;  // second operand of the dot product; null skips the product
  float* dot_product;
};

}  // namespace tokenferry
