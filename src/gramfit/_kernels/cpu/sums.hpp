// The entry points that make or solve sums, apart from a whole fit.
#pragma once

#include "adaptive.hpp"
#include "over_fits.hpp"

namespace gramfit {
inline namespace GF_TARGET {

inline Sums<double> sums_of(const SumsBatch& batch, const Spec& spec, Index fit) {
    const Index m = 1 + spec.p + spec.k, size = sums_size(spec);
    return {batch.hi + fit * size,
            batch.lo + fit * size,
            batch.shift + fit * m,
            batch.scale + fit * m,
            1,
            0};
}

// The passes fill the upper triangle alone, and of the last row only the responses' entries.
inline void complete(double* sums, const Spec& spec) {
    const Index q = spec.p + 1, m = q + spec.k;
    for (Index i = 0; i < q; ++i) {
        for (Index j = 0; j < i; ++j) sums[i * m + j] = sums[j * m + i];
        sums[q * m + i] = sums[i * m + i];
    }
}

inline void sum_rows(Pass pass, const Rows& rows, const Spec& spec, double ridge,
                     const SumsBatch& out, Index fit, int threads) {
    Sums<double> own = sums_of(out, spec, fit);
    sum_in_range(pass, rows, spec, ridge, own, threads);
    // Sums that cannot be made again must not have cancelled.
    sum_until_centred(pass, rows, spec, own, threads);
    complete(own.hi, spec), complete(own.lo, spec);
    out.row_scale[fit] = own.row_scale, out.nobs[fit] = Index(own.nobs);
}

inline void sums(const Problem& problem, const Spec& spec, bool exact, const SumsBatch& out,
                 int threads) {
    const Pass pass = exact ? Pass::EXACT : Pass::FAST;
    const double work = 2 * fit_work(spec, problem.n);
    over_fits(problem.fits, work, threads, [&](Index begin, Index end, int inner) {
        for (Index i = begin; i < end; ++i)
            sum_rows(pass, rows_of(problem, i), spec, ridge_of(problem.ridge, i), out, i, inner);
    });
}

// Number is a DoubleDouble for exact sums.
template <class Number>
void solve_sums(const SumsBatch& batch, Index fits, const View& ridge, const Spec& spec,
                const Solutions& out, int threads) {
    over_fits(fits, 8 * fit_work(spec, 0), threads, [&](Index begin, Index end, int inner) {
        const Buffer<double> memory(Estimate<Number>::size(spec));
        for (Index i = begin; i < end; ++i) {
            Sums<double> own = sums_of(batch, spec, i);
            own.row_scale = batch.row_scale[i], own.nobs = double(batch.nobs[i]);
            Estimate<Number> e(spec, memory);
            estimate(CpuThread{{}, inner}, spec, own, ridge_of(ridge, i), e);
            report(CpuThread{}, spec, own, e, out, i);
        }
    });
}

inline void solve_fast(const SumsBatch& batch, Index fits, const Spec& spec, const Solutions& out,
                       int threads) {
    solve_sums<double>(batch, fits, {}, spec, out, threads);
}

inline void residual_sums(const Problem& problem, const Spec& spec, const SumsBatch& scaling,
                          const double* beta, double* hi, double* lo, int threads) {
    const Index q = spec.p + 1, k = spec.k, m = q + k;
    const double work = 8 * double(problem.n) * double(q * (k + 1)) + 4000;
    over_fits(problem.fits, work, threads, [&](Index begin, Index end, int inner) {
        const Buffer<double> memory(2 * sums_size(spec));
        for (Index i = begin; i < end; ++i) {
            Sums<double> own{memory,
                             memory + sums_size(spec),
                             scaling.shift + i * m,
                             scaling.scale + i * m,
                             scaling.row_scale[i],
                             0};
            sum_all(Pass::RESIDUAL, rows_of(problem, i), spec, own, inner,
                    reinterpret_cast<const DoubleDouble<double>*>(beta) + i * q * k);
            for (Index at = 0; at < (q + 1) * k; ++at) {
                const Index from = at / k * m + q + at % k, to = i * (q + 1) * k + at;
                const DoubleDouble<double> sum = two_sum(own.hi[from], own.lo[from]);
                hi[to] = sum.hi, lo[to] = sum.lo;
            }
        }
    });
}

}  // namespace GF_TARGET
}  // namespace gramfit
