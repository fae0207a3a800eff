// The small solve's team on the CPU: one thread, with vectors along the rows of the matrix.
#pragma once

#include "simd.hpp"
#include "../solve/small_solve.hpp"

namespace gramfit {
inline namespace GF_TARGET {

struct Core : Solo {};

// LANES neighbouring Numbers. Pairs come out in a shuffled order, which `put` undoes.
GF_INLINE Vec get(const double* from) { return load(from); }
GF_INLINE void put(double* to, Vec value) { store(to, value); }
GF_INLINE Pair<Vec> unzipped(Vec a, Vec b) {
    return {shuffled<Butterfly<1, 0>>(a, b), shuffled<Butterfly<1, 1>>(a, b)};
}
GF_INLINE Pair<Vec> get(const Pair<double>* from) {
    return unzipped(read<Vec>(from), read<Vec>(from + LANES / 2));
}
GF_INLINE void put(Pair<double>* to, Pair<Vec> value) {
    const Pair<Vec> zipped = unzipped(value.hi, value.lo);
    __builtin_memcpy(to, &zipped, sizeof zipped);
}
GF_INLINE Pair<Vec> splat(Pair<double> a) { return {splat(a.hi), splat(a.lo)}; }

// Handles COUNT vectors of columns at a time, then fewer, and returns how many columns are done.
template <int COUNT, class Number>
GF_INLINE Index subtract_strips(Number* row, const Number* by, const Number* rows, Index stride,
                                Index count, Index width, Index c) {
    using Wide = decltype(get(row));
    for (; c + COUNT * LANES <= width; c += COUNT * LANES) {
        Wide values[COUNT];
        GF_UNROLL for (int v = 0; v < COUNT; ++v) values[v] = get(row + c + v * LANES);
        for (Index j = 0; j < count; ++j) {
            const Wide factor = splat(by[j]);
            GF_UNROLL for (int v = 0; v < COUNT; ++v)
                values[v] = Arithmetic<Wide>::less_product(values[v], factor,
                                                           get(rows + j * stride + c + v * LANES));
        }
        GF_UNROLL for (int v = 0; v < COUNT; ++v) put(row + c + v * LANES, values[v]);
    }
    if constexpr (COUNT == 1) return c;
    else return subtract_strips<COUNT / 2>(row, by, rows, stride, count, width, c);
}

template <class Number>
__attribute__((noinline)) Index subtract_vectors(Number* row, const Number* by, const Number* rows,
                                                 Index stride, Index count, Index width) {
    return subtract_strips<Arithmetic<Number>::exact ? 4 : 8>(row, by, rows, stride, count, width, 0);
}

template <class Number>
GF_INLINE void subtract_rows(const Core&, Number* row, const Number* by, const Number* rows,
                             Index stride, Index count, Index width) {
    if (count == 0) return;
    const Index done = width < 2 * LANES ? 0 : subtract_vectors(row, by, rows, stride, count, width);
    subtract_rows(Solo{}, row + done, by, rows + done, stride, count, width - done);
}

}  // namespace GF_TARGET
}  // namespace gramfit
