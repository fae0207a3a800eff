"""Every way through the kernels gives the right fit. The sanitizers run these too."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gramfit as gf
from gramfit._core.records import Detail
from gramfit._inputs.door import prepare
from tests.cuda import emulator
from tests.promise import assert_promise, design


@pytest.fixture(params=emulator.ALL_ROUTES)
def launcher(request, emulate):
    return emulate(emulator.launcher(request.param))


def sample(n=300, p=3, condition=1.0, noise=1.0, k=()):
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(p, p)))[0]
    X = (rng.normal(size=(n, p)) * np.geomspace(1, 1 / condition, p)) @ rotation
    return X, X @ rng.normal(size=(p, *k)) + noise * rng.normal(size=(n, *k))


def run(launcher, X, y, weights=None, intercept=True):
    """One fit's coefficients, and its numbers of (fast, residual, exact) passes."""
    X, y, weights = (a if a is None else a[None] for a in (X, y, weights))
    problem, _, options, *_ = prepare(X, y, weights, intercept=intercept, detail=Detail.FACTOR)
    passes = np.zeros((1, 3), np.int64)
    solution = launcher.fit(problem, options, passes=passes)
    assert not solution.status.any()
    return solution.coef[0, :, 0], tuple(passes[0])


X, y = sample()
LATE = 1.0 * (np.arange(300) >= 200)
CASES = {
    "plain": ((X, y), True, (1, 0, 0)),
    "far from zero": ((X + 1e9, y), True, (1, 0, 0)),
    "rows that do not count": ((np.where(LATE[:, None], X, np.nan), y, LATE), True, (1, 0, 0)),
    "own ones": ((np.c_[X + 100, np.ones(300)], y), False, (1, 0, 0)),
    "no noise": (sample(noise=0), True, (1, 1, 0)),
    "ill-conditioned": (sample(condition=1e7), True, (1, 0, 1)),
    "extreme units": ((X * [1e200, 1, 1e-200], y, 1e200 * (1 + LATE)), True, (2, 0, 0)),
}


@pytest.mark.parametrize("case", CASES)
def test_data_take_only_the_passes_they_need(launcher, case):
    data, intercept, wanted = CASES[case]
    coef, passes = run(launcher, *data, intercept=intercept)
    assert_promise(coef, *data, intercept=intercept)
    assert passes == wanted


def test_a_batch_whose_fits_need_different_passes(launcher):
    problems = [sample(110), sample(110, noise=0), sample(110, condition=1e7), *[sample(110)] * 2]
    X, y = (np.stack(part) for part in zip(*problems, strict=True))
    X[3, :, 2], X[4, 7, 0] = X[3, :, 0], np.inf
    with pytest.warns(gf.FitWarning, match="2 of 5"):
        fit = gf.ols(X, y)
    assert fit.status.tolist() == [0, 0, 0, gf.Status.RANK_DEFICIENT, gf.Status.NONFINITE]
    for i in range(3):
        assert_promise(fit.coef[i], X[i], y[i], intercept=True)
    assert_promise(fit.coef[3, :3], X[3, :, :2], y[3], intercept=True)


@pytest.mark.parametrize("p", [2, 19], ids=["shared memory", "global memory"])
def test_blocks_take_several_fits_in_turn(emulate, p):
    emulate(emulator.launcher(emulator.Tuning(wave=1, spare_bytes=0)))
    rng = np.random.default_rng(p)
    X, Y = rng.normal(size=(34, 25, p)), rng.normal(size=(34, 25, 2))
    want = np.linalg.solve(X.mT @ X + np.eye(p), X.mT @ Y)
    assert_allclose(gf.solve(X, Y, ridge=1.0), want, atol=1e-12)


def test_sums_are_solved_on_the_device(emulate):
    log = emulate(emulator.launcher("segments")).driver.log
    total = gf.Gram.of(X[:120], y[:120]) + gf.Gram.of(X[120:], y[120:])
    assert_promise(total.ols().coef, X, y, intercept=True)
    assert {"exact_pass", "eliminate_panel"} <= set(log)


@pytest.mark.parametrize(("p", "k", "route"), [(114, 1, "segments"), (4, 200, "whole")])
def test_columns_that_take_several_panels(emulate, p, k, route):
    emulate(emulator.launcher(route))
    X, Y = sample(130, p, k=(k,))
    w = np.linspace(1, 2, 130)
    want = np.linalg.lstsq(design(X, True) * w[:, None] ** 0.5, Y * w[:, None] ** 0.5)[0]
    assert_allclose(gf.ols(np.asfortranarray(X), Y, weights=w).coef, want, atol=1e-11)


def test_the_grid_size_changes_no_bit(emulate, monkeypatch):
    launcher = emulate(emulator.launcher("segments"))
    launch, wanted = launcher.driver.launch, gf.ols(X, y).coef
    monkeypatch.setattr(launcher.driver, "launch", lambda name, _, *rest: launch(name, 1, *rest))
    assert_array_equal(gf.ols(X, y).coef, wanted)
