// Validation of ExchangeOptions, and the all-gather that checks that the ranks agree on them.
#include "exchange/config.hpp"

#include <sys/sysinfo.h>

#include <algorithm>
#include <format>
#include <functional>

#include "backend/cpu/executor.hpp"
#include "backend/cuda/cuda_support.hpp"
#include "base/limits.hpp"
#include "exchange/option_table.hpp"
#include "memory/memory_limits.hpp"
#include "tokenferry/error.hpp"

namespace tokenferry::internal {
namespace {

constexpr size_t kAgreedOptionCount = [] {
  size_t count = 0;
  for_each_exchange_option([&](const char*, auto, bool must_agree) { count += must_agree ? 1 : 0; });
  return count;
}();

// One 64-bit code for each option on which the ranks must agree, in the order of for_each_exchange_option().
using OptionCodes = std::array<int64_t, kAgreedOptionCount>;

// What each rank contributes to the all-gather. agree() checks at compile time that it fits in a StepResult.
struct RankConfig {
  OptionCodes option_codes;
  int workers;
  int64_t memory_bytes;
  int64_t heap_free_bytes;
  bool is_strict_overcommit;
  bool uses_pool;
  RandomId id;
};

int64_t get_host_memory_bytes() {
  struct sysinfo host{};
  check_syscall(::sysinfo(&host), "sysinfo");
  return static_cast<int64_t>((host.totalram + host.totalswap) * host.mem_unit);
}

size_t hash_placement_table(const std::vector<int32_t>& table) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(table.data()), table.size() * sizeof(int32_t)});
}

template <class Value>
constexpr bool kIsPlacement = std::is_same_v<Value, decltype(ExchangeOptions::placement)>;

OptionCodes encode_options(const ExchangeOptions& options, const ExchangeConfig& config) {
  OptionCodes codes{};
  size_t index = 0;
  for_each_exchange_option([&]<class Value>(const char*, Value ExchangeOptions::* member, auto must_agree) {
    if constexpr (!must_agree) {
      return;
    } else if constexpr (kIsPlacement<Value>) {
      // Hashes the expanded table, so that an empty placement equals the explicit default.
      codes[index++] = static_cast<int64_t>(hash_placement_table(config.placement_table));
    } else if constexpr (std::is_same_v<Value, Device>) {
      codes[index++] = (options.*member).is_cuda();
    } else {
      codes[index++] = static_cast<int64_t>(options.*member);
    }
  });
  return codes;
}

// Returns the value that an error message shows for the code of an option of type Value.
template <class Value>
auto decode_option(int64_t code) {
  if constexpr (kIsPlacement<Value>) {
    return static_cast<size_t>(code);
  } else if constexpr (std::is_same_v<Value, Device>) {
    return std::string_view(code != 0 ? "cuda" : "cpu");
  } else if constexpr (std::is_same_v<Value, DType>) {
    return name(static_cast<DType>(code));
  } else {
    return static_cast<Value>(code);
  }
}

void check_options_agree(const std::vector<RankConfig>& proposals) {
  size_t index = 0;
  for_each_exchange_option(
      [&]<class Value>(const char* option_name, Value ExchangeOptions::*, auto must_agree) {
        if constexpr (must_agree) {
          bootstrap::check_same(
              proposals, std::string(option_name) + (kIsPlacement<Value> ? " (by its checksum)" : ""),
              [&](const RankConfig& proposal) { return decode_option<Value>(proposal.option_codes[index]); });
          ++index;
        }
      });
}

}  // namespace

ExchangeConfig make_config(int64_t rank_count, int core_count, const ExchangeOptions& options,
                           bool lockstep) {
  ExchangeConfig config{};
  config.placement_table = moe::make_placement_table(options.num_experts, rank_count, options.placement);
  config.experts = static_cast<int32_t>(options.num_experts);
  check_range("hidden", options.hidden, 1, kMaxHidden);
  check_range("topk", options.topk, 1, kMaxTopk);
  check_range("max_tokens", options.max_tokens, 1, kMaxRows / (rank_count * options.topk));
  if (options.dtype != DType::bfloat16 && options.dtype != DType::float16 &&
      options.dtype != DType::float32) {
    throw TypeError(
        std::format("dtype is {}, but must be bfloat16, float16 or float32", name(options.dtype)));
  }
  config.params = {
      {options.dtype, options.hidden, options.hidden * element_bytes(options.dtype)},
      static_cast<int32_t>(options.topk),
      static_cast<int32_t>(options.max_tokens),
      options.invariant,
      static_cast<int32_t>(check_range("capacity", options.capacity, 0, kMaxRows) > 0 ? options.capacity
                                                                                      : kMaxRows),
      static_cast<int32_t>(check_range("max_in_flight", options.max_in_flight, 1, kMaxInFlight)),
      options.mask_lost,
      false};
  // Within this limit, no derived size overflows int64_t.
  if (const int64_t rows = rank_count * options.max_tokens * options.topk;
      rows > (kMaxHeapBytes << 4) / config.params.get_recv_row_bytes()) {
    throw OutOfMemory(std::format(
        "a batch could have {} rows of {} bytes, but the limit of an exchange's address space is {}", rows,
        config.params.row.bytes, kMaxHeapBytes));
  }
  config.pool_bytes = check_range("pool_bytes", options.pool_bytes, 0, kMaxHeapBytes);
  if (options.mask_lost && options.way == Way::direct)
    throw std::invalid_argument("way is direct, but with mask_lost all rows are staged");
  config.way = options.mask_lost ? Way::staged : options.way;
  config.single_caller = lockstep || rank_count == 1;
  config.params.uses_pool = (!options.device.is_cuda() && !options.allocator) ||
                            (options.way == Way::direct && !config.single_caller);
  config.exit_on_error = options.exit_on_error;
  check_range("workers", options.workers, 0, kMaxWorkers);
  config.max_workers = config.workers = cpu::resolve_worker_count(options.workers, core_count);
  config.kernels = &cpu::get_row_kernels(options.simd);
  config.device = options.device;
  config.sms = check_range("sms", options.sms, 0, INT32_MAX);
  return config;
}

ExchangeConfig agree_on_config(GroupImpl& group_impl, const ExchangeOptions& options, bool lockstep) {
  ExchangeConfig config{};
  const std::vector<RankConfig> proposals = group_impl.agree(kCreateExchange, [&] {
    config = make_config(group_impl.size(), group_impl.cores(), options, lockstep);
    config.device = resolve_device(options.device);
    config.tracing = TracingConfig::from_env();
    const int ranks_on_host = group_impl.local_peers().get_host_rank_count(group_impl.rank());
    return RankConfig{.option_codes = encode_options(options, config),
                      .workers = config.workers,
                      .memory_bytes = get_host_memory_bytes(),
                      .heap_free_bytes = get_tightest_limit().free_bytes / ranks_on_host,
                      .is_strict_overcommit = is_strict_overcommit(),
                      .uses_pool = config.params.uses_pool,
                      .id = make_random_id()};
  });
  check_options_agree(proposals);
  config.params.uses_pool = std::ranges::any_of(proposals, &RankConfig::uses_pool);
  if (!config.params.uses_pool && !config.single_caller) config.way = Way::staged;
  config.max_workers = std::ranges::max(proposals, {}, &RankConfig::workers).workers;
  config.memory_bytes = proposals[0].memory_bytes;
  config.id = proposals[0].id;
  config.heap_free_bytes = std::ranges::min(proposals, {}, &RankConfig::heap_free_bytes).heap_free_bytes;
  config.is_strict_overcommit = std::ranges::any_of(proposals, &RankConfig::is_strict_overcommit);
  return config;
}

}  // namespace tokenferry::internal
