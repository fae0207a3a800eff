"""Designs too wide for the fused pass, or for one block to factor."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gramfit as gf
from gramfit._core.records import Detail
from gramfit._inputs.door import prepare
from tests.api import test_promise as promise
from tests.cuda import emulator
from tests.kernels import test_contract as contract
from tests.promise import FLOAT32, FLOAT64, assert_promise, design


@pytest.mark.parametrize("row", [FLOAT64, FLOAT32], ids=["float64", "float32"])
def test_the_contract_through_cublas(cublas, row):
    contract.test_every_layout_gives_the_same_fit(cublas, (530, 9, 5), row)
    contract.test_a_callers_own_constant_column(cublas, 2, row is FLOAT64)


def test_the_promise_through_cublas(cublas):
    promise.test_ols_keeps_the_promise(cublas, 23, 3, True)
    contract.test_repeated_values_do_not_build_up_rounding(cublas)


def test_a_wide_design_goes_to_cublas_in_blocks(emulate):
    log = emulate(emulator.launcher(emulator.Tuning(spare_bytes=0))).driver.log
    rng = np.random.default_rng(0)
    X, y = rng.normal(5, size=(700, 128)), rng.normal(size=700)
    assert_allclose(gf.ols(X, y).coef, np.linalg.lstsq(design(X, True), y)[0], atol=1e-11)
    factoring = ["advance", "write_system", "cholesky", "read_factor", "advance"]
    assert log[:15] == ["advance", *["pack", "matmul", "collect"] * 3, *factoring]
    assert ("fast_pass" not in log, log.count("read")) == (True, 1)


def test_the_widest_designs_take_the_generic_core(emulate):
    log = emulate(emulator.launcher(emulator.Tuning(largest_solve=50))).driver.log
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(400, 3)), rng.normal(size=400)
    assert_allclose(gf.solve(X, y), np.linalg.lstsq(X, y)[0], rtol=1e-11)
    assert set(log) == {"read"}


def awkward(rng, fits, n, p):
    """Each fit is spoiled in its own way, or not at all."""
    X = rng.normal(rng.choice([0, 50]), size=(fits, n, p))
    for own, kind in zip(X, rng.integers(0, 8, fits), strict=True):
        i, j = rng.choice(p, 2, replace=False)
        own[:, j] = [
            own[:, j],
            0,
            3,
            own[:, i],
            own[:, i] + 1e-7 * own[:, j],
            own[:, i] + 1e-3 * own[:, j],
            1e250 * own[:, j],
            np.where(np.arange(n) == 3, np.nan, own[:, j]),
        ][kind]
    return X


@pytest.mark.parametrize("seed", range(24))
def test_the_grid_factors_as_one_block_does(emulate, seed):
    """Whichever factors them, fits get the same statuses, ranks and coefficients."""
    rng = np.random.default_rng(seed)
    fits, p, k = rng.choice([1, 4]), rng.integers(3, 12), rng.integers(1, 4)
    n = rng.choice([p - 1, 40, 130])
    X, Y = awkward(rng, fits, n, p), rng.normal(size=(fits, n, k))
    w = 10 ** rng.uniform(0, rng.choice([1, 14]), (fits, n)) if seed % 3 else None
    inputs = prepare(X, Y, w, 0.5 * (seed % 4 == 3), intercept=seed % 5 < 3, detail=Detail.FACTOR)
    one_fit_at_a_time = emulator.SEGMENTS._replace(workspace_bytes=seed % 2 * 2**20)
    grid, block = (
        emulate(emulator.launcher(route)).fit(inputs.problem, inputs.options)
        for route in (one_fit_at_a_time, "narrow")
    )
    assert_array_equal(grid.status, block.status)
    assert_array_equal(grid.aliased, block.aliased)
    for fit in np.flatnonzero((block.status < gf.Status.ILL_CONDITIONED).all(axis=1)):
        sizes = np.abs(X[fit]).max(axis=0, initial=1e-300)[:, None]
        assert_allclose(grid.coef[fit, -p:] * sizes, block.coef[fit, -p:] * sizes, 1e-9, 1e-9)
        assert_allclose(grid.residual[fit], block.residual[fit], 1e-8, 1e-8)
        for name in ("null", "root", "factor"):
            got, want = (getattr(solution, name)[fit] for solution in (grid, block))
            assert_allclose(got, want, 1e-6, 1e-7 * np.abs(want).max())


@pytest.mark.parametrize("left", ["as given", "ones", "NaN"])
def test_a_factor_that_failed_unannounced_is_not_used(emulate, left):
    driver = emulate(emulator.launcher("segments")).driver
    sound = driver.cholesky

    def stops_early(matrices, sides):
        L, solved = sound(matrices, sides)
        L[:, -1, -1] = {"as given": matrices[:, -1, -1], "ones": 1, "NaN": np.nan}[left]
        return L, solved

    driver.cholesky = stops_early
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 5)), rng.normal(size=300)
    fit = gf.ols(X, y)
    assert_promise(fit.coef, X, y, intercept=True, sigma=fit.sigma, stderr=fit.stderr)
    assert "eliminate_panel" in driver.log
