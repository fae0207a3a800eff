// The four passes over the rows, each as tasks that one block can do in any order.
#pragma once

#include "products.cuh"

namespace gramfit {

// Entry `row` of column j of [1, X, Y] * scale - shift, without rounding in double-double.
template <class Number>
GF_INLINE Number shifted(const Fit& fit, const Column& column, Index j, Index row) {
    const DoubleDouble<double> z = two_sum(column[row] * fit.scale()[j], -fit.shift()[j]);
    return Arithmetic<Number>::of(z.hi, z.lo);
}

template <class Number>
GF_INLINE Number residual_of(const Fit& fit, const DoubleDouble<double>* beta, Index r, Index row) {
    using A = Arithmetic<Number>;
    const Index q = fit.q(), k = fit.k;
    const auto coef = [&](Index j) { return A::of(beta[j * k + r].hi, beta[j * k + r].lo); };
    Number left = shifted<Number>(fit, fit.column(q + r), q + r, row) - coef(0);
    Column x = fit.column(1);
    for (Index j = 1; j < q; ++j, x.data += fit.job.X.column_stride)
        left = A::less_product(left, shifted<Number>(fit, x, j, row), coef(j));
    return left;
}

GF_INLINE int residual_groups(const Block& workers, const Spec& spec) {
    return pieces(int(spec.p) + 2, workers.size);
}

// [1, X, r]ᵀ W r, for one response's residuals r and as many columns as there are threads. Each
// thread finds one row's residual; then the block reads those rows again, from the cache.
template <class Number>
GF_INLINE void sum_residuals(const Block& workers, const Fit& fit, const DoubleDouble<double>* beta,
                             double row_scale, int task, Rows rows, Target to) {
    using A = Arithmetic<Number>;
    const int q = int(fit.q()), groups = residual_groups(workers, fit.spec());
    const int r = task / groups, first = task % groups * workers.size;
    const Split split(workers, least(workers.size, q + 1 - first), rows.bottom - rows.top);
    const int j = first + split.item;
    const Column column = j > 0 && j < q ? fit.column(j) : Column{};
    Number* const plain = workers.scratch<Number>();
    Number* const weighted = plain + workers.size;
    DoubleDouble<double> total[1] = {};
    for (Index top = rows.top; top < rows.bottom; top += workers.size) {
        const int count = int(least<Index>(workers.size, rows.bottom - top));
        const Index row = top + workers.rank;
        const double weight = workers.rank < count ? scaled_weight(fit.weight(row), row_scale) : 0;
        const Number residual = weight != 0 ? residual_of<Number>(fit, beta, r, row) : Number{};
        workers.sync();
        plain[workers.rank] = residual, weighted[workers.rank] = residual * weight;
        workers.sync();
        Number sum{};
        for (int i = split.works() ? split.lane : count; i < count; i += split.lanes) {
            const Number z = j == 0   ? A::of(1)
                             : j == q ? plain[i]
                                      : shifted<Number>(fit, column, j, top + i);
            if (high(weighted[i]) != 0) sum = sum + z * weighted[i];
        }
        total[0] = total[0] + A::widened(sum);
    }
    add_lanes(workers, split, total);
    const Index at = j * fit.m() + q + r;
    if (split.lane == 0) to.set(at, rows.first ? total[0] : total[0] + to.get(at));
}

// Raise `peaks` to each column's largest |z|·√W, or to NaN if a row that counts holds a bad value.
// Doubles without a sign are ordered as their bits are, with NaN on top.
GF_INLINE void find_peaks(const Block& workers, const Fit& fit, double row_scale, int task,
                          Rows rows) {
    const int first = task * workers.size;
    const Split split(workers, least(workers.size, int(fit.m()) - first), workers.size);
    if (!split.works()) return;
    const int j = first + split.item;
    const Column column = fit.column(j);
    Bits peak = 0;
    for (Index row = rows.top + split.lane; row < rows.bottom; row += split.lanes) {
        const double weight = fit.weight(row), z = j ? magnitude(column[row]) : 1.0;
        const bool good = is_finite(z) && is_finite(weight) && weight > 0;
        const double size = fit.is_weighted() ? z * (square_root(weight) * row_scale) : z;
        if (weight != 0)
            peak = larger(peak, good ? Bits(__double_as_longlong(size)) : ~Bits{} >> 1);
    }
    atomicMax(fit.peaks() + j, peak);
}

template <int STEP>
GF_INLINE int count_tasks(const Block& workers, const Spec& spec) {
    if (STEP == FAST) return Panels<double>(workers, spec).tasks().count();
    if (STEP == EXACT) return Panels<DoubleDouble<double>>(workers, spec).tasks().count();
    if (STEP == RESIDUAL) return int(spec.k) * residual_groups(workers, spec);
    return pieces(int(spec.p + 1 + spec.k), workers.size);
}

// With SINGLE, the fast pass and the residual pass are each a precision lower.
template <int STEP, bool SINGLE = false>
GF_INLINE void do_task(const Block& workers, const Fit& fit, const Progress& progress, int task,
                       Rows rows, Target to) {
    if constexpr (STEP == FAST && SINGLE) {
        sum_products<float>(workers, fit, 1, task, rows, to);
    } else if constexpr (STEP == FAST) {
        sum_products<double>(workers, fit, progress.row_scale, task, rows, to);
    } else if constexpr (STEP == EXACT) {
        sum_products<DoubleDouble<double>>(workers, fit, progress.row_scale, task, rows, to);
    } else if constexpr (STEP == RESIDUAL) {
        const Spec spec = fit.spec();
        const DoubleDouble<double>* beta =
            progress.exact ? Estimate<DoubleDouble<double>>(spec, fit.estimate_memory()).beta
                           : Estimate<double>(spec, fit.estimate_memory()).beta;
        const double row_scale = progress.row_scale;
        if constexpr (SINGLE) sum_residuals<double>(workers, fit, beta, row_scale, task, rows, to);
        else sum_residuals<DoubleDouble<double>>(workers, fit, beta, row_scale, task, rows, to);
    } else {
        find_peaks(workers, fit, progress.row_scale, task, rows);
    }
}

// Tasks that read the same rows are neighbours in the grid, so that they meet in the L2 cache. A
// launch takes `height` rows of each segment after the first `skip`, so that none runs for long.
template <int STEP, bool SINGLE = false>
GF_INLINE void shared_pass(const Job& job, Index skip, Index height) {
    const Block workers;
    const int tasks = count_tasks<STEP>(workers, job.spec);
    for (Index unit = blockIdx.x; unit < job.fits * job.segments * tasks; unit += gridDim.x) {
        const Fit fit = fit_of(job, unit / tasks / job.segments);
        const Index segment = unit / tasks % job.segments, top = segment * job.segment_rows + skip;
        const Rows rows{top, least(job.n, top + height), skip == 0};
        const Progress& now = fit.saved();
        if (now.step != STEP || now.single != SINGLE || top >= job.n) continue;
        do_task<STEP, SINGLE>(workers, fit, now, int(unit % tasks), rows, fit.partial(segment));
    }
}

}  // namespace gramfit
