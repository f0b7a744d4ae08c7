// The shared-memory transport: framing, ring buffers and futex wakeups.
#include "transport/loopback/loopback_transport.hpp"

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>

#include "base/posix.hpp"
#include "tokenferry/kernel/detail/wait.hpp"

namespace tokenferry::transport {
namespace {

constexpr int64_t kRingBytes = 256 << 10;

struct FrameHeader {
  PacketHeader header;
  int64_t bytes;  // of the body that follows

  int64_t get_frame_bytes() const { return round_up(int64_t{sizeof(FrameHeader)} + bytes, 64); }
};

struct alignas(kCacheLinePairBytes) Cursor {
  int64_t bytes;

  // Each side's store pairs with the other side's load. Sequential consistency orders them with `sleep_flag`.
  int64_t load() { return std::atomic_ref(bytes).load(); }
  void store(int64_t value) { std::atomic_ref(bytes).store(value); }
};

// A frame that starts within kRingBytes may extend into the extra space after it, so no frame wraps around.
struct ByteRing {
  Cursor written;
  Cursor read;
  std::array<std::byte, kRingBytes + sizeof(FrameHeader) + kMaxBatchBytes> data;

  std::byte* at(int64_t cursor) { return data.data() + cursor % kRingBytes; }
};

struct alignas(kCacheLinePairBytes) Doorbell {
  uint32_t sleep_flag;
};

class LoopbackTransport final : public Transport {
 public:
  LoopbackTransport(LoopbackMemory memory, int rank, int size)
      : memory_(std::move(memory)), rank_(rank), size_(size) {}

  std::vector<std::byte> get_address() const override { return {}; }
  void connect(int peer, Bytes) override { send_queues_[peer]; }
  void set_callbacks(Callbacks callbacks) override { callbacks_ = std::move(callbacks); }
  std::string describe_path(int) const override { return "loopback"; }
  int64_t get_packet_bytes(int) const override { return kMaxBatchBytes; }

  void send(int peer, OutgoingPacket packet) override {
    const auto send_queue = send_queues_.find(peer);
    if (send_queue == send_queues_.end()) return;
    send_queue->second.push_back(std::move(packet));
    transmit(peer, send_queue->second);
  }

  bool progress() override {
    bool progressed = false;
    for (auto& [peer, send_queue] : send_queues_) {
      progressed |= receive(peer);
      progressed |= transmit(peer, send_queue);
    }
    if (!progressed && get_steady_ns() - probed_ns_ >= kProbeIntervalNs) drop_dead_peers();
    return progressed;
  }

  bool prepare_sleep() override {
    std::atomic_ref(get_sleep_flag(rank_)).store(1);
    return !woken_.exchange(false) && std::ranges::none_of(send_queues_, [&](const auto& entry) {
      const auto& [peer, send_queue] = entry;
      return get_ring(peer, rank_).written.load() != get_ring(peer, rank_).read.load() ||
             (!send_queue.empty() && has_capacity(peer, *send_queue.front()));
    });
  }
  void sleep(int64_t timeout_ns) override { sleep_while_set(get_sleep_flag(rank_), timeout_ns); }
  void wake() override {
    woken_ = true;
    wake_rank(rank_);
  }

 private:
  uint32_t& get_sleep_flag(int rank) const {
    return reinterpret_cast<Doorbell*>(memory_.base)[rank].sleep_flag;
  }
  ByteRing& get_ring(int from, int to) const {
    return reinterpret_cast<ByteRing*>(memory_.base + size_ * sizeof(Doorbell))[int64_t{to} * size_ + from];
  }
  void wake_rank(int rank) const {
    if (std::atomic_ref(get_sleep_flag(rank)).load() != 0) wake_sleepers(get_sleep_flag(rank));
  }
  static FrameHeader make_frame_header(const Packet& packet) {
    return {packet.header, std::ssize(packet.body)};
  }
  bool has_capacity(int peer, const Packet& packet) const {
    ByteRing& out = get_ring(rank_, peer);
    return out.written.load() + make_frame_header(packet).get_frame_bytes() - out.read.load() <= kRingBytes;
  }

  bool transmit(int peer, std::deque<OutgoingPacket>& send_queue) {
    bool progressed = false;
    for (; !send_queue.empty() && has_capacity(peer, *send_queue.front()); send_queue.pop_front()) {
      ByteRing& out = get_ring(rank_, peer);
      const int64_t written = out.written.load();
      const FrameHeader frame = make_frame_header(*send_queue.front());
      std::memcpy(out.at(written), &frame, sizeof(frame));
      std::copy_n(send_queue.front()->body.data(), frame.bytes, out.at(written) + sizeof(frame));
      out.written.store(written + frame.get_frame_bytes());
      progressed = true;
    }
    if (progressed) wake_rank(peer);
    return progressed;
  }

  bool receive(int peer) {
    ByteRing& in = get_ring(peer, rank_);
    const int64_t written = in.written.load();
    int64_t read = in.read.load();
    if (read == written) return false;
    while (read != written) {
      const auto& frame = *reinterpret_cast<const FrameHeader*>(in.at(read));
      callbacks_.on_packet({frame.header, frame.bytes, in.at(read) + sizeof(FrameHeader)});
      in.read.store(read += frame.get_frame_bytes());
    }
    wake_rank(peer);
    return true;
  }

  void drop_dead_peers() {
    probed_ns_ = get_steady_ns();
    for (auto entry = send_queues_.begin(); entry != send_queues_.end();) {
      const int peer = (entry++)->first;
      if (memory_.is_alive(peer)) continue;
      receive(peer);  // what it sent before it died
      send_queues_.erase(peer);
      callbacks_.on_peer_lost(peer, /*was_reset=*/true);
    }
  }

  LoopbackMemory memory_;
  int rank_;
  int size_;
  Callbacks callbacks_;
  std::map<int, std::deque<OutgoingPacket>> send_queues_;  // for each connected, live peer
  int64_t probed_ns_ = 0;
  std::atomic<bool> woken_ = false;
};

}  // namespace

int64_t LoopbackMemory::get_required_bytes(int size) {
  return size * static_cast<int64_t>(sizeof(Doorbell) + size * sizeof(ByteRing));
}

std::unique_ptr<Transport> open_loopback(LoopbackMemory memory, int rank, int size) {
  return std::make_unique<LoopbackTransport>(std::move(memory), rank, size);
}

}  // namespace tokenferry::transport
