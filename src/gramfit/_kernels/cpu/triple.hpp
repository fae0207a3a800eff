// Triple-double numbers, one in each lane.
#pragma once

#include "../solve/triple_double.hpp"
#include "simd.hpp"

namespace gramfit {
inline namespace GF_TARGET {

using Triple = TripleDouble<Vec>;

GF_INLINE Triple either(VecMask first, const Triple& a, const Triple& b) {
    return {first ? a.hi : b.hi, first ? a.lo : b.lo, first ? a.guard : b.guard};
}

}  // namespace GF_TARGET
}  // namespace gramfit
