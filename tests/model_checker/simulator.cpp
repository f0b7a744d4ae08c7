// Applies transitions to the simulated ranks, and hashes, saves and restores their state.
#include "simulator.hpp"

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <format>
#include <thread>

#include "base/posix.hpp"
#include "bootstrap/launchers.hpp"
#include "fault/wait_context.hpp"

namespace model_checker {
namespace {

using namespace tokenferry;

constexpr int64_t kTimeoutNs = kMaxStepNs;  // the most that one back-off can add to a wait
constexpr std::string_view kAbortStatus = "abort status";
constexpr std::string_view kData = "data";

Simulator* current_simulator = nullptr;

void install_segfault_handler() {
  static std::byte stack[256 << 10];
  const stack_t alternate{stack, 0, sizeof(stack)};
  check_syscall(::sigaltstack(&alternate, nullptr), "sigaltstack");
  struct sigaction action{};
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  action.sa_sigaction = [](int, siginfo_t* info, void*) {
    current_simulator->handle_segfault(info->si_addr);
  };
  check_syscall(::sigaction(SIGSEGV, &action, nullptr), "sigaction");
}

template <class T>
std::span<std::byte> get_bytes(std::byte* base, Symmetric<T> array) {
  return {base + array.offset_bytes, static_cast<size_t>(array.bytes())};
}

}  // namespace

Simulator::Simulator(const Scenario& scenario)
    : scenario_(scenario),
      actors_(scenario.ranks),
      clocks_ns_(scenario.ranks),
      contexts_(scenario.ranks),
      state_{std::vector<RankState>(scenario.ranks)} {
  current_simulator = this;
  for (int rank = 0; rank < scenario.ranks; ++rank) {
    fibers_.emplace_back([this, rank] {
      actors_[rank]->run();
      state_.ranks[rank].status = Status::finished;
    });
  }
  for (const char* name : {"TOKENFERRY_TRANSPORT", "TOKENFERRY_STATS", "TOKENFERRY_TRACE"}) ::unsetenv(name);
  std::vector<std::jthread> threads;
  for (const Bootstrap& bootstrap : bootstrap::for_threads(scenario.ranks)) {
    threads.emplace_back([this, bootstrap] {
      fibers_[bootstrap.rank].run_with_arena([&] {
        const Group group(bootstrap, {.timeout = std::chrono::nanoseconds(kTimeoutNs)});
        actors_[bootstrap.rank] = std::make_unique<Actor>(scenario_, group, *this);
        clocks_ns_[bootstrap.rank] = std::make_unique<int64_t>();
      });
    });
  }
  threads.clear();
  track_memory();
}

Simulator& Simulator::get_instance() { return *current_simulator; }

std::span<std::byte> Simulator::get_heap(int rank) const {
  std::byte* const* bases = contexts_[0]->peers.bases;
  return {bases[rank], static_cast<size_t>(bases[1] - bases[0])};
}

void Simulator::track_memory() {
  install_segfault_handler();
  for (int rank = 0; rank < scenario_.ranks; ++rank) {
    const Peers& peers = contexts_[rank]->peers;
    *peers.local(peers.sleep_flag) = 1;  // makes every signal to this rank call wake_sleepers()
    memory_.track_range(get_heap(rank), MemorySnapshot::kShared);
    memory_.exclude_from_digest(get_bytes(get_heap(rank).data(), peers.wait_counters));
    memory_.track_range(fibers_[rank].memory(), rank);
  }
  // Failing ranks write their reason and a timestamp to the status table. It affects only their peers' error
  // messages, so it is not hashed.
  const std::span status_table(contexts_[0]->peers.host->control_segment->base(),
                               scenario_.ranks * internal::kChunkBytes);
  memory_.track_range(status_table, MemorySnapshot::kShared);
  memory_.exclude_from_digest(status_table);
}

void Simulator::handle_segfault(void* address) {
  if (!memory_.handle_write_fault(address)) report_violation("wild access", std::format("at {}", address));
}

// A fence follows every abort status, so the rank cannot run until that write is delivered.
bool Simulator::can_step(int rank) const {
  int signal_count = 0;
  for (const auto& write : state_.pending_writes) {
    if (write->source_rank != rank) continue;
    if (write->label == kAbortStatus) return false;
    signal_count += write->label == kData ? 0 : 1;
  }
  return state_.ranks[rank].status == Status::ready && signal_count <= scenario_.max_pending_signals;
}

std::vector<Transition> Simulator::get_transitions() const {
  std::vector<Transition> transitions;
  for (int rank = 0; rank < scenario_.ranks; ++rank) {
    if (can_step(rank)) transitions.push_back({Transition::step, rank});
    RankSet delivered_peers = 0;
    for (const auto& write : state_.pending_writes) {
      if (write->source_rank != rank || contains_rank(delivered_peers, write->target_rank)) continue;
      delivered_peers |= make_rank_bit(write->target_rank);
      transitions.push_back({Transition::deliver, rank, write->target_rank});
    }
  }
  return transitions;
}

std::vector<Transition> Simulator::get_fault_transitions() const {
  if (scenario_.fault_kind == FaultKind::none || state_.timeout_count == kResumed) return {};
  const int faulty_rank = scenario_.faulty_rank;
  if (scenario_.fault_kind == FaultKind::crash) {
    if (is_dead(faulty_rank) || is_finished()) return {};
    return {{Transition::crash, faulty_rank}};
  }
  bool any_blocked = false;
  for (int rank = 0; rank < scenario_.ranks; ++rank)
    any_blocked |= rank != faulty_rank && state_.ranks[rank].status == Status::waiting;
  const std::vector<Transition> enabled = get_transitions();
  if (!any_blocked || enabled.empty() ||
      std::ranges::count(enabled, faulty_rank, &Transition::rank) < std::ssize(enabled))
    return {};
  if (state_.ranks[faulty_rank].status != Status::waiting) return {{Transition::time_out}};
  return {{Transition::time_out}, {Transition::all_time_out}};
}

bool Simulator::is_finished() const {
  return state_.pending_writes.empty() && std::ranges::all_of(state_.ranks, [](const RankState& rank) {
           return rank.status == Status::finished || rank.status == Status::dead;
         });
}

void Simulator::apply_transition(Transition transition) {
  schedule_.push_back({transition, transition.rank < 0 ? 0 : actors_[transition.rank]->round(), "", 0});
  if (state_.timeout_count > 0 && transition.rank == scenario_.faulty_rank) state_.timeout_count = kResumed;
  switch (transition.kind) {
    case Transition::step:
      run_step(transition.rank);
      break;
    case Transition::deliver:
      deliver_write(transition.rank, transition.peer);
      break;
    case Transition::crash:
      state_.ranks[transition.rank].status = Status::dead;
      std::erase_if(state_.pending_writes,
                    [&](const auto& write) { return write->source_rank == transition.rank; });
      wake_all(0);
      break;
    case Transition::time_out:
    case Transition::all_time_out:
      if (++state_.timeout_count > scenario_.ranks)
        report_violation("deadlock", "a rank is still blocked after repeated timeouts");
      wake_all(transition.kind == Transition::all_time_out ? kAllRanks
                                                           : ~make_rank_bit(scenario_.faulty_rank));
  }
  for (int rank = 0; rank < scenario_.ranks; ++rank) {
    if (!is_dead(rank)) actors_[rank]->check_retained_arrays();
  }
}

void Simulator::wake_all(RankSet timed_out_ranks) {
  for (int rank = 0; rank < scenario_.ranks; ++rank) {
    RankState& state = state_.ranks[rank];
    if (state.status == Status::waiting)
      state = {Status::ready, contains_rank(timed_out_ranks, rank), state.history_hash};
  }
}

void Simulator::run_step(int rank) {
  running_rank_ = rank;
  bool signalled = false;
  // Rewriting an abort status that is already set changes no memory, so it does not end the step.
  while (!signalled && state_.ranks[rank].status == Status::ready) {
    backed_off_ = false;
    fibers_[rank].resume();
    signalled = defer_writes(rank, memory_.commit(rank));
  }
  running_rank_ = -1;
  const Status status = state_.ranks[rank].status;
  schedule_.back().round = actors_[rank]->round();
  schedule_.back().label = status == Status::waiting ? "a wait" : signalled ? "a signal" : "its end";
}

// Returns the name of the signal at `word` in the heap of `peer`, or null if no wait polls that word.
const char* Simulator::get_signal_name(int peer, const void* word) const {
  const moe::Context& context = *contexts_[peer];
  const auto is_in_array = [&](auto words) {
    return contains_address(get_bytes(get_heap(peer).data(), words), word);
  };
  return is_in_array(context.header_signals)         ? "header"
         : is_in_array(context.completion_signals)   ? "completion"
         : is_in_array(context.peers.abort_statuses) ? kAbortStatus.data()
                                                     : nullptr;
}

// Undoes the remote writes among `changes` that must be deferred, and queues them. Returns true if one is a
// signal.
bool Simulator::defer_writes(int rank, const std::vector<MemorySnapshot::Change>& changes) {
  bool signalled = false;
  for (int peer = 0; peer < scenario_.ranks; ++peer) {
    PendingWrite data{rank, peer, kData, {}};
    PendingWrite signal = data;
    for (const MemorySnapshot::Change& change : changes) {
      if (peer == rank || !contains_address(get_heap(peer), change.word)) continue;
      const char* name = get_signal_name(peer, change.word);
      if (name == nullptr && rank != scenario_.faulty_rank) continue;
      if (name != nullptr) signal.label = name;
      (name != nullptr ? signal : data).words.emplace_back(change, *change.word);
      memory_.write(change, change.old);
    }
    if (!signal.words.empty()) record_event(hash_combine(peer, signal.words.front().second));
    signalled |= !signal.words.empty();
    for (PendingWrite* write : {&data, &signal}) {
      if (!write->words.empty())
        state_.pending_writes.push_back(std::make_shared<PendingWrite>(std::move(*write)));
    }
  }
  return signalled;
}

void Simulator::deliver_write(int rank, int peer) {
  const auto oldest = std::ranges::find_if(state_.pending_writes, [&](const auto& write) {
    return write->source_rank == rank && write->target_rank == peer;
  });
  const PendingWrite& write = **oldest;
  for (const auto& [location, value] : write.words) memory_.write(location, value);
  schedule_.back().label = write.label;
  schedule_.back().value = write.words.front().second;
  state_.pending_writes.erase(oldest);
  if (Status& status = state_.ranks[peer].status; status == Status::waiting) status = Status::ready;
}

// A wait checks for abort statuses and dead peers after each back-off, so it is blocked only if it has
// already backed off and no other rank has run since. The clock advances only for a timeout, or to trigger
// the wait's first liveness probe.
void Simulator::back_off(bool first, int64_t waited_ns) {
  if (std::exchange(backed_off_, true) && !first) {
    state_.ranks[running_rank_].status = Status::waiting;
    Fiber::suspend();
  }
  const bool is_timed_out = std::exchange(state_.ranks[running_rank_].is_timed_out, false);
  const bool triggers_probe =
      waited_ns == 0 && scenario_.fault_kind == FaultKind::crash && is_dead(scenario_.faulty_rank);
  *clocks_ns_[running_rank_] += is_timed_out ? kTimeoutNs : triggers_probe ? kProbeIntervalNs : 0;
}

RankSet Simulator::get_masked_ranks() const {
  RankSet masked = 0;
  for (int peer = 0; peer < scenario_.ranks; ++peer)
    masked |= contexts_[running_rank_]->peers.masked(peer) ? make_rank_bit(peer) : 0;
  return masked;
}

void Simulator::record_event(uint64_t event) {
  state_.ranks[running_rank_].history_hash = hash_combine(state_.ranks[running_rank_].history_hash, event);
}

uint64_t Simulator::get_state_hash() const {
  uint64_t hash = hash_combine(memory_.digest(), state_.timeout_count);
  for (const RankState& rank : state_.ranks) {
    const Status status = rank.status == Status::waiting ? Status::ready : rank.status;
    hash = hash_combine(hash_combine(hash, rank.history_hash),
                        static_cast<uint64_t>(status) * 2 + (rank.is_timed_out ? 1 : 0));
  }
  for (const auto& write : state_.pending_writes) {
    for (const auto& [location, value] : write->words)
      hash += hash_combine(reinterpret_cast<uintptr_t>(location.word), value);
  }
  return hash;
}

void Simulator::restore(const Snapshot& snapshot) {
  state_ = snapshot.state;
  memory_.roll_back(snapshot.checkpoint);
  schedule_.resize(snapshot.schedule_length);
}

std::string Simulator::format_entry(const ScheduleEntry& entry) {
  const auto& [transition, round, label, value] = entry;
  if (transition.kind == Transition::time_out) return "all waits time out, except on the faulty rank";
  if (transition.kind == Transition::all_time_out) return "all waits time out";
  if (transition.kind == Transition::crash) return std::format("rank {} dies", transition.rank);
  if (transition.kind == Transition::step)
    return std::format("rank {} runs{}", transition.rank,
                       label.empty() ? "" : std::format(" to {} in call {}", label, round));
  return std::format("rank {} -> rank {}: {}{}", transition.rank, transition.peer, label,
                     label == kData || label == kAbortStatus ? "" : std::format(" {}", value));
}

void Simulator::report_violation(std::string_view kind, const std::string& detail) {
  std::string lines = std::format("The schedule of {}:\n", scenario_.name);
  for (const ScheduleEntry& entry : schedule_) lines += std::format("  {}\n", format_entry(entry));
  lines += std::format("Found in {}: {}{}: {}\n", scenario_.name, kind,
                       running_rank_ < 0 ? "" : std::format(" on rank {}", running_rank_), detail);
  std::fputs(lines.c_str(), stdout);
  std::fflush(stdout);
  std::_Exit(1);
}

}  // namespace model_checker
