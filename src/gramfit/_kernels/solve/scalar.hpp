// The operations on one double that have no operator. Compile without contraction
// (-ffp-contract=off, --fmad=false): the error terms of double-doubles depend on each rounding.
#pragma once

#ifdef __CUDACC__
#define GF_INLINE __device__ __forceinline__
#define GF_FUNCTION __device__ inline
#define GF_RARE GF_INLINE  // a call would cost every fit its stack
#else
#define GF_INLINE inline __attribute__((always_inline))
#define GF_FUNCTION inline
#define GF_RARE __attribute__((noinline))
#endif

#if defined(__CUDACC__) || defined(__FMA__) || defined(__aarch64__)
#define GF_HAS_FMA 1
#else
#define GF_HAS_FMA 0
#endif

// Before a loop none of whose turns reads what another writes, so that it may use vectors.
#if defined(__CUDACC__)
#define GF_INDEPENDENT
#elif defined(__clang__)
#define GF_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define GF_INDEPENDENT _Pragma("GCC ivdep")
#endif

// Each instruction set gets its own symbols, so the linker cannot swap one's code for another's.
#ifndef GF_TARGET
#define GF_TARGET device
#endif

namespace gramfit {
inline namespace GF_TARGET {

#ifdef __CUDACC__
GF_INLINE double fused(double a, double b, double c) { return fma(a, b, c); }
GF_INLINE double square_root(double a) { return sqrt(a); }
GF_INLINE double magnitude(double a) { return fabs(a); }
GF_INLINE double power(double a, double b) { return pow(a, b); }
#else
// a·b + c, with one rounding if GF_HAS_FMA.
GF_INLINE double fused(double a, double b, double c) {
    return GF_HAS_FMA ? __builtin_fma(a, b, c) : a * b + c;
}
GF_INLINE double square_root(double a) { return __builtin_sqrt(a); }
GF_INLINE double magnitude(double a) { return __builtin_fabs(a); }
GF_INLINE double power(double a, double b) { return __builtin_pow(a, b); }
#endif

GF_INLINE double not_a_number() {
    const double huge = 1e308;
    return huge * huge * 0.0;
}

}  // namespace GF_TARGET
}  // namespace gramfit
