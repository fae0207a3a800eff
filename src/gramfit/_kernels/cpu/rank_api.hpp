// The kernel's steps for wide designs and for rank: one table per instruction set.
#pragma once

#include "api.hpp"

namespace gramfit {

// Past this size, LAPACK finds singular values sooner than Jacobi's method does.
constexpr Index JACOBI_SIZE = 8;

// `Backend.pivots`' arguments and results, in C order. The results arrive zeroed.
struct Pivoting {
    const double *columns, *lengths, *floors;
    double cancelled;
    Index fits, p, rows;
    Index* chosen;
    double *sizes, *coef, *final_floors;
};

struct RankKernel {
    // Minimum-norm or ridge fits of n < p rows with no weights or intercept, up to Detail::COEF and
    // without `null`. One that it declines is ILL_CONDITIONED. If `out.factor` is given, it gets
    // the n × n factor of XXᵀ.
    void (*fit_rows)(const Problem&, const Spec&, const Solutions&, int threads);
    void (*pivots)(const Pivoting&, int threads);
    // Of finite square matrices up to JACOBI_SIZE, in C order. Largest first.
    void (*singular_values)(const double* matrices, Index count, Index size, double* out);
};

}  // namespace gramfit
