// The sums of every window of a sequence, by additions alone and at a cost per item that does not
// depend on the window's length.
//
// The windows that end in one tile of items all hold its core: the whole tiles just before it. Each
// is a suffix, which grows backwards from the core, plus a prefix of the tile. The cores are in
// turn windows, over the much shorter sequence of the tiles' sums. A lane works on one tile.
#pragma once

#include "running.hpp"

namespace gramfit {
inline namespace GF_TARGET {

// Chains of plain additions are under twice this long, within BLOCK_ROWS of
// _core/solve/tolerances.py.
constexpr Index LONGEST_TILE = 64;
// What a tile's suffixes should fit in, unless that leaves it shorter than SHORT_TILE.
constexpr Index TILE_BYTES = 1 << 21, SHORT_TILE = 8;
// A thread's scratch memory is about as large as this many windows' results.
constexpr Index SHORTEST_RANGE = 256;

struct Tiling {
    Index window, length, tiles;
    Index whole;  // tiles in a core: one at most if they are single items, which need no table

    Tiling(const Spec& spec, Index items, Index window) : window(window) {
        const Index bytes = Running::size(Entries(spec)) * Index(sizeof(Vec));
        const Index longest = least(LONGEST_TILE, most(SHORT_TILE, TILE_BYTES / bytes));
        length = most(1, window / most(2, pieces(window, longest)));
        tiles = pieces(items, length);
        whole = length == 1 ? least(1, window - 1) : window / length - 1;
    }

    // Lane l's item is `first + l * length`; those outside the sequence count as empty.
    GF_INLINE bool reaches(Index first) const { return first + (LANES - 1) * length >= 0; }
};

// task(begin, end) over the tiles, in ranges that start at a multiple of LANES. They are long, so
// that threads write to different pages, and no thread's scratch memory outweighs its results.
template <class Task>
GF_INLINE void over_tiles(const Tiling& tiling, double item_work, int threads, const Task& task) {
    const Index share = pieces(tiling.tiles, threads > 1 ? 8 * threads : 1);
    const Index size = round_up(most(share, pieces(SHORTEST_RANGE, tiling.length)), LANES);
    const double work = item_work * double(tiling.length * tiling.tiles);
    parallel(pieces(tiling.tiles, size), work, threads,
             [&](Index i) { task(i * size, least(tiling.tiles, (i + 1) * size)); });
}

// Roughly, in multiply-adds: adding one item to Running sums.
GF_INLINE double running_work(const Spec& spec) { return 20.0 * double(Entries(spec).count); }

// Calls visit(step, suffix, prefix) for each window of the tiles from `tile` on. `states` has room
// for length + 1 states of `size` vectors: the last two hold the core, and no rows in its scaling.
// add(state, first) adds an item in each lane.
template <class Add, class Visit>
GF_INLINE void sweep(const Tiling& tiling, Index tile, Vec* states, Index size, Add add,
                     Visit visit) {
    const Index length = tiling.length, top = tile * length, oldest = top + 1 - tiling.window;
    Vec* suffix = states + (length - 1) * size;
    Vec* const prefix = suffix + size;
    for (Index first = top - tiling.whole * length - 1; first >= oldest; --first) {
        if (first - oldest < length - 1) copy(suffix - size, suffix, size), suffix -= size;
        if (tiling.reaches(first)) add(suffix, first);
    }
    for (Index step = 0; step < length; ++step) {
        add(prefix, top + step);
        visit(step, states + step * size, prefix);
    }
}

// Into the second cache, which can await more lines than the first.
GF_INLINE void fetch(const void* start, Index bytes) {
    for (Index at = 0; at < bytes; at += 64)
        __builtin_prefetch(static_cast<const char*>(start) + at, 0, 2);
    __asm__ volatile("");  // or GCC drops the call of a function that does nothing else
}

// The rows of one series, as items.
struct Series {
    const Rows& rows;
    const Spec& spec;

    Index count() const { return rows.n; }

    // Fill row[1 .. m - 1] and return the weights: NaN if negative, and 0 with zeros for no row.
    GF_OUTLINE Vec read(Vec* row, Index first, Index gap) const {
        Index at[LANES];
        GF_UNROLL for (int l = 0; l < LANES; ++l)
            at[l] = least(most(first + l * gap, 0), rows.n - 1);
        const auto column = [&](const View& view, Index j) GF_LAMBDA {
            return from_lanes([&](int l) GF_LAMBDA { return value_at(view, at[l], j); });
        };
        Vec weight =
            from_lanes([&](int l) GF_LAMBDA { return at[l] == first + l * gap ? 1.0 : 0.0; });
        if (rows.weights.data) {
            weight = weight != 0.0 ? column(rows.weights, 0) : Vec{};
            weight = weight < 0.0 ? splat(not_a_number()) : weight;
        }
        const VecMask live = weight != 0.0;
        for (Index j = 0; j < spec.p; ++j) row[1 + j] = live ? column(rows.X, j) : Vec{};
        for (Index j = 0; j < spec.k; ++j) row[1 + spec.p + j] = live ? column(rows.Y, j) : Vec{};
        return weight;
    }

    // Fetch LANES rows, if they lie side by side or in columns.
    GF_INLINE void look_ahead(Index first) const {
        const auto fetch_rows = [&](const View& view, Index width) GF_LAMBDA {
            if (!view.data) return;
            const char* const start = view.data + first * view.row_stride;
            if (view.row_stride > 8) fetch(start, LANES * least(view.row_stride, 8 * width));
            else for (Index j = 0; j < width; ++j) fetch(start + j * view.column_stride, 1);
        };
        fetch_rows(rows.X, spec.p), fetch_rows(rows.Y, spec.k), fetch_rows(rows.weights, 1);
    }

    // `spare` is room for one state.
    GF_OUTLINE void add(Summer& summer, Vec* state, Vec* /*spare*/, Index first, Index gap) const {
        summer.add_row(state, read(summer.row(), first, gap), rows.weights.data != nullptr);
    }
};

// Running sums as items, a lane's worth each.
class Table {
  public:
    Table(const Spec& spec, Index count)
        : count_(count), size_(Running::size(Entries(spec))), data_(count * size_) {}

    Index count() const { return count_; }

    GF_OUTLINE void put(const Vec* state, Index first, Index gap) {
        for (int l = 0; l < LANES && first + l * gap < count_; ++l)
            for (Index i = 0; i < size_; ++i) data_[(first + l * gap) * size_ + i] = state[i][l];
    }

    GF_OUTLINE void get(const Summer& summer, Vec* state, Index first, Index gap) const {
        summer.clear(state);
        for (int l = 0; l < LANES; ++l) {
            const Index item = first + l * gap;
            if (item < 0 || item >= count_) continue;
            for (Index i = 0; i < size_; ++i) state[i][l] = data_[item * size_ + i];
        }
    }

    void add(Summer& summer, Vec* state, Vec* spare, Index first, Index gap) const {
        get(summer, spare, first, gap);
        summer.merge(state, spare);
    }

  private:
    const Index count_, size_;
    const Buffer<double, 8> data_;
};

inline void sum_windows(const Spec& spec, const Table& items, Index window, Table& out,
                        int threads);

// The core of every tile, centred.
template <class Items>
class Cores {
  public:
    Cores(const Spec& spec, const Items& items, const Tiling& tiling, int threads)
        : items_(items), tiling_(tiling),
          table_(spec, tiling.whole > 1 && tiling.tiles > 1 ? tiling.tiles : 0) {
        if (table_.count() == 0) return;
        Table tiles(spec, tiling.tiles);
        over_tiles(tiling, running_work(spec), threads, [&](Index begin, Index end) {
            Summer summer(spec);
            const Buffer<Vec, 1> state(2 * summer.size);
            for (Index tile = begin; tile < end; tile += LANES) {
                sum_tile(summer, state, state + summer.size, tile);
                tiles.put(state, tile, 1);
            }
        });
        sum_windows(spec, tiles, tiling.whole, table_, threads);
    }

    void get(Summer& summer, Vec* state, Vec* spare, Index tile) const {
        if (tiling_.whole == 1) sum_tile(summer, state, spare, tile - 1);
        else table_.get(summer, state, tile - 1, 1);
        summer.centre(state, 0.25);
    }

  private:
    GF_OUTLINE void sum_tile(Summer& summer, Vec* state, Vec* spare, Index tile) const {
        const Index length = tiling_.length;
        summer.clear(state);
        for (Index step = 0; step < length; ++step)
            items_.add(summer, state, spare, tile * length + step, length);
    }

    const Items& items_;
    const Tiling& tiling_;
    Table table_;
};

// Calls visit(step, sums) with the Running sums of each window at a step that is `wanted`.
// `states` has room for length + 2 of them, and holds the core in number length - 1.
template <class Items, class Wanted, class Visit>
GF_OUTLINE void sweep_running(Summer& summer, const Items& items, const Tiling& tiling, Index tile,
                              Vec* states, Wanted wanted, Visit visit) {
    const Index size = summer.size, length = tiling.length;
    Vec *const core = states + (length - 1) * size, *const spare = core + 2 * size;
    summer.clear(core + size, core);
    const auto add = [&](Vec* state, Index first) {
        items.add(summer, state, spare, first, length);
    };
    sweep(tiling, tile, states, size, add, [&](Index step, Vec* suffix, const Vec* prefix) {
        if (!wanted(step)) return;
        copy(spare, prefix, size);
        summer.merge(suffix, spare);
        visit(step, suffix);
    });
}

// Item i of `out` becomes the sum of the `window` items that end at i.
inline void sum_windows(const Spec& spec, const Table& items, Index window, Table& out,
                        int threads) {
    const Tiling tiling(spec, items.count(), window);
    const Cores<Table> cores(spec, items, tiling, threads);
    over_tiles(tiling, 8 * running_work(spec), threads, [&](Index begin, Index end) {
        Summer summer(spec);
        const Index length = tiling.length;
        const Buffer<Vec, 1> states((length + 2) * summer.size);
        Vec* const core = states + (length - 1) * summer.size;
        for (Index tile = begin; tile < end; tile += LANES) {
            const auto keep = [&](Index step, const Vec* sums) {
                out.put(sums, tile * length + step, length);
            };
            cores.get(summer, core, core + summer.size, tile);
            sweep_running(summer, items, tiling, tile, states, [](Index) { return true; }, keep);
        }
    });
}

}  // namespace GF_TARGET
}  // namespace gramfit
