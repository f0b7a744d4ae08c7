// The floating-point mode of the CPU kernels.
#pragma once

#include <cfenv>

namespace tokenferry::cpu {

// Selects rounding to nearest, with subnormal numbers and no traps, on the calling thread. The program may
// have changed the mode of some threads, as torch.set_flush_denormal does, and a new thread inherits it.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    ::fegetmode(&previous_mode_);
    ::fesetmode(FE_DFL_MODE);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { ::fesetmode(&previous_mode_); }

 private:
  femode_t previous_mode_{};
};

}  // namespace tokenferry::cpu
