// Reads and writes status slots with a sequence counter, and forwards them to queued peers.
#include "fault/status_table.hpp"

#include <atomic>

namespace tokenferry::internal {
namespace {

using Buffer = StatusTable::StatusSlot::Buffer;

// Sequentially consistent, so a reader that has seen part of a newer value also sees the new `version`.
void copy_buffer(Buffer& to, Buffer& from, size_t bytes) {
  std::atomic_ref(to.published_ns).store(std::atomic_ref(from.published_ns).load());
  for (size_t i = 0; i * sizeof(uint64_t) < bytes; ++i)
    std::atomic_ref(to.words.at(i)).store(std::atomic_ref(from.words.at(i)).load());
}

}  // namespace

void StatusTable::write_bytes(Topic topic, transport::Bytes bytes) {
  Buffer buffer{static_cast<uint64_t>(get_wall_ns()), {}};
  std::memcpy(buffer.words.data(), bytes.data(), bytes.size());
  StatusSlot& slot = slots_[rank_]->at(static_cast<size_t>(topic));
  const std::lock_guard lock(mutex_);
  const uint64_t version = std::atomic_ref(slot.version).load() + 1;
  copy_buffer(slot.buffers.at(version % 2), buffer, bytes.size());
  std::atomic_ref(slot.version).store(version);
  if (proxy_) proxy_->publish_status(static_cast<uint32_t>(topic), bytes);
}

bool StatusTable::read_bytes(Topic topic, int rank, std::span<std::byte> to, int64_t& age_ns) const {
  if (slots_[rank] == nullptr) {
    const transport::ReceivedStatus status = proxy_->get_received_status(static_cast<uint32_t>(topic), rank);
    if (status.bytes.size() != to.size()) return false;
    std::ranges::copy(status.bytes, to.begin());
    age_ns = get_steady_ns() - status.received_ns;
    return true;
  }
  StatusSlot& slot = slots_[rank]->at(static_cast<size_t>(topic));
  Buffer buffer{};
  uint64_t version = 0;
  while (version != std::atomic_ref(slot.version).load()) {
    version = std::atomic_ref(slot.version).load();
    copy_buffer(buffer, slot.buffers.at(version % 2), to.size());
  }
  std::memcpy(to.data(), buffer.words.data(), to.size());
  age_ns = get_wall_ns() - static_cast<int64_t>(buffer.published_ns);
  return version != 0;
}

}  // namespace tokenferry::internal
