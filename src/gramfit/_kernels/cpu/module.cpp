// The Python module: the CPU kernel for each instruction set that this machine has.
#include "arrays.hpp"

namespace gramfit {
namespace {

nb::tuple fit(const Kernel& kernel, nb::tuple given, nb::tuple options, int threads) {
    const Problem problem = problem_of(given);
    const Model model = model_of(given, options);
    const SolutionArrays arrays(problem.fits, model);
    Passes passes;
    {
        const nb::gil_scoped_release released;
        passes = kernel.fit(problem, model, arrays.out, threads);
    }
    return nb::make_tuple(arrays.tuple(), nb::make_tuple(passes.fast, passes.refine, passes.exact));
}

nb::object sums(const Kernel& kernel, nb::tuple given, nb::tuple options, bool exact, int threads) {
    const Problem problem = problem_of(given);
    const Model model = model_of(given, options);
    const Index rows = model.p + 2, m = 1 + model.p + model.k;
    Results arrays(problem.fits, 6);
    const SumsBatch out{arrays.add<double>({rows, m}), arrays.add<double>({rows, m}),
                        arrays.add<double>({m}),       arrays.add<double>({m}),
                        arrays.add<double>({}),        arrays.add<Index>({})};
    {
        const nb::gil_scoped_release released;
        kernel.sums(problem, model, exact, out, threads);
    }
    return arrays.tuple();
}

nb::object solve_sums(const Kernel& kernel, nb::tuple sums, nb::handle ridge, nb::tuple options,
                      int threads) {
    const Index fits = extent(sums[0], 0), rows = extent(sums[0], 1), m = extent(sums[0], 2);
    if (rows < 2 || m < rows - 1) throw nb::value_error("these are not sums of [1, X, Y]");
    const Model model = model_of(rows - 2, m - rows + 1, options);
    const SumsBatch batch{data_of<double>(sums[0], {fits, rows, m}), data_of<double>(sums[1], {fits, rows, m}),
                          data_of<double>(sums[2], {fits, m}),       data_of<double>(sums[3], {fits, m}),
                          data_of<double>(sums[4], {fits}),          data_of<Index>(sums[5], {fits})};
    const View penalty = view_of(ridge, {fits});
    const SolutionArrays arrays(fits, model);
    {
        const nb::gil_scoped_release released;
        kernel.solve_sums(batch, fits, penalty, model, arrays.out, threads);
    }
    return arrays.tuple();
}

nb::object grouped(const Kernel& kernel, nb::tuple given, nb::handle labels, Index count,
                   nb::tuple options, int threads) {
    const Problem problem = problem_of(given);
    const Model model = model_of(given, options);
    if (count < 0 || count > problem.n) throw nb::value_error("there cannot be more groups than rows");
    const Groups groups{data_of<Index>(labels, {problem.n}), count};
    const SolutionArrays arrays(problem.fits * count, model);
    {
        const nb::gil_scoped_release released;
        kernel.grouped(problem, groups, model, arrays.out, threads);
    }
    return arrays.tuple();
}

// `spans` is a Windows of _backends/records.py.
nb::tuple rolling(const Kernel& kernel, nb::tuple given, nb::tuple spans, nb::tuple options, int threads) {
    const Problem problem = problem_of(given);
    const Model model = model_of(given, options);
    Windows windows{nb::cast<Index>(spans[0]), nb::cast<Index>(spans[1]), nb::cast<Index>(spans[2])};
    if (windows.length < 1 || windows.min_rows < 1) throw nb::value_error("a window needs a row");
    // Every window that reaches back to row 0 is tiled alike, however many rows follow.
    if (windows.length >= problem.n) windows.length = Index(1) << 60;
    const SolutionArrays arrays(problem.fits * problem.n, model, false);
    Index exact;
    {
        const nb::gil_scoped_release released;
        exact = kernel.rolling(problem, windows, model, arrays.out, threads);
    }
    return nb::make_tuple(arrays.tuple(), exact);
}

// The shortcut takes fits of up to about 100 µs. On larger ones Python's share does not show.
constexpr Index SHORTCUT_COLUMNS = 64, SHORTCUT_WORK = 3000000;

// An unbatched float64 ndarray of `n` rows and at most `axes` axes; else a View without data.
View plain_view(nb::handle object, Index n, int axes) {
    if (!PyArray_CheckExact(object.ptr()) || !holds(object, NPY_DOUBLE)) return {};
    PyArrayObject* array = as_array(object);
    const int found = PyArray_NDIM(array);
    if (found < 1 || found > axes || (n >= 0 && PyArray_DIM(array, 0) != n)) return {};
    return {PyArray_BYTES(array), 0, PyArray_STRIDE(array, 0), found > 1 ? PyArray_STRIDE(array, 1) : 0, false};
}

nb::object coefficients_only(const Kernel& kernel, const Problem& problem, const Model& model) {
    const npy_intp q = model.p + model.intercept;
    nb::object coef = nb::steal(PyArray_SimpleNew(1, &q, NPY_DOUBLE));
    if (!coef) throw nb::python_error();
    int status;
    bool aliased[SHORTCUT_COLUMNS + 1];
    Index nobs;
    double origin[SHORTCUT_COLUMNS], level;
    const Solutions out{static_cast<double*>(PyArray_DATA(as_array(coef))), &status, aliased, &nobs,
                        origin, &level, nullptr, nullptr, nullptr, nullptr, nullptr};
    kernel.fit(problem, model, out, 1);
    return status == OK ? coef : nb::none();
}

// Backend.shortcut, which gives a Solution's fields as a plain tuple.
nb::object shortcut(const Kernel& kernel, nb::handle X, nb::handle y, nb::handle weights,
                    nb::handle ridge, nb::handle intercept, int detail, nb::handle limits) {
    Problem problem{plain_view(X, -1, 2), {}, {}, {}, 1, 0};
    if (!problem.X.data || !PyBool_Check(intercept.ptr()) || !PyFloat_Check(ridge.ptr())) return nb::none();
    const Index n = problem.n = extent(X, 0), p = PyArray_NDIM(as_array(X)) == 2 ? extent(X, 1) : 1;
    const double penalty = PyFloat_AS_DOUBLE(ridge.ptr());
    problem.Y = plain_view(y, n, 1);
    problem.weights = plain_view(weights, n, 1);
    problem.ridge.data = reinterpret_cast<const char*>(&penalty);
    if (!problem.Y.data || (!problem.weights.data && !weights.is_none()) || !(penalty >= 0) ||
        n <= p || p > SHORTCUT_COLUMNS || n > SHORTCUT_WORK / ((p + 2) * (p / 2 + 10)))
        return nb::none();
    const Model model = model_of(p, 1, intercept.ptr() == Py_True, detail, limits);
    if (detail == COEF) return coefficients_only(kernel, problem, model);
    const SolutionArrays arrays(-1, model);
    kernel.fit(problem, model, arrays.out, 1);
    return *arrays.out.status == OK ? arrays.tuple() : nb::none();
}

}  // namespace
}  // namespace gramfit

NB_MODULE(_cpu, module) {
    using namespace gramfit;
    if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
    const auto any = nb::arg().none();
    nb::class_<Kernel>(module, "Kernel")
        .def_ro("name", &Kernel::name)
        .def("fit", &fit)
        .def("sums", &sums)
        .def("grouped", &grouped)
        .def("rolling", &rolling)
        .def("solve_sums", &solve_sums, nb::arg(), any, nb::arg(), nb::arg())
        .def("shortcut", &shortcut, any, any, any, any, any, nb::arg(), nb::arg());
    module.def("kernels", [] {
        nb::list found;
        for (auto kernel = kernels(); *kernel; ++kernel) found.append(nb::cast(*kernel, nb::rv_policy::reference));
        return found;
    });
    nb::set_leak_warnings(false);  // the kernels are static, and referenced until exit
}
