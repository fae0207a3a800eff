// Small operations on finished sums and fits. As array operations, each would be dozens or hundreds
// of launches.
#include "job.cuh"

#define for GF_ROLLED for
#include "../solve/merge.hpp"
#undef for

using namespace gramfit;

struct Merge {
    Call call;
    TripleSums a, b, out;
    double* memory;  // two Changes for each block
    Index fits, rows, m;
};

// A block for each fit.
GF_KERNEL(256, 1) merge_sums(const Merge job, Index) {
    const Block workers;
    const auto& [call, a, b, out, memory, fits, rows, m] = job;
    for (Index fit = blockIdx.x; fit < fits; fit += gridDim.x) {
        merge(workers, Totals(a, fit, rows, m), Totals(b, fit, rows, m), Totals(out, fit, rows, m),
              memory + blockIdx.x * (2 * Change::WORDS * m));
        workers.sync();
    }
}

// A row's norm, free of overflow.
GF_INLINE double norm_of(const double* row, Index count) {
    double top = 0, squares = 0;
    for (Index i = 0; i < count; ++i) top = larger(magnitude(row[i]), top);
    for (Index i = 0; i < count; ++i) {
        const double share = row[i] / (top > 0 ? top : 1);
        squares += share * share;
    }
    return top * square_root(squares);
}

struct Errors {
    Call call;
    Solutions all;
    double* errors;
    Index fits, q, k, width;
};

// `stderr` of _core/stats/inference.py, with a thread for each of its fits × q × k entries. The
// root has `width` columns, and `intercept_root` is null without an intercept.
GF_KERNEL(256, 1) standard_errors(const Errors job, Index) {
    const auto& [call, all, errors, fits, q, k, width] = job;
    const Index threads = Index(gridDim.x) * blockDim.x;
    for (Index at = Index(blockIdx.x) * blockDim.x + threadIdx.x; at < fits * q * k;
         at += threads) {
        const Index row = at / k, fit = row / q, response = fit * k + at % k;
        Index df = all.nobs[fit];
        for (Index j = 0; j < q && all.status[response] < NONFINITE; ++j)
            df -= !all.aliased[fit * q + j];
        const bool intercept = all.intercept_root && row % q == 0;
        const double length =
            norm_of(intercept ? all.intercept_root + fit * width : all.root + row * width, width);
        const double sigma = all.residual[response] / square_root(double(df));
        errors[at] = df <= 0 || all.aliased[row] ? not_a_number() : length * sigma;
    }
}
