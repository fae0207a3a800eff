// The small solve's team on the CPU: one thread, with vectors along the rows of the matrix.
#pragma once

#include "outer.hpp"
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

// Rows that take the earlier ones together, as matrix products, which reads those only once.
constexpr Index BATCH = 16;

__attribute__((noinline)) inline void subtract_from_batch(Estimate<double>& e, Index top, Index first,
                                                          Index end) {
    const Index q = e.q, m = e.m, depth = end - first, batch = least(BATCH, q - top);
    const Buffer<double> by(BATCH * depth);  // in strips of LANES rows
    for (Index j = first; j < end; ++j)
        for (Index i = 0; i < batch; i += LANES)
            for (Index l = 0; l < LANES; ++l)
                by[i * depth + (j - first) * LANES + l] =
                    i + l < batch ? -e.pivot_rows[j * m + top + i + l] * e.inverse[j] : 0;
    Lookahead idle;
    const auto subtract = [&](double* matrix, Index stride, Index from, Span columns) {
        const Index count = least(ACROSS, pieces(columns.end - columns.begin, LANES));
        const Vectors rows{matrix + from * stride + columns.begin, stride, LANES, count};
        for (Index i = 0; i < batch; i += LANES)
            add_outer(by + i * depth + (from - first) * LANES, rows, end - from,
                      matrix + (top + i) * stride + columns.begin, stride, batch - i, idle);
    };
    // Whole vectors reach below the diagonal, where nothing is read.
    for (Index c = m - round_up(m - top, LANES); c < m; c += ACROSS * LANES)
        subtract(e.pivot_rows, m, first, {c, m});
    for (Index c = 0; c < end; c += ACROSS * LANES)
        subtract(e.directions, q, most(c, first), {c, end});
}

GF_INLINE Index subtract_ahead(const Core&, Estimate<double>& e, Index i, Index first, Index begin,
                               Index end) {
    if (i % BATCH) return begin;
    if (end - first < BATCH - 1) return first;
    subtract_from_batch(e, i, first, end);
    return end;
}

}  // namespace GF_TARGET
}  // namespace gramfit
