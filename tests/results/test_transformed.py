"""Statistics under JAX's strict settings, and their derivatives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gramfit as gf
from tests.libraries import host
from tests.results.test_digits import CLUSTER, drawn


def test_strict_settings(lib):
    if lib.name != "jax-no-float64":
        pytest.skip("these settings are JAX's")
    X, y, _, _ = drawn(2, [], np.float32)
    X, y = np.stack([X, X[::-1]]), np.stack([y, y[::-1]])

    def statistics(X, y):
        fit = gf.ols(X, y)
        return fit.pvalues, fit.f_pvalue, fit.conf_int()

    jax = pytest.importorskip("jax")
    with jax.debug_nans(True), jax.numpy_rank_promotion("raise"):
        found = statistics(lib.array(X), lib.array(y))
    for own, expected in zip(found, statistics(X, y), strict=True):
        assert_allclose(host(own), expected, 1e-2, 1e-30)


@pytest.mark.parametrize("far", [1, 1e5])
def test_derivatives_are_those_of_the_refined_values(lib, far):
    if lib.name != "torch":
        pytest.skip("torch differentiates the same core with nothing to compile")
    X, y, w, _ = drawn(1, [])
    X[-1, 2] *= far
    y = y + X @ [0, 0, 0.5] * (far > 1) * (np.arange(len(y)) == len(y) - 1)
    rng = np.random.default_rng(0)
    given, steps = (X, y, w, np.array(0.5)), [rng.normal(size=a.shape) for a in (X, y, w, w[0])]
    steps[2] *= w

    def statistics(X, y, w, ridge):
        rows = gf.ols(X, y, weights=w, ridge=ridge).diagnose(X, y, weights=w)
        clustered = rows.robust(cluster=CLUSTER)
        return rows.loo_mse, rows.robust().stderr[1], clustered.test("x0 = 2, x1 = -1").fvalue

    ends = [
        statistics(*(a + h * s for a, s in zip(given, steps, strict=True))) for h in (1e-6, -1e-6)
    ]
    tensors = [lib.array(a).requires_grad_() for a in given]
    for value, above, below in zip(statistics(*tensors), *ends, strict=True):
        gradients = lib.xp.autograd.grad(value, tensors, retain_graph=True)
        slope = sum((host(g) * s).sum() for g, s in zip(gradients, steps, strict=True))
        assert_allclose(slope, (above - below) / 2e-6, 1e-4)
