"""Derivatives of fits by the rows, and of pivoted ones."""

import numpy as np
import pytest
import torch

import gramfit as gf
from tests import derivatives as oracle
from tests.backends.torch.test_autograd import assert_derivatives
from tests.derivatives import Path

pytestmark = pytest.mark.filterwarnings("ignore::gramfit.FitWarning")


def dual_form(X, y, w, ridge):
    return X.T @ np.linalg.solve(w[:, None] * (X @ X.T) + ridge * np.eye(len(X)), w * y)


def wide_path(p):
    rng = np.random.default_rng(p)
    return Path(rng.normal(size=(4, p)), rng.normal(size=4), 0.5 + rng.random(4), 0.7)


@pytest.mark.parametrize("p", [4, 7])
@pytest.mark.parametrize("repeated", [False, True])
def test_a_ridge_by_the_rows(p, repeated):
    path = wide_path(p)
    if repeated:
        path.starts[0][1] = path.starts[0][0]
    assert_derivatives(path, lambda X, y, w, r: gf.solve(X, y, weights=w, ridge=r), dual_form)


def test_a_very_wide_ridge_with_an_intercept():
    def ours(X, y, w, ridge):
        fit = gf.ols(X, y, weights=w, ridge=ridge)
        return torch.concat([fit.coef[:3], fit.r2[None]])

    def textbook(X, y, w, ridge):
        x_mean, y_mean = w @ X / w.sum(), w @ y / w.sum()
        X, y = X - x_mean, y - y_mean
        slopes = dual_form(X, y, w, ridge)
        return np.r_[
            y_mean - x_mean @ slopes, slopes[:2], 1 - w @ (y - X @ slopes) ** 2 / (w @ y**2)
        ]

    path = wide_path(520)
    path.starts[3] = np.array(300.0)
    assert_derivatives(path, ours, textbook)


@pytest.mark.parametrize("ridge", [0.0, torch.zeros(())], ids=["none", "zero"])
@pytest.mark.parametrize("n", [4, 12])
def test_the_minimum_norm_of_nearly_parallel_neighbours(n, ridge):
    rng = np.random.default_rng(n)
    B = np.exp(-((np.arange(3)[:, None] - np.linspace(0, 2, 9) ** 3 / 4) ** 2))
    path = Path(rng.normal(size=(n, 3)), B, rng.normal(size=n))
    assert_derivatives(
        path, lambda A, B, y: gf.solve(A @ B, y, ridge=ridge), oracle.textbook_shortest
    )


def test_a_stack_of_lstsq_fits():
    A = torch.randn(2, 5, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def results(A, b):
        x, rss, _, s = gf.lstsq(A, b)
        return x, rss, s, gf.lstsq(A.mT, b[:, :3])[0]

    leaves = A.requires_grad_(), (A.detach()[..., 0] ** 2).requires_grad_()
    assert torch.autograd.gradcheck(results, leaves, fast_mode=True)
