// The fast pass of one wide fit, around cuBLAS. Each product is over PRODUCT_ROWS rows, and the
// products are added in double-double, so that no plain chain is longer whatever order cuBLAS
// takes.
#include "job.cuh"

using namespace gramfit;

constexpr int PRODUCT_ROWS = 256, PATCH = 32;

// Entry (row, j) of Z, and its row's weight. Both are 0 past the end and where the weight is.
GF_INLINE DoubleDouble<double> entry_and_weight(const Fit& fit, Index row, Index j) {
    const double weight =
        row < fit.job.n ? scaled_weight(fit.weight(row), fit.saved().row_scale) : 0;
    if (weight == 0) return {};
    return {j ? fit.column(j)[row] * fit.scale()[j] - fit.shift()[j] : 1.0, weight};
}

// Write `blocks` blocks of rows from `top` on: ZᵀW as `left`, (blocks, m, rows), and Z as
// `right`, (blocks, rows, m). CuPy would copy an operand that was not in C order. A square patch
// is read along its rows and then down its columns, so that both writes are coalesced.
extern "C" __global__ void __launch_bounds__(MOST_THREADS)
    pack(const Job job, const Index top, const Index blocks, double* left, double* right) {
    const Block workers;
    const Fit fit = fit_of(job, 0);
    const Index m = fit.m(), rows = blocks * PRODUCT_ROWS, across = pieces<Index>(m, PATCH);
    for (Index patch = blockIdx.x; patch < pieces<Index>(rows, PATCH) * across;
         patch += gridDim.x) {
        const Index first_row = patch / across * PATCH, first_column = patch % across * PATCH;
        Bits live = 0;
        for (int cell = workers.rank; cell < PATCH * PATCH; cell += workers.size) {
            Index i = first_row + cell / PATCH, j = first_column + cell % PATCH;
            if (i < rows && j < m) {
                right[i * m + j] = entry_and_weight(fit, top + i, j).hi;
                live += j == 0 && fit.is_weighted() && top + i < job.n && fit.weight(top + i) != 0;
            }
            i = first_row + cell % PATCH, j = first_column + cell / PATCH;
            if (i < rows && j < m) {
                const auto [z, weight] = entry_and_weight(fit, top + i, j);
                left[(i / PRODUCT_ROWS * m + j) * PRODUCT_ROWS + i % PRODUCT_ROWS] = z * weight;
            }
        }
        if (live) atomicAdd(fit.live_rows(), live);
    }
}

// Add `products`, (blocks, m, m), to the fit's sums, which start afresh with the first row.
extern "C" __global__ void __launch_bounds__(MOST_THREADS)
    collect(const Job job, const Index top, const Index blocks, const double* products) {
    const Fit fit = fit_of(job, 0);
    const Target to = fit.target(FAST);
    const Index m = fit.m(), threads = Index(gridDim.x) * blockDim.x;
    for (Index at = Index(blockIdx.x) * blockDim.x + threadIdx.x; at < fit.entries();
         at += threads) {
        const Index i = at / m, j = at % m, from = i < fit.q() ? at : j * m + j;
        if (!fit.fills(FAST, i, j)) continue;
        DoubleDouble<double> sum = top ? to.get(at) : DoubleDouble<double>{};
        for (Index block = 0; block < blocks; ++block)
            sum = sum + DoubleDouble<double>{products[block * m * m + from], 0};
        to.set(at, sum);
    }
}
