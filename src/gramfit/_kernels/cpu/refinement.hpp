// When and how a fit is refined, and the cheaper ways to settle it that are tried first.
#pragma once

#include "block.hpp"
#include "workers.hpp"

namespace gramfit {
inline namespace GF_TARGET {

// out = L⁻ᵀ D⁻¹ L⁻¹ in, for a vector of right-hand sides, in one reading of L⁻¹.
template <class Number>
__attribute__((noinline)) void apply_inverse(const Estimate<Number>& e, const Vec* in, Vec* out) {
    constexpr int ROWS = 8;
    const Index q = e.q;
    fill(out, q, Vec{});
    for (Index top = 0; top < q; top += ROWS) {
        const Index end = least(q, top + ROWS);
        const Number* rows[ROWS];
        Vec along[ROWS] = {};
        GF_UNROLL for (int i = 0; i < ROWS; ++i) rows[i] = e.directions + least(top + i, q - 1) * q;
        for (Index j = 0; j < end; ++j)
            GF_UNROLL for (int i = 0; i < ROWS; ++i) along[i] =
                fused(splat(high(rows[i][j])), in[j], along[i]);
        GF_UNROLL for (int i = 0; i < ROWS; ++i) along[i] *= top + i < q ? e.weight(top + i) : 0;
        for (Index j = 0; j < end; ++j) {
            Vec sum = out[j];
            GF_UNROLL for (int i = 0; i < ROWS; ++i) sum =
                fused(splat(high(rows[i][j])), along[i], sum);
            out[j] = sum;
        }
    }
    checkpoint(double(q * q * LANES));
}

template <class Number>
GF_INLINE void solve_for_steps(const CpuThread&, Estimate<Number>& e) {
    const Index q = e.q, k = e.k;
    if (q * k <= 12) return solve_for_steps(OneWorker{}, e);
    const Buffer<Vec, 128> in(2 * q);
    Vec* const out = in + q;
    for (Index r = 0; r < k; r += LANES) {
        const Part<double> part(0, k - r);
        for (Index j = 0; j < q; ++j)
            in[j] = part.load(reinterpret_cast<const char*>(e.scratch + j * k + r));
        apply_inverse(e, in, out);
        for (Index j = 0; j < q; ++j)
            for (Index l = 0; l < least(LANES, k - r); ++l)
                e.pivot_rows[j * e.m + q + r + l] = Arithmetic<Number>::of(out[j][l]);
    }
}

__attribute__((noinline)) inline bool settle_by_probing(const Spec& spec, const Sums<double>& sums,
                                                        Estimate<double>& e) {
    const Index q = e.q, size = PROBES / LANES * q;
    const Buffer<Vec, 128> probes(size + q);
    Vec* const product = probes + size;
    return settle_by_probing(OneWorker{}, spec, sums, e, [&](int step) {
        unsigned long long state = 0;
        for (Index at = 0; step == 1 && at < size * LANES; ++at)
            probes[at / LANES][at % LANES] = uniform(state);
        Vec squares{};
        for (Vec* z = probes; z < product; z += q) {
            for (Index j = 0; j < q; ++j) z[j] *= e.lengths[j];
            apply_inverse(e, z, product);
            for (Index j = 0; j < q; ++j) z[j] = product[j] * e.lengths[j], squares += z[j] * z[j];
        }
        return lane_sums<1>(&squares)[0];
    });
}

// Residuals in plain doubles are as noisy as the fast sums, but μ then multiplies only their own
// norm, not that of y. This foretells the bounds that `refine` would find with them, and leaves
// `e` fit for nothing but a refinement.
inline bool plain_residuals_suffice(const Spec& spec, const Sums<double>& sums,
                                    Estimate<double>& e) {
    const double root = square_root(e.growth);
    for (Index r = 0; r < e.k; ++r) {
        const auto [size, paid] = size_and_penalty(spec, sums, e, r);
        const double rounding = e.noise * square_root(size);
        const double norm = square_root(larger(e.rss[r], 0.0) + e.rss_error[r] + paid);
        e.slack[r] = root * e.noise * norm + rounding;
        e.rss_error[r] =
            norm * (e.noise * norm + 2 * rounding) + 2 * square_root(paid) * e.slack[r];
        judge(spec, sums, e, r);
    }
    return is_settled(sums, e);
}

struct Refinement {
    Pass pass;
    Index rows;
    bool polish;  // refine once even if the promise is kept without it
};

// Call refine_once(pass, spec) as often as is needed and allowed. Returns whether the fit is then
// settled.
template <class Number, class Refine>
GF_INLINE bool settle(const Spec& spec, const Sums<double>& sums, Estimate<Number>& e,
                      Refinement how, const Refine& refine_once) {
    bool settled = is_settled(sums, e);
    if constexpr (!Arithmetic<Number>::exact) {
        // An exact residual costs several times a response's share of the fast pass.
        if (!settled && !how.polish && how.pass == Pass::RESIDUAL) {
            if (how.rows * (spec.k + 1) >= 4 * e.q && settle_by_probing(spec, sums, e)) return true;
            if (spec.k >= 3 && is_refinable(spec, e) && plain_residuals_suffice(spec, sums, e)) {
                Spec plain = spec;
                plain.limits.exact_noise = spec.limits.fast_noise;
                refine_once(Pass::PLAIN_RESIDUAL, plain);
                settled = is_settled(sums, e);
            }
        }
    }
    for (int step = 0; step < spec.limits.refinements; ++step) {
        if ((settled && !(how.polish && step == 0)) || !is_refinable(spec, e)) break;
        refine_once(how.pass, spec);
        settled = is_settled(sums, e);
    }
    return settled;
}

}  // namespace GF_TARGET
}  // namespace gramfit
