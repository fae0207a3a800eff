"""Ordinary inputs that other solvers get wrong."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gramfit as gf
from tests.libraries import host
from tests.promise import assert_promise, rows_for

i = np.arange(20.0)
e = np.tile([1.0, -1, -1, 1], 5)


def ols(lib, X, y, weights=None, **options):
    return gf.ols(lib.array(X), lib.array(y), weights=lib.array(weights), **options)


@pytest.mark.parametrize(
    ("x", "y", "slope"),
    [
        (1.7e9 + 60 * i, 10 + 0.5 * i + e, 1 / 120),
        (1.7e9 + i, 5 + 0.5 * i, 0.5),
        (1.7e15 + i, 5 + 0.5 * i + e, 0.5),
    ],
)
def test_timestamps(lib64, x, y, slope):
    fit = ols(lib64, x, y)
    assert host(fit.coef)[1] == pytest.approx(slope, rel=1e-13)
    assert_allclose(host(fit.predict(lib64.array(x))), y.mean() + 0.5 * (i - 9.5), atol=1e-12)


def test_mixed_units(lib64):
    fit = ols(lib64, np.column_stack([1e7 * i, i % 2]), 1 + 2 * i + 5 * (i % 2) + e)
    assert_allclose(host(fit.coef), [1, 2e-7, 5], rtol=1e-12)


def test_cubic(lib64):
    X = np.column_stack([(50 * i) ** power for power in (1, 2, 3)])
    fit = ols(lib64, X, 3 - 0.3 * i + 0.02 * i**2 - 0.001 * i**3 + e / 100)
    assert_allclose(
        host(fit.coef), [3.000649351, -6.004329004e-3, 8.004556847e-6, -8e-9], rtol=1e-9
    )


def test_float32_line(lib):
    x = np.arange(1, 3001, dtype=np.float32)
    y = (117 + 3.4 * x).astype(np.float32)
    coef = host(ols(lib, x, y).coef)
    assert_promise(coef, x, y, intercept=True, row=rows_for(lib)[-1])
    assert_allclose(coef, [117, 3.4], rtol=1e-5)


def test_float32_many_rows(lib):
    j = np.arange(2_000_000)
    X = np.column_stack([5000 + j % 101, 5000 + j % 103]).astype(np.float32)
    fit = ols(lib, X, 7 + 2 * X[:, 0] - 3 * X[:, 1])
    assert_allclose(host(fit.coef), [7, 2, -3], rtol=1e-6)


@pytest.mark.parametrize("unit", [1e200, 1e-200])
def test_extreme_units(lib64, unit):
    plain, fit = (ols(lib64, (1 + i) * scale, 1 + 2 * i + e) for scale in (1, unit))
    assert_allclose(host(fit.coef), [-1, 2 / unit], rtol=1e-12)
    assert_allclose(host(fit.stderr), host(plain.stderr) / [1, unit], rtol=1e-12)
    scaled = ols(lib64, 1 + i, (1 + 2 * i + e) * unit)
    assert_allclose(host(scaled.stderr), host(plain.stderr) * unit, rtol=1e-12)
    assert float(scaled.r2) == pytest.approx(float(plain.r2))


def test_integers_do_not_overflow(lib64):
    x = (50_000 + 1000 * i).astype(np.int32)
    assert_allclose(host(ols(lib64, x, 1 + 2 * i).coef), [-99, 0.002], rtol=1e-13)


def test_constant_column(lib64):
    with pytest.warns(gf.FitWarning, match="column 0 is aliased"):
        fit = ols(lib64, np.full(6, 0.1), [1.0, 2, 3, 4, 5, 7])
    assert_allclose(host(fit.coef), [11 / 3, np.nan], rtol=1e-14)
    assert int(fit.status) == gf.Status.RANK_DEFICIENT


def test_dummy_trap(lib):
    j = np.arange(6000)
    dtype = rows_for(lib)[0].dtype
    X, y = (
        (j[:, None] % 3 == np.arange(3)).astype(dtype),
        (1 + j % 3 + 2 * (j % 2) - 1).astype(dtype),
    )
    with pytest.warns(gf.FitWarning, match="column 2 is aliased"):
        fit = ols(lib, X, y)
    assert_allclose(host(fit.coef), [3, -2, -1, np.nan], rtol=10 * np.finfo(dtype).eps)
    assert int(fit.rank) == 3


def test_a_rounded_combination_is_aliased(lib):
    a, b, y = np.random.default_rng(0).normal(size=(3, 6000))
    for row in rows_for(lib):
        u, v = (a + 1000).astype(row.dtype), b.astype(row.dtype)
        with pytest.warns(gf.FitWarning, match="column 2 is aliased"):
            fit = ols(lib, np.column_stack([u, v, 0.1 * u + 0.3 * v]), y.astype(row.dtype))
        kept = host(fit.coef)[:3]
        assert_promise(kept, np.column_stack([u, v]), y.astype(row.dtype), intercept=True, row=row)


def test_solve_gives_minimum_norm(lib64):
    z = np.arange(8.0)
    X, y = np.column_stack([np.ones(8), z, z]), np.array([1.0, 2, 4, 3, 7, 5, 9, 8])
    with pytest.warns(gf.FitWarning, match="column 2 .* minimum norm") as caught:
        coef = gf.solve(lib64.array(X), lib64.array(y))
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert_allclose(host(coef), [13 / 12, 13 / 24, 13 / 24], rtol=1e-13)


def test_zero_and_huge_weights(lib64):
    x, y = np.arange(1.0, 9), np.array([1.0, 3, 2, 5, 4, 7, 50, 60])
    w = np.array([1.0, 2, 1, 2, 1, 2, 0, 0])
    cases = [(x, y, w)]
    for junk in (1e15, np.nan):
        cases.append([np.roll(a, 2) for a in (np.where(w, x, junk), np.where(w, y, junk), w)])
    for case in cases:
        fit = ols(lib64, *case)
        assert host(fit.coef)[1] == pytest.approx(1.0512821, abs=1e-7)
        assert host(fit.stderr)[1] == pytest.approx(0.2432521, abs=1e-7)
        assert (int(fit.nobs), int(fit.df_resid)) == (6, 4)
    w[2] = 1e16
    fit = ols(lib64, x, y, w)
    statistics = {"sigma": float(fit.sigma), "stderr": host(fit.stderr)}
    assert_promise(host(fit.coef), x, y, w, intercept=True, **statistics)


def test_constant_response(lib64):
    fit = ols(lib64, np.random.default_rng(0).normal(size=(20, 4)), np.full(20, 7.3))
    assert host(fit.coef).tolist() == [7.3, 0, 0, 0, 0]
    assert float(fit.sigma) == 0
    for undefined in (fit.tvalues, fit.pvalues, fit.r2, fit.adj_r2):
        assert np.isnan(host(undefined)).all()


def test_complex(lib64):
    x = np.array([1, 1j, 2])
    assert_allclose(host(gf.solve(lib64.array(x), lib64.array((2 + 1j) * x))), [2 + 1j], rtol=1e-14)


def test_one_bad_response_leaves_the_other(lib64):
    Y = np.column_stack([1 + 2 * i, 3 - i])
    Y[4, 1] = np.inf
    with pytest.warns(gf.FitWarning, match="1 of 2 fits"):
        fit = ols(lib64, i, Y)
    assert_allclose(host(fit.coef), [[1, np.nan], [2, np.nan]], rtol=1e-13)
    assert host(fit.status).tolist() == [gf.Status.OK, gf.Status.NONFINITE]
