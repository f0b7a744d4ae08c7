// The owner of a Heap in Python. Symmetric arrays are passed as byte offsets, which the Heap validates.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string_view>

#include "bindings.hpp"
#include "tokenferry/heap.hpp"

namespace tokenferry::python {

// Returns the two's complement of `value`, which must be an integer in [min_value, max_value], where
// min_value <= 0. `name` is the argument's name in errors.
uint64_t parse_integer_bits(const char* name, nb::handle value, int64_t min_value, uint64_t max_value);

// Keeps a contiguous NumPy array or DLPack capsule alive.
class Buffer {
 public:
  Buffer(nb::handle array, bool writable);

  std::span<std::byte> bytes() const { return bytes_; }
  Symmetric<std::byte> make_symmetric(int64_t offset_bytes) const {
    return {offset_bytes, std::ssize(bytes_)};
  }

 private:
  nb::object array_;
  nb::ndarray<> tensor_;
  std::span<std::byte> bytes_;
};

// The GIL guards its members.
class HeapOwner {
 public:
  HeapOwner(const Group& group, int64_t bytes, Device device);
  HeapOwner(const HeapOwner&) = delete;
  HeapOwner& operator=(const HeapOwner&) = delete;
  // Views may keep the heap alive, so close it to stop its transfers before their buffers are released.
  ~HeapOwner() { heap_->close(); }

  const Heap& heap() const { return *heap_; }
  int parse_rank(const char* name, nb::handle value) const {
    return static_cast<int>(parse_integer_bits(name, value, 0, group_.size() - 1));
  }
  bool is_queued(int peer) const { return heap_->at(empty_allocation_, peer).data() == nullptr; }

  // Collective. Returns the byte offset. All ranks must pass the same `description`.
  int64_t allocate(int64_t bytes, std::string_view description);
  // Returns `peer`'s copy of `object` as a NumPy array, or on a GPU a DLPack capsule; None if `peer` is
  // queued.
  nb::object view(Symmetric<std::byte> object, int peer) const;

  // Runs `call`, which transfers `bytes` to or from `peer`. A small transfer to a mapped CPU peer keeps the
  // GIL, since releasing it would take longer than the copy.
  template <class Call>
  auto call_on_peer(int peer, size_t bytes, Call call) const {
    std::optional<GilRelease> released;
    if (bytes > kMaxBytesWithGil || is_queued(peer) || heap_->device().is_cuda()) released.emplace();
    heap_->check();
    return call(*heap_);
  }

  // Keeps the buffer of a non-blocking transfer alive until complete_transfers().
  void retain_buffer(Buffer buffer, int peer);
  bool has_unfinished_transfers() const { return !retained_buffers_.empty(); }
  // Runs `call`, which must complete all earlier transfers, and then releases their buffers.
  void complete_transfers(void (Heap::*call)() const);

 private:
  static constexpr size_t kMaxBytesWithGil = 64 << 10;

  Group group_;
  std::shared_ptr<Heap> heap_;
  Symmetric<std::byte> empty_allocation_;        // its address is null exactly for queued peers
  std::map<uint64_t, Buffer> retained_buffers_;  // keyed by the transfer's sequence number
  uint64_t started_count_ = 0;
};

void bind_atomics(nb::class_<HeapOwner>& owner);

}  // namespace tokenferry::python
