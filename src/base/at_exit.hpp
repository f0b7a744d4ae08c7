// Exit callbacks for objects that a program may never destroy.
#pragma once

#include <pthread.h>

#include <cstdlib>
#include <memory>
#include <mutex>
#include <set>

namespace tokenferry {

// Calls `kOnExit` at process exit on every object that is still registered. A forked child skips the objects
// that its parent registered.
template <class T, void (T::*kOnExit)()>
class AtExit {
 public:
  static void add(T* object) {
    [[maybe_unused]] static const int registered = std::atexit(run_callbacks);
    const std::lock_guard lock(get_registry().mutex);
    get_registry().objects.insert(object);
  }
  static void remove(T* object) {
    const std::lock_guard lock(get_registry().mutex);
    get_registry().objects.erase(object);
  }

 private:
  struct Registry {
    std::mutex mutex;
    std::set<T*> objects;
  };

  // Leaked, since objects may outlive statics. A child starts a new one: another thread may have held
  // `mutex`.
  static Registry& get_registry() {
    static auto* registry = new Registry;
    [[maybe_unused]] static const int registered =
        pthread_atfork(nullptr, nullptr, [] { std::construct_at(registry); });
    return *registry;
  }
  static void run_callbacks() {
    const std::lock_guard lock(get_registry().mutex);
    for (T* object : get_registry().objects) (object->*kOnExit)();
  }
};

}  // namespace tokenferry
