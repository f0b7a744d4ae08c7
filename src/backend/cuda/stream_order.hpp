// Keeps the kernels of one exchange in call order, whichever streams they are launched on.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <vector>

#include "backend/cuda/capture.hpp"
#include "backend/cuda/kernels/grid.hpp"

namespace tokenferry::cuda {

class StreamOrder {
 public:
  // Makes `stream` wait for the other streams that have received work of the exchange since the last call.
  void order_stream(cudaStream_t stream);
  // Adds `streams` to the set that the next call outside a capture waits for. Thread-safe.
  void add_streams(std::span<const cudaStream_t> streams);

  // Calls `launch` with the ids of a new kernel on `stream`. In a graph, or if it `continues` a round,
  // nothing may run between the previous kernel and this one.
  void launch_next(cudaStream_t stream, bool continues, const std::function<void(LaunchIds)>& launch);

 private:
  // The work outside captures, or that of one capture. A stream can wait only for streams of its own
  // timeline.
  struct Timeline {
    std::weak_ptr<Capture> capture;
    std::vector<cudaStream_t> streams;
    uint64_t latest_id = 0;
  };

  Timeline& get_timeline(cudaStream_t stream);

  OwnedEvent event_ = make_event();
  std::mutex mutex_;
  Timeline eager_;
  std::map<uint64_t, Timeline> captures_;
  std::mt19937_64 id_generator_;  // NOLINT(bugprone-random-generator-seed): they only have to differ
};

// Calls `launch` so that its kernel runs after all kernels launched this way on `gpu`, which must be current.
// Kernels that wait for peers must start in the same order on all GPUs unless they can all be co-resident.
void launch_in_call_order(int gpu, cudaStream_t stream, const std::function<void()>& launch);

}  // namespace tokenferry::cuda
