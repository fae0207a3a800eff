"""The CPU kernel's ways to spare work, none of which may cost a digit of the promise: float32
products, probing for μ, plain residuals, and responses in lanes and panels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gramfit as gf
from gramfit._core.records import Detail, Solution
from gramfit._inputs.door import prepare
from tests.kernels.test_contract import LAYOUTS
from tests.libraries import KERNELS
from tests.promise import FLOAT32, FLOAT64, unlike_residue

pytestmark = pytest.mark.parametrize("kernel", KERNELS.values(), ids=list(KERNELS))


def solved(kernel, X, Y, ridge=0.0, intercept=False, detail=Detail.COEF, threads=1):
    inputs = prepare(X[None], Y[None], None, ridge, intercept, detail)
    fields, passes = kernel.fit(inputs.problem, inputs.options, threads)
    return Solution._make(None if a is None else a[0] for a in fields), passes


def assert_slopes(coef, X, Y, row, ridge=0.0, intercept=False):
    """The promise, against a QR solution in float64 that is refined in long doubles."""
    X, Y = (a.astype(np.longdouble) for a in (X, Y))
    X, Y = (a - a.mean(0) if intercept else a for a in (X, Y))
    norms = np.sqrt((X * X).sum(0))[:, None]
    unit = (X / norms.T).astype(float)
    R = np.linalg.qr(np.r_[unit, np.diag(ridge**0.5 / norms[:, 0].astype(float))], mode="r")
    want = np.zeros((X.shape[1], Y.shape[1]), np.longdouble)
    for _ in range(3):
        gradient = (X.T @ (Y - X @ want) - ridge * want) / norms
        want += np.linalg.solve(R, np.linalg.solve(R.T, gradient.astype(float))) / norms
    bound = row.a * abs(want) + row.b * np.sqrt((Y * Y).sum(0)) / norms
    assert (abs(coef[intercept:].astype(row.dtype) - want) <= bound).all()


def correlated(rng, n, p, condition):
    rotation = np.linalg.qr(rng.normal(size=(p, p)))[0]
    return rng.normal(size=(n, p)) * np.geomspace(1, 1 / condition, p) @ rotation


DESIGNS = {
    "normal": lambda rng, n, p: rng.normal(size=(n, p)),
    "condition 50": lambda rng, n, p: correlated(rng, n, p, 50),
    "condition 1e4": lambda rng, n, p: correlated(rng, n, p, 1e4),
    "repeated rows": lambda rng, n, p: np.repeat(rng.normal(size=(n // 4, p)), 4, axis=0)[:n],
    "two values": lambda rng, n, p: np.where(rng.random((n, p)) < 0.5, 0.1, 0.7),
    "offset": lambda rng, n, p: rng.normal(300, size=(n, p)),
    "own constant": lambda rng, n, p: np.c_[np.full(n, 0.3), rng.normal(9, size=(n, p - 1))],
    "any units": lambda rng, n, p: unlike_residue(
        np.float32(rng.normal(size=(n, p)) * 10 ** rng.uniform(-25, 25, p))
    ),
    "squares underflow": lambda rng, n, p: rng.normal(size=(n, p)) * np.r_[1e-24, np.ones(p - 1)],
}


@pytest.mark.parametrize("design", DESIGNS)
def test_wide_float32_keeps_the_promise(kernel, design):
    rng = np.random.default_rng(list(design.encode()))
    for number, layout in enumerate(LAYOUTS.values()):
        p, k = int(rng.integers(137, 160)), 1 + (number % 3 == 2)
        X = DESIGNS[design](rng, int(rng.integers(1000, 1300)), p).astype(np.float32)
        noise = rng.choice([0, 0.01, 10]) * rng.normal(size=(len(X), k))
        Y = (X / np.abs(X).max(0) @ rng.normal(size=(p, k)) + noise).astype(np.float32)
        options = {"intercept": design != "own constant" and number % 2 == 0}
        options["ridge"] = 3.0 * (number == 3)
        fit, _ = solved(kernel, layout(X), layout(Y), **options)
        assert not fit.status.any()
        assert_slopes(fit.coef, X, Y, FLOAT32, **options)


def test_float32_products_are_refined_once_whatever_the_threads(kernel):
    rng = np.random.default_rng(0)
    X, Y = (rng.standard_normal((9001, width), np.float32) for width in (301, 1))
    (alone, passes), (shared, _) = (solved(kernel, X, Y, threads=count) for count in (1, 5))
    assert_array_equal(alone.coef, shared.coef)
    assert passes in [(1, 1, 0), (1, 0, 0)]  # vectors of two doubles keep to doubles


def test_faults_in_wide_float32(kernel):
    rng = np.random.default_rng(0)
    X, Y = (rng.standard_normal((400, width), np.float32) for width in (100, 2))
    for column, status in [
        (0, "RANK_DEFICIENT"),
        (X[:, 1], "RANK_DEFICIENT"),
        (np.inf, "NONFINITE"),
    ]:
        spoiled = X.copy()
        spoiled[:, 50] = column
        assert gf.Status(solved(kernel, spoiled, Y)[0].status[0]).name == status
    huge, _ = solved(kernel, X, Y * np.float32(2.0**100))
    assert_allclose(huge.coef / 2.0**100, solved(kernel, X, Y)[0].coef, atol=1e-7)


def test_probing_spares_a_refinement_only_if_it_is_needless(kernel):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(1100, 300)), rng.normal(size=(1100, 4))
    _, passes = solved(kernel, X, X @ rng.normal(size=(300, 4)) + Y)
    assert passes == (1, 0, 0)
    X[:, 7] = X.sum(1) / 17 + 1e-4 * X[:, 7]  # one weak direction, which every column shares
    fit, passes = solved(kernel, X, Y)
    assert passes == (1, 1, 0)
    assert_slopes(fit.coef, X, Y, FLOAT64)


@pytest.mark.parametrize("shape", [(60, 45, 14), (170, 150, 3), (400, 30, 100)], ids=str)
@pytest.mark.parametrize("noise", [0, 0.1, 100])
def test_plain_residuals_keep_the_promise(kernel, shape, noise):
    n, p, k = shape
    rng = np.random.default_rng(shape)
    for condition, intercept, ridge in [(1, False, 0.0), (5, True, 0.0), (30, False, 1e-3)]:
        X = correlated(rng, n, p, condition) + 3 * intercept
        Y = X @ (rng.normal(size=(p, k)) * (rng.random((p, k)) < 0.5))
        Y += noise * rng.normal(size=(n, k))
        fit, passes = solved(kernel, X, Y, ridge, intercept)
        assert passes in [(1, 0, 0), (1, 1, 0)]
        assert_slopes(fit.coef, X, Y, FLOAT64, ridge, intercept)


@pytest.mark.parametrize("k", [9, 37, 1100])
@pytest.mark.parametrize("kind", ["plain", "exact fit", "bad response", "zero column", "aliased"])
@pytest.mark.parametrize("intercept", [True, False])
def test_many_responses_are_each_fitted_as_if_alone(kernel, k, kind, intercept):
    rng = np.random.default_rng(k)
    X, Y = rng.normal(5, size=(150, 3)), rng.normal(size=(150, k)) * 10 ** rng.uniform(-3, 3, k)
    X[:, 0] = X[:, 0] if intercept or kind == "plain" else 0.3
    X[:, 2] = {"zero column": 0, "aliased": 3 * X[:, 1]}.get(kind, X[:, 2])
    Y[:, -2] = {"exact fit": X[:, 1], "bad response": np.nan}.get(kind, Y[:, -2] * 1e200)
    options = {"intercept": intercept, "detail": Detail.FACTOR}
    fit, _ = solved(kernel, X, Y, **options)
    assert_array_equal(fit.coef, solved(kernel, X, Y, threads=3, **options)[0].coef)
    for r in (0, k // 2, k - 2, k - 1):
        alone, _ = solved(kernel, X, Y[:, r : r + 1], **options)
        close = {"rtol": 1e-10, "atol": 1e-12 * np.nan_to_num(np.abs(Y[:, r]).max())}
        for field in ("coef", "residual", "total"):
            assert_allclose(getattr(fit, field)[..., r], getattr(alone, field)[..., 0], **close)
        assert fit.status[r] == alone.status[0]
        if intercept:
            assert_allclose(fit.level[r], np.r_[1, fit.origin] @ fit.coef[:, r], **close)
    assert_array_equal(fit.aliased, alone.aliased)
    slopes, wanted = (s.root[intercept:] for s in (fit, alone))
    assert_allclose(slopes @ slopes.T, wanted @ wanted.T, rtol=1e-9)
    assert fit.nobs == 150
