// The pthread_atfork handlers behind base/fork.hpp.
#include "base/fork.hpp"

#include <pthread.h>

#include <set>

namespace tokenferry {
namespace {

struct ForkRegistry {
  std::recursive_mutex mutex;
  std::set<const ForkHandler::Callbacks*> handlers;

  void run_callbacks(std::function<void()> ForkHandler::Callbacks::* member) const {
    for (const ForkHandler::Callbacks* callbacks : handlers) {
      if (callbacks->*member) (callbacks->*member)();
    }
  }
};

ForkRegistry& get_fork_registry() {
  // Leaked, since handlers may outlive static objects.
  static ForkRegistry* const registry = [] {
    auto* const created = new ForkRegistry;
    pthread_atfork(
        [] {
          get_fork_registry().mutex.lock();
          get_fork_registry().run_callbacks(&ForkHandler::Callbacks::before);
        },
        [] {
          get_fork_registry().run_callbacks(&ForkHandler::Callbacks::in_parent);
          get_fork_registry().mutex.unlock();
        },
        [] {
          ForkRegistry& inherited = get_fork_registry();
          std::construct_at(&inherited.mutex);  // its owner is a thread of the parent
          inherited.run_callbacks(&ForkHandler::Callbacks::in_child);
          inherited.handlers.clear();
        });
    return created;
  }();
  return *registry;
}

}  // namespace

ForkGuard::ForkGuard() {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++fork_count; });
}

std::recursive_mutex& get_fork_mutex() { return get_fork_registry().mutex; }

ForkHandler::ForkHandler(Callbacks callbacks) : callbacks_(std::move(callbacks)) {
  const std::lock_guard lock(get_fork_mutex());
  get_fork_registry().handlers.insert(&callbacks_);
}

ForkHandler::~ForkHandler() {
  const std::lock_guard lock(get_fork_mutex());
  get_fork_registry().handlers.erase(&callbacks_);
}

}  // namespace tokenferry
