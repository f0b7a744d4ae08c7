// The result of a dispatch.
#pragma once

#include <memory>
#include <optional>

#include "tokenferry/array.hpp"

namespace tokenferry {

namespace internal {
class ExchangeImpl;
struct DispatchHandle;
}  // namespace internal

// The N rows that this rank's L experts received from R ranks. An expanded batch has one row per (token,
// slot), sorted by local expert, source rank, token and slot. Otherwise it has one row per token, sorted by
// source rank and token.
class Batch {
 public:
  Array rows;                   // [N, hidden]
  std::optional<Array> scales;  // float32 [N] for int8, or [N, blocks] for fp8; or the Payload's scales
  Array tokens_per_expert;      // [L] int32, excluding padding
  Array sources;  // [N, 3] int32 (rank, token, slot); -1 for padding, or if there is no one slot
  // float32. Expanded: [N]. Otherwise [N, topk], with 0 in the slots of other ranks' experts.
  Array weights;
  // Only if not expanded: [N, topk] int32 local expert indices, with -1 in the slots of other ranks' experts.
  std::optional<Array> expert_ids;
  // Only if expanded: [L, R] int32, one past the last row that each expert received from each source rank.
  std::optional<Array> ends;
  // [R, R] int32. Element (i, j) is the number of tokens that ranks 0 to i sent to rank j.
  Array rank_ends;
  // Only with mask_lost: [T] bool, true if this rank's token has an expert on a masked rank. Each combine
  // updates it.
  std::optional<Array> incomplete;

  // Returns a copy without `rows` and `scales`, so that their memory can be freed. Every call that takes a
  // batch accepts it.
  Batch route() const {
    Batch route = *this;
    route.rows = {};
    route.scales.reset();
    return route;
  }

  int64_t get_token_count() const;  // T, of this rank's dispatch
  bool is_static() const;

 private:
  friend class internal::ExchangeImpl;
  std::shared_ptr<const internal::DispatchHandle> handle_;
};

}  // namespace tokenferry
