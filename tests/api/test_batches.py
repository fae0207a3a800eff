import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gramfit as gf
from gramfit._backends import numpy as numpy_backend
from gramfit._core.solve import passes
from gramfit._inputs.door import prepare
from tests import promise, reference
from tests.libraries import KERNELS, host, using

STATISTICS = "coef", "stderr", "tvalues", "pvalues", "sigma", "r2", "nobs", "rank", "cond"


def batch(*shape, n=24, p=3):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(*shape, n, p)) + 5
    return X, X.sum(axis=-1) + rng.normal(size=(*shape, n)), rng.uniform(0.5, 2, (*shape, n))


@pytest.mark.parametrize("row", [promise.FLOAT64, promise.FLOAT32])
@pytest.mark.parametrize("intercept", [True, False])
def test_every_member_keeps_the_promise(row, intercept):
    rng = np.random.default_rng(1)
    members = [
        promise.hard_problem(rng, 30, 3, row, intercept=intercept, weighted=True) for _ in range(40)
    ]
    X, y, w = map(np.stack, zip(*members, strict=True))
    fit = gf.ols(X, y, weights=w, intercept=intercept)
    assert fit.coef.dtype == row.dtype
    for member, coef, sigma, stderr in zip(members, fit.coef, fit.sigma, fit.stderr, strict=True):
        promise.assert_promise(
            coef, *member, intercept=intercept, row=row, sigma=sigma, stderr=stderr
        )


def test_bad_members_are_flagged_and_the_rest_untouched(lib):
    row = promise.rows_for(lib)[0]
    X, y, w = (a.astype(row.dtype) for a in batch(8, p=2))
    X[1, :, 1], X[2], y[3, 7], w[4, 2], w[5], w[6, 1:] = 0.1, np.nan, np.inf, -1, 0, 0
    with pytest.warns(gf.FitWarning, match="6 of 8 fits are not OK") as caught:
        fit = gf.ols(lib.array(X), lib.array(y), weights=lib.array(w))
    assert len(caught) == 1
    assert host(fit.status).tolist() == [0, 1, 3, 3, 3, 4, 1, 0]
    coef = host(fit.coef)
    assert np.isnan(coef).sum(axis=1).tolist() == [0, 1, 3, 3, 3, 3, 2, 0]
    for i, kept in (0, 2), (7, 2), (1, 1):
        promise.assert_promise(
            coef[i, : 1 + kept], X[i, :, :kept], y[i], w[i], intercept=True, row=row
        )


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300, 1e-300, 0])
def test_a_member_changes_no_bit_of_another(value):
    X, y, _ = batch(40)
    before = gf.ols(X, y)
    X[17] *= value
    with warnings.catch_warnings(action="ignore", category=gf.FitWarning):
        after = gf.ols(X, y)
    for name in STATISTICS:
        assert_array_equal(*(np.delete(getattr(f, name), 17, axis=0) for f in (before, after)))


def test_leading_axes_broadcast_and_each_fit_has_its_own_options():
    X, _, _ = batch(3)
    _, y, w = batch(2, 3)
    y[1, 2, 5], ridge = np.nan, np.array([[0.0], [2.5]])
    fit = gf.ols(X[None], y, weights=w[0, 0], ridge=ridge, missing="drop")
    assert (fit.coef.shape, fit.cov().shape) == ((2, 3, 4), (2, 3, 4, 4))
    for i, j in np.ndindex(2, 3):
        kept = ~np.isnan(y[i, j])
        exact = reference.exact_lstsq(
            np.vstack([promise.design(X[j, kept], True), np.eye(4)[1:]]),
            [*y[i, j, kept], 0, 0, 0],
            [*w[0, 0, kept], *[ridge[i, 0]] * 3],
        )
        assert_allclose(fit.coef[i, j], exact, rtol=1e-11)
        assert_allclose(fit.predict(X)[i, j], exact[0] + X[j] @ exact[1:], rtol=1e-11)
        assert fit.nobs[i, j] == kept.sum()


def test_solve_gives_an_aliased_member_the_minimum_norm():
    z, y = np.arange(8.0), np.array([1, 2, 4, 3, 7, 5, 9, 8])
    X = np.stack([np.c_[z**0, z, z], np.c_[z**0, z, z * z], np.full((8, 3), np.nan)])
    with pytest.warns(gf.FitWarning, match="1 RANK_DEFICIENT, 1 NONFINITE"):
        coef = gf.solve(X, y)
    expected = [[13 / 12, 13 / 24, 13 / 24], reference.exact_lstsq(X[1], y), [np.nan] * 3]
    assert_allclose(coef, expected, rtol=1e-12)


def test_no_fits_and_no_rows():
    assert gf.ols(np.empty((0, 5, 2)), np.empty((0, 5))).pvalues.shape == (0, 3)
    with pytest.warns(gf.FitWarning, match="2 EMPTY"):
        assert np.isnan(gf.ols(np.empty((2, 0, 1)), np.empty((2, 0))).coef).all()


def with_two_hard_members():
    X, y, _ = batch(50)
    X[[3, 41], :, 2] = X[[3, 41], :, 1] + 1e-8 * X[[3, 41], :, 2]
    return X, y


@pytest.mark.parametrize("name", KERNELS)
def test_the_kernel_sends_only_hard_members_to_the_exact_pass(name):
    checked = prepare(*with_two_hard_members(), intercept=True, detail=1)
    _, (fast, _, exact) = KERNELS[name].fit(checked.problem, checked.options, 2)
    assert (fast, exact) == (50, 2)


def test_the_core_sends_only_hard_members_to_the_exact_pass(monkeypatch):
    seen, exact_sums = [], passes.exact_sums

    def counting(backend, problem, options):
        seen.append(len(problem.X))
        return exact_sums(backend, problem, options)

    monkeypatch.setattr(passes, "exact_sums", counting)
    X, y = with_two_hard_members()
    with using(numpy_backend.GENERIC):
        fit = gf.ols(X, y)
    assert seen == [2]
    promise.assert_promise(fit.coef[41], X[41], y[41], intercept=True)


def test_thousands_of_fits_do_not_depend_on_the_threads(monkeypatch):
    X, y, _ = batch(5000, n=32, p=4)
    threaded = gf.ols(X, y)
    monkeypatch.setenv("GRAMFIT_NUM_THREADS", "1")
    assert_array_equal(gf.ols(X, y).stderr, threaded.stderr)
    for i in 0, 2500, 4999:
        promise.assert_promise(threaded.coef[i], X[i], y[i], intercept=True)
