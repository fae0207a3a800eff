// The tile of an ordinary matrix product, with the lanes running along the rows of the result.
#pragma once

#include "lookahead.hpp"

namespace gramfit {
inline namespace GF_TARGET {

// Vectors across a tile: with LANES rows of sums, three fill the registers.
constexpr int ACROSS = 3;
// Rows between fetches, whose instructions would otherwise crowd out the products.
constexpr int ROWS_A_TURN = 4;

// `count` vectors, `gap` apart, in each of some rows that are `stride` apart.
struct Vectors {
    const double* at;
    Index stride, gap, count;
};

template <int HEIGHT, int WIDTH>
GF_INLINE void outer_tile(const double* left, const Vectors right, Index depth, double* to,
                          Index stride, Index height, Lookahead& ahead) {
    Vec sums[HEIGHT][WIDTH];
    GF_UNROLL for (int i = 0; i < HEIGHT; ++i)
        GF_UNROLL for (int v = 0; v < WIDTH; ++v) {
            sums[i][v] = Vec{};
            __builtin_prefetch(to + i * stride + v * LANES + LANES - 1, 1, 2);
        }
    Lookahead::Loop loop(ahead);
    const double* row = right.at;
    const auto add_row = [&]() GF_LAMBDA {
        Vec b[WIDTH];
        GF_UNROLL for (int v = 0; v < WIDTH; ++v) b[v] = load(row + v * right.gap);
        GF_UNROLL for (int i = 0; i < HEIGHT; ++i)
            GF_UNROLL for (int v = 0; v < WIDTH; ++v)
                sums[i][v] = fused(splat(left[i]), b[v], sums[i][v]);
        left += LANES, row += right.stride;
    };
    for (; depth >= ROWS_A_TURN; depth -= ROWS_A_TURN) {
        loop.fetch();
        GF_UNROLL for (int r = 0; r < ROWS_A_TURN; ++r) add_row();
    }
    for (; depth > 0; --depth) add_row();
    GF_UNROLL for (int i = 0; i < HEIGHT; ++i, to += stride)
        GF_UNROLL for (int v = 0; v < WIDTH; ++v)
            if (i < height) store(to + v * LANES, load(to + v * LANES) + sums[i][v]);
}

// to += leftᵀ · right, over `depth` rows of each. Those of `left` are one vector long, and only
// their first `height` entries count.
__attribute__((noinline)) inline void add_outer(const double* left, const Vectors& right,
                                                Index depth, double* to, Index stride,
                                                Index height, Lookahead& ahead) {
    with_constant<ACROSS>(right.count, [&](auto across) GF_LAMBDA {
        constexpr int WIDTH = decltype(across)::value;
        if (height <= 2) outer_tile<2, WIDTH>(left, right, depth, to, stride, height, ahead);
        else outer_tile<LANES, WIDTH>(left, right, depth, to, stride, height, ahead);
    });
}

}  // namespace GF_TARGET
}  // namespace gramfit
