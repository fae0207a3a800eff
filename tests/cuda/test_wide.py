"""Designs too wide for the fused pass."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gramfit as gf
from tests.api import test_promise as promise
from tests.cuda import emulator
from tests.kernels import test_contract as contract
from tests.promise import FLOAT32, FLOAT64, design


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
    assert log == ["read"]
