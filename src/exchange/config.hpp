// The configuration of an exchange: its options after validation, defaults and agreement between ranks.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/cpu/row_kernels.hpp"
#include "group/group_impl.hpp"
#include "moe/context.hpp"
#include "tokenferry/exchange.hpp"
#include "tracing/tracing_config.hpp"

namespace tokenferry::internal {

inline constexpr std::string_view kCreateExchange = "making an exchange";

struct ExchangeConfig {
  moe::ExchangeParams params;
  int32_t experts;
  std::vector<int32_t> placement_table;
  int64_t pool_bytes;  // 0 for the default
  Way way;
  // True for one rank or a Lockstep: every rank can address the other ranks' arrays, and no kernel waits for
  // another kernel.
  bool single_caller;
  bool exit_on_error;
  int workers;
  int max_workers;            // maximum over all ranks, because all heaps have the same layout
  int64_t memory_bytes;       // RAM plus swap of rank 0's host
  int64_t heap_free_bytes;    // minimum over all ranks of the memory that the limits leave for one heap
  bool is_strict_overcommit;  // whether any host charges a mapping in full when it is created
  const cpu::RowKernels* kernels;
  Device device;
  int64_t sms;
  TracingConfig tracing;
  RandomId id;  // the same on all ranks

  // [experts] the rank of each expert.
  std::span<const int32_t> owners() const { return std::span(placement_table).first(experts); }
};

// Validates `options` and applies the defaults. Local; it does not resolve `options.device`.
ExchangeConfig make_config(int64_t rank_count, int core_count, const ExchangeOptions& options, bool lockstep);

// make_config() on every rank. Collective; throws std::invalid_argument if the ranks disagree on an option.
ExchangeConfig agree_on_config(GroupImpl& group_impl, const ExchangeOptions& options, bool lockstep);

}  // namespace tokenferry::internal
