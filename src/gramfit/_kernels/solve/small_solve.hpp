// The small solve of every compiled kernel: _core/solve/estimate.py, with the error model of
// _core/solve/tolerances.py. A caller runs `estimate`, then `refine` while it is wanted, then
// `report`.
#pragma once

#include "factor.hpp"
#include "report.hpp"

namespace gramfit {
inline namespace GF_TARGET {

// ‖y‖² + Σ (βⱼ‖xⱼ‖)², and the penalty paid.
template <class Number, class Real>
GF_INLINE DoubleDouble<Real> size_and_penalty(const Spec& spec, const Sums<Real>& sums,
                                      const Estimate<Number>& e, Index r) {
    Real size = squares_of(spec, sums, e.q + r), paid{};
    for (Index j = 0; j < e.q; ++j) {
        const Real beta = e.beta[j * e.k + r].hi, term = beta * e.lengths[j];
        size = fused(term, term, size);
        paid = fused(beta * e.penalty[j], beta, paid);
    }
    return {size, paid};
}

// Whether the factor is good enough for what is asked of it.
template <class Number>
GF_INLINE auto factor_holds(const Spec& spec, const Estimate<Number>& e) {
    const Limits& limits = spec.limits;
    const double allowed = spec.detail >= STATISTICS ? limits.statistics : limits.contraction;
    return e.sound && e.noise * e.growth <= allowed;
}

// Compare response r's error bounds with the promise. Squares spare the roots, and only tighten it.
template <class Number, class Real>
GF_INLINE void judge(const Spec& spec, const Sums<Real>& sums, Estimate<Number>& e, Index r) {
    const Limits& limits = spec.limits;
    const Index q = e.q;
    const Real slack = e.slack[r] * e.slack[r], yy = e.norms[q + r], one = Real{} + 1.0;
    const double a = limits.relative * limits.relative, b = limits.absolute * limits.absolute;
    auto within = factor_holds(spec, e);
    for (Index j = 1; j < q; ++j) {
        const Real beta = e.beta[j * e.k + r].hi, xx = e.norms[j];
        within = within && e.variance[j] * xx * slack <= a * (beta * xx * beta) + b * yy;
    }
    e.intercept[r] = Real{};
    if (is_shifted(spec)) {
        DoubleDouble<Real> sum = e.beta[r] + DoubleDouble<Real>{sums.shift[q + r], Real{}};
        for (Index j = 1; j < q; ++j) sum = sum - e.beta[j * e.k + r] * sums.shift[j];
        const Real weight = sums.hi[0], beta = e.intercept[r] = sum.hi;
        const Real raw = centred_and_raw(spec, sums, e.weight(0), q + r).lo;
        within = within && e.variance[q] * weight * slack <= a * (beta * weight * beta) + b * raw;
    }
    e.accurate[r] = within ? one : Real{};
    if (spec.detail >= STATISTICS)
        within = within && e.rss_error[r] <= limits.statistics * (e.rss[r] + limits.exact_fit * yy);
    e.settled[r] = within || !is_finite(squares_of(spec, sums, q + r)) ? one : Real{};
}

// The coefficients and their error bounds, from a finished elimination.
template <class Workers, class Number, class Real>
GF_INLINE void conclude(const Workers& workers, const Spec& spec, const Sums<Real>& sums,
                        Real ridge, Estimate<Number>& e, bool has_beta = false) {
    measure(workers, spec, sums, e);
    workers.sync();
    substitute(workers, spec, sums, ridge, e, has_beta);
    GF_SHARE(r, e.k) {
        const auto [size, paid] = size_and_penalty(spec, sums, e, r);
        e.slack[r] = e.noise * square_root(e.growth * size);
        e.rss_error[r] = e.noise * size + 2.0 * square_root(paid) * e.slack[r];
        judge(spec, sums, e, r);
    }
    workers.sync();
}

// Solve `sums`, whose columns are in range (see `in_range`). Number is a DoubleDouble for exact
// sums.
template <class Workers, class Number, class Real>
GF_INLINE void estimate(const Workers& workers, const Spec& spec, const Sums<Real>& sums,
                        Real ridge, Estimate<Number>& e) {
    load(workers, spec, sums, ridge, e);
    eliminate(workers, spec, ridge, e);
    conclude(workers, spec, sums, ridge, e);
}

// The inverse times the gradient in `e.scratch`. The steps go where the responses were eliminated,
// which nothing reads any more. A Workers type may overload it.
template <class Workers, class Number>
GF_INLINE void solve_for_steps(const Workers& workers, Estimate<Number>& e) {
    using Real = typename Estimate<Number>::Real;
    const Index q = e.q, k = e.k;
    Real *gradient = e.scratch, *along = e.scratch + q * k;
    GF_SHARE(at, q * k) {
        const Index i = at / k, r = at % k;
        Real sum{};
        for (Index j = 0; j <= i; ++j) sum = fused(e.direction(i, j), gradient[j * k + r], sum);
        along[at] = sum * e.weight(i);
    }
    workers.sync();
    Number* const steps = e.pivot_rows + q;
    GF_SHARE(at, q * k) {
        const Index j = at / k, r = at % k;
        Real step{};
        for (Index i = j; i < q; ++i) step = fused(e.direction(i, j), along[i * k + r], step);
        steps[j * e.m + r] = Arithmetic<Number>::of(step);
    }
    workers.sync();
}

// Add the regression of the residuals of `e.beta`. `residuals` has the layout of `sums`, with the
// residuals as its responses, summed exactly; its columns of X are not read.
template <class Workers, class Number, class Real>
GF_FUNCTION void refine(const Workers& workers, const Spec& spec, const Sums<Real>& sums,
                        const Sums<Real>& residuals, Estimate<Number>& e) {
    const Limits& limits = spec.limits;
    const Index q = e.q, k = e.k;
    Real* const gradient = e.scratch;
    GF_SHARE(at, q * k) {
        const Index j = at / k, from = j * e.m + q + at % k;
        const DoubleDouble<Real> sum{residuals.hi[from], residuals.lo[from]};
        gradient[at] = e.weight(j) != Real{} ? (sum - e.beta[at] * e.penalty[j]).hi : Real{};
    }
    workers.sync();
    solve_for_steps(workers, e);
    const Number* const steps = e.pivot_rows + q;
    GF_SHARE(r, k) {
        const Real squares = squares_of(spec, residuals, q + r);
        Real rss = squares, moved{}, pull{};
        for (Index j = 0; j < q; ++j) {
            const Real step = high(steps[j * e.m + r]);
            DoubleDouble<Real>& beta = e.beta[j * k + r];
            const Real g = gradient[j * k + r], length = e.lengths[j];
            rss -= step * (g + e.penalty[j] * (2.0 * beta.hi + step));
            moved += step * length * (step * length);
            pull += g != Real{} ? g / length * (g / length) : Real{};
            beta = beta + DoubleDouble<Real>{step, Real{}};
        }
        const auto [size, paid] = size_and_penalty(spec, sums, e, r);
        const Real rounding = limits.exact_noise * square_root(size);
        const Real disturbance = e.noise * square_root(moved) +
                                 limits.exact_noise * square_root(squares + paid) +
                                 limits.fast_noise * square_root(pull);
        e.rss[r] = rss;
        e.slack[r] = square_root(e.growth) * disturbance + rounding;
        e.rss_error[r] = limits.fast_noise * squares + disturbance * square_root(moved) +
                         2.0 * (square_root(paid) * e.slack[r] + rounding * square_root(squares));
        judge(spec, sums, e, r);
    }
    workers.sync();
}

// Whether some column was left out whose residual is more than a share of its centred norm, so
// that `alias_raw` may have decided. That limit does not hold under uneven weights.
GF_INLINE bool may_be_aliased_by_rounding(const Spec& spec,
                                          const Estimate<DoubleDouble<double>>& e) {
    const double share = spec.limits.alias_centred * spec.limits.alias_centred;
    bool found = false;
    for (Index j = 1; spec.intercept && j < e.q; ++j)
        found = found || (e.weight(j) == 0 && e.pivot_rows[j * e.m + j].hi > share * e.norms[j]);
    return found;
}

// `reciprocals` is the sum of 1 / W over the rows of positive weight, in the units of `sums`.
GF_INLINE bool is_uneven(const Spec& spec, const Sums<double>& sums, double reciprocals) {
    return sums.hi[0] * reciprocals > spec.limits.uneven_weights * sums.nobs * sums.nobs;
}

// Whether no further pass is called for.
template <class Number, class Real>
GF_INLINE auto is_settled(const Sums<Real>& sums, const Estimate<Number>& e) {
    auto settled = e.sound;
    for (Index r = 0; r < e.k; ++r) settled = settled && e.settled[r] != Real{};
    return settled || !columns_finite(e) || sums.nobs == Real{};
}

// Whether a refinement would converge, and could settle the fit.
template <class Number>
GF_INLINE auto is_refinable(const Spec& spec, const Estimate<Number>& e) {
    const auto converges = e.noise * e.growth <= spec.limits.contraction;
    return Arithmetic<Number>::exact ? converges : converges && factor_holds(spec, e);
}

}  // namespace GF_TARGET
}  // namespace gramfit
