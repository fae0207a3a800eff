"""A robust error far below the others has σ's digits, or is NaN with a warning."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gramfit as gf

LOUD = np.arange(20) % 2


def robust(noise, heaviest=1.0, kind="HC3"):
    rng = np.random.default_rng(0)
    y, w = rng.normal(size=20) * np.where(LOUD, 1, noise), np.r_[heaviest, np.ones(19)]
    found = gf.ols(LOUD, y, weights=w).diagnose(LOUD, y, weights=w).robust(kind)
    y, w = y[::2], w[::2]
    alone = gf.ols(np.ones(10), y, weights=w, intercept=False)
    return found.stderr[0], alone.diagnose(np.ones(10), y, weights=w).robust(kind).stderr[0]


@pytest.mark.parametrize("heaviest", [1, 1e4])
def test_a_quiet_group_has_the_error_that_it_has_alone(heaviest):
    assert_allclose(*robust(1e-5, heaviest), rtol=1e-8)


@pytest.mark.parametrize("noise", [0, 1e-11])
@pytest.mark.parametrize("heaviest", [1, 1e4])
def test_a_group_too_quiet_for_that_has_none(noise, heaviest):
    with pytest.warns(gf.FitWarning, match="lost in rounding"):
        assert np.isnan(robust(noise, heaviest)[0])
