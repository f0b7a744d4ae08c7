// Allocates a heap's rings, and registers them and the heap with the proxy.
#include "transport/heap_endpoint.hpp"

#include <sys/mman.h>

#include <random>

#include "base/offset_allocator.hpp"

namespace tokenferry::transport {

std::shared_ptr<std::byte> HeapEndpoint::allocate_host_memory(int64_t bytes) {
  void* memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<std::byte*>(memory), [bytes](std::byte* mapping) { ::munmap(mapping, bytes); }};
}

HeapEndpoint::HeapEndpoint(std::shared_ptr<Proxy> proxy, MemoryRegion region, const RingConfig& ring_config,
                           const Allocate& allocate)
    : proxy_(std::move(proxy)), ring_config_(ring_config) {
  const int64_t count = ring_config.queues * std::ssize(proxy_->active_connections_);
  OffsetAllocator offsets;
  const auto remote_abort_status = offsets.allocate<AbortStatus>(1);
  // Contiguous, since every poll reads them all.
  const auto send_doorbells = offsets.allocate<uint64_t>(count);
  const auto completion_doorbells = offsets.allocate<uint64_t>(count);
  const auto entries = offsets.allocate<QueueFormat::SendEntry>(count * ring_config.depth);
  const auto completions = offsets.allocate<QueueFormat::CompletionEntry>(count * ring_config.depth);
  const auto slots = offsets.allocate<Slot>(count * ring_config.depth);
  memory_ = allocate(offsets.bytes());
  std::byte* base = memory_.get();
  for (int64_t i = 0; i < count; ++i) {
    const int64_t first = i * ring_config.depth;
    const Rings rings{entries[first].in(base),
                      completions[first].in(base),
                      slots[first].in(base),
                      send_doorbells[i].in(base),
                      completion_doorbells[i].in(base),
                      static_cast<uint64_t>(ring_config.depth),
                      static_cast<uint32_t>(i)};
    pairs_.push_back({RingServer(rings, ring_config.initial_ring_index), &local_region_});
  }
  local_region_.region = std::move(region);
  local_region_.remote_abort_status = remote_abort_status.in(base);

  // Keys are random, so that a late request for a destroyed heap does not match another heap.
  std::random_device random;
  const std::lock_guard lock(proxy_->mutex_);
  do {
    local_region_.key = random();
  } while (local_region_.key <= kRawPointerKey ||
           !proxy_->regions_.try_emplace(local_region_.key, local_region_.region).second);
  proxy_->local_regions_.push_back(&local_region_);
  for (int64_t i = 0; i < count; ++i)
    proxy_->active_connections_[i % proxy_->active_connections_.size()]->requester().attach(pairs_[i]);
  proxy_->polled_endpoint_count_ += ring_config_.polled ? 1 : 0;
  proxy_->notify();
}

HeapEndpoint::~HeapEndpoint() {
  const std::lock_guard lock(proxy_->mutex_);
  const AbortStatus remote_abort_status = std::atomic_ref(*local_region_.remote_abort_status).load();
  proxy_->publish_abort(local_region_, remote_abort_status.cause != FailureCause::none
                                           ? remote_abort_status
                                           : AbortStatus{FailureCause::closed, proxy_->rank()});
  for (Connection* connection : proxy_->active_connections_) connection->requester().detach(local_region_);
  proxy_->regions_.erase(local_region_.key);
  std::erase(proxy_->local_regions_, &local_region_);
  proxy_->polled_endpoint_count_ -= ring_config_.polled ? 1 : 0;
  proxy_->notify();
}

void HeapEndpoint::finish_queue(int32_t index) {
  const std::lock_guard lock(proxy_->mutex_);
  const std::vector<Connection*>& connections = proxy_->active_connections_;
  for (size_t i = 0; i < connections.size(); ++i)
    connections[i]->requester().finish_queue(pairs_[index * connections.size() + i]);
}

std::vector<Queue> HeapEndpoint::connect(std::span<const RemoteRegion> regions) {
  const std::lock_guard lock(proxy_->mutex_);
  std::vector<Queue> table(ring_config_.queues * regions.size());
  auto pair = pairs_.begin();
  for (size_t i = 0; i < table.size(); ++i) {
    const auto peer = static_cast<int>(i % regions.size());
    if (!proxy_->queued(peer)) continue;
    pair->remote = regions[peer];
    table[i] = Queue(pair->server.rings(), pair->remote.key, ring_config_.initial_ring_index);
    ++pair;
  }
  return table;
}

}  // namespace tokenferry::transport
