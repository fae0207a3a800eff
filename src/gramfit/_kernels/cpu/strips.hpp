// The fast pass on many columns, as an ordinary matrix product. A block of rows is packed into
// strips one vector wide, which needs no transposition of C order and no sums across lanes.
#pragma once

#include "outer.hpp"
#include "tiles.hpp"

namespace gramfit {
inline namespace GF_TARGET {

// Strip 0 of `m` columns is the narrow one, since a tile of few rows wastes less than few lanes.
GF_INLINE Index strip_start(Index m, Index s) {
    return most(0, m - (pieces(m, LANES) - s) * LANES);
}
GF_INLINE Index strip_of(Index m, Index column) {
    return (column + round_up(m, LANES) - m) / LANES;
}

// The strips in slices, each pair of which makes a patch, counted in strips. The choice of slices
// changes no sum.
class Slicing {
  public:
    // Two slices of a block and their patch of the sums should stay in the second-level cache.
    explicit Slicing(const Spec& spec)
        : strips_(pieces(1 + spec.p + spec.k, LANES)),
          design_(strip_of(1 + spec.p + spec.k, spec.p) + 1),
          slices_(pieces(strips_, 288 / LANES)) {}

    // Narrower slices pack more often, so they are made only for threads that would be idle.
    void offer(Index threads) {
        while (patches() < threads && strips_ / (slices_ + 1) >= 48 / LANES) ++slices_;
    }

    Index patches() const {
        Index count = 0;
        for (Index a = 0; a < slices_ && slice(a).begin < design_; ++a) count += slices_ - a;
        return count;
    }

    Patch patch(Index number) const {
        Index a = 0;
        for (; number >= slices_ - a; ++a) number -= slices_ - a;
        return {{slice(a).begin, least(slice(a).end, design_)}, slice(a + number)};
    }

  private:
    Span slice(Index a) const { return {strips_ * a / slices_, strips_ * (a + 1) / slices_}; }

    const Index strips_, design_;  // all, and those with a column of [1, X]
    Index slices_;
};

class Strips {
  public:
    static bool suits(const Spec& spec) { return LANES >= 4 && spec.p >= 80; }

    Strips(const Rows& rows, const Spec& spec, Patch strips, const Sums<double>& scaling)
        : source_(rows), scaling_(scaling), q_(spec.p + 1), m_(q_ + spec.k), left_(strips.rows),
          right_(strips.columns), apart_(left_.begin == right_.begin ? 0 : left_.end - left_.begin),
          held_(apart_ + right_.end - right_.begin), memory_((held_ + ACROSS) * GAP + ROWS),
          spare_(memory_ + held_ * GAP), weights_(spare_ + ACROSS * GAP) {}

    Index capacity() const { return ROWS; }

    Patch patch() const {
        return {{start(left_.begin), has_squares() ? q_ + 1 : start(left_.end)},
                {start(right_.begin), start(right_.end)}};
    }

    // Add `count` rows from `top` to the sums, and return how many have positive weight.
    Index add(Index top, Index count, const Target& sums, Lookahead& ahead) {
        top_ = top, rows_ = count;
        const Index pairs = (left_.end - left_.begin) * (right_.end - right_.begin);
        ahead.spread(pieces(count, ROWS_A_TURN) * pieces(pairs, apart_ ? ACROSS : 2 * ACROSS));
        if (apart_) pack_strips(left_, ahead);
        pack_strips(right_, ahead);
        const Index live = source_.weights.data ? weigh(ahead) : count;
        // The narrow strip goes alone, as its vector overlaps the next one's in the sums.
        for (Index end = right_.end, begin; end > right_.begin; end = begin) {
            begin = end == 1 ? 0 : most(most(right_.begin, 1), end - ACROSS);
            add_products(begin, end, sums, ahead);
        }
        return live;
    }

  private:
    static constexpr Index ROWS = 128;                // one plain chain of additions
    static constexpr Index GAP = (ROWS + 1) * LANES;  // so that strips do not share cache sets

    Index start(Index s) const { return strip_start(m_, s); }
    // The row of squares goes with the last row of [1, X].
    bool has_squares() const { return start(left_.end) >= q_; }
    double* strip(Index s) const {
        return memory_ + (s < right_.begin ? s - left_.begin : apart_ + s - right_.begin) * GAP;
    }

    void pack_strips(Span strips, Lookahead& ahead) const {
        const View X = moved(source_.X, 0, top_);
        Span direct{most(strips.begin, 1), least(strips.end, strip_of(m_, q_))};  // within X
        if (X.column_stride != (X.single ? 4 : 8) || direct.end <= direct.begin) direct = {0, 0};
        else if (X.single) pack_by_rows<float>(X, direct);
        else pack_by_rows<double>(X, direct);
        for (Index s = strips.begin; s < strips.end; ++s)
            if (s < direct.begin || s >= direct.end) pack_by_columns(s, ahead);
    }

    template <class T>
    void pack_by_rows(const View X, Span strips) const {
        const Index j = start(strips.begin), count = strips.end - strips.begin;
        const double *const scale = scaling_.scale + j, *const shift = scaling_.shift + j;
        double* const to = strip(strips.begin);
        for (Index i = 0, rows = rows_; i < rows; ++i) {
            const char* const row = moved(X, 0, i, j - 1).data;
            for (Index s = 0; s < count; ++s) {
                const Vec x = load_as<T>(row + s * LANES * Index(sizeof(T)));
                store(to + s * GAP + i * LANES,
                      fused(x, load(scale + s * LANES), -load(shift + s * LANES)));
            }
        }
    }

    // Any layout, and any mixture of the ones, X and Y.
    void pack_by_columns(Index s, Lookahead& ahead) const {
        const Index from = start(s), to = start(s + 1), padded = round_up(rows_, LANES);
        const auto part = [&](const View& view, Index origin, Index j, Index end) {
            if (j >= end) return;
            pack(moved(view, 0, top_, j - origin), rows_, padded, end - j,
                 {spare_ + (j - from) * ROWS, ROWS, scaling_.scale + j, scaling_.shift + j}, ahead);
        };
        if (s == 0) fill(spare_, ROWS, 1.0), fill(spare_ + to * ROWS, (LANES - to) * ROWS, 0.0);
        part(source_.X, 1, most(from, 1), least(to, q_));
        part(source_.Y, q_, most(from, q_), to);
        double *const out = strip(s), *const columns = spare_;
        for (Index i = 0; i < padded; i += LANES) {
            Vec tile[LANES];
            GF_UNROLL for (int l = 0; l < LANES; ++l) tile[l] = load(columns + l * ROWS + i);
            transpose(tile);
            GF_UNROLL for (int l = 0; l < LANES; ++l) store(out + (i + l) * LANES, tile[l]);
        }
    }

    Index weigh(Lookahead& ahead) const {
        const Index live =
            pack_weights(moved(source_.weights, 0, top_), rows_, round_up(rows_, LANES),
                         scaling_.row_scale, weights_, ahead);
        for (Index i = 0; live < rows_ && i < rows_; ++i)
            for (Index s = 0; weights_[i] == 0 && s < held_; ++s)
                store(memory_ + s * GAP + i * LANES, Vec{});
        return live;
    }

    // Strips `begin` to `end`, times the weights if there are any.
    const double* weighted(Index begin, Index end) const {
        const double *const from = strip(begin), *const weights = weights_;
        if (!source_.weights.data) return from;
        double* const to = spare_;
        for (Index at = 0; at < (end - begin) * GAP; at += GAP)
            for (Index i = 0, rows = rows_; i < rows; ++i)
                store(to + at + i * LANES, load(from + at + i * LANES) * weights[i]);
        return to;
    }

    // The columns of strips `begin` to `end`, which stay in the first-level cache meanwhile.
    void add_products(Index begin, Index end, const Target& sums, Lookahead& ahead) const {
        const double* const right = weighted(begin, end);
        for (Index s = left_.begin; s < least(end, left_.end); ++s) {
            const Index from = most(s, begin), height = least(start(s + 1), q_) - start(s);
            add_outer(strip(s), {right + (from - begin) * GAP, LANES, GAP, end - from}, rows_,
                      sums.at(start(s), start(from)).lo, m_, height, ahead);
        }
        for (Index s = most(begin, strip_of(m_, q_)); has_squares() && s < end; ++s) {
            const double *const plain = strip(s), *const scaled = right + (s - begin) * GAP;
            Vec squares{};
            for (Index at = 0; at < rows_ * LANES; at += LANES)
                squares = fused(load(plain + at), load(scaled + at), squares);
            for (Index j = most(start(s), q_); j < start(s + 1); ++j)
                *sums.at(q_, j).lo += squares[j - start(s)];
        }
    }

    const Rows& source_;
    const Sums<double>& scaling_;
    const Index q_, m_;
    const Span left_, right_;
    const Index apart_, held_;  // strips: those of `left_` unless `right_` has them, and all
    const Buffer<double, 1> memory_;
    double *const spare_, *const weights_;
    Index top_ = 0, rows_ = 0;
};

}  // namespace GF_TARGET
}  // namespace gramfit
