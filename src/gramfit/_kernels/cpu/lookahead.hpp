// Prefetch the next block's memory while the arithmetic runs on this one. Without it the memory
// bus would idle during the arithmetic, and the reverse.
#pragma once

#include "work.hpp"

namespace gramfit {
inline namespace GF_TARGET {

// The hardware prefetches only so far within one page, so one core reads up to twice as fast from
// several pages at once. The memory is therefore cut into runs, which are walked side by side.
class Lookahead {
  public:
    // The state of the walk, in registers while one loop lasts. That loop calls `fetch` each turn.
    class Loop {
      public:
        GF_INLINE explicit Loop(Lookahead& ahead)
            : ahead_(ahead), ways_(ahead.ways_), step_(ahead.step_), way_(ahead.way_),
              offset_(ahead.offset_) {}
        GF_INLINE ~Loop() {
            ahead_.way_ = way_, ahead_.offset_ = offset_;
            if (offset_ >= ahead_.length_) ahead_.take_runs();
        }
        GF_INLINE void fetch() {
            __builtin_prefetch(ahead_.runs_[way_] + offset_, 0, 2);
            if (++way_ == ways_) way_ = 0, offset_ += step_;
        }

      private:
        Lookahead& ahead_;
        Index ways_, step_, way_, offset_;
    };

    Lookahead() { rest(); }

    void add(const View& view, Index rows, Index width) {
        if (!view.data || rows <= 0 || width <= 0) return;
        const Index size = view.single ? 4 : 8, across = width > 1 ? view.column_stride : size;
        if (across < 0 || view.row_stride <= 0) return;
        const Index down = view.row_stride, span = rows * down, row = (width - 1) * across + size;
        Region& region = regions_[count_++];
        if (across > down && width > 1) region = {view.data, span, across, width};
        else if (down > row + 128) region = {view.data, row, down, rows};
        else region = {view.data, least(span, PAGE), PAGE, pieces(span, PAGE)};
        bytes_ += region.length * region.runs, left_ += region.runs;
    }

    // Spread the fetching over about this many turns, at a cache line a turn or less.
    GF_INLINE void spread(Index turns) {
        if (count_ == 0) return;
        step_ = least(64, pieces(bytes_ + bytes_ / 4, turns));
        take_runs();
    }

  private:
    static constexpr Index PAGE = 4096, MOST_WAYS = 10;

    GF_INLINE void rest() {
        runs_[0] = reinterpret_cast<const char*>(this);
        ways_ = length_ = 1, step_ = way_ = offset_ = 0;
    }

    __attribute__((noinline)) void take_runs() {
        if (left_ == 0) return rest();
        ways_ = pieces(left_, pieces(left_, MOST_WAYS));
        left_ -= ways_, way_ = offset_ = length_ = 0;
        for (Index i = 0; i < ways_; ++i) {
            Region& region = regions_[current_];
            runs_[i] = region.start, length_ = most(length_, region.length);
            region.start += region.gap;
            if (--region.runs == 0) ++current_;
        }
    }

    // `runs` runs of `length` bytes, which start `gap` apart.
    struct Region {
        const char* start;
        Index length, gap, runs;
    } regions_[4];
    int count_ = 0, current_ = 0;
    Index bytes_ = 0, left_ = 0;  // in all regions; runs not yet taken
    const char* runs_[MOST_WAYS];
    Index ways_, length_, step_, way_, offset_;
};

}  // namespace GF_TARGET
}  // namespace gramfit
