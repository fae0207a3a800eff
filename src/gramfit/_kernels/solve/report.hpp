// From an Estimate in its scaling to a Solution in the data's units: _core/solve/report.py.
#pragma once

#include "estimate.hpp"

namespace gramfit {
inline namespace GF_TARGET {

template <class Number, class Team>
GF_INLINE auto columns_finite(const Estimate<Number>& e, const Team& team) {
    typename Estimate<Number>::Real sum{};
    GF_IN_TEAM(j, 0, e.q) sum += e.lengths[j];
    return is_finite(team.sum(sum));
}

// A Workers type may overload it.
template <class Workers, class Entry>
GF_INLINE void write_square(const Workers& workers, double* to, Int size, Entry entry) {
    for (Int i = 0; i < size; ++i)
        GF_SHARE(j, size) workers.store(to + i * size + j, size * size, entry(i, j));
}

// Writes entry (i, j) of a q × q result. Without an intercept the ones column has no place, unless
// it stands in for the anchor and takes that one's.
template <class Workers, class Entry>
GF_INLINE void write_matrix(const Workers& workers, const Spec& spec, double* matrices, Index fit,
                            Entry entry) {
    const Int first = spec.intercept ? 0 : 1, q = spec.p + 1 - first;
    const auto column = [&](Int j) { return j + first == spec.anchor ? 0 : j + first; };
    write_square(workers, matrices + fit * q * q, q,
                 [&](Int i, Int j) { return entry(column(i), column(j)); });
}

// `spoil` is NaN for a fit that failed, and 0 otherwise.
template <class Workers, class Number, class Real>
GF_INLINE void report_design(const Workers& workers, const Spec& spec, const Sums<Real>& sums,
                             const Estimate<Number>& e, Real spoil, const Solutions& out,
                             Index fit) {
    const Int anchor = spec.anchor;
    const Real* roots = e.variance;
    if (out.root || out.factor) {
        workers.sync();
        GF_SHARE(j, e.q) e.variance[j] = square_root(e.weight(j)) + spoil;
        workers.sync();
    }
    if (out.root) {
        write_matrix(workers, spec, out.root, fit, [&](Int j, Int i) {
            const bool at_anchor = anchor && j == 0;
            const Real entry = at_anchor ? e.at_zero[i] / sums.shift[anchor] : e.direction(i, j);
            return entry * roots[i] * sums.row_scale * sums.scale[j ? j : anchor];
        });
        const Int q = spec.p + spec.intercept;
        GF_SHARE(i, q) {
            const Real entry = spec.intercept ? e.at_zero[i] * roots[i] * sums.row_scale : spoil;
            workers.store(out.intercept_root + fit * q + i, q, entry);
        }
    }
    if (out.factor)
        write_matrix(workers, spec, out.factor, fit, [&](Int i, Int j) {
            const Int column = j ? j : anchor;
            Real entry = j >= i ? high(e.pivot_rows[i * e.m + j]) : Real{};
            if (anchor && i == 0) entry = (j ? entry : Real{}) + sums.shift[column] * sums.hi[0];
            return entry * roots[i] / sums.row_scale / sums.scale[column];
        });
}

// The aliased columns' relations, without the terms that are only rounding.
template <class Workers, class Number, class Real>
GF_FUNCTION void report_null(const Workers& workers, const Spec& spec, const Sums<Real>& sums,
                             const Estimate<Number>& e, const Solutions& out, Index fit) {
    Real* least = e.variance;
    workers.sync();
    GF_SHARE(i, e.q) {
        Real terms{};
        for (Int j = 0; j <= i; ++j) terms += magnitude(e.direction(i, j)) * e.lengths[j];
        least[i] = spec.limits.alias_cancelled * terms;
    }
    workers.sync();
    write_matrix(workers, spec, out.null, fit, [&](Int j, Int i) {
        const Real entry = e.direction(i, j);
        const auto matters = magnitude(entry) * e.lengths[j] >= least[i];
        const Real kept = i == j ? entry : (matters ? entry : Real{});
        return e.weight(i) == Real{} ? kept * sums.scale[j] / sums.scale[i] : Real{};
    });
}

// Whether a norm is a normal number of the working dtype, which may be narrower than a double.
template <class Real>
GF_INLINE auto is_normal(const Spec& spec, Real norm) {
    const double smallest = spec.limits.smallest_square * spec.limits.smallest_square;
    return norm >= smallest && norm <= 1 / smallest;
}

// Whether the working dtype can hold the slopes' rows of `root`.
template <class Number, class Real, class Team>
GF_INLINE auto roots_are_normal(const Spec& spec, const Sums<Real>& sums, const Estimate<Number>& e,
                                const Team& team) {
    auto normal = Real{} == Real{};
    GF_IN_TEAM(j, 1, spec.detail >= STATISTICS ? e.q : 1) {
        const Real norm = j == spec.anchor ? square_root(e.variance[e.q]) / magnitude(sums.shift[j])
                                           : square_root(e.variance[j]);
        normal =
            normal && (norm == Real{} || is_normal(spec, norm * sums.row_scale * sums.scale[j]));
    }
    return team.all(normal);
}

// Response r's entry in a result that has `rows` rows of `k` for each fit. A Workers type whose
// Real holds several responses overloads it.
template <class Workers, class T, class Real>
GF_INLINE void store_response(const Workers& workers, T* to, Index row, Int r, Int k,
                              Int rows, Real value) {
    workers.store(to + row * k + r, rows * k, value);
}

// Write fit number `fit` of `out`. This ends the Estimate's life.
template <class Workers, class Number, class Real>
GF_INLINE void report(const Workers& workers, const Spec& spec, const Sums<Real>& sums,
                      const Estimate<Number>& e, const Solutions& out, Index fit) {
    const Int first = spec.intercept ? 0 : 1, q = e.q - first, p = spec.p, k = e.k;
    const Real zero{}, nan = zero + not_a_number();
    auto team = team_of(workers, 1);
    const auto finite = columns_finite(e, team), usable = finite && sums.nobs > zero;
    const auto roots_hold = roots_are_normal(spec, sums, e, team);
    const Limits& limits = spec.limits;
    auto deficient = zero != zero;
    GF_IN_TEAM(j, first, e.q) {
        const auto aliased = usable && e.weight(j == spec.anchor ? 0 : j) == zero;
        deficient = deficient || aliased;
        if (team.index == 0) workers.store(out.aliased + fit * q + j - first, q, aliased);
    }
    deficient = !team.all(!deficient);
    if (workers.rank == 0) workers.store(out.nobs + fit, 1, sums.nobs);
    GF_SHARE(j, p) {
        const Real origin = spec.intercept ? sums.shift[1 + j] / sums.scale[1 + j] : zero;
        workers.store(out.origin + fit * p + j, p, origin);
    }
    team = team_of(workers, k);
    GF_BY_TEAM(r, k) {
        const auto good = finite && is_finite(squares_of(spec, sums, e.q + r));
        const Real unit = good && usable ? 1.0 / sums.scale[e.q + r] : nan;
        const Real yy = e.norms[e.q + r], negligible = limits.absolute * limits.absolute * yy;
        auto accurate = e.accurate[r] != zero && roots_hold;
        GF_IN_TEAM(j, first, e.q) {
            const Real beta = j == 0             ? e.intercept[r]
                              : j == spec.anchor ? e.intercept[r] / sums.shift[j]
                                                 : e.beta[j * k + r].hi;
            const Real coef = beta * sums.scale[j] * unit + 0.0;  // no negative zero
            // The result's dtype must hold it, unless zero would do as well.
            accurate = accurate && magnitude(coef) <= limits.largest_coef &&
                       (magnitude(coef) * limits.largest_coef >= 4.0 ||
                        beta * e.norms[j] * beta <= negligible);
            store_response(workers, out.coef, fit * q + j - first, r, k, q, coef);
        }
        accurate = team.all(accurate);
        if (team.rank) continue;
        if (out.residual) {
            const Real per_row = 1.0 / sums.row_scale;
            const Real residual = square_root(larger(zero, e.rss[r])) * per_row * unit;
            const Real total = square_root(yy) * per_row * unit;
            accurate = accurate && (yy == zero || is_normal(spec, total)) &&
                       (e.rss[r] <= limits.exact_fit * yy || is_normal(spec, residual));
            store_response(workers, out.residual, fit, r, k, 1, residual);
            store_response(workers, out.total, fit, r, k, 1, total);
        }
        Real status = deficient ? zero + double(RANK_DEFICIENT) : zero;
        status = accurate ? status : zero + double(ILL_CONDITIONED);
        status = usable ? status : zero + double(EMPTY);
        store_response(workers, out.status, fit, r, k, 1, good ? status : zero + double(NONFINITE));
        const Real level = spec.intercept ? e.beta[r].hi + sums.shift[e.q + r] : zero;
        store_response(workers, out.level, fit, r, k, 1, level * unit);
    }
    report_design(workers, spec, sums, e, usable ? zero : nan, out, fit);
    if (out.null && workers.any(deficient)) report_null(workers, spec, sums, e, out, fit);
}

}  // namespace GF_TARGET
}  // namespace gramfit
