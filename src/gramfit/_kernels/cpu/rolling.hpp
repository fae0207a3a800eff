// A fit to every window of one series, a window in each lane: _core/merge/windows.py.
//
// Plain sums in the scaling of a tile's core settle most windows. The others get Running sums, a
// solve in double-double, and refinement against the third word, so no window's rows are read for
// it alone.
#pragma once

#include "sweep.hpp"

namespace gramfit {
inline namespace GF_TARGET {

// One thread's work on the windows of a series, whose first is fit number `offset` of `out`.
class Roller {
  public:
    Roller(const Series& series, const Tiling& tiling, const Windows& windows, double ridge,
           const Solutions& out, Index offset)
        : series_(series),
          spec_(series.spec),
          tiling_(tiling),
          windows_(windows),
          ridge_(ridge),
          out_(out),
          offset_(offset),
          summer_(spec_),
          entries_(summer_.entries),
          state_size_(Estimate<DoubleDouble<Vec>>::size(spec_)),
          plain_((tiling.length + 1) * (entries_.count + 1)),
          running_((tiling.length + 2) * summer_.size),
          state_(2 * state_size_),
          matrices_(4 * sums_size(spec_)),
          scaling_(4 * entries_.m) {}

    // The tiles from `tile` on. Returns how many of their windows needed Running sums.
    GF_OUTLINE Index roll(const Cores<Series>& cores, Index tile) {
        Vec* const core = running_ + (tiling_.length - 1) * summer_.size;
        Vec* const spare = core + summer_.size;
        top_ = tile * tiling_.length;
        cores.get(summer_, core, spare, tile);
        copy(spare, core, summer_.size);
        sweep_plainly(spare, tile);
        Index left = 0;
        for (Index step = 0; step < tiling_.length; ++step)
            left += __builtin_popcount(pending_[step]);
        if (left)
            sweep_running(summer_, series_, tiling_, tile, running_,
                          [&](Index step) { return pending_[step] != 0; },
                          [&](Index step, Vec* sums) { solve_exactly(step, sums); });
        return left;
    }

  private:
    // Sums in the scaling of `s`, whose matrix is yet to be filled.
    Sums<Vec> in_scaling_of(const Running& s) const {
        const Index m = entries_.m;
        for (Index j = 0; j < m; ++j)
            scaling_[j] = s.shift[j] * s.scale[j], scaling_[m + j] = s.scale[j];
        return {matrices_, matrices_ + sums_size(spec_), scaling_, scaling_ + m, s.row_scale,
                s.nobs};
    }

    // A plain state is the list of Entries, then the count of rows.
    void sweep_plainly(Vec* core, Index tile) {
        summer_.normalise(core, ridge_);
        const Running s = summer_.view(core);
        Sums<Vec> sums = in_scaling_of(s);
        const Index count = entries_.count, size = count + 1;
        Vec* const start = plain_ + (tiling_.length - 1) * size;
        for (Index at = 0; at < count; ++at) start[at] = s.sums[at].hi + s.sums[at].lo;
        start[count] = s.nobs;
        fill(start + size, size, Vec{});
        const auto add = [&](Vec* state, Index first) { add_plainly(sums, state, first); };
        const auto visit = [&](Index step, const Vec* suffix, const Vec* prefix) {
            entries_.each([&](Index at, Index, Index, Index place) GF_LAMBDA {
                sums.hi[place] = suffix[at] + prefix[at];
            });
            sums.nobs = suffix[count] + prefix[count];
            look_ahead(top_ + (tiling_.length + step) * LANES);
            solve_plainly(step, sums);
        };
        sweep(tiling_, tile, plain_, size, add, visit);
    }

    // Fetch the rows and results of LANES windows that the next tiles hold. The lanes would come
    // to them in more streams than the processor can foresee.
    GF_OUTLINE void look_ahead(Index first) const {
        if (first + LANES > series_.count()) return;
        const Index p = spec_.p, k = spec_.k, q = p + spec_.intercept, fit = offset_ + first;
        const auto results = [&](const auto* array, Index each) GF_LAMBDA {
            if (array) fetch(array + fit * each, LANES * each * Index(sizeof *array));
        };
        results(out_.coef, q * k), results(out_.origin, p), results(out_.root, q * q);
        results(out_.level, k), results(out_.residual, k), results(out_.total, k);
        results(out_.status, k), results(out_.aliased, q), results(out_.nobs, 1);
        results(out_.intercept_root, q);
        series_.look_ahead(first);
    }

    GF_OUTLINE void add_plainly(const Sums<Vec>& scaling, Vec* state, Index first) {
        const Index m = entries_.m;
        Vec *const z = scaling_ + 2 * m, *const weighted = z + m;
        const Vec weight = series_.read(z, first, tiling_.length);
        const Vec W = weight * scaling.row_scale * scaling.row_scale;
        z[0] = splat(1), weighted[0] = W;
        for (Index j = 1; j < m; ++j) {
            z[j] = fused(z[j], scaling.scale[j], -scaling.shift[j]);
            weighted[j] = z[j] * W;
        }
        entries_.each([&](Index at, Index i, Index j, Index) GF_LAMBDA {
            state[at] = fused(weighted[i], z[j], state[at]);
        });
        state[entries_.count] += weight != 0.0 ? splat(1) : Vec{};
    }

    GF_OUTLINE void solve_plainly(Index step, Sums<Vec> sums) {
        const Vec row = from_lanes([&](int l) { return double(top_ + step + l * tiling_.length); });
        const VecMask empty =
            (sums.nobs < double(windows_.min_rows)) | (row < double(windows_.first));
        // A window that is too short is reported as one with no rows, whatever they hold.
        const Vec ridge = empty ? Vec{} : splat(ridge_);
        if (any(empty)) {
            entries_.each([&](Index, Index, Index, Index place) GF_LAMBDA {
                sums.hi[place] = empty ? Vec{} : sums.hi[place];
            });
            sums.nobs = empty ? Vec{} : sums.nobs;
        }
        VecMask settled = ~VecMask{};
        for (Index j = 0; j < entries_.m; ++j) settled &= in_range(spec_, sums, ridge, j);
        const unsigned present = bits_of(row < double(series_.count()));
        pending_[step] = present;
        if (!any(settled | empty)) return;
        Estimate<Vec> e(spec_, state_);
        Lanes workers{{}, tiling_.length, 0};
        estimate(workers, spec_, sums, ridge, e);
        workers.chosen = present & bits_of((settled & is_settled(sums, e)) | empty);
        pending_[step] = present & ~workers.chosen;
        if (workers.chosen) report(workers, spec_, sums, e, out_, offset_ + top_ + step);
    }

    GF_OUTLINE void solve_exactly(Index step, Vec* state) {
        summer_.centre(state, 1);
        summer_.normalise(state, ridge_);
        const Running s = summer_.view(state);
        const Sums<Vec> sums = in_scaling_of(s);
        entries_.each([&](Index at, Index, Index, Index place) GF_LAMBDA {
            sums.hi[place] = s.sums[at].hi, sums.lo[place] = s.sums[at].lo;
        });
        Estimate<DoubleDouble<Vec>> e(spec_, state_);
        const Lanes workers{{}, tiling_.length, pending_[step]};
        estimate(workers, spec_, sums, splat(ridge_), e);
        for (int round = 0; round < spec_.limits.refinements; ++round) {
            const VecMask needed = ~is_settled(sums, e) & is_refinable(spec_, e);
            if (!(bits_of(needed) & workers.chosen)) break;
            Vec* const before = state_ + state_size_;
            copy(before, state_, state_size_);
            refine(workers, spec_, sums, residuals(s, sums, e.beta), e);
            for (Index i = 0; i < state_size_; ++i) state_[i] = needed ? state_[i] : before[i];
        }
        report(workers, spec_, sums, e, out_, offset_ + top_ + step);
    }

    // What a residual pass would give: [1, X]ᵀWr = XᵀWy - XᵀWXβ, and rᵀWr = yᵀWy - βᵀ(XᵀWy + XᵀWr).
    GF_OUTLINE Sums<Vec> residuals(const Running& s, Sums<Vec> sums,
                                   const DoubleDouble<Vec>* beta) const {
        const Index q = entries_.q, m = entries_.m, k = m - q;
        sums.hi += 2 * sums_size(spec_), sums.lo += 2 * sums_size(spec_);
        for (Index y = q; y < m; ++y) {
            const auto less = [&](const Triple& sum, const Triple& factor, Index j) GF_LAMBDA {
                const DoubleDouble<Vec>& coef = beta[j * k + y - q];
                return sum + product(factor, DoubleDouble<Vec>{-coef.hi, -coef.lo});
            };
            Triple squares = s.sums[entries_.square(y)];
            for (Index i = 0; i < q; ++i) {
                const Triple& cross = s.sums[entries_.at(i, y)];
                Triple sum = cross;
                for (Index j = 0; j < q; ++j)
                    sum = less(sum, s.sums[entries_.at(least(i, j), most(i, j))], j);
                sum = tidied(sum);
                sums.hi[i * m + y] = sum.hi, sums.lo[i * m + y] = sum.lo;
                squares = less(squares, cross + sum, i);
            }
            sums.hi[q * m + y] = magnitude(tidied(squares).hi);
        }
        return sums;
    }

    const Series& series_;
    const Spec& spec_;
    const Tiling& tiling_;
    const Windows& windows_;
    const double ridge_;
    const Solutions& out_;
    const Index offset_;
    Summer summer_;
    const Entries entries_;
    const Index state_size_;
    const Buffer<Vec, 1> plain_, running_, state_, matrices_, scaling_;
    Index top_ = 0;
    unsigned pending_[LONGEST_TILE];  // by step: the lanes whose window is not yet reported
};

// Roughly, in multiply-adds.
GF_INLINE double window_work(const Spec& spec) {
    return running_work(spec) * (2 + double(spec.p) / 32) + 600;
}

// Fit the windows of one series. Returns how many needed Running sums.
inline Index roll_series(const Rows& rows, const Spec& spec, const Windows& windows, double ridge,
                         const Solutions& out, Index offset, int threads) {
    const Series series{rows, spec};
    const Tiling tiling(spec, rows.n, windows.length);
    const Cores<Series> cores(spec, series, tiling, threads);
    Index exact = 0;
    over_tiles(tiling, window_work(spec), threads, [&](Index begin, Index end) {
        Roller roller(series, tiling, windows, ridge, out, offset);
        Index own = 0;
        for (Index tile = begin; tile < end; tile += LANES) own += roller.roll(cores, tile);
        __atomic_fetch_add(&exact, own, __ATOMIC_RELAXED);
    });
    return exact;
}

}  // namespace GF_TARGET
}  // namespace gramfit
