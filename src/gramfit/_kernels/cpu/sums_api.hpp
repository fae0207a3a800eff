// The kernel's entry points for sums that outlive one fit: a Gram's, a fold's, a penalised fit's.
#pragma once

#include "api.hpp"

namespace gramfit {

struct Direct {
    const double *matrix, *lengths, *norms, *reach;
};

// `n` rows of `p` sparse columns, in order within a row, beside `d` dense ones that are already
// scaled. `words` is (3, p + 2, m), laid out as Sums, and `places` are the dense columns' in it.
struct SparseRows {
    const Index* starts;
    const int* columns;
    const double *values, *scale, *dense, *shift;
    const double *weights, *roots;  // or null; a root is the power of two at or below √weight
    const Index* places;
    double *words, *scratch;  // zeros; the second has three for each of (p + 1 + 2d)·p/2 totals
    double* row;              // room for 2d + p numbers
    Index* visits;            // p zeros
    double row_scale;
    Index n, p, d, m;
};

// Each takes and fills a batch in C order. A Spec gives the shapes, and a matrix has `rows` × `m`.
struct SumsKernel {
    void (*triple_pass)(const Problem&, const Spec&, const TripleSums& out, int threads);
    void (*merge)(const TripleSums& a, const TripleSums& b, const TripleSums& out, Index fits,
                  Index rows, Index m);
    void (*reweight)(const TripleSums&, const double* by, const TripleSums& out, Index fits,
                     Index rows, Index m);
    // One fit to `spec.p` of the `p` columns. False unless it is OK and has all its digits.
    bool (*solve_columns)(const TripleSums&, Index p, const Index* columns, double ridge,
                          const Spec&, const Solutions&);
    // Each of the Problem's fits gets a run of exact sums, one a group.
    void (*grouped)(const Problem&, const Groups&, const Spec&, const TripleSums&, int threads);
    void (*solve_fast)(const SumsBatch&, Index fits, const Spec&, const Solutions&, int threads);
    // `beta` is (q, k, 2) for each fit, and `hi` and `lo` are (q + 1, k), in the sums' scaling.
    void (*residuals)(const Problem&, const Spec&, const SumsBatch& scaling, const double* beta,
                      double* hi, double* lo, int threads);
    // One response, and the same times the weights. False unless `coef` keeps the promise.
    bool (*direct)(const Direct&, const View& X, const double* y, const double* weighted, Index n,
                   const Spec&, double* coef);
    void (*sparse)(const SparseRows&);
};

}  // namespace gramfit
