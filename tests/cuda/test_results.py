"""The kernels for standard errors and for adding sums, against the core."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gramfit as gf
from gramfit._core.stats import inference
from tests.cuda import emulator
from tests.promise import assert_promise


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("n", [2, 4, 30])
def test_standard_errors_are_the_cores(emulate, n, intercept):
    emulate()
    rng = np.random.default_rng(n)
    X, Y, w = rng.normal(9, size=(2, 3, n, 3)), rng.normal(size=(2, 3, n, 2)), np.ones((2, 3, n))
    X[0, 0, :, 2], X[0, 1, 0, 0], Y[0, 2, 1, 1], w[1, 0] = X[0, 0, :, 0], np.nan, np.inf, 0
    X[1, 1] *= [1e-200, 1, 1e200]
    fit = gf.ols(X, Y, weights=w, intercept=intercept)
    with np.errstate(all="ignore"):
        for name in ("stderr", "tvalues"):
            want = getattr(inference, name)(np, fit.state.solution)
            assert_allclose(getattr(fit, name), want, rtol=1e-14)
    assert emulator.log().count("standard_errors") == 2


@pytest.mark.parametrize("p", [2, 33])
def test_sums_in_other_units_and_places_add_up(emulate, p):
    emulate()
    rng = np.random.default_rng(p)
    X, y = rng.normal(size=(3, 80, p)), rng.normal(size=(3, 80))
    X[:, 40:] = 1e3 * X[:, 40:] + 1e4
    fit = (gf.Gram.of(X[:, :40], y[:, :40]) + gf.Gram.of(X[:, 40:], y[:, 40:])).ols()
    assert emulator.log().count("merge_sums") == 1
    assert_allclose(fit.coef, gf.ols(X, y).coef, rtol=1e-10)
    if p == 2:
        assert_promise(fit.coef[2], X[2], y[2], intercept=True, sigma=fit.sigma[2])
