// Add up the segments' sums in double-double, in an order that the plan fixes.
#pragma once

#include "job.cuh"

namespace gramfit {

// The entries that a block takes at a time: about eight segments to a thread, while a warp still
// reads whole sectors.
GF_INLINE int gather_width(const Block& workers, const Cut& cut) {
    return int(least<Index>(workers.size, larger<Index>(4, 8 * workers.size / cut.segments)));
}

// Group `group` of the entries of a pass, whose sums are PACKED if the tensor cores made them.
template <bool PACKED>
GF_INLINE void gather_entries(const Block& workers, const Fit& fit, int step, const Cut& cut,
                              Index group) {
    const Split split(workers, gather_width(workers, cut), cut.segments);
    const Index at = group * split.items + split.item, entries = fit.entries(step);
    // The passes of products leave out the lower triangle.
    const int i = int(unsigned(at) / unsigned(fit.m())), j = int(at - i * fit.m());
    const bool filled = step == RESIDUAL || j >= i;
    const bool wanted = split.works() && at < entries && filled;
    if (!workers.any(wanted)) return;
    const double* const first = fit.partials() + (PACKED ? fit.packed(i, j) : at);
    const Index apart = PACKED ? fit.packed_entries() : 2 * entries;
    DoubleDouble<double> sum[1] = {};
    _Pragma("unroll 8") for (int s = split.lane; s < (wanted ? cut.segments : 0);
                             s += split.lanes) {
        const double* const own = first + s * apart;
        sum[0] = sum[0] + DoubleDouble<double>{own[0], PACKED ? 0 : own[entries]};
    }
    add_lanes(workers, split, sum);
    if (wanted && split.lane == 0) fit.target(step).set(at, sum[0]);
}

}  // namespace gramfit
