"""The shortcut for small plain arrays answers as the checked route does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gramfit as gf
from gramfit._api.quick import quick_fit, quick_lstsq
from tests.libraries import KERNELS

pytestmark = pytest.mark.skipif(not KERNELS, reason="built without the kernel")


class Checked(np.ndarray):
    """A subclass, which the shortcut leaves alone."""


def assert_same(got, want):
    assert (type(got), got.dtype, got.shape) == (type(want), want.dtype, want.shape)
    assert_array_equal(got, want)


@pytest.mark.parametrize("dtypes", ["dd", "fd", "df", "ff"])
@pytest.mark.parametrize("responses", [(), (1,), (3,)], ids=str)
def test_both_routes_agree(dtypes, responses):
    rng = np.random.default_rng(0)
    X = rng.normal(3, size=(50, 4)).astype(dtypes[0])
    y = rng.normal(size=(50, *responses)).astype(dtypes[1])
    slow = X.view(Checked)
    for options in ({}, {"weights": rng.random(50, np.float32), "ridge": 2}):
        given = options.get("weights"), options.get("ridge", 0.0), True
        assert quick_fit(X, y, *given) is not None
        assert quick_fit(slow, y, *given) is None
        assert_same(gf.solve(X, y, **options), gf.solve(slow, y, **options))
        for name in ("coef", "stderr", "r2", "status"):
            assert_same(*(getattr(gf.ols(A, y, **options), name) for A in (X, slow)))
    assert quick_lstsq(X, y) is not None
    for got, checked, want in zip(
        gf.lstsq(X, y), gf.lstsq(slow, y), np.linalg.lstsq(X, y), strict=True
    ):
        assert_same(got, checked)
        assert got.dtype == want.dtype
        assert_allclose(got, want, rtol=1e-5)


def test_whatever_is_not_well_goes_to_the_checks():
    X, Y = np.arange(8.0).reshape(4, 2) ** 2, np.ones((4, 2))
    for ridge in (-1, True, 10**400, "1"):
        assert quick_fit(X, Y, None, ridge, True) is None
    Y[2, 1] = np.nan
    with pytest.warns(gf.FitWarning, match="1 NONFINITE"):
        gf.solve(X, Y)
    with pytest.raises(np.linalg.LinAlgError, match="two-dimensional"):
        gf.lstsq(X[:, 0], Y[:, 0])
