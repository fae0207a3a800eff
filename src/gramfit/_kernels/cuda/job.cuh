// What every kernel is given, and where a fit keeps its state between steps.
// _backends/cupy/job.py lays out the same records.
#pragma once

#include "workers.cuh"

namespace gramfit {

using Bits = unsigned long long;

// What a fit needs next: one of four passes over its rows, or the factorisation of its fast or its
// exact sums by the whole grid.
enum Step { DONE, START, FAST, EXACT, RESIDUAL, SURVEY, CHOLESKY, ELIMINATE };
enum Goal { FIT, SUM, SOLVE };

// A batch of float32 or float64 matrices, with strides in bytes.
struct View {
    const char* data;
    Index fit_stride, row_stride, column_stride, single;
};

// A batch of Sums in C order: the result of SUM, or the input of SOLVE.
struct SumsBatch {
    double *hi, *lo, *shift, *scale, *row_scale;
    Index* nobs;
};

// The addresses come first. All after them is the same for every call of one shape.
struct Job {
    View X, Y, weights, ridge;  // the last two may have no data
    Solutions out;
    SumsBatch sums;
    Index* passes;  // fits × 3, or null: how many fast, residual and exact passes were made
    // Workspaces of `room` doubles: one for each fit if rows are cut into segments, else one for
    // each block, or null for shared memory.
    double* work;
    double* partials;  // fits × segments × (hi, lo)
    int* waiting;      // fits × k: minus the Step, in the first entry of an unfinished fit
    Index fits, n, goal, polish, room;
    Index chain;  // the most plain additions in a row
    // With no segments, one block takes a fit from start to end.
    Index segments, segment_rows;
    Index grid_factor;  // whether the whole grid factors the sums; only with segments
    Index single;       // whether a fit first tries products in floats; only with segments
    Index tiny;  // whether `tiny_fits` has run, and left `waiting` only the fits it could not
    Spec spec;
};

// Every thread of a block holds the same copy.
struct Progress {
    double row_scale, growth;
    int step, anchor, refinements, fast_passes, residual_passes, exact_passes, recentrings;
    bool exact, sound, range_checked, weighed, uneven, single;
};

// Where a pass leaves its sums, in the layout of Sums.
struct Target {
    double *hi, *lo;

    GF_INLINE DoubleDouble<double> get(Index at) const { return {hi[at], lo[at]}; }
    GF_INLINE void set(Index at, DoubleDouble<double> value) const {
        hi[at] = value.hi, lo[at] = value.lo;
    }
};

// CuPy compiles with -ftz=true, under which a plain conversion would flush subnormals to zero.
GF_INLINE double widened(float value) {
#ifdef __CUDACC__
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
#else
    return value;
#endif
}

struct Column {
    const char* data;
    Index stride;
    bool single;

    GF_INLINE double operator[](Index row) const {
        const char* const at = data + row * stride;
        return single ? widened(__ldg(reinterpret_cast<const float*>(at)))
                      : __ldg(reinterpret_cast<const double*>(at));
    }
};

// Column c of one fit's matrix.
GF_INLINE Column column_of(const View& view, Index fit, Index c) {
    return {view.data + fit * view.fit_stride + c * view.column_stride, view.row_stride,
            view.single != 0};
}

// One fit of a job: its rows and its workspace.
struct Fit {
    static constexpr Index HEADER = 8;  // doubles: the Progress, then the count of rows
    static_assert(sizeof(Progress) <= (HEADER - 1) * sizeof(double), "the header is too short");

    const Job& job;
    const Index index;
    double* const work;
    // Hidden, and hidden anew by `again`, so that a loop does not keep every offset in registers.
    const int p = afresh(int(job.spec.p)), k = afresh(int(job.spec.k));

    GF_INLINE Fit again() const { return {job, index, work}; }
    GF_INLINE Spec spec(int anchor = 0) const {
        Spec spec = job.spec;
        spec.p = p, spec.k = k, spec.anchor = anchor;
        return spec;
    }
    GF_INLINE Index q() const { return p + 1; }
    GF_INLINE Index m() const { return p + 1 + k; }
    GF_INLINE Index entries() const { return (q() + 1) * m(); }
    GF_INLINE bool is_weighted() const { return job.weights.data != nullptr; }

    GF_INLINE Progress& saved() const { return *reinterpret_cast<Progress*>(work); }
    GF_INLINE Bits* live_rows() const { return reinterpret_cast<Bits*>(work + HEADER - 1); }
    GF_INLINE double* shift() const { return work + HEADER; }
    GF_INLINE double* scale() const { return shift() + m(); }
    GF_INLINE Bits* peaks() const { return reinterpret_cast<Bits*>(scale() + m()); }
    GF_INLINE Target target(int step) const {
        double* const hi = scale() + 2 * m() + (step == RESIDUAL ? 2 * entries() : 0);
        return {hi, hi + entries()};
    }
    GF_INLINE double* estimate_memory() const { return target(RESIDUAL).lo + entries(); }
    GF_INLINE Target partial(Index segment) const {
        double* const hi = job.partials + (index * job.segments + segment) * 2 * entries();
        return {hi, hi + entries()};
    }

    // Whether a pass fills this entry: the upper triangle and the responses' squares, or for
    // residuals the responses' columns.
    GF_INLINE bool fills(int step, Index i, Index j) const {
        return j >= (step == RESIDUAL ? q() : i);
    }

    // Column j of [weights, X, Y].
    GF_INLINE Column column(Index j) const {
        return j == 0    ? column_of(job.weights, index, 0)
               : j < q() ? column_of(job.X, index, j - 1)
                         : column_of(job.Y, index, j - q());
    }
    GF_INLINE double weight(Index row) const { return is_weighted() ? column(0)[row] : 1.0; }
    GF_INLINE double ridge() const {
        return job.ridge.data ? column_of(job.ridge, index, 0)[0] : 0.0;
    }
};

// One of the fits whose rows are cut into segments.
GF_INLINE Fit fit_of(const Job& job, Index index) {
    return {job, index, job.work + index * job.room};
}

// A weight in the scaling's units. A negative one spoils the sums, as NaN does.
GF_INLINE double scaled_weight(double weight, double row_scale) {
    return weight < 0 ? not_a_number() : weight * row_scale * row_scale;
}

// Rows `top` to `bottom`, of which there is at least one.
struct Rows {
    Index top, bottom;
    bool first = true;  // or else their sums are added to those of an earlier launch
};

}  // namespace gramfit
