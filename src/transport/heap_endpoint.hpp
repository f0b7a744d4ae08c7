// A heap's endpoint in the proxy: its registered region, and its queue pairs to the same heap on each peer.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "transport/proxy.hpp"

namespace tokenferry::transport {

struct RingConfig {
  int32_t queues = 1;  // for each queued peer
  int32_t depth = 256;
  uint64_t initial_ring_index = 0;
  bool polled = false;  // a GPU rings the doorbells, so the proxy thread must poll them
};

class HeapEndpoint {
 public:
  // Returns zeroed host memory that the producers can access, aligned to kCacheLinePairBytes.
  using Allocate = std::function<std::shared_ptr<std::byte>(int64_t bytes)>;
  static std::shared_ptr<std::byte> allocate_host_memory(int64_t bytes);

  // Registers `region`. Peers may access it as soon as they have its key.
  HeapEndpoint(std::shared_ptr<Proxy> proxy, MemoryRegion region, const RingConfig& ring_config,
               const Allocate& allocate = allocate_host_memory);
  HeapEndpoint(const HeapEndpoint&) = delete;
  HeapEndpoint& operator=(const HeapEndpoint&) = delete;
  ~HeapEndpoint();

  RemoteRegion get_remote_region() const { return {local_region_.key, local_region_.region.bytes}; }
  // Takes each rank's get_remote_region(), and returns the table for Peers::queues: [ring_config.queues,
  // size].
  std::vector<Queue> connect(std::span<const RemoteRegion> regions);

  // Closes queue `index` to every peer. Afterwards the proxy accesses no caller-owned buffer of those queues.
  void finish_queue(int32_t index);

  AbortStatus* remote_abort_status() const { return local_region_.remote_abort_status; }
  // The first error caused by an invalid send entry, or Status::ok.
  Status fault() const { return local_region_.fault.load(std::memory_order_relaxed); }

 private:
  std::shared_ptr<Proxy> proxy_;
  RingConfig ring_config_;
  std::shared_ptr<std::byte> memory_;
  LocalRegion local_region_;
  std::deque<QueuePair> pairs_;  // [queues, queued peers]
};

}  // namespace tokenferry::transport
