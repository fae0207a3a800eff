// The tile of an ordinary matrix product, with the lanes running along the rows of the result.
// The products are in T, float or double, and the result is in doubles.
#pragma once

#include "lookahead.hpp"

namespace gramfit {
inline namespace GF_TARGET {

// Vectors across a tile: with LANES rows of sums, three fill the registers.
constexpr int ACROSS = 3;
// Rows between fetches, whose instructions would otherwise crowd out the products.
constexpr int ROWS_A_TURN = 4;

// `count` vectors, `gap` apart, in each of some rows that are `stride` apart.
template <class T>
struct Vectors {
    const T* at;
    Index stride, gap, count;
};

GF_INLINE void add_to(double* to, Vec sums) { store(to, load(to) + sums); }
GF_INLINE void add_to(double* to, Singles sums) {
    add_to(to, widened(read<Floats>(&sums)));
    add_to(to + LANES, widened(read<Floats>(reinterpret_cast<const float*>(&sums) + LANES)));
}

template <int HEIGHT, int COUNT, class T>
GF_INLINE void outer_tile(const T* left, const Vectors<T> right, Index depth, double* to,
                          Index stride, Index height, Lookahead& ahead) {
    Full<T> sums[HEIGHT][COUNT];
    GF_UNROLL for (int i = 0; i < HEIGHT; ++i) {
        GF_UNROLL for (int v = 0; v < COUNT; ++v) sums[i][v] = Full<T>{};
        GF_UNROLL for (int c = LANES - 1; c < COUNT * WIDTH<T>; c += LANES)
            __builtin_prefetch(to + i * stride + c, 1, 2);
    }
    Lookahead::Loop loop(ahead);
    const T* row = right.at;
    const auto add_row = [&]() GF_LAMBDA {
        Full<T> b[COUNT];
        GF_UNROLL for (int v = 0; v < COUNT; ++v) b[v] = read<Full<T>>(row + v * right.gap);
        GF_UNROLL for (int i = 0; i < HEIGHT; ++i)
            GF_UNROLL for (int v = 0; v < COUNT; ++v)
                sums[i][v] = fused(left[i] - Full<T>{}, b[v], sums[i][v]);
        left += WIDTH<T>, row += right.stride;
    };
    for (; depth >= ROWS_A_TURN; depth -= ROWS_A_TURN) {
        loop.fetch();
        GF_UNROLL for (int r = 0; r < ROWS_A_TURN; ++r) add_row();
    }
    for (; depth > 0; --depth) add_row();
    GF_UNROLL for (int i = 0; i < HEIGHT; ++i, to += stride)
        GF_UNROLL for (int v = 0; v < COUNT; ++v)
            if (i < height) add_to(to + v * WIDTH<T>, sums[i][v]);
}

// to += leftᵀ · right, over `depth` rows of each. Those of `left` are one vector apart, and only
// their first `height` entries count, LANES at most.
template <class T>
__attribute__((noinline)) void add_outer(const T* left, const Vectors<T>& right, Index depth,
                                         double* to, Index stride, Index height, Lookahead& ahead) {
    with_constant<ACROSS>(right.count, [&](auto across) GF_LAMBDA {
        with_constant<HALF>(pieces(height, 2), [&](auto twos) GF_LAMBDA {
            outer_tile<2 * decltype(twos)::value, decltype(across)::value>(left, right, depth, to,
                                                                           stride, height, ahead);
        });
    });
}

}  // namespace GF_TARGET
}  // namespace gramfit
