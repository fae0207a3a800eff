// The kernel as a custom call of XLA's, which _backends/jax/ffi.py makes.
#pragma once

#include "api.hpp"

namespace gramfit {

// The handler to register with XLA. From now on it runs `kernel`.
void* xla_handler(const Kernel& kernel);

}  // namespace gramfit
