// The entry points for a Gram's sums, in three times the precision.
#pragma once

#include "sums.hpp"
#include "triple_pass.hpp"

namespace gramfit {
inline namespace GF_TARGET {

inline void triple_pass(const Problem& problem, const Spec& spec, const TripleSums& out,
                        int threads) {
    const double work = 30 * fit_work(spec, problem.n);
    over_fits(problem.fits, work, threads, [&](Index begin, Index end, int inner) {
        for (Index i = begin; i < end; ++i)
            TriplePass(rows_of(problem, i), {out, i, spec.p + 2, 1 + spec.p + spec.k}).run(inner);
    });
}

inline void merge_all(const TripleSums& a, const TripleSums& b, const TripleSums& out, Index fits,
                      Index rows, Index m) {
    over_fits(fits, 100.0 * double(rows * m), ANY_THREADS, [&](Index begin, Index end, int) {
        const Buffer<double> memory(2 * Change::WORDS * m);
        for (Index i = begin; i < end; ++i)
            merge(OneWorker{}, {a, i, rows, m}, {b, i, rows, m}, {out, i, rows, m}, memory);
    });
}

inline void reweight_all(const TripleSums& a, const double* by, const TripleSums& out, Index fits,
                         Index rows, Index m) {
    for (Index i = 0; i < fits; ++i)
        reweight(OneWorker{}, {a, i, rows, m}, by[i], {out, i, rows, m});
}

// The sums of the ones, the chosen columns and the responses; about zero if there is no intercept.
inline void choose(const Totals& all, const Index* columns, const Spec& spec, Sums<double>& sums) {
    const Index q = spec.p + 1, m = q + spec.k;
    const auto place = [&](Index j) {
        return j == 0 ? 0 : j < q ? 1 + columns[j - 1] : all.m - m + j;
    };
    const Buffer<double> memory(spec.intercept ? 0 : Change::WORDS * all.m);
    const Change to_zero(all, memory);
    sums.row_scale = *all.row_scale, sums.nobs = double(*all.nobs);
    for (Index j = 0; j < m; ++j) {
        sums.shift[j] = spec.intercept ? all.shift[place(j)] : 0;
        sums.scale[j] = all.scale[place(j)];
        if (!spec.intercept) to_zero.aim(place(j), 0, sums.scale[j], sums.row_scale);
    }
    for (Index i = 0; i <= q; ++i)
        for (Index j = i; j < m; ++j) {
            const Index left = place(i < q ? i : j), right = place(j);
            const Index at = (i < q ? left : all.rows - 1) * all.m + right;
            const TripleDouble<double> entry =
                spec.intercept ? all.get(at) : tidied(to_zero.moved<true>(at, left, right));
            sums.hi[i * m + j] = entry.hi, sums.lo[i * m + j] = entry.lo;
        }
}

// It declines the fits that a third word could improve: _core/merge/stream.py.
inline bool solve_columns(const TripleSums& triple, Index p, const Index* columns, double ridge,
                          const Spec& spec, const Solutions& out) {
    OwnSums sums(spec);
    choose({triple, 0, p + 2, 1 + p + spec.k}, columns, spec, sums);
    for (Index j = 0; j <= spec.p + spec.k; ++j)
        if (!in_range(spec, sums, ridge, j)) return false;
    const Buffer<double> memory(Estimate<DoubleDouble<double>>::size(spec));
    Estimate<DoubleDouble<double>> e(spec, memory);
    estimate(CpuThread{}, spec, sums, ridge, e);
    bool sharp = e.noise * e.growth <= square_root(e.noise) / 64;  // below a double's rounding
    for (Index r = 0; spec.detail >= STATISTICS && r < spec.k; ++r)
        sharp = sharp && e.rss_error[r] <= square_root(e.noise) * e.rss[r];
    if (sharp) report(CpuThread{}, spec, sums, e, out, 0);
    return sharp;
}

}  // namespace GF_TARGET
}  // namespace gramfit
