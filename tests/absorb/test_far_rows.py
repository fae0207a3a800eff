"""Leverage and leave-one-out errors beside absorbed effects, where 1 - h is a small difference."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gramfit as gf
from tests.results.exact import Exact, root

N = 24
FIRM, YEAR = np.arange(N) % 4, np.arange(N) // 8
DUMMIES = np.hstack([FIRM[:, None] == [1, 2, 3], YEAR[:, None] == [1, 2]])


def drawn(trouble):
    rng = np.random.default_rng(0)
    X, w = rng.normal(size=(N, 2)), rng.uniform(0.5, 2, N)
    if trouble == "dependent":
        X[:, 1] = X[:, 0] + 1e-7 * X[:, 1]
    elif trouble == "far":
        X[4, 1] = 1e7
    else:
        w[4] = float(trouble)
    return X, X @ [1, 2] + FIRM + rng.normal(size=N), w


@pytest.mark.parametrize("trouble", ["dependent", "far", "1e8", "1e16"])
def test_they_are_those_of_the_dummies(trouble):
    X, y, w = drawn(trouble)
    rows = gf.ols(X, y, weights=w, absorb=[FIRM, YEAR]).diagnose(X, y, weights=w)
    D = np.hstack([X, DUMMIES])
    exact = Exact(D, y, w, intercept=True, ridge=0.0)
    assert_allclose(rows.leverage, exact.h.astype(float), rtol=1e-8)
    errors = (exact.e / (1 - exact.h)).astype(float)
    assert_allclose(rows.loo_residuals, errors, atol=1e-8 * errors.std())
    whole = gf.ols(D, y, weights=w).diagnose(D, y, weights=w)
    assert_allclose(rows.robust("HC3").stderr, whole.robust("HC3").stderr[1:3], rtol=1e-8)


@pytest.mark.parametrize("ridge", [0.0, 2.0])
@pytest.mark.parametrize("gap", [False, True])
def test_a_far_row_s_error_is_a_refit_s_for_each_response(ridge, gap):
    X, y, w = drawn("far")
    Y, firm = np.column_stack([y, y[::-1]]), np.where(np.arange(N) == 9, 7, FIRM)
    Y[2, 0] = np.nan if gap else Y[2, 0]
    options = {"absorb": [firm, YEAR], "ridge": ridge, "missing": "drop"}
    found = gf.ols(X, Y, weights=w, **options).diagnose(X, Y, weights=w).loo_residuals
    without = gf.ols(X, Y, weights=w * (np.arange(N) != 4), **options)
    assert_allclose(found[4], Y[4] - without.predict(X, absorb=[firm, YEAR])[4], rtol=1e-8)
    assert np.isnan(found[9]).all()  # alone in its firm


def test_too_many_far_rows_to_refine_are_warned_of():
    x, y = np.random.default_rng(0).normal(size=(2, 300))
    firm, w = np.arange(300) // 3, np.tile([1e10, 1, 1], 100)
    rows = gf.ols(x, y, weights=w, absorb=firm).diagnose(x, y, weights=w)
    with pytest.warns(gf.FitWarning, match="36 rows' leave-one-out errors"):
        assert np.isfinite(rows.loo_residuals).all()


@pytest.mark.parametrize("size", [1e4, 999999999])
@pytest.mark.parametrize("columns", [[0], [0, 1]])
@pytest.mark.parametrize("factors", [1, 2])
@pytest.mark.parametrize("gap", [None, "level", "key"])
def test_a_code_for_a_missing_value_beside_a_level_without_rows(size, columns, factors, gap):
    X, y, w = drawn(1)
    firm, kept = FIRM * 1.0, {"level": FIRM != 3, "key": np.arange(N) != 7}.get(gap, w > 0)
    X[4, columns] = size
    (firm if gap == "key" else y)[~kept] = np.nan
    fit = gf.ols(X, y, weights=w, absorb=[firm, YEAR][:factors], missing="drop")
    rows, D = fit.diagnose(X, y, weights=w), DUMMIES[kept, : 1 + 2 * factors]
    exact = Exact(np.c_[X[kept], D[:, D.any(axis=0)]], y[kept], w[kept])
    assert_allclose(rows.leverage[kept], exact.h.astype(float), rtol=1e-8)
    assert_allclose(rows.loo_residuals[kept], (exact.e / (1 - exact.h)).astype(float), 1e-8, 1e-8)
    for power, kind in enumerate(["HC0", "HC2", "HC3"]):
        assert_allclose(rows.robust(kind).stderr, root(np.diag(exact.by_rows(power)))[1:3], 1e-8)
