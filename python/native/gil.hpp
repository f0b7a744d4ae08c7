// Releasing and taking the GIL, also in a daemon thread while the interpreter shuts down.
//
// Before Python 3.14, such a thread is ended with pthread_exit when it takes the GIL. That unwinds its stack,
// which aborts the process at the first destructor or catch-all. So it sleeps until the process ends instead,
// as it does from 3.14 on.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <exception>
#include <utility>

namespace tokenferry::python {

// Runs `call`, and never returns if Python ends the thread. Inlined into a noexcept function, it would lose
// its cleanup.
template <class Call>
[[gnu::noinline]] void suspend_on_thread_exit(Call call) {
  struct ExitGuard {
    int exception_count = std::uncaught_exceptions();
    bool has_returned = false;

    ~ExitGuard() {
      while (!has_returned && std::uncaught_exceptions() == exception_count) ::pause();
    }
  } guard;
  call();
  guard.has_returned = true;
}

class GilRelease {
 public:
  GilRelease() : outer_state_(std::exchange(released_state, PyEval_SaveThread())) {}
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;
  ~GilRelease() { restore_thread(std::exchange(released_state, outer_state_)); }

  // Runs `call` with the GIL, on a thread of Python that may have released it.
  template <class Call>
  static void run_with_gil(Call call) {
    // nanobind takes the GIL by itself to release an array.
    if (released_state == nullptr || released_state == _PyThreadState_UncheckedGet()) {
      const nanobind::gil_scoped_acquire gil;
      return suspend_on_thread_exit(call);
    }
    struct Reacquisition {
      Reacquisition() { restore_thread(released_state); }
      ~Reacquisition() { PyEval_SaveThread(); }
    } const reacquisition;
    suspend_on_thread_exit(call);
  }

 private:
  static void restore_thread(PyThreadState* state) {
    suspend_on_thread_exit([state] { PyEval_RestoreThread(state); });
  }

  static inline thread_local PyThreadState* released_state = nullptr;
  PyThreadState* outer_state_;  // not null in a call that a callback or finalizer of another call makes
};

using WithoutGil = nanobind::call_guard<GilRelease>;

}  // namespace tokenferry::python
