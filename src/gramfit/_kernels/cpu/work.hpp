// Scratch memory and threads, as the kernel uses them.
#pragma once

#include "api.hpp"
#include "simd.hpp"

namespace gramfit {
inline namespace GF_TARGET {

GF_INLINE Index least(Index a, Index b) { return a < b ? a : b; }
GF_INLINE Index most(Index a, Index b) { return a > b ? a : b; }
GF_INLINE constexpr Index pieces(Index count, Index size) { return (count + size - 1) / size; }
GF_INLINE constexpr Index round_up(Index count, Index size) { return pieces(count, size) * size; }

// The longest chain of plain additions: BLOCK_ROWS of _core/solve/tolerances.py.
constexpr Index CHAIN = 128;

struct Span {
    Index begin, end;

    GF_INLINE Index size() const { return end - begin; }
    GF_INLINE bool has(Index i) const { return begin <= i && i < end; }
};

// Calls visit with `count`, from 1 to MOST, as a compile-time constant.
template <int MOST, class Visit>
GF_INLINE void with_constant(Index count, Visit visit) {
    if constexpr (MOST > 1) {
        if (count < MOST) return with_constant<MOST - 1>(count, visit);
    }
    visit(std::integral_constant<int, MOST>{});
}

template <class T>
GF_INLINE void fill(T* to, Index count, T value) {
    for (Index i = 0; i < count; ++i) to[i] = value;
}

// Uninitialised, aligned values. Up to LOCAL of them lie on the stack, since a small fit takes
// little longer than a few allocations.
template <class T, Index LOCAL = 512>
class Buffer {
  public:
    explicit Buffer(Index count)
        : data_(count <= ON_STACK ? local_ : static_cast<T*>(allocate(count * Index(sizeof(T))))) {}
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;
    ~Buffer() {
        if (data_ != local_) release(data_);
    }
    operator T*() const { return data_; }

  private:
#ifdef __SANITIZE_ADDRESS__
    static constexpr Index ON_STACK = -1;  // so that an overrun is seen
#else
    static constexpr Index ON_STACK = LOCAL;
#endif
    alignas(64) T local_[LOCAL];
    T* data_;
};

// Work is counted in multiply-adds. A thread costs about this much to start, on a core that was
// asleep, and to join.
constexpr Index THREAD_WORK = 4000000;

// Asking for the limit takes a system call, which a small job would notice. `work` may fall short
// of the truth by the cost of an exact pass.
GF_INLINE int threads_for(double work, int threads) {
    return threads != ANY_THREADS ? threads : work < THREAD_WORK / 8 ? 1 : thread_limit();
}

// task(0 .. count - 1), on as many of `threads` as `work` pays for.
template <class Task>
GF_INLINE void parallel(Index count, double work, int threads, const Task& task) {
    if (work < double(threads) * THREAD_WORK) threads = int(work / THREAD_WORK);
    if (threads <= 1 || count <= 1) {
        for (Index i = 0; i < count; ++i) {
            if (i) checkpoint(work / double(count));
            task(i);
        }
    } else {
        const auto step = [&](Index i) { task(i), checkpoint(work / double(count)); };
        const auto call = [](const void* context, Index i) {
            (*static_cast<decltype(&step)>(context))(i);
        };
        run_tasks(count, threads, call, &step);
    }
}

// task(begin, end) over ranges that cover `count` items of `work` each.
template <class Task>
GF_INLINE void parallel_ranges(Index count, double work, int threads, const Task& task) {
    const Index size = most(1, Index(THREAD_WORK / 4 / work));
    parallel(pieces(count, size), work * double(count), threads,
             [&](Index i) { task(i * size, least(count, (i + 1) * size)); });
}

}  // namespace GF_TARGET
}  // namespace gramfit
