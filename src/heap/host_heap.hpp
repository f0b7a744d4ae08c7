// One rank's handle to a symmetric heap in host memory.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "base/offset_allocator.hpp"
#include "fault/wait_context.hpp"
#include "group/transport_setup.hpp"
#include "heap/heap_interface.hpp"

namespace tokenferry::internal {

// Every heap starts with the control words of Peers. Returns an allocator for the offsets after them.
OffsetAllocator make_offset_allocator(int size);

class HostHeap final : public HeapInterface {
 public:
  HostHeap(std::shared_ptr<const Segment> segment, std::vector<std::byte*> bases, int rank,
           WaitContext wait_context);
  ~HostHeap() override;

  // Used during setup, if any peer is queued.
  transport::MemoryRegion get_region(int64_t bytes) const;
  void set_attachment(Attachment attachment);

  std::byte* const* bases() const override { return bases_.data(); }
  const HostPeers& peers() const override { return peers_; }
  void check_open() override {
    if (fork_guard_.is_forked_child() || peers_.is_shut_down() || attachment_.fault() != Status::ok)
      throw_unusable();
  }
  [[noreturn]] void throw_failure(std::string_view call, uint64_t round) override;
  void close() override;
  void copy(void* to, const void* from, int64_t bytes) override;
  void store_signal(Symmetric<Signal> word, uint64_t epoch, int peer) override {
    peers_.store_signal(word, epoch, peer);
  }
  uint64_t execute_atomic(const Atomic& atomic, void* word) override { return atomic.apply(word); }
  void wait(Symmetric<Signal> word, uint64_t epoch, int writer) override;
  void barrier(std::string_view call) override;

  std::byte* base() const { return bases_[peers_.rank]; }
  // Releases pages of this rank's heap to the operating system.
  void discard(int64_t offset_bytes, int64_t bytes) const {
    Segment::discard({base() + offset_bytes, static_cast<size_t>(bytes)});
  }
  const std::shared_ptr<Mapping>& mapping() const { return segment_->mapping(); }
  // Waits until the transport has sent all posted work, or stops making progress.
  void flush_sends() const {
    if (wait_context_.proxy) wait_context_.proxy->flush_sends();
  }
  // Lets the proxy thread continue the transfers while the caller does other work.
  void yield_to_proxy_thread() const {
    if (wait_context_.proxy) wait_context_.proxy->yield_to_proxy_thread(true);
  }
  // Whether the transport has finished reading the send buffers in all heaps of the group.
  bool is_drained() const { return !wait_context_.proxy || wait_context_.proxy->is_drained(); }

  // Throws the error that waits on another Peers view recorded in `failure_causes` ([size]), and stores it as
  // this heap's failure. Later calls rethrow it.
  [[noreturn]] void throw_failure(AbortStatus* failure_causes, std::string_view call, uint64_t round,
                                  Status fault);
  // `listener` runs when this rank closes the heap or fails, on the closing or failing thread.
  void set_abort_listener(std::function<void(AbortStatus)> listener);

 private:
  [[noreturn]] void throw_unusable();

  std::shared_ptr<const Segment> segment_;
  WaitContext wait_context_;
  std::vector<std::byte*> bases_;
  std::vector<AbortStatus> failure_causes_;
  Attachment attachment_;
  HostPeers peers_{};
  ForkGuard fork_guard_;
  std::mutex mutex_;
  std::exception_ptr failure_;
  std::function<void(AbortStatus)> listener_;
};

}  // namespace tokenferry::internal
