// One whole fit: the fast pass, then refinement or the exact pass if need be:
// _core/solve/adaptive.py.
#pragma once

#include "frame.hpp"
#include "team.hpp"

namespace gramfit {
inline namespace GF_TARGET {

// Sums with their memory.
struct OwnSums : Sums<double> {
    Buffer<double> memory;

    explicit OwnSums(const Model& model) : memory(2 * (sums_size(model) + 1 + model.p + model.k)) {
        const Index m = 1 + model.p + model.k;
        hi = memory, lo = hi + sums_size(model), shift = lo + sums_size(model), scale = shift + m;
        row_scale = 1, nobs = 0;
    }
};

// Sum in the data's own units if that stays in range, else rescaled. Returns the passes made.
inline Index sum_in_range(Pass pass, const Rows& rows, const Model& model, double ridge,
                          Sums<double>& sums, int threads) {
    fill(sums.scale, 1 + model.p + model.k, sums.row_scale = 1);
    reset_shift(pass, rows, model, sums);
    sum_all(pass, rows, model, sums, threads);
    if (!rescale(rows, model, ridge, sums)) return 1;
    reset_shift(pass, rows, model, sums);
    sum_all(pass, rows, model, sums, threads);
    return 2;
}

class Ladder {
  public:
    // `polish` asks for a refinement even if the promise is kept without one.
    Ladder(const Rows& rows, const Model& model, double ridge, bool polish, int threads,
           Passes& passes)
        : rows_(rows), model_(model), ridge_(ridge), polish_(polish), threads_(threads),
          passes_(passes), sums_(model) {}

    void fit(const Solutions& out, Index index) {
        if (!model_.intercept && ridge_ == 0) model_.anchor = likely_anchor(rows_, model_);
        passes_.fast += sum_afresh(Pass::FAST);
        const Index anchor = model_.anchor;
        if (anchor && !(squares_of(model_, sums_, anchor) == 0 && sums_.shift[anchor] != 0)) {
            model_.anchor = 0;
            passes_.fast += sum_afresh(Pass::FAST);
        }
        if (attempt<double>(out, index)) return;
        if (model_.anchor) {
            model_.anchor = 0;
            passes_.exact += sum_afresh(Pass::EXACT);
        } else {
            recentre(model_, sums_, 0);
            sum_all(Pass::EXACT, rows_, model_, sums_, threads_);
            passes_.exact += 1;
        }
        attempt<DoubleDouble<double>>(out, index);
    }

  private:
    Index sum_afresh(Pass pass) {
        return sum_in_range(pass, rows_, model_, ridge_, sums_, threads_);
    }

    // Solve the sums at hand, and report unless the exact pass could do better.
    template <class Number>
    bool attempt(const Solutions& out, Index index) {
        const Buffer<double> memory(Estimate<Number>::size(model_));
        Estimate<Number> e(model_, memory);
        estimate(Core{{}, threads_}, model_, sums_, ridge_, e);
        bool settled = is_settled(sums_, e);
        for (int step = 0; step < model_.limits.refinements; ++step) {
            if ((settled && !(polish_ && step == 0)) || !is_refinable(model_, e)) break;
            refine_once(e);
            settled = is_settled(sums_, e);
        }
        if (!settled && !Arithmetic<Number>::exact) return false;
        report(Core{}, model_, sums_, e, out, index);
        return true;
    }

    template <class Number>
    __attribute__((noinline)) void refine_once(Estimate<Number>& e) {
        const Buffer<double> memory(2 * sums_size(model_));
        Sums<double> residuals = sums_;
        residuals.hi = memory, residuals.lo = memory + sums_size(model_);
        sum_all(Pass::RESIDUAL, rows_, model_, residuals, threads_, e.beta);
        refine(Core{}, model_, sums_, residuals, e);
        passes_.refine += 1;
    }

    const Rows& rows_;
    Model model_;
    const double ridge_;
    const bool polish_;
    const int threads_;
    Passes& passes_;
    OwnSums sums_;
};

}  // namespace GF_TARGET
}  // namespace gramfit
