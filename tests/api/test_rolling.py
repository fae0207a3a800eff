"""`rolling` on every library. Cases are series of one call, which must not affect each other."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gramfit as gf
from gramfit import Status
from gramfit._backends import memory
from gramfit._backends import numpy as numpy_backend
from tests.api.members import Results, assert_exact, assert_ridge, quiet, sample
from tests.libraries import host, opened
from tests.promise import hard_problem, rows_for


def test_hard_cases(lib):
    row, k = rows_for(lib)[0], np.arange(200)
    x, start = (k % 7 - 3) / 10, 1.7e9 if lib.has_float64 else 1e7
    xs = np.array([x, x, x, np.where(k < 30, 0, x), start + k], dtype=row.dtype)
    ys = np.array([*(1 + 2 * xs[:4]), 5 + 0.5 * k], dtype=row.dtype)
    xs[0, 30], xs[1, 30], xs[2, 30] = 1e9, np.finfo(row.dtype).max, np.nan
    with pytest.warns(gf.FitWarning, match="of 905 fits are not OK") as caught:
        got = Results.of(gf.rolling(lib.array(xs[..., None]), lib.array(ys), 20))
    assert len(caught) == 1
    assert np.isnan(got.coef[:, :19]).all()
    assert (got.status[:, :19] == Status.EMPTY).all()
    assert_allclose(got.coef[:3, 50:, 1], 2, rtol=row.a)
    assert (got.status[2, 30:50] == Status.NONFINITE).all()
    assert np.isnan(got.coef[2, 30:50]).all()
    assert (got.status[3, 19:30] == Status.RANK_DEFICIENT).all()
    assert_allclose(got.coef[3, 19:30], [[1, np.nan]] * 11, rtol=row.a)
    assert_allclose(got.coef[3, 30:, 1], 2, rtol=row.a)
    assert_allclose(got.coef[4, 19:, 1], 0.5, rtol=row.a)
    assert not got.status[:, 50:].any()
    for s, t in [(0, 29), (0, 30), (0, 49), (0, 50), (1, 50), (2, 50), (3, 30), (4, 199)]:
        rows = slice(t - 19, t + 1)
        assert_exact(got.at(s, t), xs[s, rows, None], ys[s, rows], row=row)


@cache
def stretched(row, intercept):
    """Four series of 60 rows, each with its own conditioning, noise, offsets and units."""
    rng = np.random.default_rng(4)
    series = [hard_problem(rng, 60, 3, row, intercept=intercept, weighted=True) for _ in range(4)]
    return [np.stack(arrays) for arrays in zip(*series, strict=True)]


@quiet
@pytest.mark.parametrize(("window", "intercept"), [(22, True), (None, False)])
def test_the_promise(eager, window, intercept):
    for row in rows_for(eager)[: 1 + intercept]:
        X, y, w = stretched(row, intercept)
        fit = gf.rolling(
            eager.array(X), eager.array(y), window, weights=eager.array(w), intercept=intercept
        )
        assert type(fit.coef) is type(eager.array(X))
        got = Results.of(fit)
        for s, t in np.ndindex(4, 3):
            end = (22, 41, 60)[t]
            rows = s, slice(end - (window or end), end)
            assert_exact(
                got.at(s, end - 1), X[rows], y[rows], w[rows], intercept=intercept, row=row
            )


@quiet
def test_ridge_min_rows_and_missing_responses_together(eager):
    row = rows_for(eager)[0]
    X, Y = (a.astype(row.dtype) for a in sample(24, 2, (2,)))
    w = (np.arange(24) % 5).astype(row.dtype)
    X[7, 1] = Y[12, 0] = Y[13:19, 1] = w[3] = np.nan
    X[10] = np.inf  # of zero weight
    options = {"min_rows": 3, "ridge": 0.5, "missing": "drop", "weights": eager.array(w)}
    got = Results.of(gf.rolling(eager.array(X), eager.array(Y), 7, **options))
    assert got.coef.shape == (24, 3, 2)
    for t, j in np.ndindex(24, 2):
        rows, one = slice(max(0, t - 6), t + 1), got.response(j).at(t)
        kept = np.where(np.isnan(X.sum(1) + Y[:, j] + w), 0, w)[rows]
        if np.count_nonzero(kept) < 3:
            assert one.status == Status.EMPTY
            assert np.isnan(one.coef).all()
        else:
            assert_ridge(one, X[rows], Y[rows, j], kept, 0.5, row.a)


def test_a_window_longer_than_the_data(eager):
    X, y = (eager.array(a.astype(np.float32)) for a in sample(4, 1))
    fit = gf.rolling(X, y, 10**30)
    assert np.isnan(host(fit.coef)).all()
    assert fit.coef.shape == (4, 2)
    assert_array_equal(host(fit.status), [Status.EMPTY] * 4)


@quiet
@pytest.mark.parametrize("window", [1, 2, 3, 4, 7, 12, 29, 30])
def test_the_generic_core_holds_the_right_rows(window, monkeypatch):
    """With y = 2ᵗ and no columns, the mean names the rows."""
    monkeypatch.setitem(vars(numpy_backend.BACKEND), "rolling", lambda *_: None)
    monkeypatch.setitem(vars(numpy_backend.BACKEND), "chunk", 400)  # several slabs
    y = 2.0 ** np.arange(30)
    fit = gf.rolling(np.empty((30, 0)), y, window, min_rows=1)
    want = [y[max(0, t + 1 - window) : t + 1].mean() for t in range(30)]
    assert_allclose(fit.coef[:, 0], want, rtol=1e-14)


@pytest.mark.timeout(300)
def test_the_generic_core_under_xla(monkeypatch):
    """What JAX runs on an accelerator."""
    jax = pytest.importorskip("jax")
    from gramfit._backends.jax import BACKEND

    monkeypatch.setitem(vars(BACKEND), "rolling", lambda *_: None)
    X, y = sample(12, 1)
    X, y = 1.7e9 + X, 5 + X[:, 0] + 1e-5 * y
    X[4] = 1e200
    with opened("jax"):
        got = Results.of(jax.device_get(jax.jit(lambda X, y: gf.rolling(X, y, 2))(X, y)))
    for t in range(1, 12):
        assert_exact(got.at(t), X[t - 1 : t + 1], y[t - 1 : t + 1])


@pytest.mark.timeout(300)
def test_under_jit_and_vmap():
    jax = pytest.importorskip("jax")
    X, Y = sample(12, 2, (3,))
    X[4] = np.nan
    with opened("jax"):
        fit = jax.jit(jax.vmap(lambda y: gf.rolling(X, y, 5, ridge=2, missing="drop")))(Y.T)
        got = Results.of(jax.device_get(fit))
        assert_ridge(got.at(2, 11), X[7:], Y[7:, 2], np.ones(5), 2, 1e-11)
        assert_array_equal(got.nobs[0], [0] * 4 + [4] * 5 + [5] * 3)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("library", ["jax", "torch"])
def test_the_gradient(library):
    """A slope is linear in y, by a row of the window's pseudo-inverse."""
    module = pytest.importorskip(library)
    X, y = sample(9, 1)
    want = np.zeros(9)
    for t in range(3, 9):
        want[t - 3 : t + 1] += np.linalg.pinv(np.c_[np.ones(4), X[t - 3 : t + 1]])[1]

    def total(y):
        return gf.rolling(X, y, 4).coef[3:, 1].sum()

    with opened(library) as lib:
        gradient = module.jit(module.grad(total)) if library == "jax" else module.func.grad(total)
        assert_allclose(host(gradient(lib.array(y))), want, rtol=1e-10)


@quiet
@pytest.mark.parametrize("window", [5, None])
def test_asking_for_a_gradient_changes_no_fit(window):
    torch = pytest.importorskip("torch")
    X, y = sample(24, 1)
    y[7] = np.nan
    options = {"min_rows": 3, "weights": np.arange(12) % 4, "ridge": [0, 2], "missing": "drop"}
    X, y = X.reshape(2, 12, 1), y.reshape(2, 12)
    tracked = torch.asarray(X, requires_grad=True)
    fit = gf.rolling(tracked, y, window, **options)
    for got, want in zip(*map(Results.of, (fit, gf.rolling(X, y, window, **options))), strict=True):
        assert_allclose(got, want, rtol=1e-10)
    fit.coef.nansum().backward()
    assert tracked.grad.isfinite().all()
    assert tracked.grad.any()


def test_an_expanding_window_starts_when_it_can_be_solved():
    X, y = sample(8, 2)
    X[:2] = np.nan
    got = Results.of(gf.rolling(X, y, None, missing="drop"))  # with no warning
    assert got.status.tolist() == [Status.EMPTY] * 4 + [Status.OK] * 4
    assert_exact(got.at(4), X[2:5], y[2:5])


def test_a_gap_after_the_start_is_warned_of():
    X, y = sample(12, 1)
    y[5:8] = np.nan
    with pytest.warns(gf.FitWarning, match="4 EMPTY"):
        gf.rolling(X, y, 3, min_rows=2, missing="drop", weights=np.arange(12) != 8)


def test_the_result_is_a_whole_fit():
    X, y = sample(30, 2)
    fit, last = gf.rolling(X, y, 10), gf.ols(X[20:], y[20:])
    for name in ("tvalues", "pvalues", "r2", "adj_r2", "rss", "df_resid", "rank", "cond", "aic"):
        assert_allclose(getattr(fit, name)[-1], getattr(last, name), rtol=1e-9, err_msg=name)
    assert_allclose(fit.cov()[-1], last.cov(), rtol=1e-9)
    assert_allclose(fit.conf_int()[-1], last.conf_int(), rtol=1e-9)
    assert_allclose(fit.predict(X[:, None])[-1], last.predict(X[-1:]), rtol=1e-9)
    assert np.isnan(fit.stderr[:9]).all()
    assert np.isnan(fit.pvalues[:9]).all()


@pytest.mark.parametrize(
    ("X", "y", "shape"),
    [
        ((0, 2), (0,), (0, 3)),
        ((0, 5, 2), (0, 5), (0, 5, 3)),
        ((5, 2), (5, 0), (5, 3, 0)),
        ((2, 1, 5, 2), (2, 3, 5, 4), (2, 3, 5, 3, 4)),
    ],
)
def test_shapes(X, y, shape):
    rng = np.random.default_rng(0)
    assert gf.rolling(rng.normal(size=X), rng.normal(size=y), 4).stderr.shape == shape


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"window": bad}, "window must be a whole") for bad in (0, -1, 2.0, "7D", True)),
        ({"window": 3, "min_rows": 0}, "min_rows must be a whole"),
        ({"window": 3, "min_rows": 4}, "min_rows is 4, but a window holds only 3"),
        ({"window": 3, "missing": "skip"}, "missing must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        gf.rolling(*sample(5, 1), **options)


@pytest.mark.parametrize("shape", [(10**9, 4), (3, 4000)])
def test_a_job_too_large_for_memory_is_refused_at_once(shape, monkeypatch):
    monkeypatch.setattr(memory, "limit", lambda: 2**34)
    X = np.broadcast_to(1.0, shape)
    with pytest.raises(MemoryError, match="a stretch of rows at a time"):
        gf.rolling(X, X[:, 0], 2, halflife=1)
