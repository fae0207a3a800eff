// One vector of doubles, in the compiler's own vector notation, for whichever instruction set
// this file is being compiled for.
#pragma once

#include <type_traits>
#include <utility>

#include "../solve/records.hpp"
#include "../solve/scalar.hpp"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Tests set these two to run a wider kernel's logic on a narrower machine.
#ifndef GF_LANES
#if defined(__AVX512F__)
#define GF_LANES 8
#elif defined(__AVX2__)
#define GF_LANES 4
#else
#define GF_LANES 2
#endif
#endif
#ifndef GF_REGISTERS
#if defined(__AVX512F__) || defined(__aarch64__)
#define GF_REGISTERS 32
#else
#define GF_REGISTERS 16
#endif
#endif

#define GF_UNROLL _Pragma("GCC unroll 16")
#define GF_LAMBDA __attribute__((always_inline))

namespace gramfit {
inline namespace GF_TARGET {

constexpr int LANES = GF_LANES, HALF = LANES / 2;
typedef double Vec __attribute__((vector_size(8 * LANES)));
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef float Singles __attribute__((vector_size(8 * LANES)));
// A whole register of T, and how many that is.
template <class T>
using Full = std::conditional_t<sizeof(T) == 4, Singles, Vec>;
template <class T>
constexpr int WIDTH = 8 * LANES / sizeof(T);
using VecMask = decltype(Vec{} < Vec{});
using EachLane = std::make_integer_sequence<int, LANES>;

// The vector whose lane l is lane(l).
template <class Lane, int... L>
GF_INLINE Vec from_lanes(Lane lane, std::integer_sequence<int, L...>) {
    return Vec{lane(L)...};
}
template <class Lane>
GF_INLINE Vec from_lanes(Lane lane) {
    return from_lanes(lane, EachLane{});
}

GF_INLINE Vec splat(double a) { return a - Vec{}; }
GF_INLINE Vec lane_numbers() {
    return from_lanes([](int l) { return double(l); });
}

template <class T>
GF_INLINE T read(const void* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

GF_INLINE Vec load(const double* from) { return read<Vec>(from); }
GF_INLINE void store(double* to, Vec value) {
    // Not memcpy, whose destination could be anything and would force every pointer to be reread.
    typedef double Unaligned __attribute__((vector_size(8 * LANES), aligned(8)));
    *reinterpret_cast<Unaligned*>(to) = value;
}
GF_INLINE void store(float* to, Vec value) {
    typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4)));
    *reinterpret_cast<Unaligned*>(to) = __builtin_convertvector(value, Floats);
}

#if defined(__AVX512F__)
GF_INLINE Vec fused(Vec a, Vec b, Vec c) { return _mm512_fmadd_pd(a, b, c); }
GF_INLINE Singles fused(Singles a, Singles b, Singles c) { return _mm512_fmadd_ps(a, b, c); }
GF_INLINE Vec widened(Floats a) { return _mm512_maskz_cvtps_pd(0xff, a); }
#elif defined(__AVX2__) && GF_LANES == 4
GF_INLINE Vec fused(Vec a, Vec b, Vec c) { return _mm256_fmadd_pd(a, b, c); }
GF_INLINE Singles fused(Singles a, Singles b, Singles c) { return _mm256_fmadd_ps(a, b, c); }
GF_INLINE Vec widened(Floats a) { return _mm256_cvtps_pd(a); }
#else
GF_INLINE Singles fused(Singles a, Singles b, Singles c) { return a * b + c; }
GF_INLINE Vec fused(Vec a, Vec b, Vec c) {
#if defined(__aarch64__) && GF_LANES == 2
    return vfmaq_f64(c, a, b);
#else
    return GF_HAS_FMA ? from_lanes([&](int l) { return fused(a[l], b[l], c[l]); }) : a * b + c;
#endif
}
GF_INLINE Vec widened(Floats a) { return __builtin_convertvector(a, Vec); }
#endif

GF_INLINE Vec magnitude(Vec a) { return (Vec)((VecMask)a & 0x7fffffffffffffffLL); }
GF_INLINE Vec square_root(Vec a) {
    GF_UNROLL for (int l = 0; l < LANES; ++l) a[l] = square_root(a[l]);
    return a;
}

GF_INLINE bool any(VecMask mask) {
    long long found = 0;
    GF_UNROLL for (int l = 0; l < LANES; ++l) found |= mask[l];
    return found != 0;
}

// LANES neighbouring values of type T.
template <class T>
GF_INLINE Vec load_as(const char* from) {
    if constexpr (sizeof(T) == 4) return widened(read<Floats>(from));
    else return read<Vec>(from);
}

// Lanes `begin` to `end` of LANES neighbouring values of type T, with zeros in the other lanes,
// whose memory is not touched.
template <class T>
class Part {
  public:
    GF_INLINE Part(Index begin, Index end)
        : mask_((lane_numbers() >= double(begin)) & (lane_numbers() < double(end))) {}

    GF_INLINE Vec load(const char* from) const {
#if defined(__AVX512F__)
        const __mmask8 bits = _mm512_movepi64_mask((__m512i)mask_);
        if constexpr (sizeof(T) == 4) return widened(_mm256_maskz_loadu_ps(bits, from));
        else return _mm512_maskz_loadu_pd(bits, from);
#elif defined(__AVX2__) && GF_LANES == 4
        typedef int Ints __attribute__((vector_size(16)));
        const __m128i narrow = (__m128i) __builtin_convertvector(mask_, Ints);
        if constexpr (sizeof(T) == 4) return widened(_mm_maskload_ps((const float*)from, narrow));
        else return _mm256_maskload_pd((const double*)from, (__m256i)mask_);
#else
        return from_lanes([&](int l) { return mask_[l] ? read<T>(from + l * sizeof(T)) : 0.0; });
#endif
    }

  private:
    const VecMask mask_;
};

// HALF neighbouring values from each of two places.
template <class T>
GF_INLINE Vec load_halves(const char* a, const char* b) {
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) return widened(_mm256_set_m128(read<__m128>(b), read<__m128>(a)));
    else return _mm512_insertf64x4(_mm512_zextpd256_pd512(read<__m256d>(a)), read<__m256d>(b), 1);
#elif defined(__AVX2__) && GF_LANES == 4
    if constexpr (sizeof(T) == 4) return widened((Floats)__m128d{read<double>(a), read<double>(b)});
    else return _mm256_set_m128d(read<__m128d>(b), read<__m128d>(a));
#else
    return from_lanes(
        [&](int l) { return double(read<T>((l < HALF ? a : b) + l % HALF * sizeof(T))); });
#endif
}

// Lane l of the result is lane Pick::from(l) of a and b laid end to end.
template <class Pick, int... L>
GF_INLINE Vec shuffled(Vec a, Vec b, std::integer_sequence<int, L...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick::from(L)...);
#else
    return __builtin_shuffle(a, b, VecMask{Pick::from(L)...});
#endif
}

// Runs of RUN lanes, from a and b in turn: their even runs (ODD = 0) or their odd ones.
template <int RUN, int ODD>
struct Butterfly {
    static constexpr int from(int l) { return (l & RUN ? LANES + l - RUN : l) + ODD * RUN; }
};

template <class Pick>
GF_INLINE Vec shuffled(Vec a, Vec b) {
    return shuffled<Pick>(a, b, EachLane{});
}

// Transpose each square of SIDE lanes.
template <int RUN = 1, int SIDE>
GF_INLINE void transpose(Vec (&rows)[SIDE]) {
    if constexpr (RUN < SIDE) {
        GF_UNROLL for (int i = 0; i < SIDE; ++i) {
            if (i & RUN) continue;
            const Vec a = rows[i], b = rows[i + RUN];
            rows[i] = shuffled<Butterfly<RUN, 0>>(a, b);
            rows[i + RUN] = shuffled<Butterfly<RUN, 1>>(a, b);
        }
        transpose<2 * RUN>(rows);
    }
}

}  // namespace GF_TARGET
}  // namespace gramfit

#include "../solve/double_double.hpp"

namespace gramfit {
inline namespace GF_TARGET {

template <class Pick>
GF_INLINE DoubleDouble<Vec> shuffled(DoubleDouble<Vec> a, DoubleDouble<Vec> b) {
    return {shuffled<Pick>(a.hi, b.hi), shuffled<Pick>(a.lo, b.lo)};
}

// Lane l < COUNT of the result is the sum of the lanes of values[l]. The other lanes are junk.
template <int COUNT, int RUN = 1, class Number>
GF_INLINE Number lane_sums(const Number* values) {
    if constexpr (RUN == LANES) {
        return values[0];
    } else {
        Number folded[(COUNT + 1) / 2];
        GF_UNROLL for (int i = 0; i < COUNT; i += 2) {
            const Number a = values[i], b = values[i + 1 < COUNT ? i + 1 : i];
            folded[i / 2] = shuffled<Butterfly<RUN, 0>>(a, b) + shuffled<Butterfly<RUN, 1>>(a, b);
        }
        return lane_sums<(COUNT + 1) / 2, 2 * RUN>(folded);
    }
}

}  // namespace GF_TARGET
}  // namespace gramfit
