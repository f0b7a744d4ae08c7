// What a forked child inherits. It has none of the library's threads, and its parent still uses the shared
// memory, so the child must neither use nor destroy the parent's objects.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <utility>

namespace tokenferry {

// Detects, without a system call, that the current process is a forked child of the one that constructed it.
class ForkGuard {
 public:
  ForkGuard();
  bool is_forked_child() const { return generation_ != fork_count; }

 private:
  static inline int fork_count = 0;
  int generation_ = fork_count;
};

// Like make_shared, but a forked child never destroys the object.
template <class T, class... Arguments>
std::shared_ptr<T> make_fork_safe(Arguments&&... arguments) {
  return {new T(std::forward<Arguments>(arguments)...), [fork_guard = ForkGuard()](T* object) {
            if (!fork_guard.is_forked_child()) delete object;
          }};
}

// Guards process-wide state. fork() takes it, so a child never inherits it locked.
std::recursive_mutex& get_fork_mutex();

// Runs its callbacks around each fork() of the process that constructed it, with get_fork_mutex() held.
class ForkHandler {
 public:
  // Any of them may be empty.
  struct Callbacks {
    std::function<void()> before{};
    std::function<void()> in_parent{};
    std::function<void()> in_child{};
  };

  explicit ForkHandler(Callbacks callbacks);
  ForkHandler(const ForkHandler&) = delete;
  ForkHandler& operator=(const ForkHandler&) = delete;
  ~ForkHandler();

 private:
  Callbacks callbacks_;
};

}  // namespace tokenferry
