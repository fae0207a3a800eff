"""Fits that are captured once, and replayed on other values with no word from the host."""

import numpy as np
import pytest

import gramfit as gf
from tests.cuda import draws, emulator


@pytest.mark.parametrize("route", emulator.ALL_ROUTES)
def test_a_graph_holds_every_step(emulate, route):
    rng = np.random.default_rng(0)
    X, y = rng.integers(-9, 9, (300, 4)).astype(float), rng.normal(size=300)
    with emulate(route).launcher.library.capture() as replay:
        coef, fit = gf.solve(X, y), gf.ols(X, y)
    log = emulator.log()
    assert "wait" not in log
    assert len(log) <= 2 * 10
    for last, status in draws.last_columns(X):
        X[:, -1] = last
        replay()
        assert fit.state.solution.status == status
        draws.assert_shortest(coef, X, y, status)


def test_several_dependent_columns_and_responses(emulate):
    rng = np.random.default_rng(0)
    levels = rng.integers(0, 3, (2, 60, 2))
    X = np.concatenate([np.ones((2, 60, 1)), *np.moveaxis(np.eye(3)[levels], 2, 0)], axis=-1)
    Y = rng.normal(size=(2, 60, 3))
    with emulate().launcher.library.capture() as replay:
        coef = gf.solve(X, Y)
    replay()
    np.testing.assert_allclose(coef, np.linalg.pinv(X, 1e-12) @ Y, atol=1e-13)


def test_a_fit_by_rows_says_that_it_cannot_be_captured(emulate):
    with (
        emulate().launcher.library.capture(),
        pytest.raises(RuntimeError, match="a fit of 2 rows and 3 columns needs values on the host"),
    ):
        gf.solve(np.eye(2, 3), np.ones(2))
