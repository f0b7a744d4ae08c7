// The UCX transport. It does not use UCX's puts, which would pin every page of a sparse heap and, over TCP,
// trust the address in the message. With active messages the target's proxy validates each write, and an RDMA
// NIC still stores it without a copy.
#include "transport/ucx/ucx_transport.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <format>
#include <map>

#include "base/poll.hpp"
#include "base/posix.hpp"
#include "transport/ucx/epoll_sockets.hpp"
#include "transport/ucx/ucx_library.hpp"

namespace tokenferry::transport {
namespace {

constexpr unsigned kMessageId = 0;
// Only one fetch is in flight at a time, so it must take long compared with a round trip.
constexpr int64_t kRdmaPacketBytes = 1 << 20;
constexpr int64_t kCloseTimeoutNs = 100'000'000;

class UcxTransport final : public Transport {
 public:
  explicit UcxTransport(int size);
  ~UcxTransport() override;

  std::vector<std::byte> get_address() const override;
  void connect(int peer, Bytes address) override;
  void set_callbacks(Callbacks callbacks) override { callbacks_ = std::move(callbacks); }
  std::string describe_path(int peer) const override {
    return std::format("UCX {} {}", ucx_version(), endpoints_.at(peer).device);
  }
  int64_t get_packet_bytes(int peer) const override {
    return endpoints_.at(peer).is_tcp() ? kMaxBatchBytes : kRdmaPacketBytes;
  }

  void send(int peer, OutgoingPacket packet) override;
  bool progress() override;

  bool prepare_sleep() override { return ucx_.ucp_worker_arm(worker_.get()) != UCS_ERR_BUSY; }
  void sleep(int64_t timeout_ns) override;
  void wake() override { ::eventfd_write(wake_event_.get(), 1); }

 private:
  class Rendezvous;
  struct PeerEndpoint {
    UcxTransport* transport;
    int peer;
    ucp_ep_h endpoint = nullptr;
    std::string device{};
    bool failed = false;

    bool is_tcp() const { return device.starts_with("tcp/"); }
  };
  // An incomplete UCX operation, with the memory that it uses.
  struct PendingRequest {
    PeerEndpoint* peer_endpoint;
    OutgoingPacket packet{};
    KeepAlive keep_alive{};
    std::shared_ptr<bool> is_complete{};
  };

  static ucs_status_t on_active_message(void* self, const void* header, size_t header_bytes, void* body,
                                        size_t bytes, const ucp_am_recv_param_t* params);
  static void on_request_complete(void* request, ucs_status_t status, void* self);
  void track_request(ucs_status_ptr_t request, PendingRequest pending);
  void complete_request(const PendingRequest& pending, ucs_status_t status);
  void fail_endpoint(PeerEndpoint& peer_endpoint, ucs_status_t status) const;

  const Ucx& ucx_ = Ucx::get();
  Callbacks callbacks_;
  std::map<int, PeerEndpoint> endpoints_;
  std::map<void*, PendingRequest> pending_;
  std::shared_ptr<ucp_context> context_;
  std::unique_ptr<ucp_worker, decltype(Ucx::ucp_worker_destroy)> worker_{nullptr, ucx_.ucp_worker_destroy};
  // A rendezvous may be fetched or released only after its callback has returned.
  std::vector<IncomingPacket> deferred_rendezvous_;
  int worker_event_fd_ = -1;
  FileDescriptor wake_event_{check_syscall(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")};
  // A child that kept the connections open would hide the death of its parent from the peers.
  std::vector<int> sockets_at_fork_;
  std::optional<ForkHandler> fork_handler_;
};

class UcxTransport::Rendezvous final : public RendezvousHandle {
 public:
  Rendezvous(PeerEndpoint& peer_endpoint, void* descriptor, size_t bytes)
      : peer_endpoint_(peer_endpoint), descriptor_(descriptor), bytes_(bytes) {}
  ~Rendezvous() override {  // NOLINT(bugprone-exception-escape): UCX is already loaded
    if (descriptor_ != nullptr)
      Ucx::get().ucp_am_data_release(peer_endpoint_.transport->worker_.get(), descriptor_);
  }

  void fetch(std::byte* to, KeepAlive keep_alive) override {
    ucp_request_param_t params{};
    params.op_attr_mask =
        UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    params.cb.recv_am = [](void* request, ucs_status_t status, size_t, void* transport) {
      on_request_complete(request, status, transport);
    };
    params.user_data = peer_endpoint_.transport;
    params.memory_type = UCS_MEMORY_TYPE_HOST;
    peer_endpoint_.transport->track_request(
        Ucx::get().ucp_am_recv_data_nbx(peer_endpoint_.transport->worker_.get(),
                                        std::exchange(descriptor_, nullptr), to, bytes_, &params),
        {&peer_endpoint_, {}, std::move(keep_alive), is_complete_});
  }
  bool is_complete() override { return *is_complete_; }

 private:
  PeerEndpoint& peer_endpoint_;
  void* descriptor_;
  size_t bytes_;
  std::shared_ptr<bool> is_complete_ = std::make_shared<bool>(false);
};

UcxTransport::UcxTransport(int size) : context_(ucx_.make_context(size)) {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  ucx_.check(ucx_.ucp_worker_create(context_.get(), &params, &worker), "open the network");
  worker_.reset(worker);
  ucx_.check(ucx_.ucp_worker_get_efd(worker, &worker_event_fd_), "make its event descriptor");
  fork_handler_.emplace(
      ForkHandler::Callbacks{.before = [this] { sockets_at_fork_ = find_epoll_sockets(worker_event_fd_); },
                             .in_child = [this] { std::ranges::for_each(sockets_at_fork_, ::close); }});

  ucp_am_handler_param_t handler{};
  handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                       UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
  handler.id = kMessageId;
  handler.flags = UCP_AM_FLAG_WHOLE_MSG;
  handler.cb = on_active_message;
  handler.arg = this;
  ucx_.check(ucx_.ucp_worker_set_am_recv_handler(worker, &handler), "receive active messages");
}

// The proxy has already lingered, so the endpoints are force-closed.
UcxTransport::~UcxTransport() {
  fork_handler_.reset();
  callbacks_ = {};
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = UCP_EP_CLOSE_FLAG_FORCE;
  const int64_t deadline_ns = get_steady_ns() + kCloseTimeoutNs;
  const auto progress_until = [&](auto is_done) {
    poll_until({.timeout_ns = deadline_ns - get_steady_ns(), .spin_ns = kCloseTimeoutNs},
               [&](int64_t /*elapsed_ns*/) {
                 if (!is_done()) progress();
                 return is_done();
               });
  };
  for (const auto& [peer, peer_endpoint] : endpoints_) {
    void* request =
        peer_endpoint.endpoint != nullptr ? ucx_.ucp_ep_close_nbx(peer_endpoint.endpoint, &params) : nullptr;
    if (!UCS_PTR_IS_PTR(request)) continue;
    progress_until([&] { return ucx_.ucp_request_check_status(request) != UCS_INPROGRESS; });
    ucx_.ucp_request_free(request);
  }
  progress_until([&] { return pending_.empty(); });
}

std::vector<std::byte> UcxTransport::get_address() const {
  ucp_address_t* address = nullptr;
  size_t bytes = 0;
  ucx_.check(ucx_.ucp_worker_get_address(worker_.get(), &address, &bytes), "get its worker address");
  const auto* first = reinterpret_cast<const std::byte*>(address);
  std::vector<std::byte> copy(first, first + bytes);
  ucx_.ucp_worker_release_address(worker_.get(), address);
  return copy;
}

void UcxTransport::connect(int peer, Bytes address) {
  PeerEndpoint& peer_endpoint = endpoints_[peer] = {this, peer};
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = reinterpret_cast<const ucp_address_t*>(address.data());
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler = {[](void* failed, ucp_ep_h, ucs_status_t status) {
                          PeerEndpoint& peer_endpoint = *static_cast<PeerEndpoint*>(failed);
                          peer_endpoint.transport->fail_endpoint(peer_endpoint, status);
                        },
                        &peer_endpoint};
  ucx_.check(ucx_.ucp_ep_create(worker_.get(), &params, &peer_endpoint.endpoint),
             std::format("reach rank {}", peer));
  peer_endpoint.device = ucx_.get_device_name(peer_endpoint.endpoint);
}

// TCP always uses the eager protocol: a rendezvous would save only an in-cache copy, and cost a round trip.
void UcxTransport::send(int peer, OutgoingPacket packet) {
  PeerEndpoint& peer_endpoint = endpoints_.at(peer);
  if (peer_endpoint.failed) return;
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS |
                        UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  params.cb.send = on_request_complete;
  params.user_data = this;
  params.flags = peer_endpoint.is_tcp() ? UCP_AM_SEND_FLAG_EAGER : 0;
  params.memory_type = UCS_MEMORY_TYPE_HOST;
  void* request =
      ucx_.ucp_am_send_nbx(peer_endpoint.endpoint, kMessageId, &packet->header, sizeof(PacketHeader),
                           packet->body.data(), packet->body.size(), &params);
  track_request(request, {&peer_endpoint, std::move(packet)});
}

bool UcxTransport::progress() {
  const bool progressed = ucx_.ucp_worker_progress(worker_.get()) != 0;
  for (IncomingPacket& packet : deferred_rendezvous_) callbacks_.on_packet(std::move(packet));
  deferred_rendezvous_.clear();
  return progressed;
}

ucs_status_t UcxTransport::on_active_message(void* self, const void* header, size_t header_bytes, void* body,
                                             size_t bytes, const ucp_am_recv_param_t* params) {
  UcxTransport& transport = *static_cast<UcxTransport*>(self);
  const auto decoded = decode_value<PacketHeader>({static_cast<const std::byte*>(header), header_bytes});
  const auto peer_endpoint =
      decoded ? transport.endpoints_.find(static_cast<int>(decoded->source)) : transport.endpoints_.end();
  if (!decoded || peer_endpoint == transport.endpoints_.end() || !transport.callbacks_.on_packet)
    return UCS_OK;
  if ((params->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0) {
    transport.callbacks_.on_packet(
        {*decoded, static_cast<int64_t>(bytes), static_cast<const std::byte*>(body)});
    return UCS_OK;
  }
  transport.deferred_rendezvous_.push_back(
      {*decoded, static_cast<int64_t>(bytes), nullptr,
       std::make_unique<Rendezvous>(peer_endpoint->second, body, bytes)});
  return UCS_INPROGRESS;
}

// A fetch from a failed endpoint completes, and invokes its callback, before its request is returned.
void UcxTransport::track_request(ucs_status_ptr_t request, PendingRequest pending) {
  if (!UCS_PTR_IS_PTR(request)) return complete_request(pending, UCS_PTR_STATUS(request));
  pending_.emplace(request, std::move(pending));
  const ucs_status_t status = ucx_.ucp_request_check_status(request);
  if (status != UCS_INPROGRESS) on_request_complete(request, status, this);
}

void UcxTransport::on_request_complete(void* request, ucs_status_t status, void* self) {
  UcxTransport& transport = *static_cast<UcxTransport*>(self);
  const auto tracked = transport.pending_.extract(request);
  if (!tracked) return;
  transport.complete_request(tracked.mapped(), status);
  transport.ucx_.ucp_request_free(request);
}

void UcxTransport::complete_request(const PendingRequest& pending, ucs_status_t status) {
  if (status != UCS_OK) return fail_endpoint(*pending.peer_endpoint, status);
  if (pending.is_complete) *pending.is_complete = true;
}

void UcxTransport::fail_endpoint(PeerEndpoint& peer_endpoint, ucs_status_t status) const {
  if (!std::exchange(peer_endpoint.failed, true) && callbacks_.on_peer_lost)
    callbacks_.on_peer_lost(peer_endpoint.peer, status == UCS_ERR_CONNECTION_RESET);
}

void UcxTransport::sleep(int64_t timeout_ns) {
  std::array<pollfd, 2> poll_fds{{{worker_event_fd_, POLLIN, 0}, {wake_event_.get(), POLLIN, 0}}};
  const timespec timeout{0, timeout_ns};
  ::ppoll(poll_fds.data(), poll_fds.size(), &timeout, nullptr);
  if (eventfd_t count = 0; poll_fds[1].revents != 0) ::eventfd_read(wake_event_.get(), &count);
}

}  // namespace

std::string ucx_version() { return Ucx::get().ucp_get_version_string(); }

std::unique_ptr<Transport> open_ucx(int size) { return std::make_unique<UcxTransport>(size); }

}  // namespace tokenferry::transport
