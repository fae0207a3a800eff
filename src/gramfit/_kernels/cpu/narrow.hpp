// The fast pass on so few columns and responses that their sums all fit in registers. There a copy
// of the rows would cost more than their products, so they are read where they lie.
#pragma once

#include "tiles.hpp"

namespace gramfit {
inline namespace GF_TARGET {

class Narrow {
  public:
    static bool suits(const Rows& rows, const Spec& spec, const Sums<double>& scaling) {
        return spec.p >= 1 && spec.k >= 1 && spec.p + spec.k <= MOST && rows.n >= LANES &&
               !rows.weights.data && rows.X.single == rows.Y.single && is_dense(rows.X, spec.p) &&
               is_dense(rows.Y, spec.k) && is_unscaled(scaling, {1, 1 + spec.p + spec.k});
    }

    Narrow(const Rows& rows, const Spec& spec, const Sums<double>& scaling)
        : rows_(rows), p_(spec.p), k_(spec.k), shift_(scaling.shift + 1) {}

    Index capacity() const { return CHAIN * LANES; }
    Patch patch() const { return {{0, p_ + 2}, {0, 1 + p_ + k_}}; }

    Index add(Index top, Index count, const Target& sums, Lookahead&) const {
        sums.lo[0] += double(count);
        with_constant<MOST - 1>(p_, [&](auto p) GF_LAMBDA {
            constexpr int P = decltype(p)::value;
            with_constant<MOST - P>(k_, [&](auto k) GF_LAMBDA {
                constexpr int K = decltype(k)::value;
                if (rows_.X.single)
                    add_as<float, P, K>({top, top + count}, sums);
                else
                    add_as<double, P, K>({top, top + count}, sums);
            });
        });
        return count;
    }

  private:
    static constexpr int MOST = 4;  // columns and responses

    // Whether there are no gaps within its columns, or none within and between its rows.
    static bool is_dense(const View& view, Index width) {
        const Index size = view.single ? 4 : 8;
        return view.row_stride == size ||
               (view.row_stride == width * size && view.column_stride == size);
    }

    template <class T, int COUNT>
    static GF_INLINE void load_rows(const View& view, Index i, Vec* z) {
        constexpr Index SIZE = sizeof(T);
        if (COUNT == 1 || view.row_stride == SIZE) {
            GF_UNROLL for (int j = 0; j < COUNT; ++j) z[j] =
                load_as<T>(view.data + i * SIZE + j * view.column_stride);
        } else if constexpr (COUNT > 1) {
            load_gapless<T>(view.data + i * COUNT * SIZE, z,
                            std::make_integer_sequence<int, COUNT>{});
        }
    }

    // visit(number, a, b) for each product of columns a and b of [1, X, Y] but that of the ones.
    template <int P, int K, class Visit>
    static GF_INLINE void each_product(Visit visit) {
        int number = 0;
        GF_UNROLL for (int a = 0; a <= P + K; ++a)
            GF_UNROLL for (int b = 1; b <= P + K; ++b) if (b == a || (b > a && a <= P))
                visit(number++, a, b);
    }

    template <class T, int P, int K>
    __attribute__((noinline)) void add_as(Span rows, const Target& to) const {
        constexpr int M = P + K, ENTRIES = M + P * (P + 1) / 2 + P * K + K;
        const View X = rows_.X, Y = rows_.Y;
        Vec shift[M], sums[ENTRIES] = {}, others[ENTRIES] = {};
        GF_UNROLL for (int j = 0; j < M; ++j) shift[j] = splat(shift_[j]);
        const auto add_rows = [&](Index i, Vec* into, auto keep) GF_LAMBDA {
            Vec z[M];
            load_rows<T, P>(X, i, z), load_rows<T, K>(Y, i, z + P);
            GF_UNROLL for (int j = 0; j < M; ++j) z[j] = keep(z[j] - shift[j]);
            each_product<P, K>([&](int at, int a, int b) GF_LAMBDA {
                into[at] = a ? fused(z[a - 1], z[b - 1], into[at]) : into[at] + z[b - 1];
            });
        };
        const Index rest = rows.size() % LANES;
        const auto all = [](Vec z) { return z; };
        Index i = rows.begin;
        if constexpr (M == 2) {  // so few sums that each addition would wait for the one before
            for (; i + 2 * LANES <= rows.end; i += 2 * LANES)
                add_rows(i, sums, all), add_rows(i + LANES, others, all);
            GF_UNROLL for (int at = 0; at < ENTRIES; ++at) sums[at] += others[at];
        }
        for (; i + LANES <= rows.end; i += LANES) add_rows(i, sums, all);
        if (rest) {  // the last vector overlaps rows that are already counted
            const VecMask fresh = lane_numbers() >= double(LANES - rest);
            add_rows(rows.end - LANES, sums, [&](Vec z) { return fresh ? z : Vec{}; });
        }
        alignas(64) double totals[round_up(ENTRIES, LANES)];
        sum_lanes<ENTRIES>(sums, totals);
        each_product<P, K>([&](int at, int a, int b)
                               GF_LAMBDA { to.lo[least(a, P + 1) * (M + 1) + b] += totals[at]; });
    }

    template <int COUNT>
    static GF_INLINE void sum_lanes(const Vec* sums, double* totals) {
        store(totals, lane_sums<(COUNT < LANES ? COUNT : LANES)>(sums));
        if constexpr (COUNT > LANES) sum_lanes<COUNT - LANES>(sums + LANES, totals + LANES);
    }

    const Rows& rows_;
    const Index p_, k_;
    const double* const shift_;
};

}  // namespace GF_TARGET
}  // namespace gramfit
