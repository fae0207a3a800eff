// Twice the precision: a number as the unevaluated sum of two Reals.
// A Real is a double, or a vector of them whose operations were declared before this file.
#pragma once

#include "scalar.hpp"

namespace gramfit {
inline namespace GF_TARGET {

template <class Real>
struct DoubleDouble {
    Real hi, lo;
};

template <class Real>
GF_INLINE Real larger(Real a, Real b) {
    return a > b ? a : b;
}

template <class Real>
GF_INLINE auto is_finite(Real a) {
    return a - a == Real{};
}

// The power of two at or below |a|, which must be under 2^970: Rump's unit in the first place
// ("Ultimately fast accurate summation", 2009).
template <class Real>
GF_INLINE Real leading_bit(Real a) {
    const Real wide = a * (0x1p52 + 1);
    return magnitude(wide - wide * (1 - 0x1p-53));
}

template <class Real>
GF_INLINE DoubleDouble<Real> two_sum(Real a, Real b) {
    const Real hi = a + b, from_b = hi - a;
    return {hi, (a - (hi - from_b)) + (b - from_b)};
}

// For |lo| not above |hi|.
template <class Real>
GF_INLINE DoubleDouble<Real> normalised(Real hi, Real lo) {
    const Real sum = hi + lo;
    return {sum, lo - (sum - hi)};
}

template <class Real>
GF_INLINE DoubleDouble<Real> two_product(Real a, Real b) {
    const Real hi = a * b;
#if GF_HAS_FMA
    return {hi, fused(a, b, -hi)};
#else
    const Real wide_a = a * 134217729.0, a1 = wide_a - (wide_a - a), a2 = a - a1;
    const Real wide_b = b * 134217729.0, b1 = wide_b - (wide_b - b), b2 = b - b1;
    return {hi, ((a1 * b1 - hi) + a1 * b2 + a2 * b1) + a2 * b2};
#endif
}

template <class Real>
GF_INLINE DoubleDouble<Real> operator+(DoubleDouble<Real> a, DoubleDouble<Real> b) {
    const DoubleDouble<Real> sum = two_sum(a.hi, b.hi);
    return normalised(sum.hi, sum.lo + (a.lo + b.lo));
}

template <class Real>
GF_INLINE DoubleDouble<Real> operator-(DoubleDouble<Real> a, DoubleDouble<Real> b) {
    return a + DoubleDouble<Real>{-b.hi, -b.lo};
}

template <class Real>
GF_INLINE DoubleDouble<Real> operator*(DoubleDouble<Real> a, DoubleDouble<Real> b) {
    const DoubleDouble<Real> product = two_product(a.hi, b.hi);
    return {product.hi, fused(a.hi, b.lo, fused(a.lo, b.hi, product.lo))};
}

template <class Real>
GF_INLINE DoubleDouble<Real> operator*(DoubleDouble<Real> a, Real b) {
    const DoubleDouble<Real> product = two_product(a.hi, b);
    return {product.hi, fused(a.lo, b, product.lo)};
}

// A Number is a Real or a DoubleDouble. These let an algorithm be written once for both.
template <class Number>
struct Arithmetic {
    using Real = Number;
    static constexpr bool exact = false;
    static GF_INLINE Number of(Real hi, Real = Real{}) { return hi; }
    static GF_INLINE DoubleDouble<Real> widened(Number a) { return {a, Real{}}; }
    static GF_INLINE Number less_product(Number c, Number a, Number b) { return fused(-a, b, c); }
    static GF_INLINE Number reciprocal(Number a) { return 1.0 / a; }
};

template <class Half>
struct Arithmetic<DoubleDouble<Half>> {
    using Real = Half;
    using Number = DoubleDouble<Half>;
    static constexpr bool exact = true;
    static GF_INLINE Number of(Real hi, Real lo = Real{}) { return {hi, lo}; }
    static GF_INLINE Number widened(Number a) { return a; }
    static GF_INLINE Number less_product(Number c, Number a, Number b) { return c - a * b; }
    static GF_INLINE Number reciprocal(Number a) {
        const Real first = 1.0 / a.hi;
        return normalised(first, (of(Real{} + 1.0) - a * first).hi * first);
    }
};

template <class Number>
GF_INLINE auto high(Number a) {
    return Arithmetic<Number>::widened(a).hi;
}

}  // namespace GF_TARGET
}  // namespace gramfit
