// Implements forked ranks and their shared-memory all-gather.
#include "process_group.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <iostream>
#include <thread>

#include "assertions.hpp"
#include "base/limits.hpp"
#include "tokenferry/kernel/host.hpp"

namespace tokenferry::stress {

void sleep_poll_interval() { std::this_thread::sleep_for(std::chrono::milliseconds(1)); }

ChildProcess::ChildProcess(const std::string& name, const std::function<void()>& body) {
  const pid_t parent = ::getpid();
  std::cout.flush();
  pid_ = check_syscall(::fork(), "fork");
  if (pid_ != 0) return;
  try {
    check_syscall(::prctl(PR_SET_PDEATHSIG, SIGKILL), "prctl");
    assert_true(::getppid() == parent, "the parent process has exited");
    body();
  } catch (const std::exception& error) {
    std::cerr << std::format("{}: {}\n", name, error.what());
    ::_exit(1);
  }
  std::cout.flush();
  ::_exit(0);
}

ChildProcess::~ChildProcess() {
  if (has_exited()) return;
  send_signal(SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

ChildProcess::State ChildProcess::poll() {
  int status = 0;
  if (state_ > State::stopped || ::waitpid(pid_, &status, WNOHANG | WUNTRACED | WCONTINUED) <= 0)
    return state_;
  if (WIFSTOPPED(status)) return state_ = State::stopped;
  if (WIFCONTINUED(status)) return state_ = State::running;
  if (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) return state_ = State::killed;
  return state_ = status == 0 ? State::done : State::failed;
}

void ChildProcess::send_signal(int signal) {
  if (!has_exited()) ::kill(pid_, signal);
}

void wait_for_all_ranks(const Bootstrap& bootstrap) {
  std::vector<std::byte> gathered(bootstrap.size);
  bootstrap.all_gather(std::array<std::byte, 1>{}, gathered);
}

// The all-gather succeeds on all ranks or fails on all, so any disagreement between ranks comes from the
// library.
struct ProcessGroup::AllGatherState {
  static constexpr int64_t kBroken = int64_t{1} << 62;
  using Contribution = std::array<std::byte, 4096>;

  void all_gather(int rank, int size, int64_t timeout_ns, std::span<const std::byte> local_bytes,
                  std::span<std::byte> gathered) {
    assert_true(local_bytes.size() <= sizeof(Contribution),
                "an all-gather of {} bytes exceeds the limit of {}", local_bytes.size(),
                sizeof(Contribution));
    int64_t observed = arrival_count;
    const int64_t generation = (observed & ~kBroken) / size;
    std::ranges::copy(local_bytes, contributions[generation % 2][rank].begin());
    while (observed < kBroken && !arrival_count.compare_exchange_weak(observed, observed + 1)) continue;
    if ((observed + 1) % size == 0) wake_sleepers(sleep_flag);

    const int64_t deadline_ns = get_steady_ns() + timeout_ns;
    while (((observed = arrival_count) & ~kBroken) < (generation + 1) * size) {
      if (observed >= kBroken) throw BootstrapError("the bootstrap lost a rank", {lost_rank});
      if (lost_rank >= 0 && (is_lost_rank_dead || get_steady_ns() > deadline_ns)) {
        arrival_count.compare_exchange_strong(observed, observed | kBroken);
      } else if (std::atomic_ref(sleep_flag).exchange(1) == 1) {
        sleep_while_set(sleep_flag, 2'000'000);
      }
    }
    for (int peer = 0; peer < size; ++peer)
      std::copy_n(contributions[generation % 2][peer].begin(), local_bytes.size(),
                  &gathered[peer * local_bytes.size()]);
  }

  std::atomic<int64_t> arrival_count = 0;
  std::atomic<int> lost_rank = -1;  // the first rank that the launcher saw stop or die
  std::atomic<bool> is_lost_rank_dead = false;
  uint32_t sleep_flag = 0;
  std::array<std::array<Contribution, kMaxSize>, 2> contributions;
};

ProcessGroup::ProcessGroup(const std::string& name, int size, const Path& path, double timeout_seconds,
                           const std::function<void(const Bootstrap&)>& body)
    : all_gather_state_(allocate_shared_array<AllGatherState>(1)) {
  check_range("size", size, 1, kMaxSize);
  for (int rank = 0; rank < size; ++rank) {
    ranks_.push_back(std::make_unique<ChildProcess>(std::format("{}, rank {}", name, rank), [&] {
      ::setenv("TOKENFERRY_TRANSPORT", path.transport, 1);
      body({rank, size, [&](std::span<const std::byte> local_bytes, std::span<std::byte> gathered) {
              all_gather_state_[0].all_gather(rank, size, static_cast<int64_t>(timeout_seconds * 1e9),
                                              local_bytes, gathered);
            }});
    }));
  }
}

void ProcessGroup::wait_for_exit(double timeout_seconds, const std::function<void()>& on_poll) {
  const int64_t start_ns = get_steady_ns();
  for (AllGatherState& shared = all_gather_state_[0];; sleep_poll_interval()) {
    std::vector<int> running;
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      const ChildProcess::State state = ranks_[rank]->poll();
      assert_true(state != ChildProcess::State::failed, "rank {} failed", rank);
      if (shared.lost_rank < 0 &&
          (state == ChildProcess::State::stopped || state == ChildProcess::State::killed)) {
        shared.is_lost_rank_dead = state == ChildProcess::State::killed;
        shared.lost_rank = rank;
      }
      if (state <= ChildProcess::State::stopped) running.push_back(rank);
    }
    if (running.empty()) return;
    assert_true(get_elapsed_seconds(start_ns) < timeout_seconds,
                "timeout after {} s; ranks still running: {}", timeout_seconds, format_list(running));
    on_poll();
  }
}

}  // namespace tokenferry::stress
