// Orders an exchange's kernels across streams with events.
#include "backend/cuda/stream_order.hpp"

#include <algorithm>

namespace tokenferry::cuda {

StreamOrder::Timeline& StreamOrder::get_timeline(cudaStream_t stream) {
  const std::shared_ptr<Capture> capture = Capture::find(stream);
  if (!capture) return eager_;
  std::erase_if(captures_, [](const auto& entry) { return entry.second.capture.expired(); });
  return captures_.try_emplace(capture->id(), capture).first->second;
}

void StreamOrder::order_stream(cudaStream_t stream) {
  const std::lock_guard lock(mutex_);
  Timeline& timeline = get_timeline(stream);
  for (cudaStream_t other : timeline.streams) {
    if (other == stream) continue;
    // Waiting for an event of a capturing stream would add `stream` to that capture.
    if (&timeline == &eager_ && is_capturing(other)) {
      throw std::invalid_argument(
          "this call must follow earlier work of a stream that is now being captured: make it after the "
          "capture");
    }
    check(cudaEventRecord(event_.get(), other), "cudaEventRecord");
    check(cudaStreamWaitEvent(stream, event_.get(), 0), "cudaStreamWaitEvent");
  }
  timeline.streams = {stream};
}

void StreamOrder::add_streams(std::span<const cudaStream_t> streams) {
  const std::lock_guard lock(mutex_);
  for (cudaStream_t stream : streams) {
    if (!std::ranges::contains(eager_.streams, stream)) eager_.streams.push_back(stream);
  }
}

void StreamOrder::launch_next(cudaStream_t stream, bool continues,
                              const std::function<void(LaunchIds)>& launch) {
  std::unique_lock lock(mutex_);
  Timeline& timeline = get_timeline(stream);
  const LaunchIds launch_ids{LaunchIds::make_id(id_generator_()),
                             continues || &timeline != &eager_ ? timeline.latest_id : 0};
  lock.unlock();  // a launch may block; calls do not overlap, so `timeline` stays valid
  launch(launch_ids);
  timeline.latest_id = launch_ids.own;
}

void launch_in_call_order(int gpu, cudaStream_t stream, const std::function<void()>& launch) {
  // One lock for each GPU: with CUDA_LAUNCH_BLOCKING a launch returns only once its peers have launched too.
  struct LaunchQueue {
    std::mutex mutex;
    OwnedEvent latest = make_event();
  };
  static std::mutex mutex;
  // Never destroyed: the driver may shut down first.
  static auto* const queues = new std::map<int, LaunchQueue>;
  std::unique_lock lookup(mutex);
  LaunchQueue& queue = (*queues)[gpu];
  lookup.unlock();

  const std::lock_guard lock(queue.mutex);
  check(cudaStreamWaitEvent(stream, queue.latest.get(), 0), "cudaStreamWaitEvent");
  launch();
  check(cudaEventRecord(queue.latest.get(), stream), "cudaEventRecord");
}

}  // namespace tokenferry::cuda
