// One pass for absorbed effects: take each row's effects off its values, and add up what is left
// by level. `_absorb/demean.py` is the specification.
#pragma once

#include "pack.hpp"
#include "work.hpp"

namespace gramfit {
inline namespace GF_TARGET {

// Columns go four at a time, which is one read and one write of a level's numbers.
typedef double Four __attribute__((vector_size(32), aligned(8)));

struct FourColumns {
    View view[4];
    Index first, count;

    // Past the last column it is repeated, into the padding of the totals.
    FourColumns(const Demeaning& job, Index at) : first(at), count(least(4, job.m - at)) {
        for (Index j = 0; j < 4; ++j) {
            const Index column = least(at + j, job.m - 1);
            view[j] =
                column < job.p ? moved(job.X, 0, 0, column) : moved(job.Y, 0, 0, column - job.p);
        }
    }
};

// One factor's part of a job.
struct FactorLevels {
    const int* codes;
    Index first, count;

    FactorLevels() = default;
    FactorLevels(const Demeaning& job, Index f)
        : codes(job.codes + f * job.n), first(job.starts[f]), count(job.starts[f + 1] - first) {}

    // Where row i's level has its numbers, or -1 if it has no level.
    GF_INLINE Index place(Index i, Index width) const {
        return codes[i] >= 0 && codes[i] < count ? (first + codes[i]) * width : -1;
    }
};

// FACTORS is their count, or 0 if that is not known until run time.
template <int FACTORS>
void demean_plainly(const Demeaning job, const FourColumns columns, Span rows, double* totals) {
    constexpr Index AHEAD = 16;  // rows: many levels' numbers outgrow the cache
    FactorLevels known[FACTORS + 1];
    for (Index f = 0; f < FACTORS; ++f) known[f] = FactorLevels(job, f);
    const auto factor = [&](Index f)
                            GF_LAMBDA { return FACTORS ? known[f] : FactorLevels(job, f); };
    const Index at = columns.first, factors = FACTORS ? FACTORS : job.factors;
    const Four shift = *reinterpret_cast<const Four*>(job.shift + at);
    for (Index i = rows.begin; i < rows.end; ++i) {
        Four left = Four{value_at(columns.view[0], i), value_at(columns.view[1], i),
                         value_at(columns.view[2], i), value_at(columns.view[3], i)} -
                    shift;
        for (Index f = 0; f < factors; ++f) {
            if (factor(f).count > 4096 && i + AHEAD < job.n) {
                const Index later = most(factor(f).place(i + AHEAD, job.width), 0) + at;
                if (job.effects) __builtin_prefetch(job.effects + later);
                if (totals) __builtin_prefetch(totals + later, 1);
            }
            if (!job.effects) continue;
            const Index place = factor(f).place(i, job.width);
            if (place < 0)
                left += not_a_number();
            else
                left -= *reinterpret_cast<const Four*>(job.effects + place + at);
        }
        for (Index j = 0; job.rows && j < 4; ++j)
            if (j < columns.count) job.rows[(at + j) * job.n + i] = left[j];
        if (!totals || (job.weights && job.weights[i] == 0)) continue;
        if (job.weights) left *= job.weights[i];
        for (Index f = 0; f < factors; ++f)
            if (const Index place = factor(f).place(i, job.width); place >= 0)
                *reinterpret_cast<Four*>(totals + place + at) += left;
    }
}

// The same in double-double: the low halves follow the high ones in every array.
inline void demean_exactly(const Demeaning job, const FourColumns columns, Span rows,
                           double* totals) {
    using Number = DoubleDouble<double>;
    const Index at = columns.first, low = job.starts[job.factors] * job.width;
    for (Index i = rows.begin; i < rows.end; ++i) {
        Number left[4];
        for (Index j = 0; j < 4; ++j)
            left[j] = two_sum(value_at(columns.view[j], i), -job.shift[at + j]);
        for (Index f = 0; f < job.factors; ++f) {
            const Index level = FactorLevels(job, f).place(i, job.width);
            const double* effect = job.effects + most(level, 0) + at;
            for (Index j = 0; j < 4; ++j)
                left[j] = left[j] - Number{level < 0 ? not_a_number() : effect[j], effect[low + j]};
        }
        for (Index j = 0; job.rows && j < columns.count; ++j) {
            job.rows[(at + j) * job.n + i] = left[j].hi;
            job.rows[(job.m + at + j) * job.n + i] = left[j].lo;
        }
        if (!totals || (job.weights && job.weights[i] == 0)) continue;
        for (Index j = 0; job.weights && j < 4; ++j) left[j] = left[j] * job.weights[i];
        for (Index f = 0; f < job.factors; ++f) {
            const Index level = FactorLevels(job, f).place(i, job.width);
            for (Index j = 0; level >= 0 && j < 4; ++j) {
                double* total = totals + level + at + j;
                const Number sum = Number{total[0], total[low]} + left[j];
                total[0] = sum.hi, total[low] = sum.lo;
            }
        }
    }
}

// Each part of the rows has its own totals, so the result does not depend on the threads.
inline void demean(const Demeaning& job, int threads) {
    constexpr Index BLOCK = 1024;  // rows, which stay in the cache from one four to the next
    const Index size = pieces(job.n, job.parts);
    const Index cells = (1 + job.exact) * job.starts[job.factors] * job.width;
    const double work = 16.0 * double(job.n) * double(job.width) * double(job.factors);
    const auto block = job.exact          ? demean_exactly
                       : job.factors == 1 ? demean_plainly<1>
                       : job.factors == 2 ? demean_plainly<2>
                                          : demean_plainly<0>;
    parallel(job.parts, work, threads_for(work, threads), [&](Index part) {
        double* totals = job.totals ? job.totals + part * cells : nullptr;
        const Index end = least(job.n, (part + 1) * size);
        for (Index begin = part * size; begin < end; begin += BLOCK)
            for (Index at = 0; at < job.m; at += 4)
                block(job, FourColumns(job, at), {begin, least(end, begin + BLOCK)}, totals);
    });
}

}  // namespace GF_TARGET
}  // namespace gramfit
