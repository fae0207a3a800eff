// A block for each large fit takes in a usual pass. It factors sums of up to GF_COLUMNS columns
// itself; if that is 0, factor.cu has.
#include "adaptive.cuh"

using namespace gramfit;

GF_KERNEL(GF_THREADS, GF_BLOCKS) solve(GF_JOB, const Index made) {
    if (blockIdx.x >= job.in_progress()) return;
    const Fit fit = fit_of(job, blockIdx.x);
    AdaptiveFit<Block, GF_COLUMNS> adaptive(Block{}, fit, fit.saved());
    if (adaptive.now.step == made) adaptive.advance(), leave(fit, adaptive);
    const int step = adaptive.now.step;
    if (step != DONE && threadIdx.x == 0) job.flag(step == RESIDUAL ? WANTS_RESIDUALS : WANTS_MORE);
}
