// The header that each rank sends to every rank at the start of a round, and its validation.
#pragma once

#include <cstddef>
#include <cstdint>

#include "memory/extent.hpp"
#include "moe/payload_format.hpp"
#include "tokenferry/kernel/detail/symmetric.hpp"

namespace tokenferry::moe {

// How rows are transferred between two ranks.
enum class TransferMode : uint8_t {
  staged,    // one row per token in the peer's receive buffer: the token itself, or its partial sum
  direct,    // dispatch stores them in the receiver's output; combine reads them from the sender's `y`
  unsummed,  // combine only: one row per (token, slot) in the peer's receive buffer
  none       // the sender is masked
};

// Why a round fails. The comments list RankError::values.
enum class ErrorCode : uint8_t {
  none,
  aborted,             // the reason is in the mailbox
  bad_id,              // token, slot, id
  failed_batch,        // the call was given the batch of a failed dispatch
  operation_mismatch,  // the peer's operation
  argument_mismatch,   // the peer's value, the local value, the HeaderField
  capacity_exceeded,   // rows, the limit, whether the limit is the call's static_rows
  stride_exceeded,     // expert, rows, the stride
  pool_exhausted,      // rows, their bytes, the bytes that are free
  unraised_error,      // only one of the two ranks has raised the error of an earlier graph replay
};

struct RankError {
  ErrorCode error_code;
  int64_t values[3];
};

// The arguments that must match on all ranks.
enum class HeaderField : int32_t {
  batch,
  align,
  expand,
  stride,
  token_limit,
  by_rank,
  quantization,
  payload_bytes,
  scale_bytes
};

// Relative to the sender's heap base. Ranks in one address space may refer to memory outside the heap.
struct OutputOffsets {
  int64_t rows;
  int64_t scales;
};

// An output that is allocated before its round.
struct FixedOutput {
  OutputOffsets offsets;
  int64_t writable_bytes;  // static dispatch: how much of it the sender's memory limit allows to be written
};

// Uses integer arithmetic, since `pointer` may be outside the heap at `base`.
TOKENFERRY_HD int64_t get_offset(const std::byte* base, const std::byte* pointer) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(base));
}
TOKENFERRY_HD std::byte* add_offset(const std::byte* base, int64_t offset) {
  return reinterpret_cast<std::byte*>(reinterpret_cast<uintptr_t>(base) + offset);
}

// The header fields of an operation that reuses the route of an earlier dispatch. Zero for notify.
struct RouteFields {
  uint64_t epoch;    // of that dispatch
  int64_t y_offset;  // direct combine: the offset of `y` from the sender's heap base
};

struct DispatchFields {
  int64_t align;
  int64_t bad_id;  // with ErrorCode::bad_id: the expert id at Header::bad_pair
};

// The latency of a small round is that of its cache line transfers between cores, so all fields except the
// output's location are in the first line. Fields that an operation does not use are zero.
struct Header {
  // Round::send_headers sets these, and `masked_rank`.
  // The sender has finished reading its receive buffers of all rounds up to this epoch.
  uint64_t received_epoch;
  Operation operation;
  uint8_t bank;         // the receive buffer bank that the sender writes
  uint8_t round_flags;  // the caller's flag bits
  bool is_async : 1;    // the sender has returned to its caller, and does no more for its peers in this round
  bool has_unraised_error : 1;

  bool expand : 1;
  bool by_rank : 1;
  TransferMode transfer_mode;  // from the sender to the receiver of this header
  ErrorCode error_code;        // the error in the sender's own call
  int16_t masked_rank;         // a rank that the sender has masked after a timeout, or -1
  PayloadFormat payload_format;
  int32_t tokens;  // notify: the sender's token count
  union OperationFields {
    RouteFields route;        // active unless `operation` is dispatch
    DispatchFields dispatch;  // active if `operation` is dispatch, except in an aborted round
  } fields;
  int32_t static_rows;  // the fixed row count of the batch; 0 if it depends on the routing
  int32_t bad_pair;     // with ErrorCode::bad_id: the first pair whose expert id is out of range
  int32_t stride;
  int32_t token_limit;
  union alignas(64) {
    internal::Reservation reservation;  // active for a dispatch with static_rows == 0
    FixedOutput output;                 // active for a static dispatch and for redispatch
  };
};
static_assert(sizeof(Header) == 128 && offsetof(Header, reservation) == 64);

// Every rank validates every header, so a round fails on all ranks or on none, unless it masks a rank.
TOKENFERRY_HD RankError validate_header(const Header& peer_header, const Header& local_header, int32_t topk) {
  if (peer_header.has_unraised_error != local_header.has_unraised_error)
    return {ErrorCode::unraised_error, {}};
  if (peer_header.error_code != ErrorCode::none) {
    const int64_t bad_id =
        peer_header.error_code == ErrorCode::bad_id ? peer_header.fields.dispatch.bad_id : 0;
    return {peer_header.error_code, {peer_header.bad_pair / topk, peer_header.bad_pair % topk, bad_id}};
  }
  if (peer_header.operation != local_header.operation)
    return {ErrorCode::operation_mismatch, {static_cast<int64_t>(peer_header.operation)}};
  RankError rank_error{};
  const auto compare = [&](HeaderField key, auto peer_value, auto local_value) {
    if (peer_value != local_value)
      rank_error = {
          ErrorCode::argument_mismatch,
          {static_cast<int64_t>(peer_value), static_cast<int64_t>(local_value), static_cast<int64_t>(key)}};
  };
  // The last mismatch is the one reported.
  compare(HeaderField::scale_bytes, peer_header.payload_format.scale_bytes,
          local_header.payload_format.scale_bytes);
  compare(HeaderField::payload_bytes, peer_header.payload_format.payload_bytes,
          local_header.payload_format.payload_bytes);
  compare(HeaderField::quantization, peer_header.payload_format.quantization,
          local_header.payload_format.quantization);
  compare(HeaderField::by_rank, peer_header.by_rank, local_header.by_rank);
  compare(HeaderField::token_limit, peer_header.token_limit, local_header.token_limit);
  compare(HeaderField::stride, peer_header.stride, local_header.stride);
  compare(HeaderField::expand, peer_header.expand, local_header.expand);
  if (local_header.operation == Operation::dispatch) {
    compare(HeaderField::align, peer_header.fields.dispatch.align, local_header.fields.dispatch.align);
  } else {
    compare(HeaderField::batch, peer_header.fields.route.epoch, local_header.fields.route.epoch);
  }
  return rank_error;
}

}  // namespace tokenferry::moe
