// Counts the rows that each operation stages for each peer, and the resident pages that they will reuse.
#include "backend/cpu/staging_memory.hpp"

#include <format>

#include "memory/pages.hpp"
#include "tokenferry/error.hpp"

namespace tokenferry::cpu {
namespace {

using moe::TransferMode;

// The rows that a call stages. `count_rows()` returns their number for each peer, as if all were staged.
struct StagedRows {
  int64_t row_bytes = 0;
  int64_t max_row_count = 0;                          // over all peers
  TransferMode transfer_mode = TransferMode::direct;  // to mapped peers
  bool includes_local = false;
  bool is_unsummed = false;
  std::function<std::vector<int64_t>()> count_rows{};
};

StagedRows describe_sender(const moe::Context& context, const moe::TokenSender& sender) {
  return {.row_bytes = sender.payload_format.staged_bytes(),
          .max_row_count = int64_t{sender.route.tokens} * std::min(context.params.topk, context.peers.size),
          .transfer_mode = sender.transfer_mode,
          .includes_local = sender.local_transfer_mode == TransferMode::staged,
          .count_rows = [&] {
            std::vector<int64_t> counts(context.peers.size);
            for (size_t peer = 0; peer < counts.size(); ++peer)
              counts[peer] = sender.route.sent_counts[peer].tokens;
            return counts;
          }};
}

// The route has no counts yet. Invalid ids are left for the round to report.
StagedRows describe_dispatch(const moe::Context& context, const moe::Dispatch& call) {
  StagedRows staged_rows = describe_sender(context, call.sender);
  staged_rows.count_rows = [&] {
    const moe::Routing& routing = call.routing;
    std::vector<int64_t> counts(context.peers.size);
    std::vector<int64_t> last_tokens(context.peers.size, -1);
    for (int64_t pair = 0; pair < int64_t{routing.tokens} * routing.topk; ++pair) {
      const int64_t expert = routing.id(pair);
      if (expert < 0 || expert >= context.placement.experts) continue;
      const int32_t owner = context.placement.owner(expert);
      if (std::exchange(last_tokens[owner], pair / routing.topk) != pair / routing.topk) ++counts[owner];
    }
    return counts;
  };
  return staged_rows;
}

StagedRows describe_combine(const moe::Context& context, const moe::Combine& call, bool is_async) {
  const moe::RouteSummary& summary = *call.route.summary;
  const bool is_unsummed = call.get_send_mode(context.params) == TransferMode::unsummed;
  return {.row_bytes = context.params.row.bytes,
          .max_row_count = is_unsummed ? summary.rows : summary.recv_token_count,
          .transfer_mode = call.transfer_mode,
          .includes_local = is_async || call.by_rank,
          .is_unsummed = is_unsummed,
          .count_rows = [&, is_unsummed] {
            const int64_t topk = context.params.topk;
            std::vector<int64_t> counts(context.peers.size);
            for (int64_t i = 0; i < summary.recv_token_count; ++i) {
              const std::span slots(call.route.recv_slots + i * topk, topk);
              counts[call.route.recv_tokens[i].rank] +=
                  is_unsummed ? std::ranges::count_if(slots, [](moe::RecvSlot slot) { return slot.row >= 0; })
                              : 1;
            }
            return counts;
          }};
}

StagedRows describe_call(const moe::Context& context, const internal::RankCall& rank_call, bool is_async) {
  const auto& call = rank_call.call;
  if (const auto* dispatch = std::get_if<moe::Dispatch>(&call)) return describe_dispatch(context, *dispatch);
  if (const auto* combine = std::get_if<moe::Combine>(&call))
    return describe_combine(context, *combine, is_async);
  if (const auto* redispatch = std::get_if<moe::Redispatch>(&call))
    return describe_sender(context, redispatch->sender);
  return describe_sender(context, std::get<moe::CombineBackward>(call).sender);
}

// Unsummed rows go to one slot per top-k slot, which all senders share.
int64_t count_reused_bytes(const moe::Context& context, const StagedRows& staged_rows, int32_t peer) {
  const uint64_t epoch = context.peers.local(context.round_counters)->started_epoch + 1;
  const moe::MailboxView<HostWaitPolicy> mailboxes(context, epoch, true, staged_rows.row_bytes);
  const auto count_in_slot = [](std::byte* first, const moe::RowBuffers& buffers) {
    return internal::count_resident_prefix_bytes({first, static_cast<size_t>(buffers.slot_bytes)});
  };
  if (!context.peers.mapped(peer))
    return count_in_slot(mailboxes.get_staged_row(peer, 0), context.send_buffers);
  if (!staged_rows.is_unsummed) return count_in_slot(mailboxes.get_staged_row(peer, 0), context.recv_buffers);
  int64_t bytes = 0;
  for (int32_t slot = 0; slot < context.params.topk; ++slot)
    bytes += count_in_slot(mailboxes.get_unsummed_row(peer, slot, 0), context.recv_buffers);
  return bytes;
}

}  // namespace

void check_staging_memory(const moe::Context& context, const internal::RankCall& rank_call, bool is_async,
                          internal::CgroupMonitor& cgroup_monitor, int ranks_on_host) {
  // A queued peer is assumed to send as many rows to this rank's receive buffers as it gets.
  constexpr int64_t kQueuedFactor = 2;
  const Peers& peers = context.peers;
  const StagedRows staged_rows = describe_call(context, rank_call, is_async);
  if (staged_rows.max_row_count * staged_rows.row_bytes * kQueuedFactor <=
      cgroup_monitor.get_cached_free_bytes() / ranks_on_host)
    return;

  const std::vector<int64_t> row_counts = staged_rows.count_rows();
  int64_t new_bytes = 0;
  for (int32_t peer = 0; peer < peers.size; ++peer) {
    const bool is_staged = peer == peers.rank
                               ? staged_rows.includes_local
                               : !peers.mapped(peer) || staged_rows.transfer_mode != TransferMode::direct;
    if (!is_staged || peers.masked(peer) || row_counts[peer] == 0) continue;
    new_bytes +=
        std::max<int64_t>(
            row_counts[peer] * staged_rows.row_bytes - count_reused_bytes(context, staged_rows, peer), 0) *
        (peers.mapped(peer) ? 1 : kQueuedFactor);
  }
  if (new_bytes == 0) return;
  const internal::MemoryLimit limit = cgroup_monitor.measure();
  cgroup_monitor.invalidate();
  if (new_bytes <= limit.free_bytes / ranks_on_host) return;
  throw OutOfMemory(
      std::format("rank {} needs {} more bytes of receive and send buffers, as may each of the host's {} "
                  "ranks, but {}, or send fewer tokens",
                  peers.rank, new_bytes, ranks_on_host, limit.description));
}

}  // namespace tokenferry::cpu
