"""The promise's second and third clauses: wide, nearly dependent and rank-deficient designs."""

import math
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import fft

import gramfit as gf
from gramfit._core.records import Detail
from gramfit._inputs.door import prepare
from tests import shapes
from tests.libraries import host
from tests.shapes import exact_shortest, relative_error, share_of_svd_bound

pytestmark = pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
T = np.linspace(0, 1, 200)[:, None]
BOUNDS = {np.float64: (1e-11, 1e9), np.float32: (2e-7, 1e5)}
each_dtype = pytest.mark.parametrize("dtype", BOUNDS)


def bumps(n, p, width=0.1):
    return np.exp(-(((np.linspace(0, 1, n)[:, None] - np.linspace(0, 1, p)) / width) ** 2))


def through_every_entry(X, y, **options):
    yield gf.solve(X, y, **options)
    yield gf.solve(np.stack([X, X]), y, **options)[1]
    yield gf.Gram.of(X, y, weights=options.get("weights")).solve(ridge=options.get("ridge", 0.0))
    if not options:
        yield gf.lstsq(X, y)[0]


def test_orthonormal_rows():
    A = fft.dct(np.eye(100), norm="ortho", axis=0)[:20]
    for x in through_every_entry(A, np.ones(20)):
        assert_allclose(x, A.T @ np.ones(20), atol=1e-13)


def test_similar_neighbouring_columns():
    r = np.arange(7.0)
    X = np.exp(-((4 * r[:, None] - np.arange(28)) ** 2) / 16)
    for x in through_every_entry(X, np.cos(r)):
        assert relative_error(x, exact_shortest(X, np.cos(r))) < 1e-13


def test_the_estimator_interpolates_a_wide_float32_design():
    estimators = pytest.importorskip("gramfit.sklearn")
    r = np.arange(16)
    X = np.cos(np.pi * (r[:, None] + 0.5) * np.arange(160) / 160).astype(np.float32)
    y = np.cos(r).astype(np.float32)
    assert estimators.LinearRegression().fit(X, y).score(X, y) > 1 - 1e-6


def test_rank_agrees_with_the_singular_values():
    assert gf.lstsq(bumps(20, 100), np.ones(20))[2] == 20
    for seed in range(60):
        rng, dtype = np.random.default_rng(seed), list(BOUNDS)[seed % 2]
        n, p = rng.integers(3, 70, size=2)
        rank = rng.integers(1, min(n, p) + 1)
        left = np.linalg.qr(rng.normal(size=(n, rank)))[0]
        smooth = np.cos(np.pi * np.arange(rank)[:, None] * (np.arange(p) + 0.5) / p)
        right = smooth if seed % 3 else rng.normal(size=(rank, p))
        X = left * np.geomspace(1, np.finfo(dtype).eps ** rng.uniform(0, 0.5), rank) @ right
        assert gf.lstsq(X.astype(dtype), np.ones(n, dtype))[2] == rank, seed


@pytest.mark.parametrize("rcond", [None, 200 * np.finfo(float).eps, 1e-15])
def test_smooth_bases_fit_as_well_as_by_an_svd(rcond):
    noise = np.random.default_rng(0).normal(size=200)
    signal = np.sin(6 * T[:, 0])
    for X, y in (
        (bumps(200, 50), signal + T[:, 0] + 0.01 * noise),
        (T ** np.arange(50), signal + 0.1 * noise),
    ):
        best = np.linalg.norm(X @ np.linalg.lstsq(X, y)[0] - y)
        assert np.linalg.norm(X @ gf.lstsq(X, y, rcond)[0] - y) < 1.03 * best


@each_dtype
def test_any_design_keeps_the_third_clause(dtype):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        n, p = (int(np.exp(rng.uniform(1, np.log(most)))) for most in (400, 70))
        X, y = shapes.smooth_basis(rng, n, p, dtype)
        if n <= p and shapes.row_condition(X) < 1.01 * BOUNDS[dtype][1]:
            continue
        for x in through_every_entry(X, y):
            assert share_of_svd_bound(X, y, x) <= 1, seed
        for fit in (gf.ols(X, y, intercept=False), gf.Gram.of(X, y).ols(intercept=False)):
            if fit.status == gf.Status.RANK_DEFICIENT:
                assert share_of_svd_bound(X, y, np.nan_to_num(fit.coef)) <= 1, seed


@each_dtype
def test_independent_rows_keep_the_second_clause(dtype):
    a, limit = BOUNDS[dtype]
    for seed in range(50):
        rng = np.random.default_rng(seed)
        n = rng.integers(1, 7)
        X = shapes.independent_rows(
            rng, n, n + rng.choice([0, 1, 20]), limit ** rng.random(), dtype
        )
        y = rng.normal(size=n).astype(dtype)
        if shapes.row_condition(X) > limit:
            continue
        if seed % 3 == 0:
            for x in through_every_entry(X, y):
                assert relative_error(x, exact_shortest(X, y)) <= a, seed
        X = X * (10 ** (rng.uniform(-12, 12, (n, 1)) * rng.integers(2))).astype(dtype)
        w = 10 ** rng.uniform(-3, 3, n) if rng.integers(2) else None
        ridge = 10 ** rng.uniform(-20, 4) * rng.integers(2)
        got = gf.solve(X, y, weights=w, ridge=ridge)
        assert relative_error(got, exact_shortest(X, y, w, ridge)) <= a, seed


@each_dtype
def test_exactly_dependent_columns_keep_the_second_clause(dtype):
    for seed in range(50):
        rng = np.random.default_rng(seed)
        rank = rng.integers(1, 5)
        n, p = rank + rng.choice([1, 3, 20]), rank + rng.choice([1, 2, 6])
        X, y = shapes.exactly_dependent(rng, n, p, rank, dtype), rng.normal(size=n).astype(dtype)
        options = {"weights": rng.integers(0, 4, n) + np.eye(n)[0]} if seed % 3 == 0 else {}
        want = exact_shortest(X, y, **options)
        for x in through_every_entry(X, y, **options):
            assert np.linalg.norm(x - want) <= BOUNDS[dtype][0] * np.linalg.norm(want), seed


@pytest.mark.parametrize("ridge", [0.0, 1e-9, 3.0])
@pytest.mark.parametrize("p", [6, 9, 600])
def test_an_intercept_is_outside_the_norm(p, ridge):
    rng = np.random.default_rng(p)
    X = shapes.independent_rows(rng, 6, p, 1e5, float) + rng.normal(size=p)
    y, w = rng.normal(size=6), np.array([1, 0, 2, 0.5, 30, 1])
    problem, backend, options, *_ = prepare(X, y, w, ridge, True, Detail.STATISTICS, True)
    solution = backend.fit(problem, options)
    want = exact_shortest(X, y, w, ridge, intercept=True)
    assert relative_error(solution.coef[:, 0], want) < 1e-11
    assert_allclose(solution.residual, np.sqrt(w @ (y - want[0] - X @ want[1:]) ** 2), atol=1e-8)


def test_every_library(lib):
    """One batch each of wide and tall designs, whose members take every way."""
    dtype = np.float64 if lib.has_float64 else np.float32
    a, limit = (1e-11, 1e8) if lib.has_float64 else (1e-4, 500)
    rng = np.random.default_rng(3)
    for n, p in ((5, 24), (24, 14)):
        designs = [
            shapes.exactly_dependent(rng, n, p, 3, dtype),
            rng.normal(size=(n, p)),
            shapes.independent_rows(rng, n, p, limit, dtype) if n < p else np.ones((n, p)),
            bumps(n, p, 100 if n < p else 1),
            np.full((n, p), np.nan),
        ]
        X, y = np.stack(designs).astype(dtype), rng.normal(size=n).astype(dtype)
        got = host(gf.solve(lib.array(X), lib.array(y)))
        for i in (0, 2):
            assert relative_error(got[i], exact_shortest(X[i], y)) <= a
        assert_allclose(got[1], np.linalg.pinv(X[1].astype(float)) @ y, atol=a)
        assert share_of_svd_bound(X[3], y, got[3]) <= 1
        assert np.isnan(got[4]).all()


def test_complex_designs():
    rng = np.random.default_rng(0)
    X = np.exp(2j * np.pi * np.arange(12)[:, None] * np.arange(90) / 90)
    y = rng.normal(size=12) + 1j * rng.normal(size=12)
    for A, b in ((X, y), (np.tile(X, (9, 1)), np.tile(y, 9))):
        x, _, rank, _ = gf.lstsq(A, b)
        assert rank == 12
        for got in (x, gf.solve(A, b)):
            assert_allclose(got, X.conj().T @ y / 90, atol=1e-13)


def test_a_wide_fit_needs_no_square_matrix():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(3, 200_000)), np.array([1.0, 2, 3])
    X[2] = X[0]
    assert_allclose(X @ gf.solve(X, y), [2, 2, 2])
    assert_allclose(X @ gf.solve(X, y, ridge=1e-9), [2, 2, 2])


def test_a_wide_ridge_fit_has_standard_errors_and_leverage():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(8, 30)), rng.normal(size=8)
    fit = gf.ols(X, y, ridge=2.0, intercept=False)
    inverse = np.linalg.inv(X.T @ X + 2 * np.eye(30))
    assert_allclose(fit.coef, inverse @ X.T @ y)
    assert_allclose(fit.diagnose(X, y).leverage, np.diag(X @ inverse @ X.T))


def test_ols_says_when_the_order_of_the_columns_costs_the_fit():
    X = bumps(200, 50).astype(np.float32)
    y = (np.sin(6 * T[:, 0]) + T[:, 0]).astype(np.float32)
    assert gf.ols(X, y).status == gf.Status.ILL_CONDITIONED
    assert gf.Gram.of(X, y).ols().status == gf.Status.ILL_CONDITIONED
    assert gf.grouped(X, y, np.zeros(200)).status[0] == gf.Status.ILL_CONDITIONED
    assert gf.rolling(X, y, 200).status[-1] == gf.Status.ILL_CONDITIONED
    X = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
    X[:, 2] = 0.1 * X[:, 0] + 0.3 * X[:, 1]
    assert gf.ols(X, y).status == gf.Status.RANK_DEFICIENT


@pytest.mark.parametrize("shape", [(40, 4), (4, 40)])
def test_an_inner_status_reaches_the_caller(shape):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(size, 3)))[0] for size in shape)
    X = left * [1, 1, 1e-13] @ right.T
    for call in (gf.solve, gf.lstsq):
        with pytest.warns(gf.FitWarning, match="cannot be vouched for"):
            call(X, rng.normal(size=shape[0]))


@pytest.mark.parametrize("n", [0, 2, 5])
def test_a_ridge_with_no_rows_gives_zero_slopes(n):
    X, y, w = np.ones((n, 3)), np.ones(n), np.zeros(n)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert gf.solve(X, y, weights=w, ridge=1.0).tolist() == [0, 0, 0]
        assert gf.Gram.of(X, y, weights=w).solve(ridge=1.0).tolist() == [0, 0, 0]
    assert_allclose(gf.ols(X, y, weights=w, ridge=1.0).coef, [np.nan, 0, 0, 0])


def test_a_job_too_large_is_refused_at_once():
    X = np.broadcast_to(1.0, (2_000_000, 2, 400))
    with pytest.raises(MemoryError, match="2,000,000 fits of 2 rows, 400 columns"):
        gf.ols(X, np.ones(2))


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("shape", [(5, 9, 5), (5, 9, 3), (12, 6, 3)])
def test_the_root_is_that_of_the_pseudo_inverse(shape, intercept):
    n, p, rank = shape
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, rank)) @ rng.normal(size=(rank, p))
    y, w = rng.normal(size=n), 1 + 9 * rng.random(n)
    problem, backend, options, *_ = prepare(X, y, w, 0.0, intercept, Detail.STATISTICS, True)
    solution = backend.fit(problem, options)
    centred = X - intercept * (w @ X) / w.sum()
    slopes = solution.root[int(intercept) :]
    assert_allclose(slopes @ slopes.T, np.linalg.pinv(centred.T * w @ centred, 1e-10), atol=1e-10)
    U = np.column_stack([np.ones(n)] * intercept + [X - solution.origin]) @ solution.root
    kept = np.sort(np.diag(U.T * w @ U))[::-1]
    assert_allclose(kept, np.arange(len(kept)) < np.sum(~solution.aliased), atol=1e-10)
    assert_allclose(
        solution.level, intercept * (solution.coef[0] + solution.origin @ solution.coef[-p:])
    )


@pytest.mark.parametrize(("fits", "n"), [(500, 4), (1, 36)])
def test_a_square_fit_is_accurate_in_norm_whatever_the_units(fits, n):
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(n, n)))[0]
    X = turn * np.geomspace(1, 1e-8, n)
    y = X @ np.ones(n)
    want = 1 + np.linalg.solve(X, [math.fsum([b, *-row]) for row, b in zip(X, y, strict=True)])
    for got in (gf.solve(np.stack([X] * fits), y)[0], gf.solve(X, y), gf.lstsq(X, y)[0]):
        assert relative_error(got, want) < 1e-11


def test_a_very_wide_ols_with_a_ridge_of_zero_among_others():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(3, 600)), rng.normal(size=3)
    fit = gf.ols(np.stack([X, X]), y, ridge=np.array([0.0, 1.0]), intercept=False)
    assert fit.status.tolist() == [gf.Status.RANK_DEFICIENT, gf.Status.OK]
    assert_allclose(X @ np.nan_to_num(fit.coef[0]), y)


@each_dtype
def test_any_design_with_an_intercept_keeps_the_third_clause(dtype):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        X, y = shapes.smooth_basis(rng, *rng.integers(4, 40, size=2), dtype)
        problem, backend, options, *_ = prepare(X, y, None, 0.0, True, Detail.COEF, True)
        coef = backend.fit(problem, options).coef[:, 0].astype(dtype)
        assert share_of_svd_bound(np.c_[np.ones_like(y), X], y, coef) <= 1, seed


def test_dask():
    da = pytest.importorskip("dask.array")
    A = fft.dct(np.eye(100), norm="ortho", axis=0)[:20]
    x = gf.solve(da.from_array(A, chunks=(7, 100)), da.ones(20, chunks=7))
    assert_allclose(x, A.T @ np.ones(20), atol=1e-13)
