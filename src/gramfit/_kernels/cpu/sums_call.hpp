// The Python side of sums_api.hpp. Sums come and go as flat tuples of their arrays.
#pragma once

#include "released.hpp"
#include "small_call.hpp"
#include "sums_api.hpp"

namespace gramfit {

inline SumsBatch first_words(const TripleSums& t) {
    return {t.hi, t.lo, t.shift, t.scale, t.row_scale, t.nobs};
}

// The arrays of a Sums, then any `guard` and `coarse`, in C order and with any leading axes.
class SumsArrays {
  public:
    Index fits = 1, rows, m;
    TripleSums data{};

    explicit SumsArrays(nb::tuple given) : count_(int(given.size())) {
        if (count_ != 6 && count_ != 8) throw nb::value_error(NOT_SUMS);
        for (int i = 0; i < count_; ++i)
            arrays_[i] = checked(PyArray_FROM_OTF(
                item(given, i).ptr(), i == NOBS ? NPY_INT64 : NPY_DOUBLE, NPY_ARRAY_IN_ARRAY));
        const int axes = PyArray_NDIM(as_array(arrays_[0])) - 2;
        if (axes < 0) throw nb::value_error(NOT_SUMS);
        for (int axis = 0; axis < axes; ++axis) fits *= extent(arrays_[0], axis);
        rows = extent(arrays_[0], axes), m = extent(arrays_[0], axes + 1);
        const Index sizes[] = {rows * m, rows * m, m, m, 1, 1, rows * m, m};
        for (int i = 0; i < count_; ++i)
            if (rows < 2 || m < rows - 1 || PyArray_SIZE(as_array(arrays_[i])) != fits * sizes[i])
                throw nb::value_error(NOT_SUMS);
        point();
    }

    // New arrays of the same shapes.
    SumsArrays blank() const {
        SumsArrays copy = *this;
        for (int i = 0; i < count_; ++i)
            copy.arrays_[i] =
                checked(PyArray_NewLikeArray(as_array(arrays_[i]), NPY_CORDER, nullptr, 0));
        copy.point();
        return copy;
    }

    const TripleSums& triple() const {
        if (!data.guard) throw nb::value_error(NOT_SUMS);
        return data;
    }
    SumsBatch sums() const { return first_words(data); }
    nb::tuple tuple() const {
        const auto& a = arrays_;
        return nb::make_tuple(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
    }

  private:
    static constexpr int NOBS = 5;
    static constexpr const char* NOT_SUMS = "these are not sums of [1, X, Y]";

    void point() {
        const auto at = [&](int i) {
            return i < count_ ? static_cast<double*>(PyArray_DATA(as_array(arrays_[i]))) : nullptr;
        };
        data = {at(0), at(1), at(2), at(3), at(4), reinterpret_cast<Index*>(at(NOBS)),
                at(6), at(7)};
    }

    int count_;
    nb::object arrays_[8];
};

inline SumsBatch add_sums(Results& arrays, const Spec& spec) {
    const Index rows = spec.p + 2, m = 1 + spec.p + spec.k;
    return {arrays.add<double>({rows, m}), arrays.add<double>({rows, m}), arrays.add<double>({m}),
            arrays.add<double>({m}),       arrays.add<double>({}),        arrays.add<Index>({})};
}

inline TripleSums add_triple_sums(Results& arrays, const Spec& spec) {
    const Index rows = spec.p + 2, m = 1 + spec.p + spec.k;
    const SumsBatch s = add_sums(arrays, spec);
    return {s.hi,
            s.lo,
            s.shift,
            s.scale,
            s.row_scale,
            s.nobs,
            arrays.add<double>({rows, m}),
            arrays.add<double>({m}, true, true)};
}

inline nb::object triple_sums(const Kernel& kernel, nb::tuple given, nb::tuple options) {
    const Problem problem = problem_of(given);
    const Spec spec = spec_of(given, options);
    Results arrays(problem.fits, 8);
    const TripleSums out = add_triple_sums(arrays, spec);
    {
        const Released released;
        kernel.sums(problem, spec, true, first_words(out), ANY_THREADS);
        kernel.of_sums->triple_pass(problem, spec, out, ANY_THREADS);
    }
    return arrays.tuple();
}

inline nb::tuple merge_sums(const Kernel& kernel, nb::tuple first, nb::tuple second) {
    const SumsArrays a(first), b(second), out = a.blank();
    if (a.fits != b.fits || a.rows != b.rows || a.m != b.m)
        throw nb::value_error("the kernel was given sums whose shapes do not match");
    {
        const Released released;
        kernel.of_sums->merge(a.triple(), b.triple(), out.data, a.fits, a.rows, a.m);
    }
    return out.tuple();
}

// `factors` has one for each fit, finite and above zero.
inline nb::tuple reweight_sums(const Kernel& kernel, nb::tuple given, nb::handle factors) {
    const SumsArrays a(given), out = a.blank();
    const double* const by = data_of<double>(factors, {a.fits});
    {
        const Released released;
        kernel.of_sums->reweight(a.triple(), by, out.data, a.fits, a.rows, a.m);
    }
    return out.tuple();
}

// Backend.solve_columns, as a copy of the Solution `blank`.
inline nb::object solve_columns(const Kernel& kernel, nb::tuple given, nb::list chosen,
                                double ridge, nb::tuple options, nb::tuple blank) {
    const Index count = Index(chosen.size());
    if (count > SMALL_COLUMNS || plain_axes(item(given, 0)) != 2) return nb::none();
    const SumsArrays a(given);
    const Spec spec = spec_of(count, a.m - a.rows + 1, options);
    if (spec.k < 1 || spec.k > SMALL_COLUMNS) return nb::none();
    Index columns[SMALL_COLUMNS];
    for (Index j = 0; j < count; ++j) {
        columns[j] = nb::cast<Index>(chosen[j]);
        if (columns[j] < 0 || columns[j] >= a.rows - 2) throw nb::value_error("no such column");
    }
    const SolutionArrays arrays(-1, spec, true, Py_TYPE(blank.ptr()));
    const bool done =
        kernel.of_sums->solve_columns(a.triple(), a.rows - 2, columns, ridge, spec, arrays.out);
    return done && all_ok(arrays.out.status, spec.k) ? arrays.tuple() : nb::none();
}

inline nb::object grouped_sums(const Kernel& kernel, nb::tuple given, nb::handle labels,
                               Index count, nb::tuple options) {
    const Problem problem = problem_of(given);
    const Spec spec = spec_of(given, options);
    if (count < 0 || count > problem.n)
        throw nb::value_error("there cannot be more groups than rows");
    const Groups groups{data_of<Index>(labels, {problem.n}), count};
    Results arrays(problem.fits * count, 8);
    const TripleSums out = add_triple_sums(arrays, spec);
    {
        const Released released;
        kernel.of_sums->grouped(problem, groups, spec, out, ANY_THREADS);
    }
    return arrays.tuple();
}

inline nb::object solve_fast_sums(const Kernel& kernel, nb::tuple given, nb::tuple options) {
    const SumsArrays a(given);
    const Spec spec = spec_of(a.rows - 2, a.m - a.rows + 1, options);
    const SolutionArrays arrays(a.fits, spec);
    {
        const Released released;
        kernel.of_sums->solve_fast(a.sums(), a.fits, spec, arrays.out, ANY_THREADS);
    }
    return arrays.tuple();
}

// `scaling` is a Scaling, and `beta` has its high and low words along a last axis.
inline nb::object residual_sums(const Kernel& kernel, nb::tuple given, nb::tuple scaling,
                                nb::handle beta, nb::tuple options) {
    const Problem problem = problem_of(given);
    const Spec spec = spec_of(given, options);
    const Index fits = problem.fits, q = spec.p + 1, m = q + spec.k;
    const SumsBatch units{nullptr,
                          nullptr,
                          data_of<double>(scaling[0], {fits, m}),
                          data_of<double>(scaling[1], {fits, m}),
                          data_of<double>(scaling[2], {fits}),
                          nullptr};
    const double* const words = data_of<double>(beta, {fits, q, spec.k, 2});
    Results arrays(fits, 2);
    double* const hi = arrays.add<double>({q + 1, spec.k});
    double* const lo = arrays.add<double>({q + 1, spec.k});
    {
        const Released released;
        kernel.of_sums->residuals(problem, spec, units, words, hi, lo, ANY_THREADS);
    }
    return arrays.tuple();
}

// Backend.solve_direct for one fit of one response.
inline nb::object solve_direct(const Kernel& kernel, nb::tuple given, nb::handle X, nb::handle y,
                               nb::handle weighted, nb::tuple options) {
    const Index n = extent(y, 1), rows = extent(X, 1), p = extent(X, 2);
    if (n > rows) throw nb::value_error("y has more rows than X");
    const Direct direct{data_of<double>(given[0], {1, p, p}), data_of<double>(given[1], {1, 1, p}),
                        data_of<double>(given[2], {1, p, 1}), data_of<double>(given[3], {1, p, 1})};
    const auto packed = [](nb::handle array) {
        return checked(PyArray_FROM_OTF(array.ptr(), NPY_DOUBLE, NPY_ARRAY_IN_ARRAY));
    };
    const nb::object plain = packed(y), weighed = weighted.is(y) ? plain : packed(weighted);
    const double *const values = data_of<double>(plain, {1, n, 1}), *const products =
                                                                        data_of<double>(weighed,
                                                                                        {1, n, 1});
    const View design = view_of(X, {1, rows, p});
    const Spec spec = spec_of(p, 1, options);
    Results arrays(1, 1);
    double* const coef = arrays.add<double>({p, 1});
    bool good;
    {
        const Released released;
        good = kernel.of_sums->direct(direct, design, values, products, n, spec, coef);
    }
    return good ? nb::borrow(item(arrays.tuple(), 0)) : nb::none();
}

// The three words of the sparse columns' sums. `rows` holds a CSR matrix's arrays and its columns'
// scales; `dense` the other columns, with their shifts and places; `weights` those and their roots.
inline nb::object sparse_sums(const Kernel& kernel, nb::tuple rows, nb::tuple dense,
                              nb::tuple weights, double row_scale, Index m) {
    const Index n = extent(dense[0], 0), d = extent(dense[0], 1);
    const Index entries = extent(rows[1], 0), p = extent(rows[3], 0);
    const auto each_row = [&](nb::object array) {
        return array.is_none() ? nullptr : data_of<double>(array, {n});
    };
    Results arrays(-1, 4);
    const SparseRows job{data_of<Index>(rows[0], {n + 1}),
                         data_of<int>(rows[1], {entries}),
                         data_of<double>(rows[2], {entries}),
                         data_of<double>(rows[3], {p}),
                         data_of<double>(dense[0], {n, d}),
                         data_of<double>(dense[1], {d}),
                         each_row(weights[0]),
                         each_row(weights[1]),
                         data_of<Index>(dense[2], {d}),
                         arrays.add<double>({3, p + 2, m}, true, true),
                         arrays.add<double>({(p + 1 + 2 * d) * p / 2, 3}, true, true),
                         arrays.add<double>({2 * d + p}),
                         arrays.add<Index>({p}, true, true),
                         row_scale,
                         n,
                         p,
                         d,
                         m};
    bool sound = job.starts[0] == 0 && job.starts[n] <= entries && m > p;
    for (Index i = 0; i < n; ++i) sound &= job.starts[i] <= job.starts[i + 1];
    for (Index i = 0; i < n && sound; ++i)
        for (Index e = job.starts[i], last = -1; e < job.starts[i + 1]; last = job.columns[e++])
            sound &= (last < job.columns[e]) & (job.columns[e] < p);
    for (Index c = 0; c < d; ++c) sound &= job.places[c] >= 0 && job.places[c] < m;
    if (!sound || (job.roots && !job.weights)) throw nb::value_error("X's indices are corrupt");
    {
        const Released released;
        kernel.of_sums->sparse(job);
    }
    return arrays.tuple()[0];
}

inline void define_sums(nb::class_<Kernel>& kernel) {
    kernel.def("triple_sums", &triple_sums).def("merge_sums", &merge_sums);
    kernel.def("reweight_sums", &reweight_sums).def("solve_columns", &solve_columns);
    kernel.def("grouped_sums", &grouped_sums).def("solve_fast_sums", &solve_fast_sums);
    kernel.def("residual_sums", &residual_sums).def("solve_direct", &solve_direct);
    kernel.def("sparse_sums", &sparse_sums);
}

}  // namespace gramfit
