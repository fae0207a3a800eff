// The small solve's workers on the CPU: one thread, with vectors along the rows of the matrix. A
// wide matrix's batches of rows are shared out among `threads`.
#pragma once

#include "outer.hpp"
#include "../solve/small_solve.hpp"

namespace gramfit {
inline namespace GF_TARGET {

struct CpuThread : OneWorker {
    int threads = 1;
};

// LANES neighbouring Numbers. Double-doubles come out in a shuffled order, which `put` undoes.
GF_INLINE Vec get(const double* from) { return load(from); }
GF_INLINE void put(double* to, Vec value) { store(to, value); }
GF_INLINE DoubleDouble<Vec> unzipped(Vec a, Vec b) {
    return {shuffled<Butterfly<1, 0>>(a, b), shuffled<Butterfly<1, 1>>(a, b)};
}
GF_INLINE DoubleDouble<Vec> get(const DoubleDouble<double>* from) {
    return unzipped(read<Vec>(from), read<Vec>(from + LANES / 2));
}
GF_INLINE void put(DoubleDouble<double>* to, DoubleDouble<Vec> value) {
    const DoubleDouble<Vec> zipped = unzipped(value.hi, value.lo);
    __builtin_memcpy(to, &zipped, sizeof zipped);
}
GF_INLINE DoubleDouble<Vec> splat(DoubleDouble<double> a) { return {splat(a.hi), splat(a.lo)}; }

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
    constexpr int COUNT = Arithmetic<Number>::exact ? 4 : 8;
    if (count * width >= 4096) checkpoint(double(count * width));
    return subtract_strips<COUNT>(row, by, rows, stride, count, width, 0);
}

// Too few columns for that, so the rows are added in four chains.
__attribute__((noinline)) inline void subtract_tail(double* row, const double* by,
                                                    const double* rows, Index stride, Index count,
                                                    Index width) {
    for (Index c = 0; c < width; c += LANES) {
        const Part<double> part(0, width - c);
        Vec sums[4] = {};
        const auto add = [&](Index j, Vec& sum) GF_LAMBDA {
            const Vec entries = part.load(reinterpret_cast<const char*>(rows + j * stride + c));
            sum = fused(splat(by[j]), entries, sum);
        };
        Index j = 0;
        for (; j + 4 <= count; j += 4) GF_UNROLL for (int l = 0; l < 4; ++l) add(j + l, sums[l]);
        for (; j < count; ++j) add(j, sums[0]);
        const Vec sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        for (Index l = 0; l < least(LANES, width - c); ++l) row[c + l] -= sum[l];
    }
}

template <class Number>
GF_INLINE void subtract_rows(const CpuThread&, Number* row, const Number* by, const Number* rows,
                             Index stride, Index count, Index width) {
    if (count == 0) return;
    const Index done =
        width < 2 * LANES ? 0 : subtract_vectors(row, by, rows, stride, count, width);
    if constexpr (!Arithmetic<Number>::exact) {
        if (count >= 8 && done < width)
            return subtract_tail(row + done, by, rows + done, stride, count, width - done);
    }
    subtract_rows(OneWorker{}, row + done, by, rows + done, stride, count, width - done);
}

// In four chains, since each addition waits for the one before.
template <class Add>
GF_INLINE double add_up(const CpuThread&, Index begin, Index end, double zero, Add add) {
    double sums[4] = {zero};
    for (; begin + 4 <= end; begin += 4)
        GF_UNROLL for (int c = 0; c < 4; ++c) sums[c] = add(begin + c, sums[c]);
    for (; begin < end; ++begin) sums[0] = add(begin, sums[0]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Earlier rows are taken a few at a time, each read from end to end, which the hardware prefetches.
template <class Number>
constexpr Index DEPTH_IN = 256 / sizeof(Number);

// Subtract the rows `earlier` from the rows `batch`, as matrix products.
__attribute__((noinline)) inline void subtract_from_batch(Estimate<double>& e, Span batch,
                                                          Span earlier) {
    constexpr Index DEPTH = DEPTH_IN<double>;
    const Index q = e.q, m = e.m, height = batch.end - batch.begin;
    const Buffer<double> by(round_up(height, LANES) * DEPTH);  // in strips of LANES rows
    Lookahead idle;
    for (Index top = earlier.begin; top < earlier.end; top += DEPTH) {
        const Index depth = least(DEPTH, earlier.end - top);
        for (Index j = 0; j < depth; ++j) {
            const double* const row = e.pivot_rows + (top + j) * m + batch.begin;
            for (Index i = 0; i < round_up(height, LANES); ++i)
                by[(i / LANES * DEPTH + j) * LANES + i % LANES] =
                    i < height ? -row[i] * e.inverse[top + j] : 0;
        }
        const auto subtract = [&](double* matrix, Index stride, Span columns) {
            for (Index c = columns.begin; c < columns.end; c += ACROSS * LANES) {
                const Index count = least(ACROSS, pieces(columns.end - c, LANES));
                for (Index i = 0; i < height; i += LANES)
                    add_outer(by + i * DEPTH, {matrix + top * stride + c, stride, LANES, count},
                              depth, matrix + (batch.begin + i) * stride + c, stride, height - i,
                              idle);
            }
        };
        // Whole vectors reach below the diagonal, where nothing is read.
        subtract(e.pivot_rows, m, {m - round_up(m - batch.begin, LANES), m});
        subtract(e.directions, q, {0, top + depth});
    }
}

// In double-double the arithmetic outweighs the loads, so one row at a time will do.
__attribute__((noinline)) inline void subtract_from_batch(Estimate<DoubleDouble<double>>& e,
                                                          Span batch, Span earlier) {
    const Index q = e.q, m = e.m;
    constexpr Index DEPTH = DEPTH_IN<DoubleDouble<double>>;
    DoubleDouble<double> by[DEPTH];
    for (Index top = earlier.begin; top < earlier.end; top += DEPTH) {
        const Index depth = least(DEPTH, earlier.end - top);
        const DoubleDouble<double>* const rows = e.pivot_rows + top * m;
        for (Index i = batch.begin; i < batch.end; ++i) {
            for (Index j = 0; j < depth; ++j) by[j] = rows[j * m + i] * e.inverse[top + j];
            const Index c = m - round_up(m - i, LANES);
            subtract_rows(CpuThread{}, e.pivot_rows + i * m + c, by, rows + c, m, depth, m - c);
            subtract_rows(CpuThread{}, e.directions + i * q, by, e.directions + top * q, q, depth,
                          least(q, round_up(top + depth, LANES)));
        }
    }
}

// Rows go in batches, so that the earlier ones are read once for a batch, not once for a row.
template <class Number>
GF_INLINE Index subtract_ahead(const CpuThread& workers, Estimate<Number>& e, Index i, Index first,
                               Index begin, Index end) {
    const Index batch = e.q < 400 ? 16 : 32;
    if (i & (batch - 1)) return begin;
    if (end == first) return first;
    const Index rows = least(batch, e.q - i),
                share = round_up(pieces(rows, workers.threads), LANES);
    const double work = double(rows * end * e.m) * (Arithmetic<Number>::exact ? 16 : 1);
    parallel(pieces(rows, share), work, workers.threads, [&](Index part) {
        const Span own{i + part * share, i + least(rows, (part + 1) * share)};
        subtract_from_batch(e, own, {first, end});
    });
    return end;
}

}  // namespace GF_TARGET
}  // namespace gramfit
