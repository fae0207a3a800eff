// What one fit does between its passes: _core/solve/adaptive.py, as a machine that can stop at any
// pass and go on in a later launch. Every branch here is taken by the whole block.
#pragma once

#include "scaling.cuh"

namespace gramfit {

class AdaptiveFit {
  public:
    Progress now;

    GF_INLINE AdaptiveFit(const Block& workers, const Fit& fit, const Progress& progress)
        : now(progress), workers(workers), fit(fit), job(fit.job) {}

    // Take in the pass that `now.step` asked for, and choose the next.
    GF_INLINE void advance() {
        workers.sync();
        const int made = now.step;
        now.fast_passes += made == FAST, now.exact_passes += made == EXACT;
        now.residual_passes += made == RESIDUAL;
        Next next = made == START                   ? start()
                    : made == SURVEY                ? surveyed()
                    : made == FAST || made == EXACT ? summed()
                                                    : Next::SOLVE;
        if (next == Next::CHECK) next = checked();
        // A second solve starts from the sums again.
        for (int from = made; next == Next::SOLVE; from = EXACT)
            next = now.exact ? solved<DoubleDouble<double>>(from) : solved<double>(from);
        workers.sync();
        prepare(next);
        workers.sync();
    }

  private:
    // RESTART sums again from the data's own units, RESHIFT with new scales, and RESUM as it is.
    enum class Next { RESTART, RESHIFT, RESUM, SURVEY, REFINE, FACTOR, CHECK, SOLVE, END };

    GF_INLINE Spec spec() const {
        Spec spec = fit.spec(now.anchor);
        if (now.uneven) spec.limits.alias_raw = 0;
        if (now.single) {
            // Mixed-precision refinement, as on the CPU: the same steps, each a precision lower.
            Limits& limits = spec.limits;
            limits.exact_noise = limits.fast_noise, limits.fast_noise = limits.single_noise;
            limits.contraction = limits.single_contraction, limits.smallest_square = 0x1p-63;
        }
        return spec;
    }

    GF_INLINE Sums<double> sums(int step = FAST) const {
        const Target at = fit.target(step);
        const double nobs =
            double(fit.is_weighted() || job.goal == SOLVE ? Index(*fit.live_rows()) : job.n);
        return {at.hi, at.lo, fit.shift(), fit.scale(), now.row_scale, nobs};
    }

    GF_INLINE Next start() {
        now.exact = job.goal != FIT, now.single = job.single;
        if (job.goal == SOLVE) return take_sums();
        if (job.goal == FIT && !job.spec.intercept && fit.ridge() == 0)
            now.anchor = likely_anchor(workers, fit);
        return Next::RESTART;
    }

    GF_INLINE void prepare(Next next) {
        if (next == Next::RESTART) {
            GF_SHARE(j, fit.m()) fit.scale()[j] = 1;
            now.row_scale = 1, now.range_checked = now.weighed = false;
        }
        if (next == Next::RESTART || next == Next::RESHIFT)
            reset_shift(workers, fit, spec(), now.row_scale);
        if (now.single && next == Next::RESTART) round_shift_to_floats(workers, fit);
        if (next == Next::SURVEY)
            GF_SHARE(j, fit.m()) fit.peaks()[j] = 0;
        if (next <= Next::RESUM && workers.rank == 0) *fit.live_rows() = 0;
        now.step = next == Next::END      ? DONE
                   : next == Next::SURVEY ? SURVEY
                   : next == Next::REFINE ? RESIDUAL
                   : next == Next::FACTOR ? (now.exact ? ELIMINATE : CHOLESKY)
                   : now.exact            ? EXACT
                                          : FAST;
    }

    GF_INLINE Next summed() {
        if (now.single) return suits_floats() ? Next::CHECK : leave_floats();
        if (now.range_checked) return Next::CHECK;
        now.range_checked = true;
        bool outside = false;
        GF_SHARE(j, fit.m()) outside = outside || !in_range(spec(), sums(), fit.ridge(), j);
        return workers.any(outside) ? Next::SURVEY : Next::CHECK;
    }

    // CuPy has floats flush to zero, and a column that only looks constant for that reason must not
    // pass. Beside a shift of 2⁻³⁰ or more, the square of any other float's gap is a normal number.
    GF_INLINE bool suits_floats() const {
        bool outside = false;
        GF_SHARE(j, fit.m()) {
            const bool flushed =
                squares_of(spec(), sums(), j) == 0 && magnitude(fit.shift()[j]) < 0x1p-30;
            outside = outside || flushed || !in_range(spec(), sums(), fit.ridge(), j);
        }
        return !workers.any(outside);
    }

    GF_INLINE Next leave_floats() {
        now.single = false;
        return Next::RESTART;
    }

    // Weights that are out of range are scaled first, and the columns surveyed again under them.
    GF_INLINE Next surveyed() {
        const bool all = !in_range(spec(), sums(), 0.0, 0);
        if (!all || now.weighed)
            return rescale(workers, fit, sums(), all) ? Next::RESHIFT : Next::CHECK;
        const double heaviest = __longlong_as_double(Index(fit.peaks()[0]));
        if (!(heaviest > 0)) return Next::CHECK;
        now.row_scale = 1 / binade(heaviest), now.weighed = true;
        return Next::SURVEY;
    }

    // Whether sums that are in range were also made in a scaling that will do.
    GF_INLINE Next checked() {
        const int anchor = now.anchor;
        if (anchor && !(squares_of(spec(), sums(), anchor) == 0 && fit.shift()[anchor] != 0)) {
            now.anchor = 0;
            return leave_floats();
        }
        if (now.exact && now.recentrings < MOST_RECENTRINGS) {
            now.recentrings += 1;
            if (recentre(workers, fit, sums(), 2)) return Next::RESUM;
        }
        return job.goal == SUM ? give_sums() : Next::SOLVE;
    }

    template <class Number>
    GF_INLINE Next solved(int made) {
        constexpr bool exact = Arithmetic<Number>::exact;
        const Spec spec = this->spec();
        const Sums<double> sums = this->sums();
        Estimate<Number> e(spec, fit.estimate_memory());
        if (made == RESIDUAL) {
            e.growth = now.growth, e.sound = now.sound;
            e.noise = exact ? spec.limits.exact_noise : spec.limits.fast_noise;
            refine(workers, spec, sums, this->sums(RESIDUAL), e);
            now.refinements += 1;
        } else {
            if (made != CHOLESKY && made != ELIMINATE) {
                start_factor(spec, sums, e);
                if (job.grid_factor) return Next::FACTOR;
                eliminate(workers, spec, fit.ridge(), e);
            }
            conclude(workers, spec, sums, fit.ridge(), e, made == CHOLESKY);
            now.growth = e.growth, now.sound = e.sound, now.refinements = 0;
            if constexpr (exact) {
                if (!now.uneven && fit.is_weighted() && may_be_aliased_by_rounding(spec, e) &&
                    (now.uneven = has_uneven_weights(workers, fit, sums)))
                    return Next::SOLVE;
            }
        }
        const bool settled = is_settled(sums, e), polish = job.polish && now.refinements == 0;
        const bool may_refine = job.goal == FIT && now.refinements < spec.limits.refinements;
        if ((!settled || polish) && may_refine && is_refinable(spec, e)) return Next::REFINE;
        if (!settled && !exact) return now.single ? leave_floats() : go_exact();
        const Index cells = (spec.p + spec.intercept) * (spec.p + spec.intercept);
        GF_SHARE(at, cells) job.out.null[fit.index * cells + at] = 0;
        workers.sync();
        report(workers, spec, sums, e, job.out, fit.index);
        return Next::END;
    }

    // The kernels around cuSOLVER read the sums where they are, and need only the diagonal.
    template <class Number>
    GF_INLINE void start_factor(const Spec& spec, const Sums<double>& sums, Estimate<Number>& e) {
        using A = Arithmetic<Number>;
        if (!A::exact && job.grid_factor) {
            GF_SHARE(j, e.q) e.pivot_rows[j * e.m + j] = A::of(sums.hi[j * e.m + j]);
            load_diagonal(workers, spec, sums, fit.ridge(), e);
        } else {
            load(workers, spec, sums, fit.ridge(), e);
        }
    }

    GF_INLINE Next go_exact() {
        const bool anchored = now.anchor;
        now.exact = true, now.anchor = 0;
        workers.sync();
        if (!anchored) recentre(workers, fit, sums(), 0.25);
        return anchored ? Next::RESTART : Next::RESUM;
    }

    GF_INLINE Next take_sums() {
        const SumsBatch& from = job.sums;
        const Index entries = fit.entries(), m = fit.m(), i = fit.index;
        GF_SHARE(at, entries)
            fit.target(EXACT).set(at, {from.hi[i * entries + at], from.lo[i * entries + at]});
        GF_SHARE(j, m)
            fit.shift()[j] = from.shift[i * m + j], fit.scale()[j] = from.scale[i * m + j];
        if (workers.rank == 0) *fit.live_rows() = Bits(from.nobs[i]);
        now.row_scale = from.row_scale[i];
        workers.sync();
        return Next::SOLVE;
    }

    // The passes leave out the lower triangle, and the design's entries in the row of squares.
    GF_INLINE Next give_sums() {
        const SumsBatch& to = job.sums;
        const Index q = fit.q(), m = fit.m(), first = fit.index * fit.entries();
        for (Index i = 0; i <= q; ++i) {
            GF_SHARE(j, m) {
                const Index from = j >= i ? i * m + j : j * m + (i < q ? i : j);
                Target{to.hi, to.lo}.set(first + i * m + j, fit.target(EXACT).get(from));
            }
        }
        GF_SHARE(j, m) to.shift[fit.index * m + j] = fit.shift()[j];
        GF_SHARE(j, m) to.scale[fit.index * m + j] = fit.scale()[j];
        if (workers.rank == 0)
            to.row_scale[fit.index] = now.row_scale, to.nobs[fit.index] = Index(sums().nobs);
        return Next::END;
    }

    const Block& workers;
    const Fit& fit;
    const Job& job;
};

}  // namespace gramfit
