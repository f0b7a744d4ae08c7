// Launches the kernels of CudaBackend's rounds: grid size, launch order and graph capture.
#include <algorithm>

#include "backend/cuda/cuda_backend.hpp"
#include "tokenferry/error.hpp"

namespace tokenferry::internal {

// Fewer blocks make grid barriers faster. The row count is known in advance only with a single rank.
int CudaBackend::get_block_count(const moe::Route* route) const {
  constexpr int64_t kBytesPerBlock = 128 << 10;
  const moe::ExchangeParams& params = context_.params;
  if (route == nullptr) return 1;
  int64_t tokens =
      route->tokens + (route->row_layout.align - 1) * int64_t{context_.placement.experts} / params.topk;
  if (context_.peers.size > 1) tokens = std::max<int64_t>(tokens, params.max_tokens);
  return static_cast<int>(
      std::clamp<int64_t>(divide_up(tokens * params.topk * params.row.bytes, kBytesPerBlock), 1, sms_));
}

template <class Call>
void CudaBackend::launch(std::span<const RankCall> rank_calls, moe::PhaseRange phases, Stream stream) const {
  Launch<Call> launch{};
  launch.phases = phases;
  launch.tables_bytes = tables_bytes_;
  launch.state = launch_state_;
  launch.graph_generation = phases.captured ? graph_generation_ : cuda::kNotCaptured;
  launch.bulk_buffer_bytes = Call::kScattersTokens ? bulk_buffer_bytes_ : 0;
  for (size_t i = 0; i < rank_calls.size(); ++i) {
    launch.kernel_contexts[i] = static_cast<const CudaBackend*>(rank_calls[i].backend)->kernel_context_;
    launch.calls[i] = std::get<Call>(rank_calls[i].call);
  }
  const auto ranks = static_cast<int>(rank_calls.size());
  const dim3 blocks(std::min(get_block_count(launch.calls[0].get_route()), sms_ / ranks), ranks);
  order_->launch_next(stream, phases.first != moe::kSend, [&](cuda::LaunchIds launch_ids) {
    launch.launch_ids = launch_ids;
    cuda::check(launch_phases(launch, blocks, stream), "launching a round");
  });
}

// Ranks in one launch run concurrently and can wait for each other. More ranks than fit are run step by step.
template <class Call>
void CudaBackend::launch_all(std::span<const RankCall> rank_calls, moe::PhaseRange phases,
                             Stream stream) const {
  const size_t max_ranks = std::min(Launch<Call>::kMaxLaunchRanks, sms_);
  for (moe::PhaseRange step = rank_calls.size() <= max_ranks ? phases
                                                             : phases.slice_until_next_wait(phases.first);
       !step.empty(); step = phases.slice_until_next_wait(step.last)) {
    for (size_t first = 0; first < rank_calls.size(); first += max_ranks)
      launch<Call>(rank_calls.subspan(first, std::min(max_ranks, rank_calls.size() - first)), step, stream);
  }
}

bool CudaBackend::run(std::span<const RankCall> rank_calls, moe::PhaseRange phases, Stream stream) {
  const cuda::DeviceGuard device_guard(gpu_);
  const std::shared_ptr<cuda::Capture> capture = cuda::Capture::find(stream);
  if (stepper_ && capture)
    throw std::invalid_argument("ranks that are threads on one GPU cannot be captured; use a Lockstep");
  phases.captured = capture != nullptr;
  const auto run_call = [&]<class Call>(const Call& call) {
    if (stepper_) {
      return stepper_->run(call.operation(), Call::kWaitsForHeaders, phases, stream,
                           [&](moe::PhaseRange step) { launch<Call>(rank_calls.first(1), step, stream); });
    }
    if (has_explicit_sms_ || capture || std::ssize(rank_calls) == context_.peers.size)
      return launch_all<Call>(rank_calls, phases, stream);
    cuda::launch_in_call_order(gpu_, stream, [&] { launch<Call>(rank_calls, phases, stream); });
  };
  try {
    order_->order_stream(stream);
    std::visit(run_call, rank_calls.front().call);
  } catch (const cuda::Error&) {
    if (!capture) heap_->resources().report_device_failure();  // the peers wait for this round
    throw;
  } catch (const OutOfMemory&) {  // a launch may need memory for its stacks
    if (!capture) heap_->resources().report_device_failure();
    throw;
  }
  for (const RankCall& rank_call : rank_calls) {
    const auto& rank = static_cast<const CudaBackend&>(*rank_call.backend);
    if (capture) {
      capture->retain(rank.open_heap_);
      rank.heap_->resources().record_graph(&context_.round_counters.in(rank.heap_->base())->started_epoch);
    } else {
      rank.heap_->resources().record_work(stream);
    }
  }
  return stepper_.has_value();
}

}  // namespace tokenferry::internal
