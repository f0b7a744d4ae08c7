// The kernels' view of an exchange: its parameters and the heap offset of every buffer.
//
// Dimensions in src/moe: R ranks, E experts, L local experts, T tokens, K top-k slots. A pair is a (token,
// slot). A send index is a token's index among the tokens that its source rank sends to one peer.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/offset_allocator.hpp"
#include "base/rows.hpp"
#include "base/text.hpp"
#include "moe/header.hpp"
#include "moe/layout.hpp"
#include "moe/payload_format.hpp"
#include "moe/placement.hpp"
#include "tokenferry/kernel/detail/peers.hpp"

namespace tokenferry::moe {

struct ExchangeParams {
  RowFormat row;
  int32_t topk;
  int32_t max_tokens;
  bool invariant;
  int32_t capacity;       // maximum rows of a batch, including padding
  int32_t max_in_flight;  // a rank starts round n only after it has finished round n - max_in_flight
  // Ranks may temporarily disagree on who is masked, so each rank pair must be independent: all rows for
  // peers are staged. A masked rank may still write, so senders share no receive buffer slot.
  bool masking;
  // Batch rows are in the heap's pool, where mapped peers access them directly. Otherwise they come from the
  // allocator.
  bool uses_pool;

  TOKENFERRY_HD int32_t get_slots_per_sender() const { return masking && invariant ? topk : 1; }
  // With F = max_in_flight, a rank that starts round n has the headers of round n - F, whose senders had
  // finished round n - 2F. So 2F banks (copies of the mailboxes and receive buffers) are never all in use.
  TOKENFERRY_HD int32_t get_bank_count() const { return 2 * max_in_flight; }
  // Receive buffer bytes per token. A quantised row with its scales is the longer one only for a tiny hidden
  // size.
  int64_t get_recv_row_bytes() const {
    return std::max(row.bytes, PayloadFormat::from_row(row, Quantization::fp8).staged_bytes());
  }
};

// The metadata that one rank writes to another, in one bank.
struct Mailbox {
  Symmetric<Header> header;
  Symmetric<int32_t> counts;         // [bins] the sender's counts
  Symmetric<int32_t> tokens;         // [max_tokens] by send index
  Symmetric<SlotRoute> slot_routes;  // [max_tokens, K] by send index
  Symmetric<FixedString> reason;
  int64_t bytes;
};

// Row buffers of shape [banks, slots], each with capacity for max_tokens tokens.
struct RowBuffers {
  Symmetric<std::byte> all;
  int64_t slot_count;
  int64_t slot_bytes;

  TOKENFERRY_HD int64_t offset(int64_t bank, int64_t slot) const {
    return all.offset_bytes + (bank * slot_count + slot) * slot_bytes;
  }
};

// Once the transport has consumed a send buffer, later rows reuse its start, which is still cached.
struct SendBufferCursor {
  int32_t first_send_index;  // of the row at the start of the send buffer; 0 between rounds
  int32_t next_send_index;   // the first row that has not been put
};

// Which calls a failed round suspends until the host has raised its error. A suspended call consumes no
// epoch, so all ranks resume at the same round, however late each host notices.
enum class Halt : int32_t {
  none,
  // After a failed graph replay, which no host call need follow. The first eager call changes it to `all`.
  eager_calls,
  all,
};

// Round counters. They are in the kernels' memory, so that kernels can advance them without the host.
struct RoundCounters {
  uint64_t started_epoch = 0;   // the epoch of the latest round
  uint64_t received_epoch = 0;  // of the latest round whose headers have all arrived
  // The minimum of Header::received_epoch over that round's headers.
  uint64_t min_received_epoch = 0;
  uint64_t failed_epoch = 0;  // the epoch of the latest failed round
  Halt halted = Halt::none;
  int32_t bad_pair = kNoBadPair;
  // Copy of Report::round_flags, since a store to host memory delays the end of a kernel.
  uint8_t round_flags = 0;
};

// The size of one rank's dispatch output.
struct OutputSize {
  int64_t rows;  // including padding
  int64_t bytes;
  bool fits;
};

// The rows and scales of one rank's batch.
struct Output {
  std::byte* rows;
  std::byte* scales;

  TOKENFERRY_HD std::byte* get_part_data(int32_t part) const {
    return part == PayloadFormat::payload ? rows : scales;
  }
};

// The destination of the rows for one rank.
struct OutputTarget {
  Output output;  // null if this rank cannot address it
  bool direct;    // this rank stores its rows to `output` itself
};

// Where combine reads the rows that one rank returns.
struct CombineSource {
  TransferMode transfer_mode;
  const std::byte* rows;  // its `y`, or the first slot of the receive buffers that it filled
};

enum class RoundStatus : int32_t { ok, round_failed, exchange_failed };  // in ascending severity

// The results that kernels report to the host.
struct Report {
  static constexpr int64_t kFailed = -1;
  static constexpr int64_t kNotStarted = -2;

  RoundStatus result;
  Operation operation;
  uint8_t round_flags;  // bitwise OR over all ranks
  int32_t async_slot;
  uint64_t epoch;
  uint64_t failure_count;  // of rounds, except those that were given the batch of a failed dispatch
  int64_t rows;            // of the latest non-static dispatch, or one of the constants above
  int64_t recv_tokens;
  int64_t recv_buffer_bytes;  // upper bound on the bytes received in any receive buffer slot
  int64_t send_buffer_bytes;  // the same for the send buffer slots
  int64_t max_batch;
  FixedString reason;  // of the lowest rank that aborted the round
};

struct Context {
  Peers peers;
  ExchangeParams params;
  Placement placement;

  // Written by peers.
  Symmetric<Signal> header_signals;  // [R] the peer's header, mailbox and staged rows have arrived
  Symmetric<Signal>
      completion_signals;          // [R] the peer has finished writing this rank's output, or reading its `y`
  Mailbox mailbox;                 // offsets within each of the mailboxes
  Symmetric<std::byte> mailboxes;  // [banks, R]
  RowBuffers recv_buffers;         // one slot per sender, or one per top-k slot for unsummed rows

  // Send buffers for queued peers, indexed by receiver. Their offsets are relative to Peers::transport_base.
  Symmetric<std::byte> outgoing_mailboxes;
  RowBuffers send_buffers;                          // with no slot for this rank
  Symmetric<SendBufferCursor> send_buffer_cursors;  // [R]

  // Substitutes for a masked peer: zeros as long as a mailbox or a row, and a mailbox that is never read.
  Symmetric<std::byte> zero_buffer;
  Symmetric<std::byte> discard_buffer;

  // Private to this rank.
  Symmetric<RoundCounters> round_counters;
  Symmetric<uint64_t> bank_epochs;           // [banks] the latest round in which this rank used each bank
  Symmetric<uint64_t> async_epochs;          // [max_in_flight] by async slot; 0 if the call started no round
  Symmetric<int64_t> expert_loads;           // [E] rows over all dispatches
  Symmetric<int64_t> sent_bytes;             // [R] token bytes sent to each rank
  Symmetric<int64_t> returned_bytes;         // [R] row bytes returned by each rank
  Symmetric<float> scales;                   // scratch for quantisation
  Symmetric<int32_t> counts;                 // [bins]
  Symmetric<int32_t> histograms;             // scratch for the layout
  Symmetric<int32_t> prefix_counts;          // [R + 1, bins] exclusive prefix sum of the counts over ranks
  Symmetric<int32_t> expert_starts;          // [E] each expert's first row in its owner's output
  Symmetric<OutputSize> output_sizes;        // [R]
  Symmetric<OutputTarget> output_targets;    // [R]
  Symmetric<CombineSource> combine_sources;  // [R]

  // In host-readable memory.
  Report* report;
  RankError* rank_errors;  // [R]
  // [R] The host writes it between the plan and receive phases of a dynamic dispatch with no pool.
  Output* outputs;

  // Assigns all heap offsets except the send buffers'. `params` and the sizes in `placement` must be set.
  void allocate_offsets(OffsetAllocator& heap, int32_t max_partitions, int64_t page_bytes) {
    const int64_t ranks = placement.ranks;
    header_signals = heap.allocate<Signal>(ranks);
    completion_signals = heap.allocate<Signal>(ranks);
    round_counters = heap.allocate<RoundCounters>(1);
    bank_epochs = heap.allocate<uint64_t>(params.get_bank_count(), alignof(uint64_t));
    async_epochs = heap.allocate<uint64_t>(params.max_in_flight, alignof(uint64_t));
    counts = heap.allocate<int32_t>(placement.get_bin_count());
    prefix_counts = heap.allocate<int32_t>((ranks + 1) * placement.get_bin_count());
    expert_starts = heap.allocate<int32_t>(placement.experts);
    expert_loads = heap.allocate<int64_t>(placement.experts);
    sent_bytes = heap.allocate<int64_t>(ranks, alignof(int64_t));
    returned_bytes = heap.allocate<int64_t>(ranks, alignof(int64_t));
    output_sizes = heap.allocate<OutputSize>(ranks);
    output_targets = heap.allocate<OutputTarget>(ranks);
    combine_sources = heap.allocate<CombineSource>(ranks);
    send_buffer_cursors = heap.allocate<SendBufferCursor>(ranks);
    histograms = heap.allocate<int32_t>(max_partitions * get_histogram_stride(placement));
    scales = heap.allocate<float>(params.max_tokens * divide_up(params.row.hidden, kFp8Block));

    OffsetAllocator mailbox_offsets;
    mailbox.header = mailbox_offsets.allocate<Header>(1);
    mailbox.counts = mailbox_offsets.allocate<int32_t>(placement.get_bin_count());
    mailbox.tokens = mailbox_offsets.allocate<int32_t>(params.max_tokens, alignof(int32_t));
    mailbox.slot_routes = mailbox_offsets.allocate<SlotRoute>(int64_t{params.max_tokens} * params.topk);
    mailbox.reason = mailbox_offsets.allocate<FixedString>(1);
    mailbox.bytes = mailbox_offsets.bytes();
    mailboxes = heap.allocate<std::byte>(params.get_bank_count() * ranks * mailbox.bytes);
    zero_buffer =
        heap.allocate<std::byte>(params.masking ? std::max(mailbox.bytes, params.get_recv_row_bytes()) : 0);
    discard_buffer = heap.allocate<std::byte>(params.masking ? mailbox.bytes : 0);
    const int64_t slot_count =
        std::max<int64_t>(ranks * params.get_slots_per_sender(), params.invariant ? params.topk : 0);
    recv_buffers = allocate_row_buffers(heap, slot_count, 1, page_bytes);
  }
  // Call after allocate_offsets() if any peer is queued. A slot holds `depth` rows per token.
  void allocate_send_buffer_offsets(OffsetAllocator& offsets, int64_t depth, int64_t page_bytes) {
    outgoing_mailboxes = offsets.allocate<std::byte>(mailboxes.count);
    send_buffers = allocate_row_buffers(offsets, placement.ranks - 1, depth, page_bytes);
  }
  RowBuffers allocate_row_buffers(OffsetAllocator& heap, int64_t slot_count, int64_t depth,
                                  int64_t page_bytes) const {
    const int64_t slot_bytes = round_up(depth * params.max_tokens * params.get_recv_row_bytes(), page_bytes);
    return {heap.allocate<std::byte>(params.get_bank_count() * slot_count * slot_bytes, page_bytes),
            slot_count, slot_bytes};
  }

  TOKENFERRY_HD int64_t get_max_recv_tokens() const { return int64_t{placement.ranks} * params.max_tokens; }
  // Worst-case rows of a batch, ignoring params.capacity.
  int64_t get_max_rows(int64_t local_experts, int64_t align, bool expand) const {
    return expand ? round_up(get_max_recv_tokens() * params.topk + local_experts * (align - 1), align)
                  : get_max_recv_tokens();
  }
};

}  // namespace tokenferry::moe
