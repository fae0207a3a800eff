"""`rolling` by key, over time and under decay, against each window's rows picked one by one."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gramfit as gf
from gramfit import Status
from gramfit._backends import numpy as numpy_backend
from tests.api.members import (
    Results,
    assert_exact,
    assert_ridge,
    assert_same_bits,
    for_kernel,
    quiet,
    sample,
)
from tests.libraries import host, opened
from tests.promise import FLOAT64, hard_problem, rows_for

pytestmark = quiet


def weights_in(t, n, window, by=None, on=None, halflife=None, min_rows=None):
    """The definition, for numbers in `on`: each row's weight in the window of row t."""
    own = np.ones(n, bool) if by is None else by == by[t]
    age = (np.cumsum(own)[t] - np.cumsum(own)) if on is None else on[t] - on
    inside = own & (age >= 0) & (age < (window or np.inf))
    if on is None and window and min_rows is None and inside.sum() < window:
        return np.zeros(n)
    return inside * (0.5 ** (np.where(inside, age, 0) / halflife) if halflife else 1.0)


def drawn(rng, n):
    """A window and its options: bursts, gaps and ties, in groups of very different sizes."""
    options = {}
    if rng.random() < 0.7:
        options["by"] = np.minimum(rng.geometric(rng.choice([0.05, 0.5]), n), 30)
        options["by"] = np.sort(options["by"]) if rng.random() < 0.3 else options["by"]
    if rng.random() < 0.7:
        pace = np.repeat(rng.choice([0.05, 1, 1, 30], n), rng.integers(1, 300))[:n]
        on = np.cumsum(rng.poisson(pace)) * rng.choice([1, 0.5]).item()
        on = on.astype(rng.choice(["f8", "i8"]))
        options["on"] = rng.permutation(on) if rng.random() < 0.5 else on
    if rng.random() < 0.5:
        options["halflife"] = rng.choice([0.7, 3, 40, 1000]).item()
    return rng.choice([1, 2, 3, 7, 30, 100, 700, None]), options


@pytest.fixture(params=["kernel", "core"])
def route(request, monkeypatch):
    if request.param == "core":
        monkeypatch.setitem(vars(numpy_backend.BACKEND), "rolling", lambda *_: None)
    return request.param


def assert_means(seed, n):
    rng = np.random.default_rng(seed)
    (window, options), y, w = drawn(rng, n), rng.random(n), rng.integers(0, 4, n)
    fit = gf.rolling(np.empty((n, 0)), y, window, weights=w, **options)
    rows = rng.permutation(n)[:300]
    W = np.array([w * weights_in(t, n, window, **options) for t in rows])
    with np.errstate(invalid="ignore"):
        assert_allclose(fit.coef[rows, 0], W @ y / W.sum(1), rtol=1e-11)
    if options.get("halflife", np.inf) > 100:
        assert_array_equal(fit.nobs[rows], np.count_nonzero(W, axis=1))


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("seed", range(30))
def test_every_window_holds_its_own_rows(seed):
    assert_means(seed, [1, 50, 1500, 6000][seed % 4])


@pytest.mark.parametrize("route", ["core"], indirect=True)
@pytest.mark.parametrize("seed", range(30))
def test_so_it_does_in_the_core(seed, route):
    assert_means(seed, [1, 50, 400][seed % 3])


@pytest.mark.parametrize("seed", range(16))
def test_the_promise(seed, route):
    rng, n, intercept = np.random.default_rng(seed), 240, seed % 3 > 0
    X, y, w = hard_problem(rng, n, 1 + seed % 3, FLOAT64, intercept=intercept, weighted=True)
    window, options = [60, None][seed % 2], {"by": rng.integers(2, size=n)}
    options |= {"on": rng.integers(150, size=n)} if seed % 4 > 1 else {}
    options |= {"halflife": 9.5} if seed % 5 > 1 else {}
    got = Results.of(gf.rolling(X, y, window, weights=w, intercept=intercept, **options))
    for t in np.argsort(options.get("on", np.arange(n)))[[-1, -30, -60]]:
        d = weights_in(t, n, window, **options) * (w > 0)
        own, one = w * d, got.at(t).undiscounted(d)
        assert got.nobs[t] == one.nobs
        assert_exact(one, X[own > 0], y[own > 0], own[own > 0], intercept=intercept)


def test_every_option_together(eager):
    row, rng, n = rows_for(eager)[0], np.random.default_rng(0), 24
    X, Y = (a.astype(row.dtype).reshape(2, n, 2) for a in sample(2 * n, 2, (2,)))
    w, ridge = (np.arange(n) % 5).astype(row.dtype), [0.5, 8]
    by, on = np.arange(n) % 2.0, rng.integers(12, size=n) * 1.0
    X[0, 7, 1] = Y[1, 12, 0] = by[3] = on[8] = np.nan
    options = {"by": by, "on": on, "halflife": 3, "min_rows": 2}
    more = {"weights": eager.array(w), "ridge": eager.array(row.dtype(ridge)), "missing": "drop"}
    fit = gf.rolling(eager.array(X), eager.array(Y), 6, **options, **more)
    assert type(fit.coef) is type(eager.array(X))
    got = Results.of(fit)
    for s, t, j in np.ndindex(2, n, 2):
        own = w * weights_in(t, n, 6, **options) * np.isfinite(X[s].sum(1) + Y[s, :, j])
        one = got.response(j).at(s, t)
        if np.count_nonzero(own) < 2:
            assert one.status == Status.EMPTY
            assert np.isnan(one.coef).all()
        else:
            assert_ridge(one, X[s], Y[s, :, j], own, ridge[s], row.a)


@pytest.mark.parametrize(("halflife", "ticks"), [(2.3, 1), (5, 1), (7 * 10**9, 10**9)])
def test_decay_does_not_drift(halflife, ticks):
    n, (Z, e) = 60_000, sample(60_000, 1)
    X, on = np.c_[1.7e9 + np.arange(n), Z], 2**62 + ticks * np.arange(n)
    y = 0.3 * np.arange(n) + Z[:, 0] + 1e-6 * e
    y[100] = X[200, 1] = 1e300
    X[300] = np.nan
    got = Results.of(gf.rolling(X, y, None, halflife=halflife, on=on if ticks > 1 else None))
    assert not got.status[10_000:].any()
    for t in (10_000, n - 1):
        rows, w = slice(t - 999, t + 1), 0.5 ** (np.arange(1000)[::-1] * ticks / halflife)
        assert_exact(got.at(t).undiscounted(w), X[rows], y[rows], w)


@pytest.mark.parametrize("scale", [1e-290, 1, 1e290])
@pytest.mark.parametrize("later", [0, 1])
def test_a_column_that_only_faded_rows_determine(later, scale, route):
    """It is right until their weights underflow, or else flagged."""
    n, y = 330, np.random.default_rng(0).normal(size=330)
    x = np.where(np.arange(n) < 20, 1 - later, later)
    fit = gf.rolling(x, y, None, halflife=0.25, weights=np.full(n, scale))

    def mean(t, chosen):
        rows = np.flatnonzero(chosen & (np.arange(n) <= t) & (4 * (t - np.arange(n)) < 1074))
        return np.average(y[rows], weights=16.0 ** (rows - rows[-1]))

    ok = np.flatnonzero(fit.status == Status.OK)
    assert_allclose(fit.coef[ok, 1], [mean(t, x == 1) - mean(t, x == 0) for t in ok], rtol=1e-10)
    assert set(range(20, 40)) <= set(ok)
    assert (fit.status[-30:] == Status.RANK_DEFICIENT).all()


def test_rows_counted_in_the_order_of_time():
    (X, y), order = sample(40, 1), np.random.default_rng(0).permutation(40)
    on = np.arange(40).astype("M8[D]")
    for window, halflife in [(5, None), (None, 4), (9, 2.5)]:
        fit = gf.rolling(X[order], y[order], window, on=on[order], halflife=halflife)
        want = Results.of(gf.rolling(X, y, window, halflife=halflife)).at(order)
        assert_same_bits(Results.of(fit), want)


def test_the_thread_count_changes_no_bit(kernel):
    (X, y), rng = sample(12_000, 2), np.random.default_rng(0)
    by, on = rng.integers(5, size=12_000), rng.integers(4000, size=12_000)
    windows = gf.rolling(X, y, 900, by=by, on=on, halflife=50).state.windows
    assert all(field is not None for field in windows)
    problem, options = for_kernel(X, y)
    alone, shared = (kernel.rolling(problem, windows, options, count) for count in (1, 3))
    assert_same_bits(alone[0], shared[0])
    assert alone[1] < 300  # plain sums settle all but each series' first windows


@pytest.mark.timeout(300)
@pytest.mark.parametrize("library", ["jax", "torch"])
def test_the_gradient(library):
    module = pytest.importorskip(library)
    X, y = sample(10, 1)
    options = {
        "by": np.arange(10) % 2,
        "on": np.array([5, 5, 1, 2, 3, 3, 3, 1, 2, 4]),
        "halflife": 2,
    }
    rows, want = [0, 1, 4, 6], np.zeros(10)
    for t in rows:
        root = np.sqrt(weights_in(t, 10, 3, **options))
        want += np.linalg.pinv(np.c_[np.ones(10), X] * root[:, None])[1] * root

    def total(y):
        return gf.rolling(X, y, 3, **options).coef[np.array(rows), 1].sum()

    with opened(library) as lib:
        gradient = module.jit(module.grad(total)) if library == "jax" else module.func.grad(total)
        assert_allclose(host(gradient(lib.array(y))), want, rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize("library", ["jax", "jax-no-float64"])
def test_a_fit_leaves_jit_and_vmap_with_its_windows(library):
    jax = pytest.importorskip("jax")
    X, Y = (a.astype(np.float32) for a in sample(30, 1, (2,)))
    options = {"by": np.arange(30) % 2, "on": np.arange(30)[::-1] // 3, "halflife": 2}
    want = gf.rolling(np.stack([X, X]), Y.T, 4, **options)
    with opened(library):
        fit = jax.device_get(jax.jit(jax.vmap(lambda y: gf.rolling(X, y, 4, **options)))(Y.T))
    assert_allclose(fit.coef, want.coef, rtol=1e-5)
    assert_same_bits(pickle.loads(pickle.dumps(fit)).state.windows, want.state.windows)


@pytest.mark.filterwarnings("error")
def test_only_windows_that_fail_after_their_series_has_begun_are_warned_of():
    (X, y), by, on = sample(20, 1), np.arange(20) % 2.0, np.arange(20.0)[::-1]
    by[4] = on[7] = np.nan
    gf.rolling(X, y, 4, by=by, missing="drop")
    gf.rolling(X, y, 6, by=by, on=on, missing="drop")
    with pytest.warns(gf.FitWarning, match="1 of 20 fits are not OK: 1 EMPTY"):
        gf.rolling(X, y, 6, by=by, on=np.r_[99, on[1:]], missing="drop")
    with pytest.raises(ValueError, match="by has no key at row 4"):
        gf.rolling(X, y, 4, by=by)
    with pytest.raises(ValueError, match="on has no time at row 7"):
        gf.rolling(X, y, 4, on=on)


def test_no_rows_and_no_keys():
    assert gf.rolling([], [], 3, by=[], on=[], halflife=1).coef.shape == (0, 2)
    fit = gf.rolling([1, 2], [1, 2], 3, by=[None] * 2, on=[np.nan] * 2, missing="drop")
    assert (fit.status == Status.EMPTY).all()
