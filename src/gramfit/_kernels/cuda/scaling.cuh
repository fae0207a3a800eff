// Choose the shifts and scales in which a pass reads the rows: _core/solve/scaling.py, by a block.
#pragma once

#include "job.cuh"

namespace gramfit {

// The power of two at or below `size`, within the range where it and its reciprocal are normal.
GF_INLINE double binade(double size) {
    const Index exponent = __double_as_longlong(size) >> 52 & 0x7ff;
    return __longlong_as_double(least<Index>(larger<Index>(exponent, 1), 2045) << 52);
}

// A shift near `mean`, on a grid of an eighth of the spread or less: small integers stay short.
GF_INLINE double on_grid(double mean, double variance) {
    const double grid = binade(square_root(variance)) / 8;
    const double shift = variance > 0 ? rint(mean / grid) * grid : mean;
    return is_finite(shift) ? shift : 0;
}

struct Sample {
    Index row;
    double weight;  // 0 if none was found
};

// A row of positive weight from stratum s, within a bounded search. The places follow no period.
GF_INLINE Sample draw(const Fit& fit, double row_scale, int s, int samples) {
    const Index top = fit.job.n * s / samples, height = fit.job.n * (s + 1) / samples - top;
    for (Index probe = 0; probe < least<Index>(height, 32); ++probe) {
        const Index scatter = (s + 1 + probe * samples) * 40503 & 0xffff;
        const Index row = top + (height <= 32 ? (s + probe) % height : scatter * height >> 16);
        const double weight = scaled_weight(fit.weight(row), row_scale);
        if (weight > 0) return {row, weight};
    }
    return {top, 0};
}

// Shift by the weighted mean of one row for each thread. A poor shift costs only time, but a
// constant column must become exactly zero, so the mean is of the gaps from a row that counts.
GF_INLINE void sample_shift(const Block& workers, const Fit& fit, double row_scale) {
    const int samples = int(least<Index>(fit.job.n, workers.size)), m = int(fit.m());
    Sample* const drawn = workers.scratch<Sample>() + workers.size;  // past what `add_lanes` writes
    workers.sync();
    if (workers.rank < samples) drawn[workers.rank] = draw(fit, row_scale, workers.rank, samples);
    workers.sync();
    int lead = 0;
    while (lead + 1 < samples && drawn[lead].weight == 0) ++lead;
    for (int first = 1; first < m; first += workers.size) {
        const Split split(workers, least(workers.size, m - first), pieces(samples, 4));
        const int j = first + split.item;
        const Column column = fit.column(j);
        const double scale = fit.scale()[j], reference = column[drawn[lead].row] * scale;
        double sums[3] = {};
        for (int s = split.works() ? split.lane : samples; s < samples; s += split.lanes) {
            const double weight = drawn[s].weight, value = column[drawn[s].row];
            const double gap = weight > 0 ? value * scale - reference : 0;
            sums[0] += weight, sums[1] += weight * gap, sums[2] += weight * gap * gap;
        }
        add_lanes(workers, split, sums);
        const double offset = sums[1] / sums[0], mean = reference + offset;
        const double variance = sums[2] / sums[0] - offset * offset;
        // A column that looks centred is better left alone than moved by sampling error.
        if (split.lane == 0)
            fit.shift()[j] = mean * mean * samples < 4 * variance ? 0 : on_grid(mean, variance);
    }
}

GF_INLINE void reset_shift(const Block& workers, const Fit& fit, const Spec& spec,
                           double row_scale) {
    GF_SHARE(j, fit.m()) fit.shift()[j] = 0;
    if (is_shifted(spec)) sample_shift(workers, fit, row_scale);
}

// Keep 24 bits of each shift, by Veltkamp's splitting.
GF_INLINE void round_shift_to_floats(const Block& workers, const Fit& fit) {
    workers.sync();
    GF_SHARE(j, fit.m()) {
        const double shift = fit.shift()[j], wide = shift * (0x1p29 + 1);
        fit.shift()[j] = wide - (wide - shift);
    }
}

// The first column of X that is constant and not zero in a sample, numbered from 1; or 0.
// The sums will confirm it.
GF_INLINE int likely_anchor(const Block& workers, const Fit& fit) {
    const Index n = fit.job.n, row = n * workers.rank / workers.size;
    const Index scattered = least(n - 1, row + workers.rank % 7);
    int* const plausible = workers.scratch<int>();
    for (int first = 1; first < fit.q(); first += workers.size) {
        const int count = least(workers.size, int(fit.q()) - first);
        workers.sync();
        if (workers.rank < count) {
            const Column x = fit.column(first + workers.rank);
            plausible[workers.rank] = (x[0] != 0) & (x[0] == x[n / 2]) & (x[0] == x[n - 1]);
        }
        workers.sync();
        for (int c = 0; c < count; ++c) {
            const Column x = fit.column(first + c);
            if (plausible[c] && !workers.any(x[scattered] != x[0])) return first + c;
        }
    }
    return 0;
}

// Give new scales, from their peaks, to the columns whose sums are out of range, or to `all`.
// Those that hold only zeros or a bad value keep theirs. Returns whether any changed.
GF_INLINE bool rescale(const Block& workers, const Fit& fit, const Sums<double>& sums, bool all) {
    const double ridge = fit.ridge();
    bool changed = all;
    GF_SHARE(j, fit.m()) {
        if (j == 0 || (!all && in_range(fit.spec(), sums, ridge, j))) continue;
        const double size = __longlong_as_double(Index(fit.peaks()[j]));
        const double penalty =
            j < fit.q() && (all || size > 0) ? square_root(ridge) * sums.row_scale : 0;
        if (!(size + penalty > 0)) continue;
        sums.scale[j] = 1 / binade(larger(size, penalty));
        changed = true;
    }
    return workers.any(changed);
}

// Whether the weights of these sums are too uneven for `alias_raw`.
GF_INLINE bool has_uneven_weights(const Block& workers, const Fit& fit, const Sums<double>& sums) {
    double reciprocals[1] = {};
    GF_SHARE(row, fit.job.n) {
        const double weight = fit.weight(row);
        if (weight > 0) reciprocals[0] += 1 / scaled_weight(weight, sums.row_scale);
    }
    add_lanes(workers, Split(workers, 1, workers.size), reciprocals);
    return workers.any(workers.rank == 0 && is_uneven(fit.spec(), sums, reciprocals[0]));
}

// Move to its mean each column whose shift is over `allowed` spreads from it. True if any moved.
GF_INLINE bool recentre(const Block& workers, const Fit& fit, const Sums<double>& sums,
                        double allowed) {
    bool moved = false;
    GF_SHARE(j, fit.job.spec.intercept ? fit.m() : 0) {
        const double offset = sums.hi[j] / sums.hi[0];
        const double variance = squares_of(fit.spec(), sums, j) / sums.hi[0] - offset * offset;
        if (j == 0 || !(offset * offset > allowed * allowed * variance)) continue;
        sums.shift[j] = on_grid(sums.shift[j] + offset, variance);
        moved = true;
    }
    return workers.any(moved);
}

}  // namespace gramfit
