// Backend.row_pass, from Python's records to the kernel's plain data.
#pragma once

#include "arrays.hpp"
#include "released.hpp"
#include "row_records.hpp"

namespace gramfit {

// Takes a Problem, a Plane and a Wanted of _core/records.py, with one batch axis and at least one
// row. Returns the fields of a RowResults.
inline nb::object row_pass(const Kernel& kernel, nb::tuple problem, nb::tuple plane,
                           nb::handle labels, nb::handle wanted) {
    const auto asked = [&](const char* name) { return nb::cast<bool>(wanted.attr(name)); };
    const nb::object X = problem[0], slopes = plane[2], basis = plane[4];
    const Index fits = extent(X, 0), n = extent(X, 1), p = extent(X, 2), k = extent(slopes, 2);
    if (n == 0) throw nb::value_error("the kernel needs at least one row");
    RowPass pass{};
    pass.rows.X = view_of(X, {fits, n, p}), pass.rows.Y = view_of(problem[1], {fits, n, k});
    pass.rows.weights = view_of(problem[2], {fits, n});
    pass.rows.fits = fits, pass.rows.n = n;
    pass.clusters = nb::cast<Index>(wanted.attr("clusters"));
    pass.power = nb::cast<double>(wanted.attr("power"));
    pass.exact = asked("exact"), pass.single = asked("single");
    const bool summed = pass.rows.Y.data && !pass.exact, lengths = asked("lengths");
    const bool scored = asked("meat") || pass.clusters, whitened = scored || asked("spread");
    const Index r = whitened ? extent(basis, 2) : 0;
    pass.p = p, pass.k = k, pass.r = r;
    pass.origin = view_of(plane[0], {fits, p}), pass.level = view_of(plane[1], {fits, k});
    pass.slopes = view_of(slopes, {fits, p, k});
    if (summed) pass.units = view_of(plane[3], {fits, k});
    if (whitened) pass.basis = view_of(basis, {fits, p + 1, r});
    if (lengths) pass.scales = view_of(plane[5], {fits, p + 1});
    if (!labels.is_none()) pass.labels = data_of<Index>(labels, {n});
    const bool complete = pass.origin.data && pass.level.data && (!summed || pass.units.data) &&
                          (!lengths || pass.scales.data) && (summed || !(scored || lengths));
    if (!complete) throw nb::value_error("the kernel lacks an array for what is wanted");

    Results out(fits, 9);
    if (pass.single) pass.values = out.add<float>({n, k}, asked("values"));
    else pass.values = out.add<double>({n, k}, asked("values"));
    pass.spread = out.add<double>({n}, asked("spread"), true);
    pass.count = out.add<double>({}, summed);
    pass.highest = out.add<double>({}, whitened);
    pass.squares = out.add<double>({k}, summed);
    pass.lengths = out.add<double>({p + 1}, lengths);
    pass.gradient = out.add<double>({p + 1, k}, lengths);
    pass.meat = out.add<double>({k, r, r}, asked("meat"));
    pass.totals = out.add<double>({pass.clusters, k * r + 1}, pass.clusters > 0, true);
    {
        const Released released;
        kernel.row_pass(pass, ANY_THREADS);
    }
    return out.tuple();
}

}  // namespace gramfit
