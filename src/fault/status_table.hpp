// A table in which each rank of a group publishes its latest value for each of a few topics.
//
// Unlike a heap it never fails and never waits for a peer, so it remains usable after the heaps have failed.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "memory/segment.hpp"
#include "transport/proxy.hpp"

namespace tokenferry::internal {

// A reader that sees a value of one topic also sees the values published earlier for all preceding topics.
enum class Topic : uint32_t { exclusion_set, even_chunk, odd_chunk, rank_status };

class StatusTable {
 public:
  static constexpr int64_t kMaxValueBytes = 1024;

  // One rank's value for one topic, in shared memory. It is double-buffered: the writer fills the inactive
  // buffer, so a writer that dies or is suspended blocks no reader.
  struct StatusSlot {
    struct Buffer {
      uint64_t published_ns;  // by the wall clock, which all containers of a host share
      std::array<uint64_t, kMaxValueBytes / sizeof(uint64_t)> words;
    };
    uint64_t version;
    std::array<Buffer, 2> buffers;
  };
  using StatusSlots = std::array<StatusSlot, transport::kTopicCount>;

  template <class T>
  struct Entry {
    T value;
    int64_t age_ns;
  };

  // `slots` ([size]) point into `control_segment`. They are null for queued peers, which `proxy` reaches.
  StatusTable(int rank, std::vector<StatusSlots*> slots, std::shared_ptr<const Segment> control_segment,
              std::shared_ptr<transport::Proxy> proxy)
      : rank_(rank),
        slots_(std::move(slots)),
        control_segment_(std::move(control_segment)),
        proxy_(std::move(proxy)) {}

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(slots_.size()); }

  template <class T>
  void publish(Topic topic, const T& value) {
    static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= kMaxValueBytes);
    write_bytes(topic, transport::as_byte_span(value));
  }
  // Empty until `rank` first publishes `topic`.
  template <class T>
  std::optional<Entry<T>> read(Topic topic, int rank) const {
    Entry<T> entry{};
    return read_bytes(topic, rank, std::as_writable_bytes(std::span(&entry.value, 1)), entry.age_ns)
               ? std::optional(entry)
               : std::nullopt;
  }

  // The values that a dead rank published remain readable.
  bool is_dead(int rank) const {
    return slots_[rank] != nullptr ? !control_segment_->is_alive(rank) : proxy_->is_lost(rank);
  }
  // Unlike is_dead(), false for a rank that may only be unreachable.
  bool is_exit_confirmed(int rank) const {
    return slots_[rank] != nullptr ? is_dead(rank) : proxy_->is_exit_confirmed(rank);
  }
  // How long a queued peer has not acknowledged a status update; 0 for a mapped peer.
  int64_t get_unresponsive_ns(int rank) const {
    return slots_[rank] != nullptr ? 0 : proxy_->get_unresponsive_ns(rank);
  }

 private:
  void write_bytes(Topic topic, transport::Bytes bytes);
  bool read_bytes(Topic topic, int rank, std::span<std::byte> to, int64_t& age_ns) const;

  int rank_;
  std::vector<StatusSlots*> slots_;
  std::shared_ptr<const Segment> control_segment_;
  std::shared_ptr<transport::Proxy> proxy_;
  std::mutex mutex_;  // serializes writers
};

}  // namespace tokenferry::internal
