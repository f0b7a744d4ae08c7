// Collective transport setup. For a group: opens a transport, exchanges addresses, connects, and starts the
// proxy. For a heap: registers its memory, exchanges keys, and creates the queues.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "fault/wait_context.hpp"
#include "group/local_peers.hpp"
#include "group/transport_config.hpp"
#include "transport/heap_endpoint.hpp"

namespace tokenferry::internal {

// Collective. `queued` ([size]) is true for the peers whose heaps this rank does not map.
std::shared_ptr<transport::Proxy> start_proxy(const Bootstrap& bootstrap, std::string_view call,
                                              const TransportConfig& transport_config,
                                              const LocalPeers& local_peers, const std::vector<bool>& queued,
                                              const WaitContext& wait_context);

// A heap's connection to the proxy. Empty if all peers are mapped.
struct Attachment {
  std::unique_ptr<transport::HeapEndpoint> endpoint;
  std::vector<Queue> queues;  // [RingConfig::queues, size]

  Status fault() const { return endpoint ? endpoint->fault() : Status::ok; }
};

// Collective.
Attachment attach(const Bootstrap& bootstrap, std::string_view call,
                  const std::function<std::unique_ptr<transport::HeapEndpoint>()>& make_endpoint);

}  // namespace tokenferry::internal
