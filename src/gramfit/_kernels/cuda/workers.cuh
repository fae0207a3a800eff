// A block of threads as the small solve's Workers. Barriers are all that its members use to meet,
// so nothing depends on the width of a warp.
#pragma once

#define GF_UNROLL _Pragma("unroll")
#define GF_ROLLED _Pragma("unroll 1")

// The small solve's loops are short, but for `subtract_rows` below. Unrolling them would add half
// to the kernel's size and to the time that a first call spends compiling, and NVRTC has no switch.
// Compiled for one shape, they are unrolled entirely, which puts the solve's arrays in registers.
#ifdef GF_P
#define for GF_UNROLL for
#else
#define for GF_ROLLED for
#endif
#include "../solve/small_solve.hpp"
#undef for

// The launch gives each thread SCRATCH doubles of it. Whoever uses them syncs before writing.
extern __shared__ double shared_memory[];

namespace gramfit {

constexpr int MOST_THREADS = 192, SCRATCH = 24;

template <class T>
GF_INLINE T least(T a, T b) {
    return a < b ? a : b;
}

template <class T>
GF_INLINE T pieces(T count, T size) {
    return (count + size - 1) / size;
}

// `value`, hidden from the compiler, which would otherwise work out all that follows from it ahead
// of the enclosing loops, and run out of registers to keep it in.
GF_INLINE int afresh(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

struct Block {
    static constexpr Index strip = 96;
    const int rank = afresh(threadIdx.x), size = blockDim.x;

    GF_INLINE void sync() const { __syncthreads(); }
    GF_INLINE bool any(bool condition) const { return __syncthreads_or(condition); }
    template <class T, class Value>
    GF_INLINE void store(T* to, Index /*stride*/, Value value) const {
        *to = static_cast<T>(value);
    }
    template <class T>
    GF_INLINE T* scratch() const {
        return reinterpret_cast<T*>(shared_memory);
    }
};

// A block's threads dealt over `items`, no more than it has threads. Each item gets `lanes` of
// them, and any left over are idle.
struct Split {
    int items, lanes, item, lane;

    GF_INLINE Split(const Block& workers, int count, Index most_lanes)
        : items(count), lanes(int(least<Index>(workers.size / count, most_lanes))),
          item(workers.rank % count), lane(workers.rank / count) {}
    GF_INLINE bool works() const { return lane < lanes; }
};

// Leave in lane 0 each item's totals over its lanes, by a fixed tree of at most eight levels.
template <class Number, int COUNT>
GF_INLINE void add_lanes(const Block& workers, const Split& split, Number (&values)[COUNT]) {
    constexpr int PITCH = COUNT | 1;  // odd, so that neighbours use different banks
    static_assert(PITCH * sizeof(Number) <= 2 * SCRATCH * sizeof(double), "half the block writes");
    Number* const scratch = workers.scratch<Number>();
    for (int live = split.lanes; live > 1;) {
        const int half = (live + 1) / 2, slot = workers.rank - half * split.items;
        workers.sync();
        if (split.lane >= half && split.lane < live) {
            GF_UNROLL for (int i = 0; i < COUNT; ++i) scratch[slot * PITCH + i] = values[i];
        }
        workers.sync();
        if (split.lane + half < live) {
            GF_UNROLL for (int i = 0; i < COUNT; ++i)
                values[i] = values[i] + scratch[workers.rank * PITCH + i];
        }
        live = half;
    }
}

// A long sum is shared out, and its total left with the first thread.
template <class Add>
GF_INLINE double add_up(const Block& workers, Index begin, Index end, double zero, Add add) {
    const Split split(workers, 1, larger<Index>((end - begin) / 8, 1));
    double sum[1] = {zero};
    GF_ROLLED for (Index i = split.works() ? begin + split.lane : end; i < end; i += split.lanes)
        sum[0] = add(i, sum[0]);
    add_lanes(workers, split, sum);
    return sum[0];
}

// The small solve's cubic work. Its operands come from the L2 cache once a fit outgrows shared
// memory, so many loads must be in flight: the loop is unrolled, and a long, narrow update is
// shared out by rows too. Either way, member c % size writes row[c].
template <class Number>
GF_INLINE void subtract_rows(const Block& workers, Number* row, const Number* by,
                             const Number* rows, Index stride, Index count, Index width) {
    using A = Arithmetic<Number>;
    [[maybe_unused]] constexpr int AT_ONCE = A::exact ? 2 : 8;
    for (int first = 0; first < int(width); first += workers.size) {
        const Split split(workers, least(workers.size, int(width) - first),
                          larger<Index>(count / 8, 1));
        const int c = first + split.item;
        const int turns = split.works() ? pieces(int(count) - split.lane, split.lanes) : 0;
        if (split.lanes > 1) workers.sync();
        Number value[1] = {split.lane == 0 ? row[c] : Number{}};
        _Pragma("unroll AT_ONCE") for (int turn = 0; turn < turns; ++turn) {
            const int j = split.lane + turn * split.lanes;
            value[0] = A::less_product(value[0], by[j], rows[j * stride + c]);
        }
        add_lanes(workers, split, value);
        if (split.lane == 0) row[c] = value[0];
    }
}

}  // namespace gramfit
