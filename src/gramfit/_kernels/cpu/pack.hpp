// Copy a block of rows, in any layout and either dtype, into scaled and shifted columns of doubles.
#pragma once

#include "work.hpp"

namespace gramfit {
inline namespace GF_TARGET {

// The rows of one fit.
struct Rows {
    View X, Y, weights;
    Index n;
};

GF_INLINE View moved(View view, Index fit, Index row, Index column = 0) {
    if (view.data)
        view.data += fit * view.fit_stride + row * view.row_stride + column * view.column_stride;
    return view;
}

GF_INLINE Rows rows_of(const Problem& problem, Index fit) {
    return {moved(problem.X, fit, 0), moved(problem.Y, fit, 0), moved(problem.weights, fit, 0),
            problem.n};
}

GF_INLINE double value_at(const View& view, Index row, Index column = 0) {
    const char* at = view.data + row * view.row_stride + column * view.column_stride;
    return view.single ? read<float>(at) : read<double>(at);
}

// Column j goes to to[j * stride ...] as x * scale[j] - shift[j].
struct Packing {
    double* to;
    Index stride;
    const double *scale, *shift;
};

// Rows of at least LANES neighbouring values. The last group of columns overlaps the one before.
template <class T>
GF_INLINE void pack_transposed(const View view, Index rows, Index width, const Packing out) {
    // Whole cache lines of each column at a time, while reading the rows in their own order.
    const Index band = width > 32 ? 8 : 32;
    for (Index top = 0; top < rows; top += band) {
        const Index bottom = least(rows, top + band);
        for (Index next = 0; next < width; next += LANES) {
            const Index j = least(next, width - LANES);
            const Vec scale = load(out.scale + j), shift = -load(out.shift + j);
            const char* from = view.data + top * view.row_stride + j * Index(sizeof(T));
            for (Index i = top; i < bottom; i += LANES, from += LANES * view.row_stride) {
                Vec tile[LANES];
                GF_UNROLL for (int l = 0; l < LANES; ++l)
                    tile[l] = fused(load_as<T>(from + l * view.row_stride), scale, shift);
                transpose(tile);
                GF_UNROLL for (int l = 0; l < LANES; ++l)
                    store(out.to + (j + l) * out.stride + i, tile[l]);
            }
        }
    }
}

// Gapless rows of WIDTH values, a power of two below LANES.
template <class T, int WIDTH>
GF_INLINE void pack_interleaved(const View view, Index rows, const Packing out) {
    Vec scale[WIDTH], shift[WIDTH];
    for (int j = 0; j < WIDTH; ++j) scale[j] = splat(out.scale[j]), shift[j] = splat(-out.shift[j]);
    for (Index i = 0; i < rows; i += LANES) {
        Vec mixed[WIDTH], sorted[WIDTH];
        GF_UNROLL for (int j = 0; j < WIDTH; ++j)
            mixed[j] = load_as<T>(view.data + (i * WIDTH + j * LANES) * Index(sizeof(T)));
        GF_UNROLL for (int round = 1; round < WIDTH; round *= 2) {
            GF_UNROLL for (int j = 0; j < WIDTH / 2; ++j) {
                sorted[j] = shuffled<Alternate<0>>(mixed[2 * j], mixed[2 * j + 1]);
                sorted[WIDTH / 2 + j] = shuffled<Alternate<1>>(mixed[2 * j], mixed[2 * j + 1]);
            }
            GF_UNROLL for (int j = 0; j < WIDTH; ++j) mixed[j] = sorted[j];
        }
        GF_UNROLL for (int j = 0; j < WIDTH; ++j)
            store(out.to + j * out.stride + i, fused(mixed[j], scale[j], shift[j]));
    }
}

template <class T>
GF_INLINE void pack_columns(const View view, Index rows, Index width, const Packing out) {
    const Index step = view.row_stride;
    for (Index j = 0; j < width; ++j) {
        const Vec scale = splat(out.scale[j]), shift = splat(-out.shift[j]);
        const char* from = view.data + j * view.column_stride;
        double* to = out.to + j * out.stride;
        if (step == sizeof(T)) {
            for (Index i = 0; i < rows; i += LANES)
                store(to + i, fused(load_as<T>(from + i * Index(sizeof(T))), scale, shift));
            continue;
        }
        for (Index i = 0; i < rows; i += LANES) {
            const char* at = from + i * step;
            const Vec x = from_lanes([&](int l) GF_LAMBDA { return double(read<T>(at + l * step)); });
            store(to + i, fused(x, scale, shift));
        }
    }
}

template <class T>
void pack_as(const View& view, Index rows, Index padded, Index width, const Packing& out) {
    constexpr Index SIZE = sizeof(T);
    const Index whole = rows - rows % LANES;
    const bool by_rows = view.column_stride == SIZE, gapless = by_rows && view.row_stride == width * SIZE;
    if (by_rows && width >= LANES) pack_transposed<T>(view, whole, width, out);
    else if (LANES > 2 && gapless && width == 2) pack_interleaved<T, 2>(view, whole, out);
    else if (LANES > 4 && gapless && width == 4) pack_interleaved<T, 4>(view, whole, out);
    else pack_columns<T>(view, whole, width, out);
    for (Index j = 0; j < width && whole < padded; ++j) {
        double* to = out.to + j * out.stride;
        for (Index i = whole; i < padded; i += LANES) store(to + i, Vec{});
        for (Index i = whole; i < rows; ++i)
            to[i] = fused(value_at(view, i, j), out.scale[j], -out.shift[j]);
    }
}

// Pack `rows` rows of `width` columns, followed by zeros up to `padded`, a multiple of LANES.
GF_INLINE void pack(const View& view, Index rows, Index padded, Index width, const Packing& out) {
    if (view.single) pack_as<float>(view, rows, padded, width, out);
    else pack_as<double>(view, rows, padded, width, out);
}

// The memory of the next block, handed out in stretches for the arithmetic on this one to
// prefetch. Without it the memory bus would idle while the arithmetic runs, and the reverse.
class Lookahead {
  public:
    struct Stretch {
        const char* at;
        Index step;  // bytes for each turn of the loop
    };

    void add(const View& view, Index rows, Index width) {
        if (!view.data || rows <= 0 || width <= 0) return;
        const Index size = view.single ? 4 : 8, across = width > 1 ? view.column_stride : size;
        if (across < 0 || view.row_stride <= 0) return;
        const bool by_rows = across <= view.row_stride;
        const Index length = by_rows ? (width - 1) * across + size : rows * view.row_stride;
        Region& region = regions_[count_++];
        if (!by_rows) region = {view.data, length, across, width};
        else if (view.row_stride <= length + 128) region = {view.data, rows * view.row_stride, 0, 1};
        else region = {view.data, length, view.row_stride, rows};
        bytes_ += region.length * region.runs;
    }

    // Spread it over about `loops` loops of `turns` turns, at a cache line a turn or less.
    void spread(Index loops, Index turns) {
        if (count_ == 0) return;
        step_ = least(64, pieces(bytes_ + bytes_ / 4, loops * turns));
        stretch_ = step_ * turns;
    }

    GF_INLINE Stretch next() {
        if (current_ == count_) return {reinterpret_cast<const char*>(this), 0};
        Region& region = regions_[current_];
        const Stretch stretch{region.start + done_, step_};
        if ((done_ += stretch_) >= region.length) {
            done_ = 0;
            if (--region.runs == 0) ++current_;
            else region.start += region.gap;
        }
        return stretch;
    }

  private:
    struct Region {
        const char* start;
        Index length, gap, runs;
    } regions_[3];
    int count_ = 0, current_ = 0;
    Index bytes_ = 0, done_ = 0, step_ = 0, stretch_ = 0;
};

}  // namespace GF_TARGET
}  // namespace gramfit
