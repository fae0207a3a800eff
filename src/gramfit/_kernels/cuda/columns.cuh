// Columns of any dtype and stride, widened to doubles as they are read.
#pragma once

#include "workers.cuh"

namespace gramfit {

using Bits = unsigned long long;

// A dtype. SPLIT is a pair of floats to be added, as in _core/precision/split.py.
enum Kind {
    ABSENT, FLOAT64, SPLIT, INT64, UINT64, FLOAT32, INT32, UINT32,
    FLOAT16, BFLOAT16, INT16, UINT16, INT8, UINT8
};

GF_INLINE double from_half(unsigned short bits) {
#ifdef __CUDACC__
    double wide;
    asm("cvt.f64.f16 %0, %1;" : "=d"(wide) : "h"(bits));
    return wide;
#else
    return emulated_half(bits);
#endif
}

// Reading is in two steps, so that many loads can be under way before any value is needed.
GF_INLINE Bits fetch(int kind, const char* at) {
    if (kind < FLOAT32) return __ldg(reinterpret_cast<const Bits*>(at));
    if (kind < FLOAT16) return __ldg(reinterpret_cast<const unsigned*>(at));
    if (kind < INT8) return __ldg(reinterpret_cast<const unsigned short*>(at));
    return __ldg(reinterpret_cast<const unsigned char*>(at));
}

GF_INLINE void prefetch([[maybe_unused]] const char* at) {
#ifdef __CUDACC__
    asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
#endif
}

GF_INLINE double widen(int kind, Bits raw) {
    const unsigned low = unsigned(raw);
    if (kind == FLOAT64) return __longlong_as_double(Index(raw));
    if (kind == FLOAT32) return __uint_as_float(low);
    if (kind == SPLIT) return double(__uint_as_float(low)) + __uint_as_float(unsigned(raw >> 32));
    if (kind == FLOAT16) return from_half(low);
    if (kind == BFLOAT16) return __uint_as_float(low << 16);
    if (kind == INT64) return double(Index(raw));
    if (kind == UINT64) return double(raw);
    if (kind == INT32) return int(low);
    if (kind == INT16) return short(low);
    if (kind == INT8) return static_cast<signed char>(low);
    return low;
}

// A batch of matrices, with strides in bytes.
struct View {
    const char* data;
    Index fit_stride, row_stride, column_stride, kind;
};

struct Column {
    const char* data;
    Index stride;
    int kind;

    GF_INLINE Bits raw(Index row) const { return fetch(kind, data + row * stride); }
    GF_INLINE double operator[](Index row) const { return widen(kind, raw(row)); }
};

GF_INLINE Column column_of(const View& view, int kind, Index fit, Index c) {
    return {view.data + fit * view.fit_stride + c * view.column_stride, view.row_stride, kind};
}

}  // namespace gramfit
