// The passes of large fits, with the rows cut into segments and shared over the grid. Each kernel
// passes over the fits that are not waiting for it, so it can be launched before that is known.
#include "pass.cuh"

using namespace gramfit;

// Two blocks to a multiprocessor leave a thread 168 registers.
extern "C" __global__ void __launch_bounds__(MOST_THREADS, 2)
    fast_pass(const Job job, const Index skip, const Index height) {
    shared_pass<FAST>(job, skip, height);
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 2)
    exact_pass(const Job job, const Index skip, const Index height) {
    shared_pass<EXACT>(job, skip, height);
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 3)
    residual_pass(const Job job, const Index skip, const Index height) {
    shared_pass<RESIDUAL>(job, skip, height);
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 4)
    survey_pass(const Job job, const Index skip, const Index height) {
    shared_pass<SURVEY>(job, skip, height);
}

// Add up the segments' sums in double-double, `width` entries to a block, in an order set by the
// shapes.
extern "C" __global__ void __launch_bounds__(MOST_THREADS)
    gather(const Job job, const Index made, const Index width) {
    const Block workers;
    const Split split(workers, int(width), job.segments);
    const Index m = job.spec.p + 1 + job.spec.k, entries = (job.spec.p + 2) * m;
    const Index groups = pieces(entries, width);
    for (Index unit = blockIdx.x; unit < job.fits * groups; unit += gridDim.x) {
        const Fit fit = fit_of(job, unit / groups);
        if (fit.saved().step != made) continue;
        const Index at = unit % groups * width + split.item;
        const bool wanted = split.works() && at < entries && fit.fills(int(made), at / m, at % m);
        DoubleDouble<double> sum[1] = {};
        for (Index segment = split.lane; wanted && segment < job.segments; segment += split.lanes)
            sum[0] = sum[0] + fit.partial(segment).get(at);
        add_lanes(workers, split, sum);
        if (wanted && split.lane == 0) fit.target(int(made)).set(at, sum[0]);
    }
}
