// The state of one small solve, and the workers that share it.
//
// `Workers` are the threads that share a fit: one on the CPU, a thread, warp or block on a GPU. All
// its members make every call with the same arguments, and each holds its own Estimate whose
// arrays are shared. A Real may also be a vector with one fit in each lane, so nothing here
// branches on a value.
#pragma once

#include "double_double.hpp"
#include "records.hpp"

#define GF_SHARE(i, count) for (Index i = workers.rank; i < (count); i += workers.size)

namespace gramfit {
inline namespace GF_TARGET {

// One worker on one fit. Other Workers types have the same members.
struct OneWorker {
    static constexpr Index rank = 0, size = 1;
    static constexpr Index strip = 32;  // columns of the triangular inverse taken at a time
    GF_INLINE void sync() const {}
    GF_INLINE bool any(bool condition) const { return condition; }
    // `stride` leads to the same entry of the next fit, for a Real that holds several.
    template <class T, class Value>
    GF_INLINE void store(T* to, Index /*stride*/, Value value) const {
        *to = static_cast<T>(value);
    }
};

// row[c] -= Σⱼ by[j] · rows[j][c]. All the cubic work is here, and a Workers type may overload it.
template <class Workers, class Number>
GF_INLINE void subtract_rows(const Workers& workers, Number* row, const Number* by,
                             const Number* rows, Index stride, Index count, Index width) {
    GF_SHARE(c, width) {
        Number value = row[c];
        for (Index j = 0; j < count; ++j)
            value = Arithmetic<Number>::less_product(value, by[j], rows[j * stride + c]);
        row[c] = value;
    }
}

// `sum = add(i, sum)` for i from `begin` to `end`, starting at `zero`. A Workers type may overload
// it to share out the terms, and then only its first member need get the total.
template <class Workers, class Real, class Add>
GF_INLINE Real add_up(const Workers&, Index begin, Index end, Real zero, Add add) {
    Real sum = zero;
    for (Index i = begin; i < end; ++i) sum = add(i, sum);
    return sum;
}

template <class Number>
struct Estimate {
    using Real = typename Arithmetic<Number>::Real;
    using Mask = decltype(Real{} < Real{});

    Index q, k, m;
    Number* pivot_rows;  // q × m: row i, with the kept rows before it eliminated
    Number* directions;  // q × q: row i is eᵢ less the regression of column i on those before it
    Number* inverse;     // q: 1 / pivot, or 0 for a column left out
    Number* multipliers;
    DoubleDouble<Real>* beta;    // q × k, shifted and scaled
    Real *penalty, *lengths;  // q
    Real* at_zero;       // q: each direction's share in the intercept
    Real* variance;      // q + 1: the diagonal of the inverse, then the intercept's
    Real* norms;         // m: squared, as the promise means them
    Real *intercept, *rss, *slack, *rss_error;  // k; βⱼ is within √variance · slack
    Real *accurate, *settled;                   // k, as 0 or 1
    Real* scratch;       // 2 · q × k
    Real growth, noise;  // μ and γ
    Mask sound;          // exact, or of certain rank

    // The Reals of memory that the constructor lays out.
    static GF_INLINE Index size(const Spec& spec) {
        const Index q = spec.p + 1, k = spec.k, halves = sizeof(Number) / sizeof(Real);
        return halves * q * (2 * q + k + 2) + 4 * q * k + 5 * q + 7 * k + 1;
    }

    GF_INLINE Estimate(const Spec& spec, Real* memory)
        : q(spec.p + 1), k(spec.k), m(q + k), growth{}, noise{}, sound{} {
        pivot_rows = reinterpret_cast<Number*>(memory);
        directions = pivot_rows + q * m;
        inverse = directions + q * q;
        multipliers = inverse + q;
        beta = reinterpret_cast<DoubleDouble<Real>*>(multipliers + q);
        penalty = reinterpret_cast<Real*>(beta + q * k);
        lengths = penalty + q;
        at_zero = lengths + q;
        variance = at_zero + q;
        norms = variance + q + 1;
        intercept = norms + m;
        rss = intercept + k;
        slack = rss + k;
        rss_error = slack + k;
        accurate = rss_error + k;
        settled = accurate + k;
        scratch = settled + k;
    }

    GF_INLINE Real direction(Index i, Index j) const { return high(directions[i * q + j]); }
    GF_INLINE Real weight(Index i) const { return high(inverse[i]); }
};

GF_INLINE bool is_shifted(const Spec& spec) { return spec.intercept || spec.anchor; }

// Whether column j of [1, X] is in the system that is solved.
GF_INLINE bool takes_part(const Spec& spec, Index j) {
    return j == 0 ? is_shifted(spec) : j != spec.anchor;
}

template <class Real>
GF_INLINE Real squares_of(const Spec& spec, const Sums<Real>& sums, Index j) {
    const Index q = spec.p + 1;
    return sums.hi[(j < q ? j : q) * (q + spec.k) + j];
}

template <class Real>
GF_INLINE Real penalty_of(const Sums<Real>& sums, Real ridge, Index j) {
    const Real unit = sums.scale[j] * sums.row_scale;
    return ridge == Real{} || j == 0 ? Real{} : ridge * unit * unit;
}

// Whether column j's sums neither overflowed nor underflowed. Those that fail must be rescaled,
// or found to hold zeros or bad values, before the sums are solved.
template <class Real>
GF_INLINE auto in_range(const Spec& spec, const Sums<Real>& sums, Real ridge, Index j) {
    const double smallest = spec.limits.smallest_square;
    const Real squares = squares_of(spec, sums, j), shift = sums.shift[j];
    const Real penalty = j <= spec.p ? penalty_of(sums, ridge, j) : Real{};
    const auto constant = squares == Real{} && shift * shift * sums.hi[0] >= smallest;
    return (constant || squares >= smallest) && (squares + penalty) * smallest <= 1.0;
}

}  // namespace GF_TARGET
}  // namespace gramfit
