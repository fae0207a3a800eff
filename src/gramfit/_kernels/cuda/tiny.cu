// One thread for each fit of a few rows and columns, all in its registers. This file is compiled
// for each GF_P, GF_K and GF_INTERCEPT. It finishes the fits that one fast pass settles at full
// rank, and leaves the others waiting for a block.
#include "scaling.cuh"

using namespace gramfit;

// No more than these entries in a row of [1, X, Y], and rows in the sample that sets the shift.
constexpr int TINY_COLUMNS = 8, TINY_SAMPLE = 8;

// Doing all that any value might call for leaves the solve's loops with fixed bounds.
struct Thread : OneWorker {
    GF_INLINE bool any(bool) const { return true; }
};

struct TinyFit {
    const Job& job;
    const Index index;
    // The arrays are outside, as the compiler keeps in memory any object that a loop indexes.
    double *const hi, *const shift;
    const int q = int(GF_P) + 1, m = q + int(GF_K);
    double nobs = 0;

    GF_INLINE double weight(Index row) const {
        return job.weights.data ? scaled_weight(column_of(job.weights, index, 0)[row], 1) : 1;
    }
    GF_INLINE double entry(Index row, int j) const {
        return j < q ? column_of(job.X, index, j - 1)[row] : column_of(job.Y, index, j - q)[row];
    }

    // As `sample_shift`, from the first rows that count, which the pass then finds in the cache.
    GF_INLINE void choose_shift() {
        double gaps[TINY_COLUMNS] = {}, squares[TINY_COLUMNS] = {};
        int count = 0;
        GF_ROLLED for (Index row = 0; row < job.n && count < TINY_SAMPLE; ++row) {
            if (weight(row) == 0) continue;
            GF_UNROLL for (int j = 1; j < m; ++j) {
                if (count == 0) shift[j] = entry(row, j);
                const double gap = entry(row, j) - shift[j];
                gaps[j] += gap, squares[j] += gap * gap;
            }
            ++count;
        }
        GF_UNROLL for (int j = 1; j < m; ++j) {
            const double offset = gaps[j] / count;
            shift[j] = on_grid(shift[j] + offset, squares[j] / count - offset * offset);
        }
    }

    // The host sends no fit here with more rows than a plain chain of additions may have.
    GF_INLINE void add_rows() {
        GF_ROLLED for (Index row = 0; row < job.n; ++row) {
            const double w = weight(row);
            if (w == 0) continue;
            double z[TINY_COLUMNS] = {1};
            GF_UNROLL for (int j = 1; j < m; ++j) z[j] = entry(row, j) - shift[j];
            GF_UNROLL for (int i = 0; i < m; ++i) {
                GF_UNROLL for (int j = 0; j < m; ++j) {
                    double& sum = hi[least(i, q) * m + j];
                    if (i < q ? j >= i : j == i) sum = fused(z[i] * w, z[j], sum);
                }
            }
            nobs += 1;
        }
    }

    // Whether the fit was finished.
    GF_INLINE bool solve() {
        Spec spec = job.spec;
        spec.p = GF_P, spec.k = GF_K, spec.intercept = GF_INTERCEPT, spec.anchor = 0;
        double scale[TINY_COLUMNS], memory[4 * TINY_COLUMNS * TINY_COLUMNS];
        GF_UNROLL for (int j = 0; j < m; ++j) scale[j] = 1;
        const Sums<double> sums{hi, hi, shift, scale, 1, nobs};
        const double ridge = job.ridge.data ? column_of(job.ridge, index, 0)[0] : 0;
        if (Estimate<double>::size(spec) > Index(sizeof memory / sizeof(double))) __trap();
        Estimate<double> e(spec, memory);
        estimate(Thread{}, spec, sums, ridge, e);
        bool plain = is_settled(sums, e);
        GF_UNROLL for (int j = 0; j < m; ++j) {
            const bool aliased = j < q && takes_part(spec, j) && e.weight(j) == 0;
            plain = plain && !aliased && in_range(spec, sums, ridge, j);
        }
        if (!plain) return false;
        Solutions out = job.out;
        const int cells = int((GF_P + GF_INTERCEPT) * (GF_P + GF_INTERCEPT));
        for (int at = 0; at < cells; ++at) out.null[index * cells + at] = 0;
        out.null = nullptr;
        report(Thread{}, spec, sums, e, out, index);
        return true;
    }
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1) tiny_fits(const Job job) {
    const Index threads = Index(gridDim.x) * blockDim.x;
    for (Index index = Index(blockIdx.x) * blockDim.x + threadIdx.x; index < job.fits;
         index += threads) {
        double hi[TINY_COLUMNS * TINY_COLUMNS] = {}, shift[TINY_COLUMNS] = {};
        TinyFit fit{job, index, hi, shift};
        if (GF_INTERCEPT) fit.choose_shift();
        fit.add_rows();
        if (!fit.solve()) job.waiting[index * GF_K] = -START;
        if (job.passes)
            for (int kind = 0; kind < 3; ++kind) job.passes[3 * index + kind] = kind == 0;
    }
}
