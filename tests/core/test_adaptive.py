"""The solve by columns against exact arithmetic, where its error model and rank rules are tight.

Most tests fit one batch of the same shape, so that JAX compiles the generic core once for them all.
"""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gramfit as gf
from tests import reference
from tests.libraries import host
from tests.promise import FLOAT64, assert_promise, condition, design, rows_for

FITS, ROWS, COLUMNS = 24, 40, 3
k = np.arange(ROWS)


def batches(lib):
    """The rows of the promise to try. One compilation of the core is enough."""
    return rows_for(lib)[: 1 if "core" in lib.name else None]


def fitted(lib, problems):
    """`(status, coef, sigma, stderr, nobs)` for each `(X, y, weights)`."""
    padded = [problems[i % len(problems)] for i in range(FITS)]
    X, y, w = (lib.array(np.stack(part)) for part in zip(*padded, strict=True))
    with warnings.catch_warnings(action="ignore", category=gf.FitWarning):
        fit = gf.ols(X, y, weights=w)
    with np.errstate(over="ignore"):
        fields = fit.status, fit.coef, fit.sigma, fit.stderr, fit.nobs
    return list(zip(*map(host, fields), strict=True))[: len(problems)]


def assert_kept(lib, row, problems):
    for problem, (status, coef, sigma, stderr, nobs) in zip(
        problems, fitted(lib, problems), strict=True
    ):
        assert (status, nobs) == (gf.Status.OK, np.count_nonzero(problem[2]))
        assert_promise(coef, *problem, intercept=True, row=row, sigma=sigma, stderr=stderr)


def cast(row, *arrays):
    return tuple(np.asarray(a, row.dtype) for a in arrays)


def ordinary(rng):
    X = rng.normal(size=(ROWS, COLUMNS))
    return X, X @ [1, 2, 3] + rng.normal(size=ROWS)


def steps(rng, n, p):
    """Columns of two repeated values, in any order and units."""
    patterns = [np.arange(n) >= cut for cut in rng.choice(np.arange(2, n // 3), p, replace=False)]
    return (
        np.transpose(patterns) * rng.uniform(0.1, 10, p).round(2) * 10.0 ** rng.integers(-3, 4, p)
    )


def test_heavy_rows_alias_nothing(every_lib):
    rng = np.random.default_rng(0)
    for row in batches(every_lib):
        problems = []
        while len(problems) < FITS:
            X, y = ordinary(rng)
            X, w = X + rng.normal(size=COLUMNS) * 100, rng.uniform(0.5, 2, ROWS)
            heavy = rng.choice(ROWS, rng.choice([1, 1, 2, ROWS // 2]), replace=False)
            X[heavy], y[heavy] = X[heavy[0]], y[heavy[0]]
            w[heavy] = 10 ** rng.uniform(4, rng.choice([40, 200]) if row is FLOAT64 else 24)
            problems.append(cast(row, X, y, w))
        assert_kept(every_lib, row, problems)


def test_weights_of_any_spread_and_repeated_values(every_lib):
    rng = np.random.default_rng(1)
    for row in batches(every_lib):
        problems = []
        while len(problems) < FITS:
            X = steps(rng, ROWS, COLUMNS)
            y = 61.73 + X @ (rng.integers(0, 2, COLUMNS) / X[-1]) + 0.3 * (k % 2)
            w = 0.17 * 10 ** rng.uniform(0, rng.choice([0, 3, 12]), ROWS)
            X, y, w = cast(row, X, y, w)
            problems += [(X, y, w)] * bool(condition(X, w, True) <= row.condition)
        assert_kept(every_lib, row, problems)


def test_subnormal_weights_count(every_lib):
    rng = np.random.default_rng(2)
    for row in batches(every_lib):
        tiny = float(np.finfo(row.dtype).smallest_normal)
        decaying = np.geomspace(1, tiny / 1e9, ROWS) * (k < 5) + np.geomspace(tiny / 1e9, 1, ROWS)
        weights = [decaying, *(size * tiny * rng.uniform(0.3, 3, ROWS) for size in (1, 1e-3))]
        weights.append(np.where(k % 2, 1, tiny / 8))
        problems = [cast(row, *ordinary(rng), w) for w in weights]
        assert_kept(every_lib, row, problems[1:])
        assert fitted(every_lib, problems)[0][-1] == np.count_nonzero(problems[0][2])


def test_results_out_of_range_have_a_status(every_lib):
    """Powers of two scale the answers exactly, so each result is right or is flagged."""
    rng = np.random.default_rng(3)
    for row in batches(every_lib):
        X, y = cast(row, *ordinary(rng))
        exact, top = reference.exact_fit(design(X, True), y), np.finfo(row.dtype).maxexp
        sizes = [(-0.65, 0, -0.78), (0.65, 0, 0.78), (0.6, -0.6, 0), (-0.3, 0.3, -0.3)]
        sizes += [tuple(rng.uniform(-0.8, 0.8, 3)) for _ in range(FITS - 4)]
        powers = 2 * (np.array(sizes) * top / 2).astype(int)
        ones = np.ones(ROWS, row.dtype)
        problems = [(np.ldexp(X, a), np.ldexp(y, b), np.ldexp(ones, c)) for a, b, c in powers]
        found = fitted(every_lib, problems)
        assert (found[2][0], found[3][0]) == (gf.Status.ILL_CONDITIONED, gf.Status.OK)
        for (a, b, _), (status, coef, _, stderr, _) in zip(powers, found, strict=True):
            if status != gf.Status.ILL_CONDITIONED:
                undo = np.array([0, a, a, a]) - b
                assert_allclose(np.ldexp(coef, undo), exact.coef, rtol=row.a, atol=row.b)
                assert_allclose(np.ldexp(stderr, undo), exact.se, rtol=row.statistics)


def test_a_column_is_aliased_only_within_two_ulps_of_constant(every_lib):
    rng = np.random.default_rng(4)
    for row in batches(every_lib):
        problems = []
        for level in [1, 0.1, 20240102, -3.3e7, 1.7e9, 0.999]:
            ulp = abs(np.spacing(row.dtype(level)))
            for ticks in (k % 2, k % 5 - 2, 2 * (-1) ** k, k % 15):
                X, y = ordinary(rng)
                X[:, 1] = row.dtype(level) + ticks * np.float64(ulp)
                problems.append(cast(row, X, y, rng.random(ROWS)))
        statuses = [found[0] for found in fitted(every_lib, problems)]
        assert statuses == 6 * [*3 * [gf.Status.RANK_DEFICIENT], gf.Status.OK]
        assert_kept(every_lib, row, problems[3::4])


@pytest.mark.parametrize("constant", [True, False], ids=["own constant", "no constant"])
def test_repeated_values_round_the_same_way(lib, constant):
    """Zero slopes beside a constant y, whose sums' errors add up instead of cancelling."""
    rng, n = np.random.default_rng(5), 256
    for row in rows_for(lib):
        fits = 4000 if lib.name.startswith("numpy") else 60
        rows = (
            np.arange(n) >= np.c_[np.full(fits, 1 - constant), rng.integers(6, 85, fits)][..., None]
        )
        X = np.transpose(rows, (0, 2, 1)) * np.c_[np.ones(fits), rng.uniform(0.1, 9, fits)][:, None]
        y, w = X[..., 0] * rng.uniform(1, 99, (fits, 1)), np.ones(n) * rng.random((fits, 1))
        X[:8, :, 1], y[:8], w[:8] = 0.91 * (np.arange(n) >= 38), 61.73 * X[:8, :, 0], 0.17
        X, y, w = cast(row, X, y, w)
        slopes = host(gf.solve(lib.array(X), lib.array(y), weights=lib.array(w)))[:, 1]
        bound = row.b * np.linalg.norm(y, axis=1) / np.linalg.norm(X[..., 1], axis=1)
        assert (np.abs(slopes) <= bound).all()


def test_a_callers_constant_column_in_any_place(every_lib):
    if every_lib.name == "jax-core":
        pytest.skip("the same program is compiled and checked without float64")
    rng, row = np.random.default_rng(6), rows_for(every_lib)[0]
    problems = []
    for i in range(8):
        X, y = ordinary(rng)
        X, y = X + np.array([50, -9, 0]), y + 70
        X[:, i % 4 : i % 4 + 1] = [1, -0.3, 1e3][i % 3]
        X[7, 1] += i == 5
        problems.append(cast(row, X, y))
    X, y = (every_lib.array(np.stack(part)) for part in zip(*problems, strict=True))
    fit = gf.ols(X, y, intercept=False)
    found = zip(*map(host, (fit.coef, fit.sigma, fit.stderr)), strict=True)
    for problem, (coef, sigma, stderr) in zip(problems, found, strict=True):
        assert_promise(coef, *problem, intercept=False, row=row, sigma=sigma, stderr=stderr)


def test_float32_dates(lib):
    x, y = np.float32(20240102 + 2 * np.arange(15)), np.float32(2 * np.arange(15))
    assert_array_equal(host(gf.ols(lib.array(x), lib.array(y)).coef), [-20240102, 1])


@pytest.mark.parametrize("noise", [1e-12, 1e-14])
def test_a_stream_whose_early_chunks_are_exact(noise):
    x = 0.1 * np.arange(100_000)
    y = 3 * x + noise * x.std() * np.random.default_rng(7).normal(size=len(x)) * (x > 8000)
    first, *rest = (
        gf.Gram.of(*chunk) for chunk in zip(np.split(x, 5), np.split(y, 5), strict=True)
    )
    fit = sum(rest, first).ols()
    assert fit.status == gf.Status.OK
    assert_promise(fit.coef, x, y, intercept=True, sigma=fit.sigma, stderr=fit.stderr)


def test_a_heavy_row_in_windows_and_folds():
    x, w = k + 1.0, np.where(k == 15, 1e40, 1)
    y = 2 * x + x % 3
    windows = gf.rolling(x, y, 20, weights=w)
    for end in (19, 34, 35):
        rows = slice(end - 19, end + 1)
        assert_promise(windows.coef[end], x[rows], y[rows], w[rows], intercept=True)
    assert gf.cross_validate(x, 2 * x, weights=w, folds=4).train_mse < 1e-60
