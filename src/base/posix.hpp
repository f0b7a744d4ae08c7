// File descriptors, errno, clocks and futexes.
#pragma once

#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <string>
#include <system_error>
#include <utility>

#include "base/fork.hpp"

namespace tokenferry {

// Throws std::system_error for errno, with `operation` in the message.
[[noreturn]] void throw_errno(const char* operation);

// Returns the result of a system call, or throws for errno if it is negative.
template <class Result>
Result check_syscall(Result result, const char* operation) {
  if (result < 0) throw_errno(operation);
  return result;
}

// Owns a file descriptor. fork() closes it in the child, which therefore keeps no connection or file alive.
class FileDescriptor {
 public:
  explicit FileDescriptor(int fd = -1);
  FileDescriptor(FileDescriptor&&) noexcept = default;
  FileDescriptor& operator=(FileDescriptor&&) noexcept = default;
  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;
  ~FileDescriptor() = default;

  int get() const { return owner_ ? owner_->fd : -1; }
  explicit operator bool() const { return get() >= 0; }

 private:
  struct Owner {
    explicit Owner(int fd) : fd(fd) {}
    ~Owner();
    void close();

    int fd;
    ForkHandler fork_handler{{.in_child = [this] { close(); }}};
  };

  std::unique_ptr<Owner> owner_;
};

// The monotonic clock.
int64_t get_steady_ns();

// The system clock, since the Unix epoch.
int64_t get_wall_ns();

// Returns an empty string if the environment variable is not set.
inline std::string get_env(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// 128 random bits in hexadecimal.
using RandomId = std::array<char, 32>;
RandomId make_random_id();

// If `word` is 1, sleeps until wake_sleepers() clears it or `timeout_ns` elapses. `word` may be in memory
// that processes share.
void sleep_while_set(uint32_t& word, int64_t timeout_ns);

}  // namespace tokenferry
