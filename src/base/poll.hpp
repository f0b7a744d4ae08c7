// Host-side polling for conditions that have no signal word. Waits for peers use kernel/detail/wait.hpp.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "base/posix.hpp"

namespace tokenferry {

struct PollOptions {
  int64_t timeout_ns = INT64_MAX;
  int64_t spin_ns = 0;             // for this long, the thread only yields between polls
  int64_t max_sleep_ns = 100'000;  // then it sleeps for a quarter of the elapsed time, up to this limit
};

// Calls `is_done(elapsed_ns)` until it returns true. Returns false if `options.timeout_ns` passes first.
template <class IsDone>
bool poll_until(const PollOptions& options, IsDone is_done) {
  constexpr int64_t kMinSleepNs = 20'000;
  const int64_t start_ns = get_steady_ns();
  for (int64_t elapsed_ns = 0; !is_done(elapsed_ns); elapsed_ns = get_steady_ns() - start_ns) {
    if (elapsed_ns >= options.timeout_ns) return false;
    if (elapsed_ns < options.spin_ns) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(
          std::chrono::nanoseconds(std::min(elapsed_ns / 4 + kMinSleepNs, options.max_sleep_ns)));
    }
  }
  return true;
}

}  // namespace tokenferry
