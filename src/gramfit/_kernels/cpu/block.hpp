// One block of rows in scratch memory, and what each kind of pass does with it.
#pragma once

#include "tiles.hpp"

namespace gramfit {
inline namespace GF_TARGET {

// SINGLE is the fast pass with its products in floats. RESIDUAL sums the products of the columns
// with the residuals in double-doubles, and PLAIN_RESIDUAL in doubles.
enum class Pass { SINGLE, FAST, PLAIN_RESIDUAL, RESIDUAL, EXACT };

GF_INLINE bool is_plain(Pass pass) { return pass < Pass::RESIDUAL; }
GF_INLINE bool is_residual(Pass pass) {
    return pass == Pass::RESIDUAL || pass == Pass::PLAIN_RESIDUAL;
}

// A task's columns: [1, X], and `k` of the responses from number `first` on.
struct Panel {
    Index q, first, k;
};

class Block {
  public:
    // Each lane adds at most 64 products in a row.
    static constexpr Index MOST_ROWS = 64 * LANES;
    // This many columns of the left operand stay in the first-level cache while the others pass.
    static constexpr Index GROUP = 12;
    static constexpr Index UNROLL = 4;
    static constexpr int PLAIN_RESPONSES = GF_REGISTERS == 32 ? 6 : 2;

    // As many as leave the packed columns, or GROUP of them, in the first-level cache.
    static Index rows_for(Index width) {
        return least(MOST_ROWS, width <= 8 ? 512 : width <= 24 ? 128 : 256);
    }

    // For a residual pass, `beta` holds the coefficients of all `k` responses.
    Block(Pass pass, const Rows& rows, Panel panel, const Sums<double>& scaling,
          const DoubleDouble<double>* beta, Index k)
        : pass_(pass), source_(rows), panel_(panel), scaling_(scaling), beta_(beta), k_(k),
          m_(panel.q + panel.k), design_(panel.first == 0 && !is_residual(pass)),
          capacity_(least(rows_for(m_), round_up(rows.n, UNROLL * LANES))),
          stride_(capacity_ + 8),  // columns a power of two apart would share cache sets
          group_(rows.weights.data ? least(GROUP, m_) : 0),
          memory_((is_plain(pass) ? 1 : 2) * (m_ + group_) * stride_ + stride_ +
                  (is_plain(pass) ? 0 : m_ * (LANES + 1))) {
        double* next = memory_;
        const auto take = [&](Index count) { return (next += count) - count; };
        z_ = {take(m_ * stride_), nullptr, nullptr, stride_};
        weighted_ = {take(group_ * stride_), nullptr, nullptr, stride_};
        weights_ = take(stride_);
        if (is_plain(pass)) return;
        lows_ = take(m_ * stride_);
        weighted_.lo = take(group_ * stride_);
        z_.bounds = reinterpret_cast<Vec*>(take(m_ * LANES));
        no_shift_ = take(m_);
        fill(no_shift_, m_, 0.0);
    }

    Index capacity() const { return capacity_; }
    Patch patch() const {
        return {{0, panel_.q + 1}, {design_ ? 0 : panel_.q + panel_.first, m_ + panel_.first}};
    }

    // Add `count` rows from `top` to the sums, and return how many have positive weight.
    Index add(Index top, Index count, const Target& sums, Lookahead& ahead) {
        rows_ = round_up(count, pass_ == Pass::FAST ? LANES : UNROLL * LANES);
        ahead.spread(turns());
        const Index live = load_rows(top, count, ahead);
        if (pass_ == Pass::FAST && group_ && side() == m_ && m_ <= Fast::CORNER)
            multiply_corner<Weighing>({z_.hi, weights_, nullptr, stride_}, z_, m_, rows_, sums,
                                      ahead);
        else if (is_plain(pass_)) products<Fast>(sums, ahead);
        else if (z_.lo) products<Exact<true>>(sums, ahead);
        else products<Exact<false>>(sums, ahead);
        return live;
    }

  private:
    // The columns of the left operand. A lone response is one of them: its row is that of squares.
    Index lefts() const { return k_ == 1 ? m_ : panel_.q; }
    // The side of the triangle of products.
    Index side() const { return design_ ? lefts() : 0; }

    // Roughly how many times the loops over this block will fetch.
    Index turns() const {
        const bool fast = is_plain(pass_);
        const Index wide = fast ? Fast::SIDE : Exact<true>::SIDE, tall = fast ? Fast::TALL : wide;
        const Index rest = side() == m_ ? 0 : panel_.k, across = pieces(side(), wide);
        const Index squares =
            across * (across - 1) / 2 + pieces(panel_.q, wide) * pieces(rest, wide);
        const Index saved = fast && across > 1;  // by the corner
        return (across - saved + squares * wide / tall + rest + m_ / 2) * (rows_ / LANES);
    }

    Index load_rows(Index top, Index count, Lookahead& ahead) {
        const bool fast = is_plain(pass_);
        const Index q = panel_.q, y = q + panel_.first;
        pack(moved(source_.X, 0, top), count, rows_, q - 1,
             {z_.hi + stride_, stride_, scaling_.scale + 1, fast ? scaling_.shift + 1 : no_shift_},
             ahead);
        pack(moved(source_.Y, 0, top, panel_.first), count, rows_, panel_.k,
             {z_.hi + q * stride_, stride_, scaling_.scale + y,
              fast ? scaling_.shift + y : no_shift_},
             ahead);
        if (ones_ != count) {
            for (Index i = 0; i < rows_; i += LANES) store(z_.hi + i, splat(1));
            for (Index i = count; i < rows_; ++i) z_.hi[i] = 0;
            ones_ = count;
        }
        const Index live = group_ ? load_weights(top, count, ahead) : count;
        for (Index r = 0; fast && beta_ && r < panel_.k; r += PLAIN_RESPONSES)
            with_constant<PLAIN_RESPONSES>(panel_.k - r, [&](auto count) GF_LAMBDA {
                subtract_fitted_plainly<decltype(count)::value>(r, ahead);
            });
        if (fast) return live;
        shift_exactly();
        for (Index r = 0; beta_ && r < panel_.k; ++r) {
            if (z_.lo) subtract_fitted<true>(r);
            else subtract_fitted<false>(r);
        }
        if (beta_ || group_) need_lows();
        for (Index j = 0; j < m_; ++j) z_.bounds[j] = bound(z_.hi + j * stride_);
        return live;
    }

    Index load_weights(Index top, Index count, Lookahead& ahead) {
        double* const weights = weights_;
        const Index live = pack_weights(moved(source_.weights, 0, top), count, rows_,
                                        scaling_.row_scale, weights, ahead);
        if (live == count) return live;
        ones_ = -1;
        for (Index j = 0; j < m_; ++j) {
            double* const z = z_.hi + j * stride_;
            for (Index i = 0, rows = rows_; i < rows; i += LANES)
                store(z + i, load(weights + i) == 0.0 ? Vec{} : load(z + i));
        }
        return live;
    }

    // Subtract the shifts, keeping what rounding loses. Most blocks lose nothing and need no `lo`.
    void shift_exactly() {
        z_.lo = nullptr;
        VecMask inexact{};
        const double* const ones = z_.hi;
        for (Index j = 1; j < m_; ++j) {
            const double shift = scaling_.shift[j < panel_.q ? j : j + panel_.first];
            if (shift == 0) continue;
            double *const hi = z_.hi + j * stride_, *const lo = lows_ + j * stride_;
            for (Index i = 0, rows = rows_; i < rows; i += LANES) {
                const DoubleDouble<Vec> z = two_sum(load(hi + i), load(ones + i) * -shift);
                store(hi + i, z.hi), store(lo + i, z.lo);
                inexact |= z.lo != 0.0;
            }
        }
        if (!lows_cleared_) {
            for (Index j = 0; j < m_; ++j)
                if (scaling_.shift[j < panel_.q ? j : j + panel_.first] == 0)
                    fill(lows_ + j * stride_, capacity_, 0.0);
            lows_cleared_ = true;
        }
        if (any(inexact)) need_lows();
    }

    void need_lows() { z_.lo = lows_; }

    // Replace COUNT responses, from number r on, by their residuals.
    template <int COUNT>
    void subtract_fitted_plainly(Index r, Lookahead& ahead) {
        const DoubleDouble<double>* const beta = beta_ + panel_.first + r;
        const Index q = panel_.q, k = k_, stride = stride_;
        const auto each = [](auto&& visit) GF_LAMBDA {
            GF_UNROLL for (int c = 0; c < COUNT; ++c)
                GF_UNROLL for (int u = 0; u < UNROLL; ++u) visit(c, u);
        };
        for (Index i = 0, rows = rows_; i < rows; i += UNROLL * LANES) {
            double *const x = z_.hi + i, *const y = x + (q + r) * stride;
            for (Index first = 0; first < q; first += CHAIN) {
                Vec fitted[COUNT][UNROLL] = {};
                Lookahead::Loop loop(ahead);
                for (Index j = first, end = least(q, first + CHAIN); j < end; ++j) {
                    loop.fetch();
                    each([&](int c, int u) GF_LAMBDA {
                        fitted[c][u] = fused(load(x + j * stride + u * LANES),
                                             splat(beta[j * k + c].hi), fitted[c][u]);
                    });
                }
                each([&](int c, int u) GF_LAMBDA {
                    double* const at = y + c * stride + u * LANES;
                    store(at, load(at) - fitted[c][u]);
                });
            }
        }
    }

    // Replace response r by its residual.
    template <bool LOW>
    void subtract_fitted(Index r) {
        const DoubleDouble<double>* const beta = beta_ + panel_.first + r;
        const Index q = panel_.q, k = k_, stride = stride_;
        const bool shifted = scaling_.shift[q + panel_.first + r] != 0;
        for (Index i = 0, rows = rows_; i < rows; i += UNROLL * LANES) {
            const double *const x_hi = z_.hi + i, *const x_lo = lows_ + i;
            double* const y_hi = z_.hi + (q + r) * stride + i;
            double* const y_lo = lows_ + (q + r) * stride + i;
            Vec start[UNROLL];
            DoubleDouble<Vec> sum[UNROLL];
            GF_UNROLL for (int u = 0; u < UNROLL; ++u) start[u] = Vec{};
            for (Index j = 0; j < q; ++j) {
                const Vec size = splat(HEADROOM * magnitude(beta[j * k].hi));
                GF_UNROLL for (int u = 0; u < UNROLL; ++u) {
                    const Vec x = magnitude(load(x_hi + j * stride + u * LANES));
                    start[u] = fused(x, size, start[u]);
                }
            }
            GF_UNROLL for (int u = 0; u < UNROLL; ++u) sum[u] = {start[u], Vec{}};
            for (Index j = 0; j < q; ++j) {
                const Vec hi = splat(beta[j * k].hi), lo = splat(beta[j * k].lo);
                GF_UNROLL for (int u = 0; u < UNROLL; ++u) {
                    const Index at = j * stride + u * LANES;
                    const Vec x = load(x_hi + at);
                    DoubleDouble<Vec> step{sum[u].hi,
                                           LOW ? fused(load(x_lo + at), hi, x * lo) : x * lo};
                    add_product(step, x, hi);
                    sum[u] = {step.hi, sum[u].lo + step.lo};
                }
            }
            GF_UNROLL for (int u = 0; u < UNROLL; ++u) {
                const DoubleDouble<Vec> gap = two_sum(load(y_hi + u * LANES), start[u] - sum[u].hi);
                const Vec low = shifted ? load(y_lo + u * LANES) : Vec{};
                const DoubleDouble<Vec> residual = two_sum(gap.hi, gap.lo + (low - sum[u].lo));
                store(y_hi + u * LANES, residual.hi), store(y_lo + u * LANES, residual.lo);
            }
        }
    }

    Vec bound(const double* z) const {
        Vec sums[UNROLL] = {};
        for (Index i = 0; i < rows_; i += UNROLL * LANES)
            GF_UNROLL for (int u = 0; u < UNROLL; ++u) {
                const Vec x = load(z + i + u * LANES);
                sums[u] = fused(group_ ? x * load(weights_ + i + u * LANES) : x, x, sums[u]);
            }
        return square_root((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }

    // `count` columns from j on, times the weights if there are any.
    Columns weighted(Index j, Index count) const {
        const Columns z = z_.from(j);
        if (!group_) return z;
        const Columns out{weighted_.hi, weighted_.lo, z.bounds, stride_};
        const double* const weights = weights_;
        for (Index at = 0; at < count * out.stride; at += out.stride) {
            for (Index i = 0, rows = rows_; i < rows; i += LANES) {
                const Vec w = load(weights + i), hi = load(z.hi + at + i);
                if (!out.lo) {
                    store(out.hi + at + i, hi * w);
                    continue;
                }
                const DoubleDouble<Vec> product = DoubleDouble<Vec>{hi, load(z.lo + at + i)} * w;
                store(out.hi + at + i, product.hi), store(out.lo + at + i, product.lo);
            }
        }
        return out;
    }

    template <class Mode>
    GF_INLINE void products(const Target& sums, Lookahead& ahead) const {
        const Index q = panel_.q, y = q + panel_.first;
        const Index side = this->side(), rest = side == m_ ? 0 : panel_.k;
        for (Index i = 0; i < lefts(); i += GROUP) {
            const Index height = least(GROUP, lefts() - i);
            const Columns left = weighted(i, height);
            if (side)
                multiply<Mode>(left, height, z_.from(i), side - i, true, rows_, sums.at(i, i),
                               ahead);
            if (rest)
                multiply<Mode>(left, height, z_.from(q), rest, false, rows_, sums.at(i, y), ahead);
        }
        for (Index r = 0; k_ > 1 && r < rest; ++r)
            multiply<Mode>(weighted(q + r, 1), 1, z_.from(q + r), 1, true, rows_, sums.at(q, y + r),
                           ahead);
    }

    const Pass pass_;
    const Rows& source_;
    const Panel panel_;
    const Sums<double>& scaling_;
    const DoubleDouble<double>* const beta_;
    const Index k_, m_;
    const bool design_;  // whether XᵀX is among its sums
    const Index capacity_, stride_, group_;
    Buffer<double, 3584> memory_;
    Columns z_, weighted_;
    double *weights_, *lows_ = nullptr, *no_shift_ = nullptr;
    Index rows_ = 0, ones_ = -1;
    bool lows_cleared_ = false;
};

}  // namespace GF_TARGET
}  // namespace gramfit
