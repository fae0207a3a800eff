"""Batches of fits so small that one thread takes each."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gramfit as gf
from gramfit._core.records import Detail
from gramfit._inputs.door import prepare
from tests.cuda import emulator
from tests.promise import assert_promise

TINY = emulator.Tuning(wave=1, tiny_fits=2)


@pytest.mark.parametrize("seed", range(12))
def test_tiny_fits_keep_the_promise(emulate, seed):
    log = emulate(emulator.launcher(TINY)).driver.log
    rng = np.random.default_rng(seed)
    p = rng.integers(1, 6)
    n, k, intercept = rng.integers(p + 4, 60), rng.integers(1, 3), bool(seed % 2)
    X = rng.normal(rng.choice([0, 3, 1e8]) * intercept, size=(3, p, n)).mT
    X = X.astype([np.float64, np.float32][seed % 3 == 0 and not intercept])
    Y, w = rng.normal(size=(3, n, k)), rng.random((3, n)) if seed % 4 < 2 else None
    if w is not None:
        w[:, 0], X[:, 0] = 0, np.nan
    fit = gf.ols(X, Y, weights=w, intercept=intercept)
    assert log == ["tiny_fits", "advance", "read"]
    for i in range(3):
        statistics = {"sigma": fit.sigma[i, -1], "stderr": fit.stderr[i, :, -1]}
        data = X[i].astype(float), Y[i, :, -1], None if w is None else w[i]
        assert_promise(fit.coef[i, :, -1], *data, intercept=intercept, **statistics)


@pytest.mark.parametrize("ridge", [0.0, 0.5])
def test_fits_that_one_pass_cannot_finish_go_on_to_a_block(emulate, ridge):
    rng = np.random.default_rng(0)
    X, y, w = rng.normal(size=(70, 20, 3)), rng.normal(size=(70, 20)), np.ones((70, 20))
    y[1] = X[1].sum(axis=1)
    X[2, :, 2], X[3, :, 1], X[4, 5, 0], w[5], w[6, 3] = X[2, :, 0], 7, np.inf, 0, -1
    X[7] *= 1e200
    X[8, :, 2] = X[8, :, 0] + 1e-7 * X[8, :, 2]
    inputs = prepare(X, y, w, ridge, intercept=True, detail=Detail.FACTOR)
    solutions = []
    for tuning in (TINY, TINY._replace(tiny_fits=99)):
        launcher = emulate(emulator.launcher(tuning))
        solutions.append(launcher.fit(inputs.problem, inputs.options))
    tiny, blocks = solutions
    assert_array_equal(tiny.status, blocks.status)
    assert_array_equal(tiny.coef[4:8], blocks.coef[4:8])
    for name in ("coef", "null", "nobs", "residual", "total"):
        assert_allclose(getattr(tiny, name), getattr(blocks, name), rtol=1e-9, atol=1e-13)
    assert (tiny.origin[9:] != blocks.origin[9:]).any(axis=1).mean() > 0.9, "finished by a thread"
