// Lockstep: one RoundScheduler drives the ExchangeImpl of every rank.
#include "tokenferry/lockstep.hpp"

#include <format>

#include "backend/cuda/cuda_support.hpp"
#include "base/limits.hpp"
#include "base/rank_threads.hpp"
#include "exchange/round_scheduler.hpp"

namespace tokenferry {
namespace {

using internal::ExchangeImpl;

void check_one_per_rank(std::string_view name, size_t entry_count, size_t rank_count) {
  if (entry_count != rank_count) {
    throw std::invalid_argument(
        std::format("{} has {} entries, but there are {} ranks", name, entry_count, rank_count));
  }
}

// Runs one round with the call that prepare(impl, rank) returns for each rank. If one of them throws, the
// round does not start.
template <class Prepare>
auto call_all_ranks(internal::RoundScheduler& scheduler, size_t rank_count, Stream stream,
                    uint8_t round_flags, Prepare prepare) {
  auto calls = scheduler.run_blocking_round(stream, round_flags, [&] {
    std::vector<decltype(prepare(scheduler.get_impl(), 0))> prepared;
    prepared.reserve(rank_count);
    try {
      for (size_t rank = 0; rank < rank_count; ++rank)
        prepared.push_back(prepare(scheduler.get_impl(rank), rank));
    } catch (...) {
      for (size_t rank = 0; rank < prepared.size(); ++rank)
        scheduler.get_impl(rank).cancel_reservation(prepared[rank].rank_call);
      throw;
    }
    return prepared;
  });

  std::vector<decltype(calls.front().result)> results;
  results.reserve(rank_count);
  for (auto& call : calls) results.push_back(std::move(call.result));
  return results;
}

}  // namespace

Lockstep::Lockstep(int size, const ExchangeOptions& options) : size_(size) {
  // Construction is collective, so each rank needs a thread. Resolve the device first: the current GPU is per
  // thread.
  ExchangeOptions resolved_options = options;
  resolved_options.device = internal::resolve_device(options.device);
  const std::vector<Group> groups =
      internal::make_thread_groups(size, {}, [](int) { return internal::TransportConfig{}; });
  scheduler_ = make_fork_safe<internal::RoundScheduler>(run_on_rank_threads(size, [&](int rank) {
    return std::make_unique<ExchangeImpl>(groups[rank], resolved_options, /*lockstep=*/true);
  }));
}

Device Lockstep::device() const { return scheduler_->get_impl().device(); }

std::vector<Batch> Lockstep::dispatch(std::span<const Payload> x, std::span<const View> topk_ids,
                                      std::span<const View> topk_weights, const DispatchOptions& options) {
  check_one_per_rank("x", x.size(), size_);
  check_one_per_rank("topk_ids", topk_ids.size(), size_);
  if (!topk_weights.empty()) check_one_per_rank("topk_weights", topk_weights.size(), size_);
  return call_all_ranks(
      *scheduler_, size_, options.stream, options.round_flags, [&](ExchangeImpl& impl, size_t rank) {
        const auto weights = topk_weights.empty() ? std::nullopt : std::optional(topk_weights[rank]);
        return impl.prepare_dispatch(x[rank], topk_ids[rank], weights, options);
      });
}

std::vector<Batch> Lockstep::redispatch(std::span<const Payload> x, std::span<const Batch> batches,
                                        const RedispatchOptions& options) {
  check_one_per_rank("x", x.size(), size_);
  check_one_per_rank("batches", batches.size(), size_);
  return call_all_ranks(*scheduler_, size_, options.stream, options.round_flags,
                        [&](ExchangeImpl& impl, size_t rank) {
                          return impl.prepare_redispatch(x[rank], batches[rank], options);
                        });
}

std::vector<Array> Lockstep::combine(std::span<const View> y, std::span<const Batch> batches, Stream stream) {
  check_one_per_rank("y", y.size(), size_);
  check_one_per_rank("batches", batches.size(), size_);
  return call_all_ranks(*scheduler_, size_, stream, /*round_flags=*/0, [&](ExchangeImpl& impl, size_t rank) {
    return impl.prepare_combine(y[rank], batches[rank], {stream});
  });
}

Array Lockstep::empty_like(int rank, const Batch& batch, Stream stream) const {
  return scheduler_->get_impl(check_range("rank", rank, 0, size() - 1)).empty_like(batch, stream);
}

void Lockstep::check(Stream stream) {
  scheduler_->run_after_all_calls(stream, [] {});
}

}  // namespace tokenferry
