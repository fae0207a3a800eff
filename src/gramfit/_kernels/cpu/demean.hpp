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

// Where row i's level of factor f has its numbers, or -1 if it has no level.
GF_INLINE Index level_of(const Demeaning& job, Index f, Index i) {
    const Index code = job.codes[f * job.n + i], level = job.starts[f] + code;
    return code >= 0 && level < job.starts[f + 1] ? level * job.width : -1;
}

inline void demean_plainly(const Demeaning job, const FourColumns columns, Span rows,
                           double* totals) {
    const Index at = columns.first;
    const Four shift = *reinterpret_cast<const Four*>(job.shift + at);
    for (Index i = rows.begin; i < rows.end; ++i) {
        Four left = Four{value_at(columns.view[0], i), value_at(columns.view[1], i),
                         value_at(columns.view[2], i), value_at(columns.view[3], i)} -
                    shift;
        for (Index f = 0; job.effects && f < job.factors; ++f) {
            const Index level = level_of(job, f, i);
            if (level < 0)
                left += not_a_number();
            else
                left -= *reinterpret_cast<const Four*>(job.effects + level + at);
        }
        for (Index j = 0; job.rows && j < 4; ++j)
            if (j < columns.count) job.rows[(at + j) * job.n + i] = left[j];
        if (!totals || (job.weights && job.weights[i] == 0)) continue;
        if (job.weights) left *= job.weights[i];
        for (Index f = 0; f < job.factors; ++f)
            if (const Index level = level_of(job, f, i); level >= 0)
                *reinterpret_cast<Four*>(totals + level + at) += left;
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
            const Index level = level_of(job, f, i);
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
            const Index level = level_of(job, f, i);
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
    parallel(job.parts, work, threads_for(work, threads), [&](Index part) {
        double* totals = job.totals ? job.totals + part * cells : nullptr;
        const Index end = least(job.n, (part + 1) * size);
        for (Index begin = part * size; begin < end; begin += BLOCK)
            for (Index at = 0; at < job.m; at += 4)
                (job.exact ? demean_exactly : demean_plainly)(
                    job, FourColumns(job, at), {begin, least(end, begin + BLOCK)}, totals);
    });
}

}  // namespace GF_TARGET
}  // namespace gramfit
