// The host-side state of calls in progress, and of a dispatch's route.
#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <variant>

#include "exchange/result_memory.hpp"
#include "tokenferry/exchange.hpp"

namespace tokenferry::internal {

// The routing state of a dispatch. Every copy of its Batch shares it.
struct DispatchHandle {
  uint64_t exchange_id;
  AllocationSite site;
  moe::Route route;
  int64_t rows;
  bool is_static;
  // The memory that `route` points to.
  Array send_tables;
  Array recv_tables;
  std::shared_ptr<void> incomplete_memory;
};

// A validated call, with the results that can be allocated before it runs.
template <class Result>
struct Prepared {
  RankCall rank_call;
  Result result;
  // If set, the host waits for the phases before this one, then calls complete_from_report().
  std::optional<moe::Phase> report_phase{};
  std::shared_ptr<const DispatchHandle> handle{};  // keeps the route alive while the round reads it
  std::shared_ptr<void> scratch{};
  std::exception_ptr allocation_error{};  // thrown after the round, so that the peers are not affected
};

// An asynchronous call. It is complete once its remaining phases have run, or are queued on the GPU.
struct PendingCall {
  std::variant<Prepared<Batch>, Prepared<Array>, Prepared<Gradients>> prepared;
  AllocationSite site;
  bool is_complete = false;
  int32_t async_slot = 0;
  uint64_t round = 0;
  std::exception_ptr error{};
  bool needs_round_flags = false;  // on a GPU, completion then waits for the stream
  uint8_t round_flags = 0;

  // A backward pass cannot choose when it runs, so its calls wait for a free slot instead of throwing.
  bool is_backward() const { return std::holds_alternative<Prepared<Gradients>>(prepared); }
};

}  // namespace tokenferry::internal
