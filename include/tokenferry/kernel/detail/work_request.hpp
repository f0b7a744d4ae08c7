// Work requests and completions, independent of any NIC's descriptor format.
#pragma once

#include <cstdint>

#include "tokenferry/kernel/detail/atomics.hpp"

namespace tokenferry {

// A byte offset `address` in the memory region `key`.
struct MemoryAddress {
  uint32_t key;
  uint64_t address;
};

// Keys of the local memory regions. None is valid as a remote key.
inline constexpr uint32_t kHeapKey = 1;        // the local heap; sent without a copy
inline constexpr uint32_t kSlotsKey = 2;       // the ring's slots
inline constexpr uint32_t kRawPointerKey = 3;  // the caller's whole address space

struct WorkRequest {
  enum class Verb : uint8_t { write, read, atomic };

  Verb verb = Verb::write;
  bool fenced = false;     // executes after all earlier requests of its queue
  bool signalled = false;  // generates a completion
  uint32_t bytes = 0;
  MemoryAddress remote{};
  MemoryAddress local{};  // for an atomic, receives the result
  Atomic atomic{};
};

enum class Status : uint8_t {
  ok = 0,
  misaligned_atomic = 0x89,
  timeout = 0xa2,  // the peer is unreachable
  remote_access_error = 0xa5,
  local_protection_error = 0xa7,
  bad_format = 0xab,
  flushed = 0xff  // an earlier entry failed, or either rank has shut down
};

// True if the request was invalid; false for success and for the loss of a rank.
TOKENFERRY_HD bool is_request_error(Status status) {
  return status != Status::ok && status != Status::timeout && status != Status::flushed;
}

struct Completion {
  Status status;
  uint64_t entry;  // this entry and all earlier ones retire
};

}  // namespace tokenferry
