// Tests of the proxy, mostly with invalid send entries and packets.
#include <deque>
#include <mutex>
#include <random>

#include "support/ranks.hpp"
#include "transport/heap_endpoint.hpp"

namespace tokenferry::test {
namespace {

using namespace std::chrono_literals;
using transport::Command;
using Opcode = Command::Opcode;
using Verb = WorkRequest::Verb;

// The test acts as rank 1 at the remote end.
class MockTransport final : public transport::Transport {
 public:
  struct QueuedPacket {
    transport::PacketHeader header;
    std::vector<std::byte> body;
  };

  std::vector<std::byte> get_address() const override { return {}; }
  void connect(int, transport::Bytes) override {}
  void set_callbacks(Callbacks callbacks) override { callbacks_ = std::move(callbacks); }
  std::string describe_path(int) const override { return "scripted"; }
  int64_t get_packet_bytes(int) const override { return transport::kMaxBatchBytes; }
  void send(int, transport::OutgoingPacket packet) override {
    const std::lock_guard lock(mutex_);
    transport::for_each_command(packet->body, [&](const Command& command, transport::Bytes) {
      return sent_.push_back(command), true;
    });
  }
  bool progress() override {
    std::unique_lock lock(mutex_);
    const std::deque<QueuedPacket> packets = std::exchange(packets_, {});
    lock.unlock();
    for (const auto& [header, body] : packets) callbacks_.on_packet({header, std::ssize(body), body.data()});
    return !packets.empty();
  }
  bool prepare_sleep() override { return true; }
  void sleep(int64_t) override { std::this_thread::sleep_for(100us); }
  void wake() override {}

  void deliver(QueuedPacket packet) {
    const std::lock_guard lock(mutex_);
    packets_.push_back(std::move(packet));
  }
  bool has_packets() {
    const std::lock_guard lock(mutex_);
    return !packets_.empty();
  }
  std::vector<Command> take_sent() {
    const std::lock_guard lock(mutex_);
    return std::exchange(sent_, {});
  }

 private:
  Callbacks callbacks_;
  std::mutex mutex_;
  std::deque<QueuedPacket> packets_;
  std::vector<Command> sent_;
};

// The proxy of rank 0, with a region between two guard areas.
struct ProxyFixture {
  static constexpr int64_t kBytes = 256;
  static constexpr transport::RemoteRegion kPeerRegion{77, kBytes};

  ProxyFixture() : queue(endpoint.connect(std::array{endpoint.get_remote_region(), kPeerRegion})[1]) {}
  ProxyFixture(const ProxyFixture&) = delete;
  ProxyFixture& operator=(const ProxyFixture&) = delete;
  ~ProxyFixture() {  // without a disconnect, the proxy would linger for an ack
    deliver({.op = Opcode::disconnect}, {});
  }

  void deliver(const Command& command, transport::Bytes body) {
    transport->deliver({{job_id, sequence++, 1, command}, {body.begin(), body.end()}});
    while (transport->has_packets()) proxy->try_poll();
    proxy->submit_posted_requests();  // waits for the proxy thread, in case that took the packet
  }
  void deliver_request(Opcode op, uint32_t key, uint64_t address, transport::Bytes payload) {
    deliver({.op = op, .key = key, .bytes = static_cast<uint32_t>(payload.size()), .address = address},
            payload);
  }
  // `corrupt` may modify the encoded entry.
  void post(const WorkRequest& work, const std::function<void(Xscale::SendEntry&)>& corrupt = {}) {
    const uint64_t index = queue.reserve(1);
    queue.fill(index, work);
    if (corrupt) corrupt(queue.rings().entries[queue.rings().wrap_index(index)]);
    queue.ring(index + 1);
    proxy->submit_posted_requests();
  }
  std::vector<Status> get_completions() const {
    std::vector<Status> all;
    const Rings& rings = queue.rings();
    for (uint64_t i = 0; i < rings.depth && Xscale::is_complete(rings.completions[i], i, rings.depth); ++i) {
      all.push_back(Xscale::decode_completion(rings.completions[i], 0).status);
    }
    return all;
  }
  std::vector<Opcode> take_sent_opcodes() const {
    std::vector<Opcode> all;
    for (const Command& command : transport->take_sent()) all.push_back(command.op);
    return all;
  }
  bool is_unmodified(int64_t first = 0, int64_t last = 3 * kBytes) const {
    return std::all_of(&memory[first], memory.data() + last,
                       [](std::byte byte) { return byte == std::byte{}; });
  }
  bool are_guards_intact() const { return is_unmodified(0, kBytes) && is_unmodified(2 * kBytes, 3 * kBytes); }

  alignas(8) std::array<std::byte, 3 * kBytes> memory{};
  uint32_t sleep_flag = 0;
  uint64_t sequence = 0;
  transport::JobId job_id = make_random_id();
  MockTransport* transport = new MockTransport;
  std::shared_ptr<transport::Proxy> proxy = std::make_shared<transport::Proxy>(
      std::unique_ptr<transport::Transport>(transport), job_id, 0, std::vector{false, true}, 1'000'000'000);
  transport::HeapEndpoint endpoint{
      proxy, {&memory[kBytes], kBytes, nullptr, nullptr, {0, 2}, &sleep_flag}, {1, 64}};
  uint32_t key = endpoint.get_remote_region().key;
  Queue queue;
};

constexpr Atomic kAddOne{Atomic::Kind::fetch_add, 8, 1, 0, 0, 0};
constexpr WorkRequest kValidWrite{.signalled = true, .bytes = 8, .remote = {77, 16}, .local = {kHeapKey, 16}};

TEST(Proxy, InvalidEntryFailsInOrderAndFlushesLaterEntries) {
  using Mutation = std::function<void(WorkRequest&)>;
  const std::pair<Status, Mutation> cases[] = {
      {Status::remote_access_error, [](WorkRequest& work) { work.remote.key = 78; }},
      {Status::remote_access_error, [](WorkRequest& work) { work.remote.key = kRawPointerKey; }},
      {Status::remote_access_error,
       [](WorkRequest& work) { work.remote.address = ProxyFixture::kBytes - 7; }},
      {Status::remote_access_error, [](WorkRequest& work) { work.remote.address = UINT64_MAX - 3; }},
      {Status::local_protection_error, [](WorkRequest& work) { work.local.key = 9; }},
      {Status::local_protection_error, [](WorkRequest& work) { work.local = {kRawPointerKey, 0}; }},
      {Status::local_protection_error,
       [](WorkRequest& work) { work.local = {kSlotsKey, 64 * sizeof(Slot)}; }},
      {Status::local_protection_error,
       [](WorkRequest& work) { work.verb = Verb::read, work.local.address = ProxyFixture::kBytes - 7; }},
      {Status::misaligned_atomic,
       [](WorkRequest& work) { work.verb = Verb::atomic, work.atomic = kAddOne, work.remote.address = 4; }},
      {Status::bad_format,
       [](WorkRequest& work) { work.verb = Verb::atomic, work.atomic = kAddOne, work.bytes = 4; }},
      {Status::bad_format, {}}};
  for (const auto& [status, mutate] : cases) {
    ProxyFixture fixture;
    WorkRequest invalid = kValidWrite;
    invalid.signalled = false;
    if (mutate) mutate(invalid);
    fixture.post(kValidWrite);
    fixture.post(invalid, [&](Xscale::SendEntry& entry) { entry.words[0] += mutate ? 0 : 2; });  // opcode 3
    fixture.post(kValidWrite);
    EXPECT_THAT(fixture.get_completions(), ElementsAre());
    EXPECT_THAT(fixture.take_sent_opcodes(), ElementsAre(Opcode::write, Opcode::ack_request, Opcode::abort));
    fixture.deliver({.op = Opcode::ack, .address = 1}, {});
    EXPECT_THAT(fixture.get_completions(), ElementsAre(Status::ok, status, Status::flushed));
    fixture.queue.poll();
    EXPECT_EQ(fixture.queue.status(), status);
    EXPECT_EQ(fixture.queue.retired(), 1);
    EXPECT_TRUE(fixture.is_unmodified());
  }
}

TEST(Proxy, ResponderRejectsInvalidRequests) {
  ProxyFixture fixture;
  const uint64_t ones = UINT64_MAX;
  fixture.deliver_request(Opcode::write, fixture.key + 1, 0, transport::as_byte_span(ones));
  fixture.deliver_request(Opcode::write, kRawPointerKey, reinterpret_cast<uintptr_t>(fixture.memory.data()),
                          transport::as_byte_span(ones));
  fixture.deliver_request(Opcode::write, fixture.key, ProxyFixture::kBytes - 7,
                          transport::as_byte_span(ones));
  fixture.deliver_request(Opcode::write, fixture.key, UINT64_MAX - 7, transport::as_byte_span(ones));
  fixture.deliver_request(Opcode::atomic, fixture.key, ProxyFixture::kBytes,
                          transport::as_byte_span(kAddOne));
  fixture.deliver({.op = Opcode::read, .key = fixture.key, .bytes = ProxyFixture::kBytes + 1}, {});
  fixture.deliver_request(Opcode::atomic, fixture.key, 4, transport::as_byte_span(kAddOne));
  std::vector<Status> nak_statuses;
  for (const Command& reply : fixture.transport->take_sent()) nak_statuses.push_back(reply.status);
  std::vector expected(6, Status::remote_access_error);
  expected.push_back(Status::misaligned_atomic);
  EXPECT_EQ(nak_statuses, expected);
  EXPECT_TRUE(fixture.is_unmodified());

  fixture.deliver_request(Opcode::write, fixture.key, ProxyFixture::kBytes - 8,
                          transport::as_byte_span(ones));
  EXPECT_FALSE(fixture.is_unmodified());
  EXPECT_TRUE(fixture.are_guards_intact());
}

TEST(Proxy, NakOrLostPeerFailsOutstandingEntries) {
  for (const Status status : {Status::remote_access_error, Status::timeout}) {
    ProxyFixture fixture;
    for (int i = 0; i < 3; ++i) fixture.post(kValidWrite);
    fixture.deliver({.op = Opcode::ack, .address = 1}, {});
    fixture.deliver({.op = status == Status::timeout ? Opcode::disconnect : Opcode::nak,
                     .status = status,
                     .key = 77,
                     .address = 2},
                    {});
    fixture.post(kValidWrite);
    EXPECT_THAT(fixture.get_completions(), ElementsAre(Status::ok, status, Status::flushed, Status::flushed));
  }
}

TEST(Proxy, PacketsOfAnotherJobAreDropped) {
  ProxyFixture fixture;
  const transport::JobId own = std::exchange(fixture.job_id, make_random_id());
  const uint64_t ones = UINT64_MAX;
  fixture.deliver_request(Opcode::write, fixture.key, 16, transport::as_byte_span(ones));
  EXPECT_TRUE(fixture.is_unmodified());
  EXPECT_THAT(fixture.take_sent_opcodes(), ElementsAre());

  fixture.job_id = own;
  fixture.sequence = 0;
  fixture.deliver_request(Opcode::write, fixture.key, 16, transport::as_byte_span(ones));
  EXPECT_FALSE(fixture.is_unmodified());
}

// Under AddressSanitizer these two also check every read.
TEST(Proxy, CorruptEntriesCompleteWithoutStrayAccesses) {
  int failure_count = 0;
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    ProxyFixture fixture;
    for (int i = 0; i < 4; ++i) {
      WorkRequest work = kValidWrite;
      work.verb = static_cast<Verb>(random() % 3);
      work.atomic = kAddOne;
      fixture.post(work, [&](Xscale::SendEntry& entry) {
        const unsigned bit = random() % 512;
        constexpr unsigned kRawPointerBit = 4 * 64 + 33;  // would turn kHeapKey into kRawPointerKey
        if (bit != kRawPointerBit) entry.words[bit / 64] ^= uint64_t{1} << bit % 64;
      });
    }
    for (const Command& request : fixture.transport->take_sent()) {
      if (request.op > Opcode::atomic) continue;
      EXPECT_EQ(request.key, ProxyFixture::kPeerRegion.key) << seed;
      EXPECT_LE(request.address, ProxyFixture::kBytes - 8) << seed;
    }
    failure_count += fixture.endpoint.fault() != Status::ok ? 1 : 0;
    fixture.deliver({.op = Opcode::disconnect}, {});
    EXPECT_EQ(fixture.get_completions().size(), 4) << seed;
    EXPECT_TRUE(fixture.is_unmodified()) << seed;
  }
  EXPECT_THAT(failure_count, AllOf(testing::Gt(100), testing::Lt(300)));
}

TEST(Proxy, CorruptPacketsStayInsideTheRegion) {
  int aborted_count = 0;
  for (unsigned seed = 0; seed < 600; ++seed) {
    std::mt19937 random(seed);
    ProxyFixture fixture;
    fixture.post({.verb = Verb::read,
                  .signalled = true,
                  .bytes = 8,
                  .remote = {77, 0},
                  .local = {kHeapKey, ProxyFixture::kBytes - 8}});
    std::vector<std::byte> batch;
    const auto add = [&](Command command, transport::Bytes payload) {
      command.bytes += payload.size();
      for (const transport::Bytes part : {transport::as_byte_span(command), payload})
        batch.insert(batch.end(), part.begin(), part.end());
    };
    const std::array<uint64_t, 3> data{1, 2, 3};
    add({.op = Opcode::write, .key = fixture.key, .address = ProxyFixture::kBytes - sizeof(data)},
        transport::as_byte_span(data));
    add({.op = Opcode::read, .key = fixture.key, .bytes = 16, .address = ProxyFixture::kBytes - 16}, {});
    add({.op = Opcode::atomic, .key = fixture.key, .address = ProxyFixture::kBytes - 8},
        transport::as_byte_span(kAddOne));
    add({.op = Opcode::response, .address = 1}, transport::as_byte_span(data[0]));
    add({.op = Opcode::ack, .address = 1}, {});
    add({.op = Opcode::abort, .key = fixture.key},
        transport::as_byte_span(AbortStatus{FailureCause::closed, 1}));
    for (unsigned flips = random() % 4; flips > 0; --flips)
      batch[random() % batch.size()] ^= std::byte(1 << random() % 8);
    if (random() % 4 == 0) batch.resize(random() % batch.size());
    fixture.deliver({}, batch);
    aborted_count += fixture.proxy->is_lost(1) ? 1 : 0;
    EXPECT_TRUE(fixture.are_guards_intact()) << seed;
  }
  EXPECT_THAT(aborted_count, AllOf(testing::Gt(100), testing::Lt(500)));
}

TEST(Proxy, FaultIsReportedToLaterCallsAndToThePeer) {
  run_ranks(
      2,
      [](const Group& group) {
        Heap heap(group, 4096);
        const auto word = heap.allocate<int64_t>(1);
        const auto ready = heap.allocate<Signal>(1);
        if (group.rank() == 1) {
          return expect_that([&] { heap.wait(ready, 1, 0); },
                             throws_peer_error({0}, "rank 0 had a transfer fail"));
        }
        const int64_t one = 1;
        EXPECT_FALSE(heap.peers().put(word[1 << 30], &one, 1));
        for (int repeat = 0; repeat < 2; ++repeat) {
          expect_that([&] { heap.signal(ready, 1, 1); },
                      throws_peer_error({0}, "outside the peer's heap (error 0xa5)"));
        }
      },
      60, Path::loopback);
}

TEST(Proxy, ThreadsOnSeveralQueuesSendFromTheHeap) {
  run_ranks(
      2,
      [](const Group& group) {
        constexpr int kQueues = 3;
        constexpr int64_t kCountPerQueue = 100'000;
        Heap heap(group, 8 << 20, {}, {.count = kQueues, .depth = 8});
        const auto from = heap.allocate<int32_t>(kQueues * kCountPerQueue);
        const auto to = heap.allocate<int32_t>(kQueues * kCountPerQueue);
        std::ranges::fill(heap.at(from, group.rank()), 1 + group.rank());
        std::vector<std::jthread> threads(kQueues);
        for (int i = 0; i < kQueues; ++i) {
          threads[i] = std::jthread([&, i] {
            heap.peers().on_queue(i).put_nbi(to.slice(i * kCountPerQueue, kCountPerQueue),
                                             from.slice(i * kCountPerQueue, kCountPerQueue),
                                             1 - group.rank());
          });
        }
        threads.clear();
        heap.barrier();
        EXPECT_EQ(std::ranges::count(heap.at(to, group.rank()), 2 - group.rank()), to.count);
      },
      60, Path::reordering);
}

TEST(Proxy, LengthsPast32BitsAreSplit) {
  run_ranks(
      2,
      [](const Group& group) {
        Heap heap(group, 4096);
        heap.barrier();
        if (group.rank() == 1) return;
        // No proxy serves this queue, so the test can inspect its entries.
        std::array<Xscale::SendEntry, 8> entries{};
        std::array<Xscale::CompletionEntry, 8> completions{};
        std::array<Slot, 8> slots{};
        std::array<uint64_t, 2> doorbells{};
        std::array<Queue, 2> queues{Queue(), Queue({entries.data(), completions.data(), slots.data(),
                                                    &doorbells[0], &doorbells[1], 8, 0},
                                                   5, 0)};
        HostPeers peers = heap.peers();
        peers.queues = queues.data();
        constexpr int64_t kBytes = (int64_t{1} << 32) + 5;
        ASSERT_TRUE(peers.put_nbi(Symmetric<char>{100, kBytes}, Symmetric<char>{7, kBytes}, 1));
        int64_t covered = 0;
        for (uint64_t index = 0; index < queues[1].doorbell_index(); ++index) {
          WorkRequest work;
          ASSERT_TRUE(Xscale::decode(entries.at(index), index, work));
          EXPECT_EQ(work.remote.address, 100 + covered);
          EXPECT_EQ(work.local.address, 7 + covered);
          covered += work.bytes;
        }
        EXPECT_EQ(covered, kBytes);
      },
      60, Path::loopback);
}

}  // namespace
}  // namespace tokenferry::test
