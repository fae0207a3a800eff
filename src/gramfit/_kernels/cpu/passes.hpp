// A pass over all the rows of one fit, split into tasks.
//
// The split depends on the shape alone, and the segments' sums are added in order, so the result
// does not depend on the number of threads.
#pragma once

#include "block.hpp"

namespace gramfit {
inline namespace GF_TARGET {

constexpr Index PANEL = 96;      // responses in one task
constexpr Index FAST_CHAIN = 64;  // blocks added plainly before their sum moves into a pair

// Roughly, in multiply-adds. Reading a number from memory costs about as much as eight.
GF_INLINE double row_work(const Model& model) {
    const double q = double(model.p + 1), k = double(model.k);
    return q * (q / 2 + k) + 8 * (q + k);
}

GF_INLINE Index sums_size(const Model& model) { return (model.p + 2) * (model.p + 1 + model.k); }

// Move the fast tiles' plain sums from `lo` into the pairs, in columns `from` to `to`.
inline void settle(const Target& sums, Index rows, Index from, Index to) {
    for (Index i = 0; i < rows; ++i) {
        double *const hi = sums.hi + i * sums.stride, *const lo = sums.lo + i * sums.stride;
        for (Index j = from; j < to; ++j) {
            const Pair<double> sum = two_sum(hi[j], lo[j]);
            hi[j] = sum.hi, lo[j] = sum.lo;
        }
    }
}

// Rows `top` to `bottom` of one panel. Returns how many have positive weight.
inline Index sum_rows(Pass pass, const Rows& rows, Index top, Index bottom, Panel panel,
                      const Sums<double>& frame, const Pair<double>* beta, const Target& sums) {
    Block block(pass, rows, panel, frame);
    const Index q = panel.q, k = sums.stride - q, step = block.capacity();
    const bool design = panel.first == 0 && pass != Pass::RESIDUAL;
    Index live = 0, chain = 0;
    for (; top < bottom; top += step) {
        live += block.load_rows(top, least(step, bottom - top), beta ? beta + panel.first : beta, k);
        const Index next = top + step, count = least(step, bottom - next);
        Lookahead ahead;
        if (count > 0 && rows.n * sums.stride > 32768) {  // less than that is likely in cache
            ahead.add(moved(rows.X, 0, next), count, panel.first ? 0 : q - 1);
            ahead.add(moved(rows.Y, 0, next, panel.first), count, panel.k);
            ahead.add(moved(rows.weights, 0, next), count, 1);
        }
        block.add_to(sums, design, ahead);
        if (pass == Pass::FAST && (count <= 0 || ++chain % FAST_CHAIN == 0))
            settle(sums, q + 1, panel.first ? q + panel.first : 0, sums.room);
    }
    return live;
}

inline Index segments_for(const Model& model, Index n, Index panels) {
    const double work = row_work(model) * double(n);
    if (work < 2 * THREAD_WORK) return 1;
    // Each segment keeps its own sums: about 12 MB in all, or a thirty-second of the data.
    const Index memory = most(12 << 20, n * (model.p + model.k) / 8);
    const Index affordable = most(2, memory / (16 * sums_size(model)));
    const Index wanted = least(pieces(64, panels), Index(work / (THREAD_WORK / 4)));
    return most(1, least(least(wanted, affordable), n / Block::MOST_ROWS));
}

// Fill `sums.hi`, `sums.lo` and `sums.nobs`, in the frame that `sums` holds.
inline void sum_all(Pass pass, const Rows& rows, const Model& model, Sums<double>& sums,
                    int threads, const Pair<double>* beta = nullptr) {
    const Index q = model.p + 1, m = q + model.k, size = sums_size(model);
    const Index width = most(PANEL, q), panels = model.k <= width ? 1 : pieces(model.k, width);
    const Index segments = segments_for(model, rows.n, panels);
    fill(sums.hi, size, 0.0), fill(sums.lo, size, 0.0);
    if (segments * panels == 1) {
        const Target target{sums.hi, sums.lo, m, m};
        sums.nobs = double(sum_rows(pass, rows, 0, rows.n, {q, 0, model.k}, sums, beta, target));
        return;
    }
    const Index length = round_up(pieces(rows.n, segments), Block::MOST_ROWS);
    const Index span = round_up(2 * size + 8, 8);  // segments do not share cache lines
    const Buffer<double, 8> others((segments - 1) * span);
    const Buffer<Index, 64> live(segments);
    if (panels > 1) fill<double>(others, (segments - 1) * span, 0.0);
    const double work = row_work(model) * double(rows.n) * (pass == Pass::FAST ? 1 : 2);
    parallel(segments * panels, work, threads, [&](Index task) {
        const Index segment = task / panels, first = task % panels * width;
        const Panel panel{q, first, least(width, model.k - first)};
        double* const own = segment ? others + (segment - 1) * span : nullptr;
        if (own && panels == 1) fill(own, 2 * size, 0.0);
        const Target target{own ? own : sums.hi, own ? own + size : sums.lo, m, q + first + panel.k};
        const Index top = segment * length, bottom = least(rows.n, top + length);
        const Index count = sum_rows(pass, rows, top, bottom, panel, sums, beta, target);
        if (first == 0) live[segment] = count;
    });
    sums.nobs = double(live[0]);
    for (Index segment = 1; segment < segments; ++segment) {
        const double* const own = others + (segment - 1) * span;
        for (Index i = 0; i <= q; ++i)
            for (Index at = i * m + i; at < (i + 1) * m; ++at) {
                const auto sum = Pair<double>{sums.hi[at], sums.lo[at]} + Pair<double>{own[at], own[size + at]};
                sums.hi[at] = sum.hi, sums.lo[at] = sum.lo;
            }
        sums.nobs += double(live[segment]);
    }
}

}  // namespace GF_TARGET
}  // namespace gramfit
