// The first try at the coefficients of wide float32 data: products in floats, added in doubles, and
// then residuals in doubles, which measure the error and take it out. Most consumer cards multiply
// floats 32 or 64 times as fast as doubles.
#include "pass.cuh"

using namespace gramfit;

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 3)
    single_fast_pass(const Job job, const Index skip, const Index height) {
    shared_pass<FAST, true>(job, skip, height);
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 3)
    single_residual_pass(const Job job, const Index skip, const Index height) {
    shared_pass<RESIDUAL, true>(job, skip, height);
}
