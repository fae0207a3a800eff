// Inner products of packed columns, a small tile at a time, with the lanes running down the rows.
#pragma once

#include "pack.hpp"

namespace gramfit {
inline namespace GF_TARGET {

// Packed columns, `stride` apart. The exact tiles also read the rest.
struct Columns {
    double* hi;
    double* lo;   // null where it would be all zero
    Vec* bounds;  // per column and lane: the weighted norm
    Index stride;

    GF_INLINE Columns from(Index j) const {
        return {hi + j * stride, lo ? lo + j * stride : lo, bounds ? bounds + j : bounds, stride};
    }
};

// Where a tile's sums are added. `room` entries of each row, from there on, belong to this thread.
struct Target {
    double *hi, *lo;
    Index stride, room;

    GF_INLINE Target at(Index i, Index j) const {
        return {hi + i * stride + j, lo + i * stride + j, stride, room - j};
    }
};

// The entries of the sums that one task makes, so far as they are on or above the diagonal.
struct Patch {
    Span rows, columns;
};

// Plain sums, added to `lo` alone; the pass moves them into `hi` before that chain grows long.
struct Fast {
    static constexpr int SIDE = GF_REGISTERS == 32 ? 4 : 3, TALL = GF_REGISTERS == 32 ? 6 : 4;
    static constexpr int CORNER = 2 * SIDE;
    using Sum = Vec;

    static GF_INLINE Sum start(const Columns&, int, const Columns&, int) { return Vec{}; }
    static GF_INLINE Vec entry(const Columns& columns, int j, Index row) {
        Vec value = load(columns.hi + j * columns.stride + row);
#if defined(__x86_64__) && GF_LANES * 64 <= 256 + 256 * defined(__AVX512F__)
        __asm__("" : "+v"(value));  // load it once, rather than as an operand of every product
#endif
        return value;
    }
    static GF_INLINE Vec weigh(Vec entry, const Columns&, Index) { return entry; }
    static GF_INLINE void add(Sum& sum, Vec a, Vec b) { sum = fused(a, b, sum); }
    static GF_INLINE void tidy(Sum&) {}
    static GF_INLINE Sum finish(Sum sum, Sum) { return sum; }

    template <int COUNT>
    static GF_INLINE void commit(Sum sums, const Target& to) {
        if (to.room >= LANES) {
            store(to.lo, load(to.lo) + (lane_numbers() < double(COUNT) ? sums : Vec{}));
        } else {
            GF_UNROLL for (int l = 0; l < COUNT; ++l) to.lo[l] += sums[l];
        }
    }
};

// Plain sums that apply the weights, given as the left operand's `lo`, as they go. On a few columns
// that costs less than a weighted copy.
struct Weighing : Fast {
    static GF_INLINE Vec weigh(Vec entry, const Columns& left, Index row) {
        return entry * load(left.lo + row);
    }
};

// sum += a·b. `sum.hi` must stay above any one product and within a factor of two of where it
// started: then its change is computed exactly, and what that misses of the product goes to `lo`.
GF_INLINE void add_product(DoubleDouble<Vec>& sum, Vec a, Vec b) {
#if GF_HAS_FMA
    const Vec next = fused(a, b, sum.hi);
    sum.lo += fused(a, b, sum.hi - next);
#else
    const DoubleDouble<Vec> product = two_product(a, b);
    const Vec next = sum.hi + product.hi;
    sum.lo += ((sum.hi - next) + product.hi) + product.lo;
#endif
    sum.hi = next;
}

// A sum that starts from this many times a bound on Σ|a·b| suits add_product: twice, and a margin.
constexpr double HEADROOM = 2.0625;

// Sums in double-double, at four operations a product, bounded by Cauchy-Schwarz. LOW says whether
// the entries are double-doubles too.
template <bool LOW>
struct Exact {
    static constexpr int SIDE = GF_REGISTERS == 32 ? 3 : 2, TALL = SIDE, CORNER = SIDE;
    using Sum = DoubleDouble<Vec>;

    static GF_INLINE Sum start(const Columns& left, int i, const Columns& right, int j) {
        return {HEADROOM * left.bounds[i] * right.bounds[j], Vec{}};
    }
    static GF_INLINE Sum entry(const Columns& columns, int j, Index row) {
        const Index at = j * columns.stride + row;
        return {load(columns.hi + at), LOW ? load(columns.lo + at) : Vec{}};
    }
    static GF_INLINE Sum weigh(Sum entry, const Columns&, Index) { return entry; }
    static GF_INLINE void add(Sum& sum, Sum a, Sum b) {
        // The small terms join `lo` after one another, off the chain of additions to it.
        Sum step{sum.hi, LOW ? fused(a.hi, b.lo, a.lo * b.hi) : -Vec{}};
        add_product(step, a.hi, b.hi);
        sum = {step.hi, sum.lo + step.lo};
    }
    // `lo` rounds in proportion to its size, so it is emptied into `hi` every few products.
    static GF_INLINE void tidy(Sum& sum) { sum = normalised(sum.hi, sum.lo); }
    static GF_INLINE Sum finish(Sum sum, Sum start) { return {sum.hi - start.hi, sum.lo}; }

    template <int COUNT>
    static GF_INLINE void commit(Sum sums, const Target& to) {
        GF_UNROLL for (int l = 0; l < COUNT; ++l) {
            const auto total = DoubleDouble<double>{to.hi[l], to.lo[l]} +
                               DoubleDouble<double>{sums.hi[l], sums.lo[l]};
            to.hi[l] = total.hi, to.lo[l] = total.lo;
        }
    }
};

template <class Mode, int COUNT>
GF_INLINE void commit_row(const typename Mode::Sum* sums, const Target& to) {
    constexpr int NOW = COUNT < LANES ? COUNT : LANES;
    Mode::template commit<NOW>(lane_sums<NOW>(sums), to);
    if constexpr (COUNT > NOW) commit_row<Mode, COUNT - NOW>(sums + NOW, to.at(0, NOW));
}

template <class Mode, int I, int J, bool UPPER, int ROW = 0>
GF_INLINE void commit_tile(const typename Mode::Sum (&sums)[I][J], const Target& to) {
    constexpr int FIRST = UPPER && ROW > I - J ? ROW - (I - J) : 0;
    commit_row<Mode, J - FIRST>(sums[ROW] + FIRST, to.at(ROW, FIRST));
    if constexpr (ROW + 1 < I) commit_tile<Mode, I, J, UPPER, ROW + 1>(sums, to);
}

// I columns of `left` against J of `right`. If UPPER, the two end at the same column, and entries
// below the diagonal are skipped.
template <class Mode, int I, int J, bool UPPER>
GF_INLINE void tile(const Columns left, const Columns right, Index rows, const Target to,
                    Lookahead& ahead) {
    typename Mode::Sum sums[I][J];
    const auto each = [](auto&& visit) GF_LAMBDA {
        GF_UNROLL for (int i = 0; i < I; ++i)
            GF_UNROLL for (int j = 0; j < J; ++j)
                if (!UPPER || j >= i - (I - J)) visit(i, j);
    };
    each([&](int i, int j) GF_LAMBDA { sums[i][j] = Mode::start(left, i, right, j); });
    Lookahead::Loop loop(ahead);
    for (Index row = 0; row < rows; row += LANES) {
        loop.fetch();
        typename Mode::Sum a[I], b[J];
        GF_UNROLL for (int j = 0; j < J; ++j) b[j] = Mode::entry(right, j, row);
        each([&](int i, int j) GF_LAMBDA {
            if (j == 0 || (UPPER && j == i - (I - J)))
                a[i] = Mode::weigh(Mode::entry(left, i, row), left, row);
            Mode::add(sums[i][j], a[i], b[j]);
        });
        if ((row & 7 * LANES) == 7 * LANES)
            each([&](int i, int j) GF_LAMBDA { Mode::tidy(sums[i][j]); });
    }
    each([&](int i, int j) GF_LAMBDA {
        sums[i][j] = Mode::finish(sums[i][j], Mode::start(left, i, right, j));
    });
    commit_tile<Mode, I, J, UPPER>(sums, to);
}

// The triangle of the first M columns, in as few tiles as the registers allow: a tile of few sums
// takes as long as a full one, since each addition waits for the one before.
template <class Mode, int M>
void corner(const Columns& left, const Columns& right, Index rows, const Target& to,
            Lookahead& ahead) {
    constexpr int J = [] {
        int j = 1;
        while (j < M && (j + 1) * (2 * M - j) / 2 <= Mode::SIDE * Mode::TALL) ++j;
        return j;
    }();
    if constexpr (J < M) corner<Mode, M - J>(left, right, rows, to, ahead);
    tile<Mode, M, J, true>(left, right.from(M - J), rows, to.at(0, M - J), ahead);
}

template <class Mode>
GF_INLINE void multiply_corner(const Columns& left, const Columns& right, Index side, Index rows,
                               const Target& to, Lookahead& ahead) {
    with_constant<Mode::CORNER>(side, [&](auto known) GF_LAMBDA {
        corner<Mode, decltype(known)::value>(left, right, rows, to, ahead);
    });
}

// `height` columns of `left` against `width` of `right`. If `upper`, they start at the same
// column, and entries below the diagonal are skipped.
template <class Mode>
void multiply(const Columns& left, Index height, const Columns& right, Index width, bool upper,
              Index rows, const Target& to, Lookahead& ahead) {
    constexpr int SIDE = Mode::SIDE;
    const Index done = upper ? least(height, Mode::CORNER) : 0;
    if (upper) multiply_corner<Mode>(left, right, done, rows, to, ahead);
    for (Index j = done; j < width; j += SIDE) {
        with_constant<SIDE>(width - j, [&](auto across) GF_LAMBDA {
            constexpr int J = decltype(across)::value;
            // One column on the right leaves registers for a tile twice as tall.
            constexpr int TALL = J == 1 ? 2 * SIDE : Mode::TALL;
            const Columns columns = right.from(j);
            const Index above = upper ? least(height, j) : height;
            Index i = 0;
            for (; i + TALL <= above && (above - i - TALL != 1 || TALL == SIDE); i += TALL)
                tile<Mode, TALL, J, false>(left.from(i), columns, rows, to.at(i, j), ahead);
            for (; i < above; i += SIDE)
                with_constant<SIDE>(above - i, [&](auto down) GF_LAMBDA {
                    tile<Mode, decltype(down)::value, J, false>(left.from(i), columns, rows,
                                                                to.at(i, j), ahead);
                });
            if (above < height)
                tile<Mode, J, J, true>(left.from(j), columns, rows, to.at(j, j), ahead);
        });
    }
}

}  // namespace GF_TARGET
}  // namespace gramfit
