// Selects which peers are queued, and the transport that reaches them.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "transport/transport.hpp"

namespace tokenferry::internal {

// Users set it through TOKENFERRY_TRANSPORT.
struct TransportConfig {
  enum class Kind { ucx, loopback };

  static TransportConfig from_env(int rank);
  // The value of TOKENFERRY_TRANSPORT that selects `kind` and `shm_domain`.
  static std::string_view get_env_value(Kind kind, int shm_domain);

  Kind kind = Kind::ucx;
  // Two ranks map each other's heaps only if they are local peers and have the same `shm_domain`.
  int shm_domain = 0;
  // For tests: `decorate_transport` decorates the transport, and `initial_ring_index` starts the rings just
  // before a wraparound.
  std::function<std::unique_ptr<transport::Transport>(std::unique_ptr<transport::Transport>)>
      decorate_transport{};
  uint64_t initial_ring_index = 0;
};

}  // namespace tokenferry::internal
