// Address computation and puts for one rank's mailboxes and staged rows in one round.
//
// Data for a mapped peer is written directly to its heap. Data for a queued peer is written with the same
// layout to this rank's send buffers, and put from there; the same banks protect both. Writes to a masked
// peer are discarded, and reads from it return zeros.
#pragma once

#include "moe/context.hpp"
#include "tokenferry/kernel/calls.hpp"

namespace tokenferry::moe {

// The byte ranges of a mailbox to put: a prefix that includes the header, and one further range.
struct MailboxRanges {
  int64_t prefix_bytes = sizeof(Header);
  Symmetric<std::byte> extra_range{};
};

// A put that cannot be posted shuts down the heap, which Round::wait_headers detects.
template <class WaitPolicy>
class MailboxView {
 public:
  // Mailbox banks rotate with `epoch`. `row_bytes` is the size of a staged row.
  TOKENFERRY_HD MailboxView(const Context& context, uint64_t epoch, bool is_send_phase, int64_t row_bytes)
      : context_(context),
        peers_(context.peers),
        mailbox_bank_(static_cast<int32_t>(epoch % context.params.get_bank_count())),
        row_bytes_(static_cast<int32_t>(row_bytes)),
        bank_(is_send_phase ? find_free_bank(epoch) : get_sender_bank(peers_.rank)) {}

  // The receive buffer bank of the rows that this rank sends.
  TOKENFERRY_HD int32_t bank() const { return bank_; }
  TOKENFERRY_HD int32_t get_sender_bank(int64_t sender) const {
    return get_incoming_array(context_.mailbox.header, sender)->bank;
  }
  TOKENFERRY_HD int64_t row_bytes() const { return row_bytes_; }

  // The array `part` in the mailbox that this rank writes for `peer`, and in the one that `peer` writes here.
  template <class Element>
  TOKENFERRY_HD Element* get_outgoing_array(Symmetric<Element> part, int64_t peer) const {
    if (peers_.masked(peer)) return part.in(peers_.local(context_.discard_buffer));
    return part.in(peers_.mapped(peer) ? peers_.bases[peer] + get_mailbox_offset(peers_.rank)
                                       : peers_.transport_base + get_outgoing_offset(peer));
  }
  template <class Element>
  TOKENFERRY_HD const Element* get_incoming_array(Symmetric<Element> part, int64_t peer) const {
    return part.in(peers_.masked(peer) ? peers_.local(context_.zero_buffer)
                                       : get_incoming_base(peer) + get_mailbox_offset(peer));
  }

  // The address of the staged row `send_index` for `peer`; null if `peer` is masked.
  TOKENFERRY_HD std::byte* get_staged_row(int64_t peer, int64_t send_index) const {
    if (peers_.masked(peer)) return nullptr;
    return peers_.mapped(peer)
               ? peers_.bases[peer] + get_recv_buffer_offset(get_sender_slot(peers_.rank), send_index)
               : peers_.transport_base + get_send_buffer_offset(peer, send_index);
  }
  TOKENFERRY_HD const std::byte* get_received_row(int64_t peer, int64_t send_index) const {
    return peers_.masked(peer) ? peers_.local(context_.zero_buffer)
                               : get_received_slot(peer, get_sender_slot(peer)) + send_index * row_bytes();
  }

  // The same for an unsummed row and a mapped peer. Each top-k slot has its own receive buffer slot.
  TOKENFERRY_HD std::byte* get_unsummed_row(int64_t peer, int64_t slot, int64_t token) const {
    return peers_.masked(peer)
               ? nullptr
               : peers_.bases[peer] + get_recv_buffer_offset(get_unsummed_slot(peers_.rank, slot), token);
  }
  TOKENFERRY_HD const std::byte* get_received_unsummed_rows(int64_t peer) const {
    return get_received_slot(peer, get_unsummed_slot(peer, 0));
  }

  // The remaining functions are for queued peers.
  TOKENFERRY_HD void put_mailbox(int32_t peer, MailboxRanges ranges) const {
    const Symmetric<std::byte> parts[] = {{0, ranges.prefix_bytes}, ranges.extra_range};
    for (const Symmetric<std::byte> part : parts) {
      put({get_mailbox_offset(peers_.rank) + part.offset_bytes, part.count},
          queued::make_heap_address(get_outgoing_offset(peer) + part.offset_bytes), peer);
    }
  }
  TOKENFERRY_HD void put_staged_rows(int32_t peer, int64_t first, int64_t last) const {
    put({get_recv_buffer_offset(get_sender_slot(peers_.rank), first), (last - first) * row_bytes()},
        queued::make_heap_address(get_send_buffer_offset(peer, first)), peer);
    get_cursor(peer).next_send_index = static_cast<int32_t>(last);
  }
  TOKENFERRY_HD void put_unsummed_from_send_buffer(int32_t peer, int64_t slot, int64_t index,
                                                   int64_t send_index) const {
    put({get_recv_buffer_offset(get_unsummed_slot(peers_.rank, slot), index), row_bytes()},
        queued::make_heap_address(get_send_buffer_offset(peer, send_index)), peer);
  }
  // Puts from the caller's memory, which the proxy reads until the put completes.
  TOKENFERRY_HD void put_unsummed_from_user(int32_t peer, int64_t slot, int64_t index,
                                            const std::byte* row) const {
    put({get_recv_buffer_offset(get_unsummed_slot(peers_.rank, slot), index), row_bytes()},
        queued::make_pointer_address(row), peer);
  }
  // Starts the posted puts, so that they overlap with staging the next rows.
  TOKENFERRY_HD void submit_posted_requests() const {
    if (!WaitPolicy(peers_).submit_posted_requests()) return;
    for (int32_t peer = 0; peer < peers_.size; ++peer)
      get_cursor(peer).first_send_index = get_cursor(peer).next_send_index;
  }
  TOKENFERRY_HD void reset_cursor(int64_t peer) const { get_cursor(peer) = {}; }

 private:
  // The lowest free bank with the epoch's parity, so that rounds that do not overlap reuse two cached banks.
  // In invariant mode all senders share the receive buffer slots, so they must all derive the same bank from
  // the epoch.
  TOKENFERRY_HD int32_t find_free_bank(uint64_t epoch) const {
    const ExchangeParams& params = context_.params;
    if (params.invariant) return mailbox_bank_;
    const uint64_t min_received_epoch = peers_.local(context_.round_counters)->min_received_epoch;
    const uint64_t* bank_epochs = peers_.local(context_.bank_epochs);
    int32_t bank = mailbox_bank_ % 2;
    while (bank_epochs[bank] > min_received_epoch && bank_epochs[bank] + params.get_bank_count() > epoch)
      bank += 2;
    return bank;
  }
  TOKENFERRY_HD int64_t get_sender_slot(int64_t sender) const {
    return sender * context_.params.get_slots_per_sender();
  }
  TOKENFERRY_HD int64_t get_unsummed_slot(int64_t sender, int64_t topk_slot) const {
    return (context_.params.masking ? get_sender_slot(sender) : 0) + topk_slot;
  }
  TOKENFERRY_HD const std::byte* get_received_slot(int64_t peer, int64_t slot) const {
    return get_incoming_base(peer) + context_.recv_buffers.offset(get_sender_bank(peer), slot);
  }
  TOKENFERRY_HD void put(Symmetric<std::byte> to, MemoryAddress from, int32_t peer) const {
    queued::transfer<WaitPolicy>(peers_, peer, WorkRequest::Verb::write, to, from);
  }
  TOKENFERRY_HD std::byte* get_incoming_base(int64_t writer) const {
    return peers_.get_received(Symmetric<std::byte>{}, writer);
  }
  TOKENFERRY_HD int64_t get_relative_offset(int64_t rank) const {
    return (int64_t{mailbox_bank_} * peers_.size + rank) * context_.mailbox.bytes;
  }
  TOKENFERRY_HD int64_t get_mailbox_offset(int64_t sender) const {
    return context_.mailboxes.offset_bytes + get_relative_offset(sender);
  }
  TOKENFERRY_HD int64_t get_outgoing_offset(int64_t receiver) const {
    return context_.outgoing_mailboxes.offset_bytes + get_relative_offset(receiver);
  }
  TOKENFERRY_HD int64_t get_recv_buffer_offset(int64_t slot, int64_t index) const {
    return context_.recv_buffers.offset(bank_, slot) + index * row_bytes();
  }
  TOKENFERRY_HD SendBufferCursor& get_cursor(int64_t peer) const {
    return *peers_.local(context_.send_buffer_cursors[peer]);
  }
  TOKENFERRY_HD int64_t get_send_buffer_offset(int64_t peer, int64_t send_index) const {
    return context_.send_buffers.offset(bank_, peer > peers_.rank ? peer - 1 : peer) +
           (send_index - get_cursor(peer).first_send_index) * row_bytes();
  }

  const Context& context_;
  const Peers& peers_;
  int32_t mailbox_bank_;
  int32_t row_bytes_;
  int32_t bank_;
};

}  // namespace tokenferry::moe
