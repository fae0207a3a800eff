// Backend.shortcut: one small fit straight from the caller's arguments, which the checks in Python
// would take longer over than the fit itself. Whatever is unusual is left to those checks.
#pragma once

#include "arrays.hpp"

namespace gramfit {

// It takes fits too small for a second thread. On larger ones Python's share hardly shows.
constexpr Index SHORTCUT_COLUMNS = 128, SHORTCUT_WORK = 8000000;

// An unbatched float ndarray of `n` rows and at most `axes` axes; else a View without data.
inline View plain_view(nb::handle object, Index n, int axes) {
    if (!PyArray_CheckExact(object.ptr())) return {};
    const bool single = holds(object, NPY_FLOAT);
    if (!single && !holds(object, NPY_DOUBLE)) return {};
    PyArrayObject* array = as_array(object);
    const int found = PyArray_NDIM(array);
    if (found < 1 || found > axes || (n >= 0 && PyArray_DIM(array, 0) != n)) return {};
    const Index across = found > 1 ? PyArray_STRIDE(array, 1) : 0;
    return {PyArray_BYTES(array), 0, PyArray_STRIDE(array, 0), across, single};
}

inline Index columns_of(nb::handle array) {
    return PyArray_NDIM(as_array(array)) == 2 ? extent(array, 1) : 1;
}

// A float or an int as a double; else a negative number.
inline double plain_number(nb::handle object) {
    if (PyFloat_Check(object.ptr())) return PyFloat_AS_DOUBLE(object.ptr());
    int overflow;
    if (!PyLong_CheckExact(object.ptr())) return -1;
    return double(PyLong_AsLongLongAndOverflow(object.ptr(), &overflow));
}

inline bool all_ok(const int* status, Index k) {
    while (k > 0 && status[k - 1] == OK) --k;
    return k == 0;
}

// With `axes` axes, as y has.
inline nb::object coefficients_only(const Kernel& kernel, const Problem& problem,
                                    const Spec& spec, int axes) {
    const npy_intp shape[] = {npy_intp(spec.p + spec.intercept), npy_intp(spec.k)};
    nb::object coef = nb::steal(PyArray_SimpleNew(axes, shape, NPY_DOUBLE));
    if (!coef) throw nb::python_error();
    int status[SHORTCUT_COLUMNS];
    bool aliased[SHORTCUT_COLUMNS + 1];
    Index nobs;
    double origin[SHORTCUT_COLUMNS], level[SHORTCUT_COLUMNS];
    Solutions out{};
    out.coef = static_cast<double*>(PyArray_DATA(as_array(coef)));
    out.status = status, out.aliased = aliased, out.nobs = &nobs;
    out.origin = origin, out.level = level;
    kernel.fit(problem, spec, out, 1);
    if (!all_ok(status, spec.k)) return nb::none();
    if (!problem.X.single || !problem.Y.single) return coef;
    coef = nb::steal(PyArray_Cast(as_array(coef), NPY_FLOAT));
    if (!coef) throw nb::python_error();
    return coef;
}

inline nb::object shortcut(const Kernel& kernel, nb::handle X, nb::handle y, nb::handle weights,
                           nb::handle ridge, nb::handle intercept, int detail, nb::tuple limits) {
    Problem problem{plain_view(X, -1, 2), {}, {}, {}, 1, 0};
    const double penalty = plain_number(ridge);
    if (!problem.X.data || !PyBool_Check(intercept.ptr()) || !(penalty >= 0)) return nb::none();
    const Index n = problem.n = extent(X, 0);
    problem.Y = plain_view(y, n, 2);
    problem.weights = plain_view(weights, n, 1);
    problem.ridge.data = reinterpret_cast<const char*>(&penalty);
    if (!problem.Y.data || (!problem.weights.data && !weights.is_none())) return nb::none();
    const Index p = columns_of(X), k = columns_of(y);
    if (n <= p || p < 1 || k < 1 || p > SHORTCUT_COLUMNS || k > SHORTCUT_COLUMNS ||
        n > SHORTCUT_WORK / ((p + 1 + k) * (p / 2 + 9 + k)))
        return nb::none();
    const nb::object chosen = limits[problem.X.single + (problem.X.single && problem.Y.single)];
    const Spec spec = model_of(p, k, intercept.ptr() == Py_True, detail, chosen);
    if (detail == COEF) return coefficients_only(kernel, problem, spec, PyArray_NDIM(as_array(y)));
    const SolutionArrays arrays(-1, spec);
    kernel.fit(problem, spec, arrays.out, 1);
    return all_ok(arrays.out.status, k) ? arrays.tuple() : nb::none();
}

}  // namespace gramfit
