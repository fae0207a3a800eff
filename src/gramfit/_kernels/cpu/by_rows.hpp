// The wide fits of _core/solve/wide.py that need only plain sums: β = Xᵀα, where
// (XXᵀ + λ) α = y, from the fast pass over Xᵀ.
#pragma once

#include "adaptive.hpp"
#include "matrix_vector.hpp"
#include "over_fits.hpp"

namespace gramfit {
inline namespace GF_TARGET {

class FitByRows {
  public:
    FitByRows(Index n, const Spec& spec)
        : n_(n),
          spec_(spec),
          dual_(dual_of(n, spec)),
          sums_(dual_),
          memory_(Estimate<double>::size(dual_)),
          e_(dual_, memory_) {}

    // Whether `coef`, (p, k), now keeps the promise.
    bool fit(const Rows& rows, double ridge, bool polish, double* coef, double* factor,
             int threads) {
        if (!factorise(rows, ridge, threads)) return false;
        if (factor && !(e_.noise * e_.growth <= spec_.limits.statistics)) return false;
        const Job job{rows.X, rows.Y, ridge, polish, coef};
        // Alone, each response reads X afresh.
        bool kept = spec_.k < 4 ? solve_all<double>(job, threads) : solve_in_lanes(job, threads);
        // For more responses than this, whitening the rows once costs less.
        if (!kept && ridge == 0 && spec_.k <= 8 + n_ / 4) kept = solve_all<Vec, true>(job, threads);
        if (!kept) return false;
        for (Index i = 0; factor && i < n_; ++i) {
            const double unit = square_root(e_.weight(i + 1));
            for (Index j = 0; j < n_; ++j)
                factor[i * n_ + j] = j < i ? 0 : e_.pivot_rows[(i + 1) * e_.m + j + 1] * unit;
        }
        return true;
    }

  private:
    enum Verdict { KEPT, REFINE, LOST };

    struct Job {
        View X, Y;
        double ridge;
        bool polish;
        double* coef;
    };

    static Spec dual_of(Index n, Spec spec) {
        spec.p = n, spec.k = 0, spec.detail = STATISTICS;
        return spec;
    }

    bool factorise(const Rows& rows, double ridge, int threads) {
        const Rows columns{transposed(rows.X), rows.X, {}, spec_.p};
        fill(sums_.scale, 1 + n_, 1.0), fill(sums_.shift, 1 + n_, 0.0);
        sum_all(Pass::FAST, columns, dual_, sums_, threads);
        for (Index j = 1; j <= n_; ++j)
            if (!in_range(dual_, sums_, ridge, j)) return false;
        estimate(CpuThread{{}, threads}, dual_, sums_, ridge, e_);
        trace_ = reach_ = 0;
        for (Index j = 1; j <= n_; ++j) {
            if (e_.weight(j) == 0) return false;
            trace_ += e_.variance[j] * e_.lengths[j] * e_.lengths[j];
            reach_ += e_.variance[j] * squares_of(dual_, sums_, j);
        }
        // n·μ bounds the squared condition number, which this keeps below `independent_rows`.
        const double spread = spec_.limits.alias_centred < __FLT_EPSILON__ ? 1 : double(n_);
        return e_.noise * e_.growth * spread <= spec_.limits.contraction / 200;
    }

    bool solve_in_lanes(Job job, int threads) const {
        const Index p = spec_.p;
        const Buffer<double> widened(job.X.single ? n_ * p : 0);
        if (job.X.single) {
            for (Index i = 0; i < n_; ++i)
                for (Index j = 0; j < p; ++j) widened[i * p + j] = value_at(job.X, i, j);
            job.X = {bytes_of(widened), 0, 8 * p, 8, false};
        }
        return solve_all<Vec>(job, threads);
    }

    // A Value holds one response, or one in each lane. EXACT, which needs lanes and no ridge, makes
    // the products with X in double-double, so that their rounding is not magnified.
    template <class Value, bool EXACT = false>
    bool solve_all(const Job& job, int threads) const {
        constexpr Index WIDTH = sizeof(Value) / sizeof(double);
        const double work = 4.0 * double(WIDTH * (n_ + 2) * spec_.p);
        bool kept = true;
        parallel_ranges(pieces(spec_.k, WIDTH), work, threads, [&](Index begin, Index end) {
            const Buffer<Value, 1024 / WIDTH> memory(5 * n_ + 2 * spec_.p);
            for (Index i = begin; i < end && __atomic_load_n(&kept, __ATOMIC_RELAXED); ++i)
                if (!solve<Value, EXACT>(job, i * WIDTH, memory))
                    __atomic_store_n(&kept, false, __ATOMIC_RELAXED);
        });
        return kept;
    }

    // Fit the responses from `first` on that a Value holds. Spare lanes repeat the last one.
    template <class Value, bool EXACT>
    bool solve(const Job& job, Index first, Value* memory) const {
        const Index n = n_, p = spec_.p;
        const Index count = least(sizeof(Value) / sizeof(double), spec_.k - first);
        Value *y = memory, *alpha = y + n, *rest = alpha + n, *along = rest + n, *step = along + n;
        Value *beta = step + n, *change = beta + p, y_size{};
        for (Index i = 0; i < n; ++i) {
            const auto at = [&](int l) { return value_at(job.Y, i, first + least(l, count - 1)); };
            if constexpr (sizeof(Value) == sizeof(double)) y[i] = at(0);
            else y[i] = from_lanes(at);
            rest[i] = y[i], alpha[i] = Value{}, y_size += magnitude(y[i]);
        }
        // L⁻¹, which is stored with its zeros.
        const View directions{bytes_of(e_.directions + e_.q + 1), 0, 8 * e_.q, 8, false};
        for (int turn = 0; turn <= spec_.limits.refinements; ++turn) {
            // α += (XXᵀ + λ)⁻¹ rest, and β += Xᵀ of that step.
            multiply(directions, n, n, rest, along);
            for (Index i = 0; i < n; ++i) along[i] *= e_.weight(i + 1);
            multiply(transposed(directions), n, n, along, step);
            if constexpr (EXACT) {
                if (turn == 0) fill(beta, p, Vec{});
                add_exactly(transposed(job.X), p, n, step, beta);
            } else {
                multiply(transposed(job.X), p, n, step, turn ? change : beta);
                for (Index j = 0; turn && j < p; ++j) beta[j] += change[j];
            }
            for (Index i = 0; i < n; ++i) alpha[i] += step[i], step[i] *= e_.lengths[i + 1];
            const Value squares = inner(beta, beta, p);
            Value moved = inner(step, step, n);
            Value whole = squares + job.ridge * inner(alpha, alpha, n);
            if constexpr (EXACT) {  // β is rounded only as it is stored, and `rest` as L⁻¹ reads it
                for (Index i = 0; i < n; ++i) rest[i] /= e_.lengths[i + 1];
                moved += inner(rest, rest, n), whole /= trace_;
            }
            Verdict worst = job.polish && turn == 0 ? REFINE : KEPT;
            for (Index l = 0; l < count; ++l) {
                if (lane(y_size, l) == 0) continue;
                const Verdict own = judged(lane(squares, l), lane(whole, l), lane(moved, l));
                if (own == LOST) return false;
                if (own == REFINE) worst = own;
            }
            if (worst == KEPT) {
                double* const coef = job.coef + first;
                const bool all = count * sizeof(double) == sizeof(Value);
                for (Index j = 0; j < p; ++j) {
                    double* const at = coef + j * spec_.k;
                    __builtin_prefetch(at + 2 * LANES, 1);  // for the responses that come next
                    if (all) __builtin_memcpy(at, beta + j, sizeof(Value));
                    else __builtin_memcpy(at, beta + j, count * sizeof(double));
                }
                return true;
            }
            if constexpr (EXACT) {
                for (Index i = 0; i < n; ++i) rest[i] = -y[i];
                add_exactly(job.X, n, p, beta, rest);
                for (Index i = 0; i < n; ++i) rest[i] = -rest[i];
            } else {
                multiply(job.X, n, p, beta, rest);
                for (Index i = 0; i < n; ++i) rest[i] = (y[i] - rest[i]) - job.ridge * alpha[i];
            }
        }
        return false;
    }

    static double lane(double value, Index) { return value; }
    static double lane(Vec values, Index l) { return values[l]; }

    // From the squared lengths of β, of [β, √λ·α], and of α's last step in scaled rows.
    Verdict judged(double squares, double whole, double moved) const {
        const Limits& limits = spec_.limits;
        // The slopes take this share of an error's square, which is small if λ outweighs X.
        const double share = reach_ < 1 ? reach_ : 1, roundings = 2 * __DBL_EPSILON__;
        // As in wide.py, the products' rounding moves [β, √λ·α] by about u·√trace of itself.
        // The sums' noise moves the last step by γ·√trace of its size.
        const double floor = roundings * roundings * trace_ * whole * share;
        const double left = e_.noise * e_.noise * trace_ * moved * share;
        const double allowed = limits.relative * limits.relative * squares;
        const bool in_range = squares >= limits.smallest_square &&
                              squares * limits.smallest_square <= 1 &&
                              squares <= limits.largest_coef * limits.largest_coef &&
                              squares * limits.largest_coef * limits.largest_coef >= 16.0 * spec_.p;
        return !in_range || !(floor <= allowed) ? LOST : floor + left <= allowed ? KEPT : REFINE;
    }

    const Index n_;
    const Spec spec_, dual_;
    OwnSums sums_;
    const Buffer<double> memory_;
    Estimate<double> e_;
    double trace_, reach_;  // of the scaled inverse, and X's part of it
};

inline void fit_rows(const Problem& problem, const Spec& spec, const Solutions& out, int threads) {
    const Index n = problem.n, p = spec.p, k = spec.k;
    const double work = double(n) * double(p) * double(n / 2 + 9 + 4 * k) + 4000;
    const bool polish = double(problem.fits) * double(n * (p + k)) <= spec.limits.polish_cells;
    over_fits(problem.fits, work, threads, [&](Index begin, Index end, int inner) {
        FitByRows solver(n, spec);
        for (Index i = begin; i < end; ++i) {
            const double ridge = ridge_of(problem.ridge, i);
            double* factor = out.factor ? out.factor + i * n * n : nullptr;
            const bool done =
                solver.fit(rows_of(problem, i), ridge, polish, out.coef + i * p * k, factor, inner);
            const Status status = !done ? ILL_CONDITIONED : ridge > 0 ? OK : RANK_DEFICIENT;
            fill<int>(out.status + i * k, k, status);
            for (Index j = 0; j < p; ++j) out.aliased[i * p + j] = ridge == 0 && j >= n;
            fill(out.origin + i * p, p, 0.0), fill(out.level + i * k, k, 0.0);
            out.nobs[i] = n;
        }
    });
}

}  // namespace GF_TARGET
}  // namespace gramfit
