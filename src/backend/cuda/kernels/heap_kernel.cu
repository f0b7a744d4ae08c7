// The kernel that executes a HeapCommand.
#include "backend/cuda/kernels/heap_kernel.hpp"
#include "backend/cuda/kernels/launch.cuh"
#include "tokenferry/kernel/device.cuh"

namespace tokenferry::cuda {
namespace {

// A failed wait records its cause in `peers.failure_causes`.
__global__ void run_heap_command(const DevicePeers peers, const HeapCommand command) {
  using Kind = HeapCommand::Kind;
  if (command.kind == Kind::signal) peers.store_signal(command.word, command.epoch, command.peer);
  if (command.kind == Kind::wait) static_cast<void>(peers.wait(command.word, command.epoch, command.peer));
  if (command.kind == Kind::barrier) static_cast<void>(peers.barrier());
  if (command.kind == Kind::atomic) *command.old = command.atomic.apply(command.target);
  if (command.kind == Kind::publish_abort) peers.publish_abort(command.abort_status);
  if (command.kind == Kind::mask) mask<DeviceWaitPolicy>(peers, command.peer);
}

}  // namespace

cudaError_t launch_heap_command(const DevicePeers& peers, const HeapCommand& command, cudaStream_t stream) {
  return launch(run_heap_command, dim3(1), 1, 0, stream, peers, command);
}

}  // namespace tokenferry::cuda
