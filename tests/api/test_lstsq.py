import numpy as np
import pytest
from numpy.linalg.tests import test_linalg
from numpy.testing import assert_allclose

import gramfit as gf
from tests.libraries import Library, host


class TestNumPysOwn(test_linalg.TestLstsq):
    @pytest.fixture(autouse=True)
    def _replace(self, monkeypatch):
        monkeypatch.setattr(np.linalg, "lstsq", gf.lstsq)

    # It wants rank 4 from a matrix of rank 3, which only an SVD's rounding gives.
    test_rcond = None


def same_as_numpy(lib, a, b, rcond=None):
    got = gf.lstsq(lib.array(a), lib.array(b), rcond)
    for ours, theirs in zip(got, np.linalg.lstsq(a, b, rcond), strict=True):
        assert host(ours).shape == theirs.shape
        assert host(ours).dtype == theirs.dtype
        assert_allclose(host(ours), theirs, rtol=1e-10, atol=1e-12)


def test_tall_aliased_and_cut_off(lib64):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(12, 4)), rng.normal(size=(12, 2))
    same_as_numpy(lib64, a, b)
    same_as_numpy(lib64, a * [1, 1, 1e-3, 1e-6], b, rcond=1e-4)
    a[:, 2] = a[:, 0] - 2 * a[:, 1]
    same_as_numpy(lib64, a, b)


@pytest.mark.parametrize("shape", [(9, 3), (3, 3), (3, 7), (1, 1), (8, 600), (0, 2), (2, 0)])
@pytest.mark.parametrize("unit", [0, 1j])
def test_shapes(shape, unit):
    rng = np.random.default_rng(1)
    a = rng.normal(size=shape) + unit * rng.normal(size=shape)
    same_as_numpy(Library("numpy", np), a, rng.normal(size=shape[0]))


def test_rank_ignores_units_without_rcond():
    a = np.column_stack([np.ones(20), 1e20 * np.arange(20)])
    x, _, rank, _ = gf.lstsq(a, 1 + 2 * np.arange(20))
    assert rank == 2
    assert_allclose(x, [1, 2e-20], rtol=1e-12)


def test_errors_are_numpys():
    a = np.eye(3)
    with pytest.raises(np.linalg.LinAlgError, match="two-dimensional"):
        gf.lstsq(a[0], a)
    with pytest.raises(TypeError, match="float16"):
        gf.lstsq(a.astype(np.float16), a)
    with pytest.warns(gf.FitWarning, match="b holds NaN"):
        assert np.isnan(gf.lstsq(a, [1, np.nan, 3])[0]).all()
    a[1, 2] = np.nan
    with pytest.raises(np.linalg.LinAlgError, match="a has NaN at row 1, column 2"):
        gf.lstsq(a, [1, 2, 3])
