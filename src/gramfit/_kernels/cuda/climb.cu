// The kernel in which a block decides for a fit. It has the small solve.
#include "ladder.cuh"
#include "pass.cuh"

using namespace gramfit;

template <int STEP>
GF_INLINE void whole_pass(const Block& team, const Fit& fit, const Progress& progress) {
    const int tasks = count_tasks<STEP>(team, fit.job.model);
    for (int task = 0; task < tasks; ++task)
        do_task<STEP>(team, fit, progress, task, {0, fit.job.n}, fit.target(STEP));
}

// Without segments, take each fit from start to end. With them, advance only the fits that were
// waiting for the step just `made`, and leave their next pass to the whole grid.
extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1) climb(const Job job, const Index made) {
    const Block team;
    for (Index index = blockIdx.x; index < job.fits; index += gridDim.x) {
        const Index slot = job.segments ? index : blockIdx.x;
        const Fit fit{job, index, job.work ? job.work + slot * job.room : shared_memory + SCRATCH * team.size};
        // The host worked out the room. Stop rather than write past it.
        if (fit.estimate_memory() - fit.work + Estimate<Pair<double>>::size(job.model) > job.room) __trap();
        Ladder ladder(team, fit, made == START ? Progress{1, 0, START} : fit.saved());
        const Progress& now = ladder.now;
        if (now.step != made) continue;
        do {
            ladder.advance();
            if (job.segments) break;
            if (now.step == FAST) whole_pass<FAST>(team, fit, now);
            if (now.step == EXACT) whole_pass<EXACT>(team, fit, now);
            if (now.step == RESIDUAL) whole_pass<RESIDUAL>(team, fit, now);
            if (now.step == SURVEY) whole_pass<SURVEY>(team, fit, now);
        } while (now.step != DONE);
        if (team.rank != 0) continue;
        if (job.segments) {
            fit.saved() = now;
            // A finished FIT has its status in this place.
            if (now.step != DONE || job.goal != FIT) job.waiting[index * job.model.k] = -now.step;
        }
        if (job.passes) {
            Index* const counts = job.passes + 3 * index;
            counts[0] = now.fast_passes, counts[1] = now.residual_passes, counts[2] = now.exact_passes;
        }
    }
}
