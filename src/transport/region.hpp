// Registered memory regions, and the validation of accesses to them.
#pragma once

#include <cstring>
#include <memory>

#include "tokenferry/kernel/detail/symmetric.hpp"
#include "transport/transport.hpp"

namespace tokenferry::transport {

// The proxy's access to memory that the host cannot address. Operations take effect in order, and return
// false for an invalid address. None may wait for a kernel, because the kernel may be waiting for the proxy.
class DeviceMemory {
 public:
  DeviceMemory() = default;
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;
  virtual ~DeviceMemory() = default;

  // `to` is valid after the next synchronize().
  virtual bool read(std::byte* to, const std::byte* from, int64_t bytes) = 0;
  // `from` may be reused on return.
  virtual bool write(std::byte* to, Bytes from) = 0;
  virtual bool execute_atomic(const Atomic& atomic, std::byte* word, uint64_t& old) = 0;
  // Waits for all earlier operations. Returns false if the device has failed.
  virtual bool synchronize() = 0;
};

// One rank's heap.
struct MemoryRegion {
  std::byte* base = nullptr;
  int64_t bytes = 0;
  KeepAlive keep_alive{};                   // owns the memory, if it is host memory
  std::shared_ptr<DeviceMemory> device{};   // null for host memory
  Symmetric<AbortStatus> abort_statuses{};  // [size] receives the peers' abort statuses
  uint32_t* sleep_flag = nullptr;           // Peers::sleep_flag, in host memory
};

// A region as its peers address it.
struct RemoteRegion {
  uint32_t key = 0;
  int64_t bytes = 0;
};

inline bool is_in_bounds(uint64_t address, uint64_t bytes, uint64_t region_bytes) {
  return address <= region_bytes && bytes <= region_bytes - address;
}

// Both sides validate: the requester so that no entry runs after an invalid one, and the responder because it
// does not trust its peers.
inline Status validate_access(MemoryAddress target, uint32_t bytes, bool atomic, const RemoteRegion& region) {
  if (target.key != region.key || !is_in_bounds(target.address, bytes, region.bytes))
    return Status::remote_access_error;
  const bool aligned = (bytes == 4 || bytes == 8) && (target.address & (bytes - 1)) == 0;
  return atomic && !aligned ? Status::misaligned_atomic : Status::ok;
}

}  // namespace tokenferry::transport
