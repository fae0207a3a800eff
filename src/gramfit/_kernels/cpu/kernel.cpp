// The kernel's entry points over a batch. Compiled once for each instruction set, as GF_TARGET.
#include "adaptive.hpp"
#include "batch.hpp"
#include "demean.hpp"
#include "grouped.hpp"
#include "rolling.hpp"

namespace gramfit {
namespace {

// Of one fit, in multiply-adds: its rows, its small solve, and what any fit costs.
double fit_work(const Spec& spec, Index n) {
    return row_work(spec) * double(n + 2 * spec.p) + 4000;
}

// job(begin, end, threads): many fits share out the threads, and a few large ones each use all.
template <class Job>
void over_fits(Index fits, double work, int threads, const Job& job) {
    threads = threads_for(double(fits) * work, threads);
    if (fits == 1 || (fits < 4 * threads && work >= 4.0 * THREAD_WORK))
        return job(0, fits, threads);
    parallel_ranges(fits, work, threads, [&](Index begin, Index end) { job(begin, end, 1); });
}

double ridge_of(const View& ridge, Index fit) {
    return ridge.data ? value_at(moved(ridge, fit, 0), 0) : 0;
}

Sums<double> sums_of(const SumsBatch& batch, const Spec& spec, Index fit) {
    const Index m = 1 + spec.p + spec.k, size = sums_size(spec);
    return {batch.hi + fit * size,
            batch.lo + fit * size,
            batch.shift + fit * m,
            batch.scale + fit * m,
            1,
            0};
}

bool is_polished(const Problem& problem, const Spec& spec) {
    const double cells = double(problem.fits) * double(problem.n) * double(spec.p + spec.k);
    return cells <= spec.limits.polish_cells;
}

Passes fit(const Problem& problem, const Spec& spec, const Solutions& out, int threads) {
    const bool polish = is_polished(problem, spec);
    const double work = fit_work(spec, problem.n);
    Passes all{};
    over_fits(problem.fits, work, threads, [&](Index begin, Index end, int inner) {
        Passes own{};
        Index settled = 0;
        const auto fit_alone = [&](Index i) {
            const Rows rows = rows_of(problem, i);
            AdaptiveFit(rows, spec, ridge_of(problem.ridge, i), polish, inner, own).fit(out, i);
        };
        if (!polish && SmallFits::suits(problem, spec))
            settled = SmallFits(problem, spec).fit({begin, end}, out, fit_alone);
        else
            for (Index i = begin; i < end; ++i) fit_alone(i);
        __atomic_fetch_add(&all.fast, own.fast + settled, __ATOMIC_RELAXED);
        __atomic_fetch_add(&all.refine, own.refine, __ATOMIC_RELAXED);
        __atomic_fetch_add(&all.exact, own.exact, __ATOMIC_RELAXED);
    });
    return all;
}

// The passes fill the upper triangle alone, and of the last row only the responses' entries.
void complete(double* sums, const Spec& spec) {
    const Index q = spec.p + 1, m = q + spec.k;
    for (Index i = 0; i < q; ++i) {
        for (Index j = 0; j < i; ++j) sums[i * m + j] = sums[j * m + i];
        sums[q * m + i] = sums[i * m + i];
    }
}

void sums(const Problem& problem, const Spec& spec, bool exact, const SumsBatch& out, int threads) {
    const Pass pass = exact ? Pass::EXACT : Pass::FAST;
    const double work = 2 * fit_work(spec, problem.n);
    over_fits(problem.fits, work, threads, [&](Index begin, Index end, int inner) {
        for (Index i = begin; i < end; ++i) {
            const Rows rows = rows_of(problem, i);
            Sums<double> own = sums_of(out, spec, i);
            sum_in_range(pass, rows, spec, ridge_of(problem.ridge, i), own, inner);
            // Sums that cannot be made again must not have cancelled.
            sum_until_centred(pass, rows, spec, own, inner);
            complete(own.hi, spec), complete(own.lo, spec);
            out.row_scale[i] = own.row_scale, out.nobs[i] = Index(own.nobs);
        }
    });
}

void solve_sums(const SumsBatch& batch, Index fits, const View& ridge, const Spec& spec,
                const Solutions& out, int threads) {
    over_fits(fits, 8 * fit_work(spec, 0), threads, [&](Index begin, Index end, int inner) {
        const Buffer<double> memory(Estimate<DoubleDouble<double>>::size(spec));
        for (Index i = begin; i < end; ++i) {
            Sums<double> own = sums_of(batch, spec, i);
            own.row_scale = batch.row_scale[i], own.nobs = double(batch.nobs[i]);
            Estimate<DoubleDouble<double>> e(spec, memory);
            estimate(CpuThread{{}, inner}, spec, own, ridge_of(ridge, i), e);
            report(CpuThread{}, spec, own, e, out, i);
        }
    });
}

void grouped(const Problem& problem, const Groups& groups, const Spec& spec, const Solutions& out,
             int threads) {
    if (groups.count == 0) return;
    threads = threads_for(2 * double(problem.fits) * fit_work(spec, problem.n), threads);
    const Sorted sorted(groups, problem.n);
    const bool polish = is_polished(problem, spec);
    const Index fits = problem.fits * groups.count;
    // A group with more than its share of the rows uses all the threads. The rest share them out.
    const auto is_large = [&](Index g) {
        const Index n = sorted.starts[g + 1] - sorted.starts[g];
        return 4 * threads * n > problem.fits * problem.n && fit_work(spec, n) >= 4.0 * THREAD_WORK;
    };
    const auto fit_groups = [&](Index begin, Index end, bool large) {
        const int inner = large ? threads : 1;
        Passes passes{};
        for (Index i = begin; i < end; ++i) {
            const Index series = i / groups.count, g = i % groups.count;
            if (is_large(g) != large) continue;
            if (large) checkpoint(THREAD_WORK);
            with_group(rows_of(problem, series), spec, sorted, g, inner, [&](const Rows& rows) {
                const double ridge = ridge_of(problem.ridge, series);
                AdaptiveFit(rows, spec, ridge, polish, inner, passes).fit(out, i);
            });
        }
    };
    fit_groups(0, fits, true);
    parallel_ranges(fits, 2 * fit_work(spec, problem.n / groups.count), threads,
                    [&](Index begin, Index end) { fit_groups(begin, end, false); });
}

Index rolling(const Problem& problem, const Windows& windows, const Spec& spec,
              const Solutions& out, int threads) {
    Index exact = 0;
    const double work = window_work(spec) * double(problem.n);
    over_fits(problem.fits, work, threads, [&](Index begin, Index end, int inner) {
        for (Index i = begin; i < end; ++i) {
            const Index own = roll_series(rows_of(problem, i), spec, windows,
                                          ridge_of(problem.ridge, i), out, i * problem.n, inner);
            __atomic_fetch_add(&exact, own, __ATOMIC_RELAXED);
        }
    });
    return exact;
}

}  // namespace

#define GF_TABLE(target) \
    extern const Kernel kernel_##target{#target, fit, sums, solve_sums, grouped, rolling, demean};
#define GF_EXPANDED_TABLE(target) GF_TABLE(target)
GF_EXPANDED_TABLE(GF_TARGET)

}  // namespace gramfit
