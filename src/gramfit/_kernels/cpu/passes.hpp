// A pass over all the rows of one fit, split into tasks.
//
// The segments of rows depend on the shape alone, and their sums are added in order, so the result
// does not depend on the number of threads.
#pragma once

#include "block.hpp"
#include "strips.hpp"

namespace gramfit {
inline namespace GF_TARGET {

// Roughly, in multiply-adds. Reading a number from memory costs about as much as eight.
GF_INLINE double row_work(const Spec& spec) {
    const double q = double(spec.p + 1), k = double(spec.k);
    return q * (q / 2 + k) + 8 * (q + k);
}

GF_INLINE Index sums_size(const Spec& spec) { return (spec.p + 2) * (spec.p + 1 + spec.k); }

// A task takes one segment of the rows, and makes one patch of their sums.
class Summation {
  public:
    Summation(Pass pass, const Rows& rows, const Spec& spec, Sums<double>& sums,
              const DoubleDouble<double>* beta)
        : pass_(pass), rows_(rows), spec_(spec), sums_(sums), beta_(beta), q_(spec.p + 1),
          m_(q_ + spec.k), by_strips_(pass == Pass::FAST && Strips::suits(spec)),
          width_(most(PANEL, q_)), slicing_(spec) {}

    void run(int threads) {
        const Index segments = count_segments();
        if (by_strips_) slicing_.offer(pieces(threads, segments));
        const Index patches = count_patches();
        if (segments * patches == 1) {
            sums_.nobs = double(sum_patch(0, {0, rows_.n}, sums_.hi, sums_.lo));
            return;
        }
        const Index size = round_up(sums_size(spec_) + 8, 8);  // segments share no cache line
        const Index length = round_up(pieces(rows_.n, segments), 32);
        const Buffer<double, 8> others((segments - 1) * 2 * size);
        const Buffer<Index, 64> live(segments);
        const auto own = [&](Index segment) { return others + (segment - 1) * 2 * size; };
        const double work = row_work(spec_) * double(rows_.n) * (pass_ == Pass::FAST ? 1 : 2);
        parallel(segments * patches, work, threads, [&](Index task) {
            const Index segment = task / patches, patch = task % patches;
            const Span rows{segment * length, least(rows_.n, (segment + 1) * length)};
            const Index count = segment ? sum_patch(patch, rows, own(segment), own(segment) + size)
                                        : sum_patch(patch, rows, sums_.hi, sums_.lo);
            if (patch == 0) live[segment] = count;
        });
        sums_.nobs = double(live[0]);
        for (Index segment = 1; segment < segments; ++segment) {
            add_segment(own(segment), own(segment) + size);
            sums_.nobs += double(live[segment]);
        }
    }

  private:
    static constexpr Index PANEL = 96;       // responses in one task
    static constexpr Index FAST_CHAIN =
        64;  // blocks added plainly before moving into a double-double

    Index count_patches() const {
        if (by_strips_) return slicing_.patches();
        return spec_.k <= width_ ? 1 : pieces(spec_.k, width_);
    }

    // A power of two, which shares out evenly.
    Index count_segments() const {
        const double work = row_work(spec_) * double(rows_.n);
        if (work < (pass_ == Pass::FAST ? 2 : 1) * THREAD_WORK) return 1;
        // Each segment keeps its own sums: about 12 MB in all, or an eighth of a byte for each
        // number read. Clearing and adding them costs about as much as 256 rows of a fast pass.
        const Index affordable = most(12 << 20, rows_.n * m_ / 8) / (16 * sums_size(spec_));
        const Index long_enough = rows_.n / (pass_ == Pass::EXACT ? 512 : 2048);
        const Index patches = count_patches(), fewest = patches == 1 && rows_.n >= 512 ? 2 : 1;
        const Index wanted = least(pieces(64, patches), Index(work / (THREAD_WORK / 4)));
        const Index limit = most(fewest, least(wanted, least(affordable, long_enough)));
        Index segments = 1;
        while (2 * segments <= limit) segments *= 2;
        return segments;
    }

    Index sum_patch(Index patch, Span rows, double* hi, double* lo) const {
        if (by_strips_) {
            Strips strips(rows_, spec_, slicing_.patch(patch), sums_);
            return sum_blocks(strips, rows, hi, lo);
        }
        const Panel panel{q_, patch * width_, least(width_, spec_.k - patch * width_)};
        Block block(pass_, rows_, panel, sums_, beta_, spec_.k);
        return sum_blocks(block, rows, hi, lo);
    }

    // Returns how many of the rows have positive weight.
    template <class Blocks>
    Index sum_blocks(Blocks& blocks, Span rows, double* hi, double* lo) const {
        const Patch patch = blocks.patch();
        const Target target{hi, lo, m_, patch.columns.end};
        const Index step = blocks.capacity();
        // A tile on the diagonal also adds to the entries just below it.
        each_entry(patch, LANES, [=](Index at) { hi[at] = lo[at] = 0; });
        const double work = double(step * (patch.rows.end - patch.rows.begin + 8) *
                                   (patch.columns.end - patch.columns.begin));
        Index live = 0, chain = 0;
        for (Index top = rows.begin; top < rows.end; top += step) {
            const Index next = top + step;
            Lookahead ahead;
            if (next < rows.end && rows_.n * m_ > 32768)  // less than that is likely in cache
                look_at(ahead, next, least(step, rows.end - next), patch);
            live += blocks.add(top, least(step, rows.end - top), target, ahead);
            if (next < rows.end) checkpoint(work);
            if (pass_ != Pass::FAST || (next < rows.end && ++chain % FAST_CHAIN)) continue;
            each_entry(patch, 0, [=](Index at) {
                const DoubleDouble<double> sum = two_sum(hi[at], lo[at]);
                hi[at] = sum.hi, lo[at] = sum.lo;
            });
        }
        return live;
    }

    void look_at(Lookahead& ahead, Index top, Index count, const Patch& patch) const {
        const auto add = [&](const View& view, Index origin, Index begin, Index end) {
            ahead.add(moved(view, 0, top, most(0, begin - origin)), count,
                      end - most(begin, origin));
        };
        const auto [left, right] = patch;
        add(rows_.X, 1, left.begin, least(least(left.end, right.begin), q_));
        add(rows_.X, 1, right.begin, least(right.end, q_));
        add(rows_.Y, q_, right.begin, right.end);
        add(rows_.weights, 0, 0, 1);
    }

    void add_segment(const double* own_hi, const double* own_lo) const {
        double *const hi = sums_.hi, *const lo = sums_.lo;
        each_entry({{0, q_ + 1}, {pass_ == Pass::RESIDUAL ? q_ : 0, m_}}, 0, [=](Index at) {
            const auto sum =
                DoubleDouble<double>{hi[at], lo[at]} + DoubleDouble<double>{own_hi[at], own_lo[at]};
            hi[at] = sum.hi, lo[at] = sum.lo;
        });
    }

    // The entries of the patch, down to `below` under the diagonal.
    template <class Visit>
    GF_INLINE void each_entry(const Patch patch, Index below, Visit visit) const {
        for (Index i = patch.rows.begin, m = m_; i < patch.rows.end; ++i)
            for (Index j = most(patch.columns.begin, i - below); j < patch.columns.end; ++j)
                visit(i * m + j);
    }

    const Pass pass_;
    const Rows& rows_;
    const Spec& spec_;
    Sums<double>& sums_;
    const DoubleDouble<double>* const beta_;
    const Index q_, m_;
    const bool by_strips_;
    const Index width_;
    Slicing slicing_;
};

// Fill `sums.hi`, `sums.lo` and `sums.nobs`, in the scaling that `sums` holds. A residual pass
// takes the coefficients `beta`.
inline void sum_all(Pass pass, const Rows& rows, const Spec& spec, Sums<double>& sums,
                    int threads, const DoubleDouble<double>* beta = nullptr) {
    Summation(pass, rows, spec, sums, beta).run(threads);
}

}  // namespace GF_TARGET
}  // namespace gramfit
