"""Designs too wide for one block to sum or to factor."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gramfit as gf
from gramfit._backends.cuda import variants
from gramfit._core.records import Detail
from gramfit._inputs.door import prepare
from tests.cuda import emulator
from tests.promise import design


def test_a_wide_design_is_summed_and_factored_by_panels(emulate):
    emulate()
    rng = np.random.default_rng(0)
    X, y = rng.normal(5, size=(700, 190)), rng.normal(size=700)
    assert_allclose(gf.ols(X, y).coef, np.linalg.lstsq(design(X, True), y)[0], atol=1e-11)
    factoring = [*["eliminate_panel", "subtract_panel"] * 2, "eliminate_panel"]
    assert emulator.log() == [
        "start",
        "triangle",
        "rectangle",
        "gather",
        *factoring,
        "solve",
        "wait",
    ]


def test_probing_settles_many_columns_in_one_pass(emulate, monkeypatch):
    """Their trace bounds the inverse too loosely, as a margin that rules out the probes shows."""
    emulate()
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1, 1500, 500))
    inputs = prepare(X, X[..., :250].sum(axis=-1) + rng.normal(size=1500))
    blunt = inputs.options._replace(limits=inputs.options.limits._replace(probe_margin=1e99))
    (sharp, passes), (refined, more) = (
        emulator.counted("whole", inputs.problem, options) for options in (inputs.options, blunt)
    )
    assert (passes.tolist(), more.tolist()) == ([[1, 0, 0]], [[1, 1, 0]])
    assert_allclose(sharp.coef, refined.coef, rtol=1e-11, atol=1e-13)


def test_the_widest_designs_take_the_generic_core(emulate, monkeypatch):
    monkeypatch.setattr(variants, "LARGEST_SOLVE", 50)
    emulate()
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(400, 3)), rng.normal(size=400)
    assert_allclose(gf.solve(X, y), np.linalg.lstsq(X, y)[0], rtol=1e-11)
    assert emulator.log() == []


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
    emulate()
    route = emulator.ALL_ROUTES["panels"] | {"workspace_bytes": seed % 2 * 2**20}
    grid, block = (
        emulator.counted(r, inputs.problem, inputs.options)[0] for r in (route, "scalar")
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
