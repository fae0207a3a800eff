// The fast pass for up to NARROW columns: tensor cores fed straight from global memory.
#pragma once

#include "tensor.cuh"

namespace gramfit {

// One warp's ZᵀWZ for Z = [X, Y, 1], in TILES × TILES tiles. It loads AHEAD tiles of rows at a
// time.
template <int TILES, int AHEAD>
class NarrowSums {
    using Tiles = double[TILES][TILES][2];
    using Columns = Sources<TILES, 8, GF_PURE>;

  public:
    GF_INLINE explicit NarrowSums(const Fit& fit) : fit(fit), choice{0, fit.p, 0, fit.k, true} {}

    // Add the GF_CHAIN rows from each of top, top + step, and so on. If they are `many`, it pays to
    // have code for whole chains.
    template <bool MANY>
    GF_INLINE void add(Index top, Index bottom, Index step) {
        Columns sources(fit, choice, lane.g, top + lane.t, 4);
        Source weights(fit.weights(), top + lane.t, 4, fit.is_weighted());
        const auto load = [&](Raw& to, bool wanted) {
            sources.load(to.z, wanted), to.weight = weights.peek(wanted), weights.skip();
        };
        GF_ROLLED for (; top < bottom; top += step) {
            Tiles sum = {};
            const int rows = int(least<Index>(GF_CHAIN, bottom - top));
            Raw raw[AHEAD];
            if (MANY && rows == GF_CHAIN) {
                // The loads run ahead of the products. The barrier keeps the compiler from
                // reordering them.
                GF_UNROLL for (int u = -AHEAD; u < GF_CHAIN / 4; ++u) {
                    Row row;
                    if (u >= 0) row = widened(sources, raw[u % AHEAD], true);
                    if (u + AHEAD < GF_CHAIN / 4) load(raw[(u + AHEAD) % AHEAD], true);
                    if (u >= 0) multiply(row, sum);
                    __syncwarp();
                }
            } else {
                GF_ROLLED for (int r = 0; r < rows; r += 4 * AHEAD) {
                    const int left = rows - r - lane.t;
                    GF_UNROLL for (int u = 0; u < AHEAD; ++u) load(raw[u], 4 * u < left);
                    GF_UNROLL for (int u = 0; u < AHEAD; ++u)
                        multiply(widened(sources, raw[u], 4 * u < left), sum);
                }
            }
            sources.skip((step - GF_CHAIN) / 4), weights.skip((step - GF_CHAIN) / 4);
            GF_UNROLL for (int i = 0; i < TILES; ++i)
                GF_UNROLL for (int j = i; j < TILES; ++j)
                    total[i][j][0] += sum[i][j][0], total[i][j][1] += sum[i][j][1];
        }
        if (fit.is_weighted() && lane.g == 0 && live) atomicAdd(fit.live_rows(), Bits(live));
    }

    // `take(place, total, turn)` for each total that is wanted. So many WARPS take turns, in order.
    template <int WARPS, class Take>
    GF_INLINE void keep(const Destination& to, Take take) const {
        int places[TILES][TILES][2];
        GF_UNROLL for (int i = 0; i < TILES; ++i) {
            GF_UNROLL for (int j = 2 * i; j < 2 * TILES; ++j) {
                const int a = 8 * i + lane.g, b = j / 2 * 8 + 2 * lane.t + j % 2;
                places[i][j / 2][j % 2] =
                    a <= b ? to.place(choice.number(fit, a), choice.number(fit, b)) : -1;
            }
        }
        GF_ROLLED for (int turn = 0; turn < WARPS; ++turn) {
            if (turn == lane.warp % WARPS) {
                GF_UNROLL for (int i = 0; i < TILES; ++i) {
                    GF_UNROLL for (int j = 2 * i; j < 2 * TILES; ++j) {
                        const int at = places[i][j / 2][j % 2];
                        if (at >= 0) take(at, total[i][j / 2][j % 2], turn);
                    }
                }
            }
            if (WARPS > 1) __syncthreads();
        }
    }

  private:
    struct Raw {
        Bits z[TILES], weight;
    };
    struct Row {
        double z[TILES], weight;
    };

    // A row of zero weight may hold anything, so it becomes zeros.
    GF_INLINE Row widened(const Columns& sources, const Raw& raw, bool counts) {
        Row row;
        if (fit.is_weighted()) {
            row.weight = scaled_weight(widen(fit.weights().kind, raw.weight));
            live += counts = row.weight != 0;
        }
        GF_UNROLL for (int j = 0; j < TILES; ++j)
            row.z[j] = counts ? sources.value(j, raw.z[j]) : 0;
        return row;
    }

    GF_INLINE void multiply(const Row& row, Tiles& sum) const {
        const auto left = [&](int i) {
            return fit.is_weighted() ? row.z[i] * row.weight : row.z[i];
        };
        GF_UNROLL for (int i = 0; i < TILES; i += 2) {
            GF_UNROLL for (int j = i; j < TILES; ++j) {
                if (i + 1 < TILES) mma(sum[i][j], sum[i + 1][j], left(i), left(i + 1), row.z[j]);
                else mma(sum[i][j], left(i), row.z[j]);
            }
        }
    }

    const Fit& fit;
    const Choice choice;
    const Lane lane{};
    Tiles total = {};
    int live = 0;
};

}  // namespace gramfit
