// The factorisation of wide fits, which would take one block too long. Fast sums go to cuSOLVER's
// Cholesky. Exact sums are eliminated here, a panel of rows at a time. Either way the result is
// what `eliminate` leaves, and the same rule decides the rank.
#include "job.cuh"

using namespace gramfit;

// A block's unit of work here is one row of one fit that waits for STEP.
template <int STEP, class Number, class Work>
GF_INLINE void for_rows(const Job& job, Index begin, Index end, Work work) {
    const Index rows = end - begin;
    for (Index unit = blockIdx.x; unit < job.fits * rows; unit += gridDim.x) {
        const Fit fit = fit_of(job, unit / rows);
        if (STEP != DONE && fit.saved().step != STEP) continue;
        const Spec spec = fit.spec(fit.saved().anchor);
        Estimate<Number> e(spec, fit.estimate_memory());
        work(fit, spec, e, begin + unit % rows);
    }
}

// Whether cuSOLVER is to see column j. It gets a row of the identity in place of any other.
GF_INLINE bool is_factored(const Fit& fit, const Spec& spec, const Estimate<double>& e, Index j) {
    return fit.saved().step == CHOLESKY && takes_part(spec, j) && e.lengths[j] != 0;
}

// Write the matrices A, (fits, q, q), and the right-hand sides [I, XᵀY]ᵀ, (fits, m, q). The library
// factors every fit, so those that wait for another step get the identity.
extern "C" __global__ void __launch_bounds__(MOST_THREADS)
    write_system(const Job job, double* matrices, double* sides) {
    const Block workers;
    const Index q = job.spec.p + 1, m = q + job.spec.k;
    for_rows<DONE, double>(job, 0, m, [&](const Fit& fit, const Spec& spec, auto& e, Index i) {
        const double* const sums = fit.target(FAST).hi;
        GF_SHARE(j, q) {
            const bool seen =
                is_factored(fit, spec, e, j) && (i >= q || is_factored(fit, spec, e, i));
            const double* const from = i == j ? e.pivot_rows : sums;  // with the penalty
            const double entry = seen ? from[least(i, j) * m + larger(i, j)] : double(i == j);
            sides[(fit.index * m + i) * q + j] = i < q ? double(i == j) : entry;
            if (i < q) matrices[(fit.index * q + i) * q + j] = entry;
        }
    });
}

// Whether row i of L gives back its diagonal entry of A. cuSOLVER stops at a pivot that is not
// positive and leaves finite numbers behind, and to read its status would be to wait for the GPU.
// A sum of i squares, here or there, is off by less than i times the noise of the sums.
GF_INLINE bool is_complete(const Block& workers, const Spec& spec, const double* row, Index i,
                           double diagonal) {
    const double squares = add_up(workers, 0, i + 1, 0.0,
                                  [&](Index j, double sum) { return fused(row[j], row[j], sum); });
    const double allowed = least(row[i] * row[i] / 2, (i + 1) * spec.limits.fast_noise * diagonal);
    return workers.any(workers.rank == 0 && row[i] > 0 && magnitude(squares - diagonal) <= allowed);
}

// Row j of β = L⁻ᵀ L⁻¹XᵀY. Its rounding is about u·√(A⁻¹ⱼⱼ·μ)·‖y‖, which is within the error model.
GF_INLINE void take_coefficients(const Block& workers, Estimate<double>& e, const double* solved,
                                 Index j) {
    for (int first = 0; first < int(e.k); first += workers.size) {
        const Split split(workers, least(workers.size, int(e.k) - first), pieces<Index>(e.q, 8));
        const Index r = first + split.item;
        double sum[1] = {};
        for (Index i = split.works() ? j + split.lane : e.q; i < e.q; i += split.lanes)
            sum[0] = fused(solved[j * e.q + i], solved[(e.q + r) * e.q + i], sum[0]);
        add_lanes(workers, split, sum);
        if (split.lane == 0) e.beta[j * e.k + r] = {sum[0], 0};
    }
}

// From A = LLᵀ and `solved` = (L⁻¹[I, XᵀY])ᵀ to the elimination's LDLᵀ form, in which row i is
// that of [Lᵀ, L⁻¹XᵀY] or of L⁻¹ times Lᵢᵢ. A row that failed gets no pivot, as an aliased one.
extern "C" __global__ void __launch_bounds__(MOST_THREADS)
    read_factor(const Job job, const double* factors, const double* all_solved) {
    const Block workers;
    const Index q = job.spec.p + 1, m = q + job.spec.k;
    for_rows<CHOLESKY, double>(job, 0, q, [&](const Fit& fit, const Spec& spec, auto& e, Index i) {
        const double *L = factors + fit.index * q * q, *solved = all_solved + fit.index * m * q;
        const bool good = is_complete(workers, spec, L + i * q, i, e.pivot_rows[i * m + i]);
        const double root = good && is_factored(fit, spec, e, i) ? L[i * q + i] : 0;
        GF_SHARE(j, m)
            e.pivot_rows[i * m + j] = j < i ? 0 : root * (j < q ? L[j * q + i] : solved[j * q + i]);
        GF_SHARE(j, q) e.directions[i * q + j] = j < i ? root * solved[j * q + i] : double(j == i);
        workers.sync();
        invert_pivot(workers, spec, fit.ridge(), e, i);
        take_coefficients(workers, e, solved, i);
    });
}

// Finish rows `top` to `bottom`, from which all rows above them have been subtracted.
extern "C" __global__ void __launch_bounds__(MOST_THREADS)
    eliminate_panel(const Job job, const Index top, const Index bottom) {
    const Block workers;
    for_rows<ELIMINATE, DoubleDouble<double>>(
        job, 0, 1, [&](const Fit& fit, const Spec& spec, auto& e, Index) {
            const Index begin = larger(top, first_row(spec));
            for (Index i = begin; i < bottom; ++i)
                eliminate_row(workers, spec, fit.ridge(), e, i, begin, i);
        });
}

// Subtract those rows, no more than a block has threads, from all below them.
extern "C" __global__ void __launch_bounds__(MOST_THREADS)
    subtract_panel(const Job job, const Index top, const Index bottom) {
    const Block workers;
    const Index q = job.spec.p + 1, m = q + job.spec.k;
    // Past what `add_lanes` writes.
    DoubleDouble<double>* const by = workers.scratch<DoubleDouble<double>>() + workers.size;
    for_rows<ELIMINATE, DoubleDouble<double>>(
        job, bottom, q, [&](const Fit&, const Spec& spec, auto& e, Index i) {
            const Index begin = larger(top, first_row(spec)), count = bottom - begin;
            const auto* const pivots = e.pivot_rows + begin * m + i;
            workers.sync();
            GF_SHARE(j, count) by[j] = pivots[j * m] * e.inverse[begin + j];
            workers.sync();
            subtract_rows(workers, e.pivot_rows + i * m + i, by, pivots, m, count, m - i);
            subtract_rows(workers, e.directions + i * q, by, e.directions + begin * q, q, count,
                          bottom);
        });
}
