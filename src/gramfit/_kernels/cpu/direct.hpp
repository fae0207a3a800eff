// One new response of a factorized X: `Direct` of _core/reuse/products.py.
#pragma once

#include "matrix_vector.hpp"
#include "sums_api.hpp"

namespace gramfit {
inline namespace GF_TARGET {

inline bool solve_direct(const Direct& d, const View& X, const double* y, const double* weighted,
                         Index n, const Spec& spec, double* coef) {
    const Index p = spec.p;
    const Buffer<double> cross(p);
    multiply(transposed(X), p, n, weighted, cross);
    multiply({bytes_of(d.matrix), 0, 8 * p, 8, false}, p, p, cross, coef);
    const double squares = inner(weighted, y, n), norm = square_root(squares);
    double size = squares;
    for (Index j = 0; j < p; ++j) size += d.lengths[j] * coef[j] * coef[j];
    size = square_root(size);
    const Limits& limits = spec.limits;
    bool good = norm + 1 / norm <= square_root(square_root(limits.largest_coef));
    for (Index j = 0; j < p; ++j)
        good = good && d.reach[j] * size - limits.relative * magnitude(coef[j]) * d.norms[j] <=
                           limits.absolute * norm;
    return good;
}

}  // namespace GF_TARGET
}  // namespace gramfit
