// System calls behind base/posix.hpp, and the futex wake that kernel/detail/peers.hpp declares.
#include "base/posix.hpp"

#include <linux/futex.h>
#include <sys/random.h>
#include <sys/syscall.h>

#include <chrono>
#include <climits>
#include <format>

#include "tokenferry/kernel/detail/peers.hpp"

namespace tokenferry {

void throw_errno(const char* operation) {
  const int error = errno;
  throw std::system_error(
      error, std::generic_category(),
      error == EMFILE ? std::format("{} (`ulimit -n` is {}: raise it)", operation, ::sysconf(_SC_OPEN_MAX))
                      : operation);
}

FileDescriptor::FileDescriptor(int fd) : owner_(fd >= 0 ? std::make_unique<Owner>(fd) : nullptr) {}

FileDescriptor::Owner::~Owner() {
  const std::lock_guard lock(get_fork_mutex());  // or a child might close a descriptor that reuses the number
  close();
}

void FileDescriptor::Owner::close() {
  if (fd >= 0) ::close(std::exchange(fd, -1));
}

int64_t get_steady_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int64_t get_wall_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

RandomId make_random_id() {
  std::array<uint64_t, 2> bits{};
  check_syscall(getrandom(bits.data(), sizeof(bits), 0), "getrandom");
  RandomId id{};
  std::format_to(id.data(), "{:016x}{:016x}", bits[0], bits[1]);
  return id;
}

void sleep_while_set(uint32_t& word, int64_t timeout_ns) {
  const timespec timeout{timeout_ns / 1'000'000'000, timeout_ns % 1'000'000'000};
  ::syscall(SYS_futex, &word, FUTEX_WAIT, 1, &timeout);
}

void wake_sleepers(uint32_t& word) {
  // Relaxed: `word` only ends the sleep early. The signal word orders the data that the sleeper reads.
  if (std::atomic_ref(word).exchange(0, std::memory_order_relaxed) != 0) {
    ::syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX);
  }
}

}  // namespace tokenferry
