// The kernel as a custom call of XLA's, which _backends/jax/ffi.py makes.
#pragma once

#include <cfenv>

#include "api.hpp"

namespace gramfit {

// XLA flushes subnormal numbers to zero, and the kernel's error bounds assume that nothing does.
class GradualUnderflow {
  public:
    GradualUnderflow() { std::fegetenv(&before_), std::fesetenv(FE_DFL_ENV); }
    ~GradualUnderflow() { std::fesetenv(&before_); }

  private:
    std::fenv_t before_;
};

// The handler to register with XLA. From now on it runs `kernel`.
void* xla_handler(const Kernel& kernel);

}  // namespace gramfit
