// Three times the precision, for sums whose rows will not be read again:
// _core/precision/triple_double.py.
#pragma once

#include "simd.hpp"

namespace gramfit {
inline namespace GF_TARGET {

struct Triple {
    Vec hi, lo, guard;
};

// The words are left to overlap: c additions in a row lose up to c³u³, and typically c·√c·u³.
GF_INLINE Triple operator+(const Triple& a, const Triple& b) {
    const DoubleDouble<Vec> top = two_sum(a.hi, b.hi), carried = two_sum(b.lo, top.lo);
    const DoubleDouble<Vec> middle = two_sum(a.lo, carried.hi);
    return {top.hi, middle.hi, a.guard + ((b.guard + carried.lo) + middle.lo)};
}

GF_INLINE Triple product(const DoubleDouble<Vec>& a, const DoubleDouble<Vec>& b) {
    const DoubleDouble<Vec> top = two_product(a.hi, b.hi);
    const DoubleDouble<Vec> left = two_product(a.lo, b.hi), right = two_product(a.hi, b.lo);
    const DoubleDouble<Vec> cross = two_sum(left.hi, right.hi), middle = two_sum(cross.hi, top.lo);
    return {top.hi, middle.hi, fused(a.lo, b.lo, left.lo + right.lo) + (cross.lo + middle.lo)};
}

GF_INLINE Triple product(const Triple& a, const DoubleDouble<Vec>& b) {
    Triple result = product(DoubleDouble<Vec>{a.hi, a.lo}, b);
    result.guard = fused(a.guard, b.hi, result.guard);
    return result;
}

// By a power of two.
GF_INLINE Triple scaled(const Triple& a, Vec factor) {
    return {a.hi * factor, a.lo * factor, a.guard * factor};
}

// The same value, with each word about the rounding of the one before, even after cancellation.
GF_INLINE Triple tidied(const Triple& a) {
    const DoubleDouble<Vec> low = two_sum(a.lo, a.guard), top = two_sum(a.hi, low.hi);
    const DoubleDouble<Vec> rest = two_sum(top.lo, low.lo), sum = normalised(top.hi, rest.hi);
    return {sum.hi, sum.lo, rest.lo};
}

GF_INLINE Triple either(VecMask first, const Triple& a, const Triple& b) {
    return {first ? a.hi : b.hi, first ? a.lo : b.lo, first ? a.guard : b.guard};
}

}  // namespace GF_TARGET
}  // namespace gramfit
