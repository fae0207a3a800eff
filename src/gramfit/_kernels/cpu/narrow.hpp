// The fast pass on up to three columns and one response, whose sums all fit in registers. There a
// copy of the rows would cost more than their products, so they are read where they lie.
#pragma once

#include "tiles.hpp"

namespace gramfit {
inline namespace GF_TARGET {

class Narrow {
  public:
    static bool suits(const Rows& rows, const Spec& spec, const Sums<double>& scaling) {
        const Index size = rows.X.single ? 4 : 8, p = spec.p;
        if (p < 1 || p > MOST_COLUMNS || spec.k != 1 || rows.weights.data || rows.n < LANES ||
            rows.X.single != rows.Y.single || rows.Y.row_stride != size ||
            !is_unscaled(scaling, {1, p + 2}))
            return false;
        return rows.X.row_stride == size ||
               (rows.X.row_stride == p * size && rows.X.column_stride == size);
    }

    Narrow(const Rows& rows, const Spec& spec, const Sums<double>& scaling)
        : rows_(rows), p_(spec.p), shift_(scaling.shift + 1) {}

    Index capacity() const { return 128 * LANES; }  // one plain chain of additions in each lane
    Patch patch() const { return {{0, p_ + 2}, {0, p_ + 2}}; }

    Index add(Index top, Index count, const Target& sums, Lookahead&) const {
        sums.lo[0] += double(count);
        with_constant<MOST_COLUMNS>(p_, [&](auto p) GF_LAMBDA {
            if (rows_.X.single)
                add_as<float, decltype(p)::value>(top, count, sums);
            else
                add_as<double, decltype(p)::value>(top, count, sums);
        });
        return count;
    }

  private:
    static constexpr int MOST_COLUMNS = 3;

    template <class T, int P>
    void add_as(Index top, Index count, const Target& to) const {
        constexpr Index SIZE = sizeof(T);
        constexpr int M = P + 1, ENTRIES = M * (M + 3) / 2;
        const View X = rows_.X;
        const char* const y = rows_.Y.data;
        Vec shift[M], sums[ENTRIES] = {};  // the upper triangle by rows, without its first entry
        GF_UNROLL for (int j = 0; j < M; ++j) shift[j] = splat(shift_[j]);
        const auto add_rows = [&](Index i, auto keep) GF_LAMBDA {
            Vec z[M];
            if (P == 1 || X.row_stride == SIZE) {
                GF_UNROLL for (int j = 0; j < P; ++j) z[j] =
                    load_as<T>(X.data + i * SIZE + j * X.column_stride);
            } else if constexpr (P > 1) {
                load_gapless<T>(X.data + i * P * SIZE, z, std::make_integer_sequence<int, P>{});
            }
            z[P] = load_as<T>(y + i * SIZE);
            GF_UNROLL for (int j = 0; j < M; ++j) sums[j] += z[j] = keep(z[j] - shift[j]);
            int at = M;
            GF_UNROLL for (int a = 0; a < M; ++a) GF_UNROLL for (int b = a; b < M; ++b, ++at)
                sums[at] = fused(z[a], z[b], sums[at]);
        };
        const Index end = top + count, rest = count % LANES;
        for (Index i = top; i < end - rest; i += LANES) add_rows(i, [](Vec z) { return z; });
        if (rest) {  // the last vector overlaps rows that are already counted
            const VecMask fresh = lane_numbers() >= double(LANES - rest);
            add_rows(end - LANES, [&](Vec z) { return fresh ? z : Vec{}; });
        }
        alignas(64) double totals[round_up(ENTRIES, LANES)];
        sum_lanes<ENTRIES>(sums, totals);
        int at = 0;
        GF_UNROLL for (int a = 0; a <= M; ++a) GF_UNROLL for (int b = a ? a : 1; b <= M; ++b)
            to.lo[a * (M + 1) + b] += totals[at++];
    }

    template <int COUNT>
    static GF_INLINE void sum_lanes(const Vec* sums, double* totals) {
        store(totals, lane_sums<(COUNT < LANES ? COUNT : LANES)>(sums));
        if constexpr (COUNT > LANES) sum_lanes<COUNT - LANES>(sums + LANES, totals + LANES);
    }

    const Rows& rows_;
    const Index p_;
    const double* const shift_;
};

}  // namespace GF_TARGET
}  // namespace gramfit
