// The fast pass's products of a few columns with many responses, read where they lie, with the
// lanes running along the rows of Y.
#pragma once

#include "tiles.hpp"

namespace gramfit {
inline namespace GF_TARGET {

class Responses {
  public:
    static constexpr Index PANEL = 1024;  // responses in one task

    static bool suits(const Rows& rows, const Spec& spec, const Sums<double>& scaling) {
        return spec.p <= 27 && spec.k >= most(LANES, spec.p) && !rows.weights.data &&
               is_by_rows(rows.Y, spec.k) &&
               is_unscaled(scaling, {spec.p + 1, spec.p + 1 + spec.k});
    }

    // For at least LANES `responses`.
    Responses(const Rows& rows, const Spec& spec, Span responses, const Sums<double>& scaling)
        : rows_(rows),
          scaling_(scaling),
          q_(spec.p + 1),
          responses_(responses),
          is_wide_(bytes(spec.k) >= 2048),
          x_(q_ * ROWS) {
        fill<double>(x_, ROWS, 1);
    }

    Index capacity() const { return is_wide_ ? ROWS / 2 : ROWS; }
    Patch patch() const { return {{0, q_ + 1}, {q_ + responses_.begin, q_ + responses_.end}}; }

    Index add(Index top, Index count, const Target& sums, Lookahead& idle) const {
        pack(moved(rows_.X, 0, top), count, round_up(count, LANES), q_ - 1,
             {x_ + ROWS, ROWS, scaling_.scale + 1, scaling_.shift + 1}, idle);
        if (rows_.Y.single)
            add_as<float>(top, count, sums);
        else
            add_as<double>(top, count, sums);
        return count;
    }

  private:
    // The most rows of Y that are read side by side, and the tile of sums that fills the registers.
    static constexpr Index ROWS = 64;
    static constexpr int TALL = GF_REGISTERS == 32 ? 7 : 4, WIDE = GF_REGISTERS == 32 ? 3 : 2;

    Index bytes(Index count) const { return count * (rows_.Y.single ? 4 : 8); }

    // Long rows are fetched a little further along, and short ones a block of rows ahead.
    Index fetch_distance(Index r) const {
        constexpr Index ALONG = 384;
        const Index next_block = capacity() * rows_.Y.row_stride;
        if (!is_wide_) return next_block;
        if (bytes(responses_.end - r) > ALONG) return ALONG;
        return next_block + ALONG - bytes(responses_.size());
    }

    template <class T>
    void add_as(Index top, Index count, const Target& sums) const {
        const Index height = pieces(q_, pieces(q_, TALL));
        for (Index r = responses_.begin, width; r < responses_.end; r += width) {
            width = responses_.end - r > (WIDE - 1) * LANES ? WIDE * LANES : LANES;
            for (Index i = 0; i < q_; i += height)
                with_constant<TALL>(least(height, q_ - i), [&](auto tall) GF_LAMBDA {
                    constexpr int HEIGHT = decltype(tall)::value;
                    if (width == LANES)
                        tile<T, HEIGHT, 1>(top, count, i, r, sums);
                    else
                        tile<T, HEIGHT, WIDE>(top, count, i, r, sums);
                });
        }
    }

    // HEIGHT columns of [1, X] from number `first`, against COUNT vectors of responses from number
    // `r`. A vector that would pass the last response moves back, over some that are done.
    template <class T, int HEIGHT, int COUNT>
    GF_INLINE void tile(Index top, Index count, Index first, Index r, const Target& to) const {
        const Index step = rows_.Y.row_stride, soon = fetch_distance(r);
        const Index back = most(0, r + COUNT * LANES - responses_.end);
        const auto at = [=](int v) GF_LAMBDA { return r + v * LANES - (v == COUNT - 1) * back; };
        const double* const x = x_ + first * ROWS;
        const char* row = rows_.Y.data + top * step;
        Vec sums[HEIGHT + 1][COUNT] = {}, shift[COUNT];
        GF_UNROLL for (int v = 0; v < COUNT; ++v) shift[v] = load(scaling_.shift + q_ + at(v));
        for (Index i = 0; i < count; ++i, row += step) {
            Vec y[COUNT];
            GF_UNROLL for (int v = 0; v < COUNT; ++v) {
                const char* const from = row + at(v) * Index(sizeof(T));
                __builtin_prefetch(from + soon, 0, 2);
                y[v] = load_as<T>(from) - shift[v];
                sums[HEIGHT][v] = fused(y[v], y[v], sums[HEIGHT][v]);
            }
            GF_UNROLL for (int j = 0; j < HEIGHT; ++j) GF_UNROLL for (int v = 0; v < COUNT; ++v)
                sums[j][v] = fused(splat(x[j * ROWS + i]), y[v], sums[j][v]);
        }
        const VecMask fresh = lane_numbers() >= double(back);
        GF_UNROLL for (int j = 0; j <= HEIGHT; ++j) {
            if (j == HEIGHT && first) break;  // the squares go with the first tile alone
            double* const lo = to.at(j < HEIGHT ? first + j : q_, q_).lo;
            GF_UNROLL for (int v = 0; v < COUNT; ++v)
                store(lo + at(v), load(lo + at(v)) +
                                      (v < COUNT - 1 ? sums[j][v] : (fresh ? sums[j][v] : Vec{})));
        }
    }

    const Rows& rows_;
    const Sums<double>& scaling_;
    const Index q_;
    const Span responses_;
    const bool is_wide_;  // of all Y's rows, since the panels depend on the threads and no sum may
    const Buffer<double, 2048> x_;
};

}  // namespace GF_TARGET
}  // namespace gramfit
