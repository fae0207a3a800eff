// The small solve's workers for one fit in each lane of a vector.
#pragma once

#include "workers.hpp"

#define GF_OUTLINE __attribute__((noinline))

namespace gramfit {
inline namespace GF_TARGET {

// Bit l is set if lane l is.
GF_INLINE unsigned bits_of(VecMask mask) {
#if defined(__AVX512DQ__) && GF_LANES == 8
    return _mm512_movepi64_mask((__m512i)mask);
#elif defined(__AVX2__) && GF_LANES == 4
    return unsigned(_mm256_movemask_pd((__m256d)mask));
#else
    unsigned bits = 0;
    GF_UNROLL for (int l = 0; l < LANES; ++l) bits |= unsigned(mask[l] & 1) << l;
    return bits;
#endif
}

// The lanes' fits are `gap` apart in the results, and only the `chosen` ones are written.
struct Lanes : OneWorker {
    Index gap;
    unsigned chosen;

    static constexpr unsigned ALL = (1u << LANES) - 1;

    GF_INLINE bool any(VecMask mask) const { return bits_of(mask) != 0; }

    template <class T, class Value>
    GF_INLINE void store(T* to, Index stride, Value value) const {
        const Index step = gap * stride;
        if (chosen != ALL) return store_some(to, step, value, chosen);
        GF_UNROLL for (int l = 0; l < LANES; ++l) to[l * step] = T(value[l]);
    }

  private:
    template <class T, class Value>
    GF_OUTLINE static void store_some(T* to, Index step, Value value, unsigned lanes) {
        for (; lanes; lanes &= lanes - 1) {
            const int l = __builtin_ctz(lanes);
            to[l * step] = T(value[l]);
        }
    }
};

}  // namespace GF_TARGET
}  // namespace gramfit
