// The wide fits of _core/solve/wide.py that need no more than plain arithmetic: β = Xᵀα, where
// (XXᵀ + λ) α = y, from the fast pass over Xᵀ.
#pragma once

#include "adaptive.hpp"
#include "matrix_vector.hpp"
#include "over_fits.hpp"

namespace gramfit {
inline namespace GF_TARGET {

class FitByRows {
  public:
    // Each response reads X afresh, so matrix products serve more of them better.
    static constexpr Index MOST_RESPONSES = 32;

    FitByRows(Index n, const Spec& spec)
        : n_(n),
          spec_(spec),
          dual_(dual_of(n, spec)),
          sums_(dual_),
          memory_(Estimate<double>::size(dual_) + 4 * n + 2 * spec.p),
          e_(dual_, memory_) {
        alpha_ = memory_ + Estimate<double>::size(dual_);
        rest_ = alpha_ + n, along_ = rest_ + n, step_ = along_ + n;
        beta_ = step_ + n, change_ = beta_ + spec.p;
    }

    // Whether `coef`, (p, k), now keeps the promise.
    bool fit(const Rows& rows, double ridge, bool polish, double* coef, double* factor,
             int threads) {
        if (spec_.k > MOST_RESPONSES || !factorise(rows, ridge, threads)) return false;
        if (factor && !(e_.noise * e_.growth <= spec_.limits.statistics)) return false;
        for (Index r = 0; r < spec_.k; ++r) {
            if (!solve(rows, r, ridge, polish)) return false;
            for (Index j = 0; j < spec_.p; ++j) coef[j * spec_.k + r] = beta_[j];
        }
        for (Index i = 0; factor && i < n_; ++i) {
            const double unit = square_root(e_.weight(i + 1));
            for (Index j = 0; j < n_; ++j)
                factor[i * n_ + j] = j < i ? 0 : e_.pivot_rows[(i + 1) * e_.m + j + 1] * unit;
        }
        return true;
    }

  private:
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
        // n·μ bounds the squared condition number, and this keeps it below the promise's limits.
        return e_.noise * e_.growth * double(n_) <= spec_.limits.contraction / 200;
    }

    // α += (XXᵀ + λ)⁻¹ rest, and β += Xᵀ of that step. Returns the step's size² in scaled rows.
    double advance(const Rows& rows) {
        const double* directions = e_.directions + e_.q + 1;
        fill(step_, n_, 0.0);
        for (Index i = 0; i < n_; ++i)
            along_[i] = inner(directions + i * e_.q, rest_, i + 1) * e_.weight(i + 1);
        for (Index i = 0; i < n_; ++i)
            add_multiple<double>(step_, along_[i], bytes_of(directions + i * e_.q), i + 1);
        multiply(transposed(rows.X), spec_.p, n_, step_, change_);
        for (Index j = 0; j < spec_.p; ++j) beta_[j] += change_[j];
        double size = 0;
        for (Index i = 0; i < n_; ++i) {
            alpha_[i] += step_[i];
            size += step_[i] * e_.lengths[i + 1] * (step_[i] * e_.lengths[i + 1]);
        }
        return size;
    }

    bool solve(const Rows& rows, Index r, double ridge, bool polish) {
        const Limits& limits = spec_.limits;
        fill(alpha_, n_, 0.0), fill(beta_, spec_.p, 0.0);
        bool zero = true;
        for (Index i = 0; i < n_; ++i) zero = (rest_[i] = value_at(rows.Y, i, r)) == 0 && zero;
        if (zero) return true;
        // The slopes take this share of an error's square, which is small if λ outweighs X.
        const double share = reach_ < 1 ? reach_ : 1, roundings = 2 * __DBL_EPSILON__;
        for (int turn = 0; turn <= limits.refinements; ++turn) {
            const double moved = advance(rows), squares = inner(beta_, beta_, spec_.p);
            // As in wide.py, the products' rounding moves [β, √λ·α] by about u·√trace of itself.
            // The sums' noise moves the last step by γ·√trace of its size.
            const double whole = squares + ridge * inner(alpha_, alpha_, n_);
            const double floor = roundings * roundings * trace_ * whole * share;
            const double left = e_.noise * e_.noise * trace_ * moved * share;
            const double allowed = limits.relative * limits.relative * squares;
            const bool in_range =
                squares >= limits.smallest_square && squares * limits.smallest_square <= 1 &&
                squares <= limits.largest_coef * limits.largest_coef &&
                squares * limits.largest_coef * limits.largest_coef >= 16.0 * spec_.p;
            if (!in_range || !(floor <= allowed)) return false;
            if (floor + left <= allowed && !(polish && turn == 0)) return true;
            multiply(rows.X, n_, spec_.p, beta_, rest_);
            for (Index i = 0; i < n_; ++i)
                rest_[i] = fused(-ridge, alpha_[i], value_at(rows.Y, i, r) - rest_[i]);
        }
        return false;
    }

    const Index n_;
    const Spec spec_, dual_;
    OwnSums sums_;
    const Buffer<double> memory_;
    Estimate<double> e_;
    double *alpha_, *rest_, *along_, *step_, *beta_, *change_;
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
