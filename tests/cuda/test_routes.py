"""Every way through the kernels gives the right fit. The sanitizers run these too."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gramfit as gf
from gramfit._backends.cuda import variants
from gramfit._backends.cuda.card import Card
from gramfit._core.records import Detail
from gramfit._inputs.door import prepare
from tests.cuda import emulator
from tests.promise import FLOAT32, assert_promise, design


@pytest.fixture(params=emulator.ALL_ROUTES)
def route(request, emulate):
    emulate(request.param)
    return request.param


def sample(n=300, p=3, condition=1.0, noise=1.0, k=()):
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(p, p)))[0]
    X = (rng.normal(size=(n, p)) * np.geomspace(1, 1 / condition, p)) @ rotation
    return X, X @ rng.normal(size=(p, *k)) + noise * rng.normal(size=(n, *k))


def run(route, X, y, weights=None, intercept=True):
    """One fit's coefficients, and its numbers of (fast, residual, exact) passes."""
    X, y, weights = (a if a is None else a[None] for a in (X, y, weights))
    problem, _, options, *_ = prepare(X, y, weights, intercept=intercept, detail=Detail.FACTOR)
    solution, passes = emulator.counted(route, problem, options)
    assert not solution.status.any()
    return solution.coef[0, :, 0], tuple(passes[0])


X, y = sample()
LATE = 1.0 * (np.arange(300) >= 200)
CASES = {
    "plain": ((X, y), True, (1, 0, 0)),
    "far from zero": ((X + 1e9, y), True, (1, 0, 0)),
    "rows that do not count": ((np.where(LATE[:, None], X, np.nan), y, LATE), True, (1, 0, 0)),
    "own ones": ((np.c_[X + 100, np.ones(300)], y), False, (1, 0, 0)),
    "nearly own ones": ((np.c_[X, 1.0 + (np.arange(300) == 30)], y), False, (2, 0, 0)),
    "no noise": (sample(noise=0), True, (1, 1, 0)),
    "ill-conditioned": (sample(condition=1e7), True, (1, 0, 1)),
    "extreme units": ((X * [1e200, 1, 1e-200], y, 1e200 * (1 + LATE)), True, (2, 0, 0)),
}


@pytest.mark.parametrize("case", CASES)
def test_data_take_only_the_passes_they_need(route, case):
    data, intercept, wanted = CASES[case]
    coef, passes = run(route, *data, intercept=intercept)
    assert_promise(coef, *data, intercept=intercept)
    assert passes == wanted


def test_a_batch_whose_fits_need_different_passes(route):
    problems = [sample(110), sample(110, noise=0), sample(110, condition=1e7), *[sample(110)] * 2]
    X, y = (np.stack(part) for part in zip(*problems, strict=True))
    X[3, :, 2], X[4, 7, 0] = X[3, :, 0], np.inf
    with pytest.warns(gf.FitWarning, match="2 of 5"):
        fit = gf.ols(X, y)
    assert fit.status.tolist() == [0, 0, 0, gf.Status.RANK_DEFICIENT, gf.Status.NONFINITE]
    for i in range(3):
        assert_promise(fit.coef[i], X[i], y[i], intercept=True)
    assert_promise(fit.coef[3, :3], X[3, :, :2], y[3], intercept=True)


@pytest.mark.parametrize("route", ["whole", "scalar"])
@pytest.mark.parametrize(("fits", "n", "p"), [(37, 25, 2), (37, 25, 11), (9, 140, 19), (3, 90, 37)])
def test_parts_of_warps_and_of_the_grid_take_fits_in_turn(emulate, route, fits, n, p):
    """Some of the fits need refining, and one the exact pass."""
    emulate(route)
    rng = np.random.default_rng(p)
    X, Y = rng.normal(size=(fits, n, p)), rng.normal(size=(fits, n, 2))
    Y[1::3] = X[1::3, :, :2]
    X[2, :, 1] = X[2, :, 0] + 1e-6 * X[2, :, 1]
    want = np.linalg.pinv(np.concatenate([np.ones((fits, n, 1)), X], axis=-1)) @ Y
    assert_allclose(gf.ols(X, Y).coef, want, rtol=1e-6, atol=1e-9)


def test_kernels_compiled_for_one_shape(emulate):
    """Elsewhere the emulation reads the dtypes, strides and shape from the job."""
    card = emulator.new_card({"many_fits": 2}, kind=Card)
    card.compiled = partial(emulator.compiled, hinted=True)
    emulate(card)
    X, y = (np.stack([a[:40], a[40:80]]).astype(np.float32) for a in sample())
    coef = gf.ols(X, y).coef
    assert_promise(coef[1], X[1], y[1], intercept=True, row=FLOAT32)


@pytest.mark.parametrize("route", ["segments", "scalar segments"])
def test_a_batch_too_large_for_the_workspace_goes_in_parts(emulate, route):
    emulate(emulator.ALL_ROUTES[route] | {"workspace_bytes": 5000})
    problems = [sample(110), sample(110, noise=0), sample(110, condition=1e7), *[sample(110)] * 2]
    X, y = (np.stack(part) for part in zip(*problems, strict=True))
    coef = gf.ols(X, y).coef
    assert sum(map(emulator.log().count, ("start", "begin"))) == 3
    for i in range(5):
        assert_promise(coef[i], X[i], y[i], intercept=True)


def test_sums_are_made_and_solved_on_the_device(route):
    total = gf.Gram.of(X[:120], y[:120]) + gf.Gram.of(X[120:], y[120:])
    assert_promise(total.ols().coef, X, y, intercept=True)
    assert {"general", "general_whole"} & set(emulator.log())


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("p", "k"), [(41, 1), (70, 2), (4, 200), (70, 40)])
def test_columns_that_take_tiles_and_panels(emulate, p, k, order):
    emulate({"widest_triangle": 48, "widest_panel": 32, "widest_in_block": 48})
    X, Y = sample(150, p, k=(k,))
    w = np.linspace(0, 2, 150)
    want = np.linalg.lstsq(design(X, True) * w[:, None] ** 0.5, Y * w[:, None] ** 0.5)[0]
    X[0] = np.nan
    fit = gf.ols(np.array(X, order=order), Y, weights=w)
    assert_allclose(fit.coef, want, atol=1e-11)
    assert np.all(fit.nobs == 149)


@pytest.mark.parametrize(("p", "k"), [(2, 1), (41, 1), (2, 190)])
def test_a_segment_of_several_totals(emulate, monkeypatch, p, k):
    monkeypatch.setattr(variants, "BLOCKS_IN_TOTAL", 1)
    emulate({"block_cells": 0, "least_rows": 600, "widest_triangle": 48})
    X, Y = sample(1100, p, k=(k,))
    fit, (want, rss, _, _) = gf.ols(X, Y), np.linalg.lstsq(design(X, True), Y)
    assert_allclose(fit.coef, want, atol=1e-12)
    assert_allclose(fit.rss, rss, rtol=1e-10)
    assert emulator.log().count("wait") == 1


@pytest.mark.parametrize("dtype", sorted(variants.KINDS.keys() - {"bfloat16", "complex64"}))
def test_every_dtype_is_read_to_its_ends(route, dtype):
    kind = np.dtype(dtype).kind
    info = np.finfo(np.float16) if kind == "f" else np.iinfo(np.uint8 if kind == "b" else dtype)
    x = np.array([info.min, info.max, 0, 1, info.max // 3, 6e-8, 1], object).astype(dtype)
    problem, _, options, *_ = prepare(x.astype(float)[None, :, None], x.astype(float)[None])
    stored = problem._replace(X=x[None, :, None])
    assert emulator.counted(route, stored, options)[0].coef.item() == 1
