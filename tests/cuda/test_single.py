"""Float32 products, refined with float64 residuals, on cards whose float64 is slow."""

import numpy as np
import pytest

import gramfit as gf
from gramfit._core.records import Detail
from gramfit._inputs.door import prepare
from tests.cuda import emulator
from tests.promise import FLOAT32, assert_promise

SINGLE = emulator.SLOW_FLOAT64 | {"block_cells": 0, "narrowest_single": -99, "least_rows": 400}
rng = np.random.default_rng(0)
Z = rng.normal(size=(900, 4))
MIXED = np.linalg.qr(rng.normal(size=(4, 4)))[0]
# Each with its fast passes: a second one is in float64.
DESIGNS = {
    "plain": (Z, 1),
    "own ones beside an offset": (np.c_[Z + 1e3, np.ones(900)], 1),
    "condition 20": (Z * [1, 1, 1, 0.05] @ MIXED, 1),
    "repeated values": (0.1 * (Z > 0) + 0.7 * (Z > 1), 1),
    "condition 1e4": (Z * [1, 1, 1, 1e-4] @ MIXED, 2),
    "squares that overflow": (Z * [1, 1e25, 1, 1], 2),
    "squares that underflow": (Z * [1, 1e-25, 1, 1], 2),
    "a tiny constant": (np.c_[Z, np.full(900, 1e-10)], 2),
}


@pytest.mark.parametrize("route", [SINGLE | {"panel_rows": 4}, SINGLE], ids=["grid", "block"])
@pytest.mark.parametrize("name", DESIGNS)
def test_floats_keep_the_promise_or_give_way(emulate, route, name):
    emulate(route)
    X, fast_passes = DESIGNS[name]
    y = (X / np.abs(X).max(axis=0)).sum(axis=1) + np.random.default_rng(1).normal(size=len(X))
    X, y = X.astype(np.float32), y.astype(np.float32)
    inputs = prepare(X[None], y[None], intercept=False, detail=Detail.COEF)
    solution, passes = emulator.counted(route, inputs.problem, inputs.options)
    assert solution.status.item() == gf.Status.OK
    assert_promise(solution.coef[0, :, 0].astype(np.float32), X, y, intercept=False, row=FLOAT32)
    assert passes[0, 0] == fast_passes


def test_a_wide_batch_in_which_some_fits_give_way(emulate):
    emulate(route := emulator.SLOW_FLOAT64 | {"block_cells": 0})
    rng = np.random.default_rng(2)
    X, y = (rng.normal(size=shape).astype(np.float32) for shape in [(3, 700, 120), (3, 700)])
    X[1, :, 1] = X[1, :, 0] + 1e-3 * X[1, :, 1]
    want = [np.linalg.lstsq(A.astype(float), b.astype(float))[0] for A, b in zip(X, y, strict=True)]
    np.testing.assert_allclose(gf.solve(X, y), want, rtol=FLOAT32.a, atol=FLOAT32.b)
    inputs = prepare(X, y)
    assert emulator.counted(route, inputs.problem, inputs.options)[1][:, 0].tolist() == [1, 2, 1]
