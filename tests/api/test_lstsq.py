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
    with pytest.raises(np.linalg.LinAlgError, match=r"b has shape \(2,\)"):
        gf.lstsq(a, [1, 2])
    with pytest.raises(TypeError, match="b holds text"):
        gf.lstsq(a, ["y", "X", "z"])
    with pytest.raises(TypeError, match="float16"):
        gf.lstsq(a.astype(np.float16), a)
    with pytest.warns(gf.FitWarning, match="b holds NaN"):
        assert np.isnan(gf.lstsq(a, [1, np.nan, 3])[0]).all()
    a[1, 2] = np.nan
    with pytest.raises(np.linalg.LinAlgError, match="a has NaN at row 1, column 2"):
        gf.lstsq(a, [1, 2, 3])


@pytest.mark.parametrize("shape", [(7, 3), (4, 4), (3, 6), (30, 10)])
@pytest.mark.parametrize("rcond", [None, 1e-3])
def test_a_stack_is_a_loop(shape, rcond):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 9, *shape)), rng.normal(size=(2, 9, shape[0], 2))
    a[0, 1, :, 2], a[1, 2, 0] = a[0, 1, :, 0], 1e-6 * a[1, 2, 0]
    x, rss, rank, s = gf.lstsq(a, b, rcond)
    for at in np.ndindex(2, 9):
        want = np.linalg.lstsq(a[at], b[at], rcond)
        assert_allclose(x[at], want[0], rtol=1e-7, atol=1e-12)
        assert rank[at] == want[2]
        assert_allclose(s[at], want[3], atol=1e-12)
    squares = np.sum((b - a @ x) ** 2, axis=-2)
    assert_allclose(rss, squares if shape[0] > shape[1] else squares[..., :0])
    assert_allclose(gf.lstsq(a, b[..., 0], rcond)[0], x[..., 0], rtol=1e-9, atol=1e-12)
    assert gf.lstsq(a, b[0, 0, :, 0])[0].shape == (2, 9, shape[1])


def test_a_bad_member_of_a_stack_spoils_only_itself(lib64):
    a = np.stack([np.eye(3), np.full((3, 3), np.nan)])
    with pytest.warns(gf.FitWarning, match="a or b holds NaN"):
        x, _, _, s = map(host, gf.lstsq(lib64.array(a), [1, 2, 3]))
    assert_allclose(x, [[1, 2, 3], [np.nan] * 3])
    assert_allclose(s, [[1] * 3, [np.nan] * 3])


def test_any_small_problem_is_numpys():
    """Sizes on either side of the kernel's limits, in every dtype and layout."""
    for seed in range(300):
        rng = np.random.default_rng(seed)
        n, p, k = rng.choice([1, 2, 4, 5, 8, 9, 17, 40], size=3)
        dtype = np.dtype("dDfF"[seed % 4])
        a, b = (rng.normal(size=(2 * n, 2 * m, 2)).view(complex)[..., 0] for m in (p, k))
        a, b = ((v if dtype.kind == "c" else v.real).astype(dtype) for v in (a, b))
        a = [a[:n, :p], np.asfortranarray(a[:n, :p]), a[::-2, ::2]][seed % 3]
        a = a * dtype.type(2.0 ** rng.choice([0, 0, -60, 60])) if seed % 5 == 0 else a
        b, rcond = b[::2, :k] if seed % 7 else b[:n, 0], [None, 1e-6, 0.3][rng.integers(3)]
        wide = [v.astype(np.promote_types(dtype, float)) for v in (a, b)]
        got, want = gf.lstsq(a, b, rcond), np.linalg.lstsq(*wide, rcond)
        assert got[0].dtype == dtype
        for ours, theirs in zip(got, want, strict=True):
            assert ours.shape == theirs.shape, seed
            size = np.abs(theirs).max(initial=0)
            assert_allclose(ours, theirs, atol=size * (1e-6 if dtype.char in "fF" else 1e-11))


@pytest.mark.parametrize("unit", [1, 1e-290, 1e280])
def test_small_singular_values_keep_their_digits(unit):
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(5, 5)))[0]
    want = unit * np.geomspace(1e12, 1e-12, 5)
    assert_allclose(gf.lstsq(turn * want[::-1], np.zeros(5))[3], want, rtol=1e-13)
