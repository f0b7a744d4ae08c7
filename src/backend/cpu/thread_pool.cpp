// The worker threads and chunk scheduling of ThreadPool.
#include "backend/cpu/thread_pool.hpp"

#include <sched.h>

#include <algorithm>
#include <system_error>

#include "backend/cpu/float_mode.hpp"
#include "base/poll.hpp"
#include "base/posix.hpp"
#include "tokenferry/kernel/detail/portable.hpp"

namespace tokenferry::cpu {
namespace {

constexpr int64_t kChunksPerWorker = 8;  // so that a worker that wakes late does not delay the loop

// Long enough to span the gaps between the loops of one call, and short relative to the expert computation.
constexpr int64_t kSpinNs = 200'000;

// The spin yields, since the thread that changes `word` may be scheduled on the same core.
template <class T>
void wait_for_change(const std::atomic<T>& word, T old) {
  poll_until({.timeout_ns = kSpinNs, .spin_ns = kSpinNs}, [&](int64_t) { return word != old; });
  while (word == old) word.wait(old);  // ThreadSanitizer cannot see the load in libstdc++ that ends a wait
}

}  // namespace

int get_usable_core_count() {
  cpu_set_t cpus;
  check_syscall(::sched_getaffinity(0, sizeof(cpus), &cpus), "sched_getaffinity");
  return CPU_COUNT(&cpus);
}

ThreadPool::~ThreadPool() {
  for (Worker& worker : workers_) {
    worker.state = State::stopping;
    worker.state.notify_one();
  }
}

void ThreadPool::run_parallel(int64_t item_count, int64_t max_workers, const ChunkFunction& function) {
  while (std::ssize(workers_) + 1 < std::min({item_count, max_workers, int64_t{max_worker_count_}})) {
    Worker& worker = workers_.emplace_back();
    try {
      worker.thread = std::jthread(
          [this, &worker, index = static_cast<int>(workers_.size())] { run_worker(worker, index); });
    } catch (const std::system_error&) {
      // Peers are waiting for this round, and fewer workers give the same result.
      workers_.pop_back();
      max_worker_count_ = static_cast<int>(workers_.size()) + 1;
    }
  }
  const int64_t worker_count = std::min({item_count, max_workers, int64_t{max_worker_count_}});
  function_ = &function;
  item_count_ = item_count;
  chunk_size_ = divide_up(item_count, worker_count * kChunksPerWorker);
  next_item_ = 0;
  for (int64_t i = 0; i < worker_count - 1; ++i) {
    workers_[i].state = State::assigned;  // publishes the job to the compare-exchange in run_worker()
    workers_[i].state.notify_one();
  }
  run_chunks(0);
  // Withdraws the job from each worker that has not woken yet, and waits for the others.
  for (int64_t i = 0; i < worker_count - 1; ++i) {
    State state = State::assigned;
    if (!workers_[i].state.compare_exchange_strong(state, State::idle))
      wait_for_change(workers_[i].state, State::running);
  }
}

void ThreadPool::run_worker(Worker& worker, int worker_index) {
  const DefaultFloatMode float_mode;
  for (State state = State::idle; state != State::stopping;) {
    wait_for_change(worker.state, State::idle);
    state = State::assigned;
    if (!worker.state.compare_exchange_strong(state, State::running)) continue;
    run_chunks(worker_index);
    worker.state = State::idle;  // publishes the results to the wait in run_parallel()
    worker.state.notify_one();
  }
}

void ThreadPool::run_chunks(int worker_index) {
  for (int64_t first = 0;
       (first = next_item_.fetch_add(chunk_size_, std::memory_order_relaxed)) < item_count_;) {
    (*function_)(first, std::min(first + chunk_size_, item_count_), worker_index);
  }
}

}  // namespace tokenferry::cpu
