// Opens the transport of a group, and attaches heaps to its proxy.
#include "group/transport_setup.hpp"

#include <algorithm>
#include <format>

#include "bootstrap/agreement.hpp"
#include "transport/loopback/loopback_transport.hpp"
#include "transport/ucx/ucx_transport.hpp"

namespace tokenferry::internal {

TransportConfig TransportConfig::from_env(int rank) {
  const std::string transport = get_env("TOKENFERRY_TRANSPORT");
  if (transport.empty() || transport == "auto") return {};
  if (transport == "ucx") return {Kind::ucx, rank + 1};
  if (transport == "loopback") return {Kind::loopback, rank + 1};
  throw std::invalid_argument(
      std::format("TOKENFERRY_TRANSPORT is \"{}\", but must be auto, loopback or ucx", transport));
}

std::string_view TransportConfig::get_env_value(Kind kind, int shm_domain) {
  switch (kind) {
    case Kind::ucx:
      return shm_domain == 0 ? "auto" : "ucx";
    case Kind::loopback:
      return "loopback";
  }
  std::unreachable();
}

std::shared_ptr<transport::Proxy> start_proxy(const Bootstrap& bootstrap, std::string_view call,
                                              const TransportConfig& transport_config,
                                              const LocalPeers& local_peers, const std::vector<bool>& queued,
                                              const WaitContext& wait_context) {
  const int size = bootstrap.size;
  transport::LoopbackMemory memory{};
  if (transport_config.kind == TransportConfig::Kind::loopback) {
    if (local_peers.get_host_rank_count(0) != size) {
      throw std::invalid_argument("TOKENFERRY_TRANSPORT is loopback, but the ranks are not all on one host");
    }
    const auto segment =
        local_peers.share_segment(bootstrap, call, transport::LoopbackMemory::get_required_bytes(size));
    memory = {segment->base(), segment, [control_segment = wait_context.control_segment](int rank) {
                return control_segment->is_alive(rank);
              }};
  }

  struct TransportInfo {
    transport::JobId job_id;
    size_t address_bytes;
  };
  std::unique_ptr<transport::Transport> transport;
  std::vector<std::byte> address;
  const std::vector<TransportInfo> infos = bootstrap::agree(bootstrap, call, [&] {
    transport = transport_config.kind == TransportConfig::Kind::ucx
                    ? transport::open_ucx(size)
                    : transport::open_loopback(memory, bootstrap.rank, size);
    if (transport_config.decorate_transport)
      transport = transport_config.decorate_transport(std::move(transport));
    address = transport->get_address();
    return TransportInfo{make_random_id(), address.size()};
  });

  address.resize(std::ranges::max(infos, {}, &TransportInfo::address_bytes).address_bytes);
  std::vector<std::byte> addresses(address.size() * size);
  if (!address.empty()) bootstrap.all_gather(address, addresses);

  std::shared_ptr<transport::Proxy> proxy;
  bootstrap::agree(bootstrap, call, [&] {
    for (int peer = 0; peer < size; ++peer) {
      if (queued[peer])
        transport->connect(peer,
                           std::span(addresses).subspan(peer * address.size(), infos[peer].address_bytes));
    }
    proxy = make_fork_safe<transport::Proxy>(std::move(transport), infos[0].job_id, bootstrap.rank, queued,
                                             wait_context.timeout_ns());
  });
  return proxy;
}

Attachment attach(const Bootstrap& bootstrap, std::string_view call,
                  const std::function<std::unique_ptr<transport::HeapEndpoint>()>& make_endpoint) {
  Attachment attachment;
  const std::vector<transport::RemoteRegion> regions = bootstrap::agree(bootstrap, call, [&] {
    attachment.endpoint = make_endpoint();
    return attachment.endpoint->get_remote_region();
  });
  attachment.queues = attachment.endpoint->connect(regions);
  return attachment;
}

}  // namespace tokenferry::internal
