// A fit to every group of rows: sort the row numbers by group, then gather and fit one at a time.
#pragma once

#include "adaptive.hpp"
#include "lanes.hpp"

namespace gramfit {
inline namespace GF_TARGET {

// The rows of group g, in their own order, are order[starts[g] .. starts[g + 1] - 1].
class Sorted {
  public:
    Sorted(const Groups& groups, Index n) : starts(groups.count + 2), order(n + AHEAD) {
        // Each group's cursor ends where the next group starts, which is one place further on.
        Index* const cursor = starts + 1;
        fill<Index>(starts, groups.count + 2, 0);
        for (Index i = 0; i < n; ++i)
            if (groups.has(groups.labels[i])) ++cursor[groups.labels[i] + 1];
        for (Index g = 0; g < groups.count; ++g) cursor[g + 1] += cursor[g];
        fill<Index>(order + cursor[groups.count], AHEAD, 0);
        for (Index i = 0; i < n; ++i) {
            const Index label = groups.labels[i], soon = groups.labels[least(i + AHEAD, n - 1)];
            if (groups.has(soon)) __builtin_prefetch(order + cursor[soon], 1);
            if (groups.has(label)) order[cursor[label]++] = i;
        }
    }

    // How many rows early their memory is asked for. `order` is padded by as many.
    static constexpr Index AHEAD = 24;
    const Buffer<Index, 8> starts, order;
};

// Copy `count` rows of `width` columns.
template <class T>
GF_OUTLINE void gather_as(const View view, const Index* order, Index count, Index width,
                          double* to) {
    const Index last = (width - 1) * view.column_stride;
    for (Index i = 0; i < count; ++i, to += width) {
        const char* const soon = view.data + order[i + Sorted::AHEAD] * view.row_stride;
        const char* const from = view.data + order[i] * view.row_stride;
        __builtin_prefetch(soon), __builtin_prefetch(soon + last);
        for (Index j = 0; j < width; ++j) to[j] = read<T>(from + j * view.column_stride);
    }
}

// The same columns, as a View of the copy.
GF_OUTLINE inline View gather(const View& view, const Index* order, Index count, Index width,
                              double* to, int threads) {
    if (!view.data) return view;
    parallel_ranges(count, 32.0 * double(width + 2), threads, [&](Index begin, Index end) {
        double* const own = to + begin * width;
        if (view.single) gather_as<float>(view, order + begin, end - begin, width, own);
        else gather_as<double>(view, order + begin, end - begin, width, own);
    });
    return {reinterpret_cast<const char*>(to), 0, 8 * width, 8, false};
}

// use(rows) with the rows of group g side by side. Rows that lie together already are not copied.
template <class Use>
GF_INLINE void with_group(const Rows& all, const Spec& spec, const Sorted& sorted, Index g,
                          int threads, const Use& use) {
    const Index* const order = sorted.order + sorted.starts[g];
    const Index n = sorted.starts[g + 1] - sorted.starts[g], p = spec.p, k = spec.k;
    const bool together = n > 0 && order[n - 1] - order[0] == n - 1;
    const Buffer<double, 2048> memory(together ? 0 : n * (p + k + 1));
    const auto take = [&](const View& view, Index width, Index at) {
        return together ? moved(view, 0, order[0])
                        : gather(view, order, n, width, memory + at * n, threads);
    };
    static constexpr double NOTHING = 0;
    const View blank{reinterpret_cast<const char*>(&NOTHING), 0, 0, 0, false};
    use(n ? Rows{take(all.X, p, 0), take(all.Y, k, p), take(all.weights, 1, p + k), n}
          : Rows{blank, blank, blank, 1});
}

}  // namespace GF_TARGET
}  // namespace gramfit
