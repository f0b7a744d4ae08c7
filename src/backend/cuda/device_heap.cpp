// Creation of a DeviceHeap, and the host's operations on it.
#include "backend/cuda/device_heap.hpp"

#include <algorithm>

#include "backend/cuda/deferred_release.hpp"
#include "backend/cuda/staging.hpp"
#include "base/poll.hpp"

namespace tokenferry::cuda {

DeviceHeap::DeviceHeap(internal::GroupImpl& group_impl, std::string_view call, int gpu,
                       const std::vector<DeviceInfo>& devices, const Sizes& sizes)
    : resources_(HeapResources::create(gpu)) {
  const DeviceGuard device_guard(gpu);
  const int size = group_impl.size();
  HeapResources& resources = *resources_;

  OffsetAllocator host = internal::make_offset_allocator(size);
  resources.unmap_signals = host.allocate<Signal>(size);
  host_signals_ = host.allocate<Signal>(size);
  resources.host = group_impl.make_heap(call, host.bytes());

  OffsetAllocator device(sizes.bytes);
  const auto bases = device.allocate<std::byte*>(size);
  const auto queues =
      device.allocate<Queue>(group_impl.any_queued() ? int64_t{sizes.rings.queues} * size : 0);
  OffsetAllocator pinned(sizes.pinned_bytes);
  const auto old = pinned.allocate<uint64_t>(1);
  const auto interrupted = pinned.allocate<uint32_t>(1);
  const auto watchdog_flags = pinned.allocate<WatchdogFlags::Peer>(size);
  const auto failure_causes = pinned.allocate<AbortStatus>(size);
  group_impl.agree(call, [&] {
    resources.stream = make_stream();
    resources.work_event = make_event();
    resources.pinned = allocate_pinned(pinned.bytes());
    resources.memory = allocate(device.bytes());
    check(cudaMemsetAsync(resources.memory.get(), 0, sizes.zeroed_bytes, resources.stream.get()),
          "cudaMemsetAsync");
  });
  resources.mapping.map(group_impl, call, gpu, devices, resources.memory.get(), sizes.needs_peer_atomics);

  pinned_ = resources.pinned.get();
  atomic_result_ = old.in(pinned_);
  host_peers_ = resources.host->peers();
  device_peers_ = DevicePeers(host_peers_);  // the control words have the same offsets in all heaps
  device_peers_.bases = bases.in(base());
  device_peers_.failure_causes = failure_causes.in(pinned_);
  device_peers_.watchdog_flags = {interrupted.in(pinned_), watchdog_flags.in(pinned_)};
  group_impl.agree(call, [&] {
    // Loads the kernel now. A later lazy load could block on a running kernel that waits for this one.
    check(launch_heap_command(device_peers_, {}, resources.stream.get()), "launching a kernel");
    copy(bases.in(base()), this->bases(), bases.bytes());
  });

  transport::RingConfig rings = sizes.rings;
  ++rings.queues;  // for the host
  rings.polled = true;
  resources.host_queue = sizes.rings.queues;
  resources.attachment = group_impl.attach(call, [&] { return open_region(sizes); }, rings, allocate_pinned);
  if (group_impl.any_queued()) group_impl.agree(call, [&] { publish_queues(queues); });
  resources.start(device_peers_);
  resources.host->set_abort_listener(
      [&resources](AbortStatus abort_status) { resources.publish_abort(abort_status); });
}

DeviceHeap::~DeviceHeap() {
  resources_->host->close();
  resources_->host->set_abort_listener({});
}

internal::HostHeap& DeviceHeap::host_heap() const { return *resources_->host; }

transport::MemoryRegion DeviceHeap::open_region(const Sizes& sizes) {
  transport::MemoryRegion region{base(),
                                 sizes.bytes,
                                 nullptr,
                                 nullptr,
                                 host_peers_.abort_statuses,
                                 host_peers_.local(host_peers_.sleep_flag)};
  if (sizes.host_mirror_bytes == 0) {
    region.device = make_staging(resources_->gpu);
  } else {
    // The proxy may hold the last reference, and cudaFreeHost waits for all kernels.
    const auto release = [gpu = resources_->gpu](std::byte* host_mirror) {
      release_later([=] {
        const DeviceGuard device_guard(gpu);
        cudaFreeHost(host_mirror);
        return true;
      });
    };
    region.bytes = sizes.host_mirror_bytes;
    region.base = allocate_pinned(region.bytes).release();
    region.keep_alive = std::shared_ptr<std::byte>(region.base, release);
  }
  device_peers_.transport_base = region.base;
  return region;
}

// Kernels keep their queue counters in GPU memory and the host in its own, so they cannot share a queue.
void DeviceHeap::publish_queues(Symmetric<Queue> table) {
  internal::Attachment& attachment = resources_->attachment;
  copy(table.in(base()), attachment.queues.data(), table.bytes());
  device_peers_.queues = table.in(base());
  device_peers_.queue_count = static_cast<int32_t>(table.count / device_peers_.size);
  host_peers_.queues = attachment.queues.data() + table.count;
  host_peers_.remote_abort_status = device_peers_.remote_abort_status =
      attachment.endpoint->remote_abort_status();
}

std::byte* const* DeviceHeap::bases() const { return resources_->mapping.bases().data(); }

bool DeviceHeap::kernel_has_failed() const {
  return std::ranges::any_of(std::span(device_peers_.failure_causes, device_peers_.size),
                             [](AbortStatus& abort_status) {
                               return std::atomic_ref(abort_status).load().cause != FailureCause::none;
                             });
}

void DeviceHeap::check_open() {
  host_heap().check_open();
  if (kernel_has_failed() || resources_->attachment.fault() != Status::ok)
    throw_failure("a kernel's call", 0);
}

void DeviceHeap::throw_failure(std::string_view call, uint64_t round) {
  resources_->failure_thrown = true;
  host_heap().throw_failure(kernel_has_failed() ? device_peers_.failure_causes : host_peers_.failure_causes,
                            call, round, resources_->attachment.fault());
}

void DeviceHeap::copy(void* to, const void* from, int64_t bytes) {
  const DeviceGuard device_guard(resources_->gpu);
  copy_sync(to, from, bytes, resources_->stream.get());
}

// Uses a new stream, since after a close the heap's own stream waits for the enqueued rounds.
void DeviceHeap::copy_unordered(void* to, const void* from, int64_t bytes) {
  const DeviceGuard device_guard(resources_->gpu);
  copy_sync(to, from, bytes, make_stream().get());
}

void DeviceHeap::run_command(const HeapCommand& command, std::string_view call, uint64_t round) {
  const DeviceGuard device_guard(resources_->gpu);
  const cudaError_t error = launch_heap_command(device_peers_, command, resources_->stream.get());
  if (error != cudaSuccess) resources_->report_device_failure();
  check(error, "launching a kernel");
  synchronize(resources_->stream.get(), call, round);
  if (kernel_has_failed()) throw_failure(call, round);
}

void DeviceHeap::store_signal(Symmetric<Signal> word, uint64_t epoch, int peer) {
  run_command({HeapCommand::Kind::signal, word, epoch, peer}, "signal", epoch);
}

uint64_t DeviceHeap::execute_atomic(const Atomic& atomic, void* word) {
  const std::lock_guard lock(atomic_mutex_);
  run_command({.kind = HeapCommand::Kind::atomic, .atomic = atomic, .target = word, .old = atomic_result_},
              "an atomic", 0);
  return *atomic_result_;
}

void DeviceHeap::wait(Symmetric<Signal> word, uint64_t epoch, int writer) {
  check_open();
  run_command({HeapCommand::Kind::wait, word, epoch, writer}, "wait", epoch);
}

void DeviceHeap::barrier(std::string_view call) {
  check_open();
  ++barrier_count_;
  if (!host_peers_.quiet()) throw_failure(call, barrier_count_);
  run_command({HeapCommand::Kind::barrier}, call, barrier_count_);
  host_heap().flush_sends();
}

// The kernels enforce the timeout and detect peer failures, so this only checks for interrupts and shutdown.
void DeviceHeap::synchronize(cudaStream_t stream, std::string_view call, uint64_t round) {
  constexpr int64_t kSpinNs = 5'000'000;
  const Peers& host_peers = host_heap().peers();
  int64_t probed_ns = 0;
  cudaError_t state = cudaSuccess;
  poll_until({.spin_ns = kSpinNs}, [&](int64_t elapsed_ns) {
    state = cudaStreamQuery(stream);
    if (state != cudaErrorNotReady) return true;
    if (elapsed_ns - probed_ns < kProbeIntervalNs) return false;
    probed_ns = elapsed_ns;
    return host_peers.is_shut_down() || HostWaitPolicy(host_peers).interrupted();
  });
  if (state == cudaErrorNotReady) {
    std::atomic_ref(*device_peers_.watchdog_flags.interrupted).store(1);
    resources_->failure_thrown = true;
    host_heap().throw_failure(call, round);
  }
  if (state != cudaSuccess) resources_->report_device_failure();
  check(state, "the stream's work");
}

}  // namespace tokenferry::cuda
