// Three times the precision, for sums whose rows will not be read again:
// _core/precision/triple_double.py.
#pragma once

#include "double_double.hpp"

namespace gramfit {
inline namespace GF_TARGET {

template <class Real>
struct TripleDouble {
    Real hi, lo, guard;
};

// The words are left to overlap: c additions in a row lose up to c³u³, and typically c·√c·u³.
template <class Real>
GF_INLINE TripleDouble<Real> operator+(const TripleDouble<Real>& a, const TripleDouble<Real>& b) {
    const DoubleDouble<Real> top = two_sum(a.hi, b.hi), carried = two_sum(b.lo, top.lo);
    const DoubleDouble<Real> middle = two_sum(a.lo, carried.hi);
    return {top.hi, middle.hi, a.guard + ((b.guard + carried.lo) + middle.lo)};
}

template <class Real>
GF_INLINE TripleDouble<Real> product(const DoubleDouble<Real>& a, const DoubleDouble<Real>& b) {
    const DoubleDouble<Real> top = two_product(a.hi, b.hi);
    const DoubleDouble<Real> left = two_product(a.lo, b.hi), right = two_product(a.hi, b.lo);
    const DoubleDouble<Real> cross = two_sum(left.hi, right.hi), middle = two_sum(cross.hi, top.lo);
    return {top.hi, middle.hi, fused(a.lo, b.lo, left.lo + right.lo) + (cross.lo + middle.lo)};
}

template <class Real>
GF_INLINE TripleDouble<Real> product(const TripleDouble<Real>& a, const DoubleDouble<Real>& b) {
    TripleDouble<Real> result = product(DoubleDouble<Real>{a.hi, a.lo}, b);
    result.guard = fused(a.guard, b.hi, result.guard);
    return result;
}

// By a power of two.
template <class Real>
GF_INLINE TripleDouble<Real> scaled(const TripleDouble<Real>& a, Real factor) {
    return {a.hi * factor, a.lo * factor, a.guard * factor};
}

// The same value, with each word about the rounding of the one before, even after cancellation.
template <class Real>
GF_INLINE TripleDouble<Real> tidied(const TripleDouble<Real>& a) {
    const DoubleDouble<Real> low = two_sum(a.lo, a.guard), top = two_sum(a.hi, low.hi);
    const DoubleDouble<Real> rest = two_sum(top.lo, low.lo), sum = normalised(top.hi, rest.hi);
    return {sum.hi, sum.lo, rest.lo};
}

}  // namespace GF_TARGET
}  // namespace gramfit
