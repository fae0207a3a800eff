// The kernel in which a block decides for a fit. It has the small solve.
#include "adaptive.cuh"
#include "pass.cuh"

using namespace gramfit;

// Each step starts from a new Block and Fit: see `afresh`.
GF_INLINE Progress advanced(const Fit& given, const Progress& before) {
    const Block workers;
    const Fit fit = given.again();
    AdaptiveFit adaptive(workers, fit, before);
    adaptive.advance();
    return adaptive.now;
}

template <int STEP>
GF_INLINE void whole_pass(const Fit& given, const Progress& now) {
    const int tasks = count_tasks<STEP>(Block{}, given.again().spec());
    for (int task = 0; task < tasks; ++task) {
        const Fit fit = given.again();
        do_task<STEP>(Block{}, fit, now, task, {0, fit.job.n}, fit.target(STEP));
    }
}

// Keep what the next launch and the host need to know.
GF_INLINE void leave(const Fit& fit, const Progress& now) {
    const Job& job = fit.job;
    if (job.segments) {
        fit.saved() = now;
        // Once finished, all but a SUM have their status in this place.
        if (now.step != DONE || job.goal == SUM) job.waiting[fit.index * job.spec.k] = -now.step;
    }
    if (job.passes) {
        Index* const counts = job.passes + 3 * fit.index;
        counts[0] = now.fast_passes, counts[1] = now.residual_passes, counts[2] = now.exact_passes;
    }
}

// Without segments, take each fit from start to end. With them, advance only the fits that were
// waiting for the step just `made`, and leave their next pass to the whole grid.
extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1)
    advance(const Job job, const Index made) {
    for (Index index = blockIdx.x; index < job.fits; index += gridDim.x) {
        double* const work = job.work ? job.work + (job.segments ? index : blockIdx.x) * job.room
                                      : shared_memory + SCRATCH * blockDim.x;
        const Fit fit{job, index, work};
        // The host worked out the room. Stop rather than write past it.
        const Index needed =
            fit.estimate_memory() - work + Estimate<DoubleDouble<double>>::size(job.spec);
        if (needed > job.room) __trap();
        Progress now = made == START ? Progress{1, 0, START} : fit.saved();
        if (now.step != made || (job.tiny && job.waiting[index * job.spec.k] >= 0)) continue;
        do {
            now = advanced(fit, now);
            if (job.segments) break;
            if (now.step == FAST) whole_pass<FAST>(fit, now);
            if (now.step == EXACT) whole_pass<EXACT>(fit, now);
            if (now.step == RESIDUAL) whole_pass<RESIDUAL>(fit, now);
            if (now.step == SURVEY) whole_pass<SURVEY>(fit, now);
        } while (now.step != DONE);
        if (threadIdx.x == 0) leave(fit, now);
    }
}
