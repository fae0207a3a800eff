"""The estimators match by name what scikit-learn takes by position, and keep far rows' digits."""

import pickle
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose

pytest.importorskip("sklearn")
pytest.importorskip("pandas")

import pandas as pd
from scipy import sparse
from sklearn import linear_model

from gramfit.sklearn import LinearRegression, Ridge, RidgeCV

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(30, 3)))
Y = pd.DataFrame({"a": X @ [1, 2, 3], "b": X[0]}) + RNG.normal(size=(30, 2))
every_estimator = pytest.mark.parametrize("kind", [LinearRegression, Ridge, RidgeCV])


def test_sparse_dummies_give_numbers():
    dummies = pd.get_dummies(pd.Series(list("uuvvww")), sparse=True)
    model = Ridge().fit(dummies, [1, 3, 10, 12, -5, -7.0])
    assert_allclose([model.intercept_, *model.coef_], np.array([21, -2, 52, -50]) / 9)


@every_estimator
@pytest.mark.parametrize("labels", [[0, 1, 2], [2, 0, 1], [1990, 2000, 2010]])
def test_integer_names_are_matched(kind, labels):
    table = X.set_axis(labels, axis=1)
    model = pickle.loads(pickle.dumps(kind().fit(table, Y)))
    for order in ([0, 1, 2], [1, 2, 0]):
        turned = table.iloc[:, order]
        assert_allclose(model.predict(turned), model.predict(X.to_numpy()))
        assert_allclose(model.score(turned, Y[["b", "a"]]), model.score(X.to_numpy(), Y.to_numpy()))


def test_partial_fit_matches_integer_names():
    model = LinearRegression().partial_fit(X[:9], Y[:9]).partial_fit(X[9:][[2, 0, 1]], Y[9:])
    assert_allclose(model.coef_, linear_model.LinearRegression().fit(X, Y).coef_)


def test_a_series_of_alphas_goes_by_the_targets_names():
    expected = linear_model.Ridge(np.array([1.0, 50])).fit(X, Y).coef_
    assert_allclose(Ridge(pd.Series({"b": 50, "a": 1})).fit(X, Y).coef_, expected)
    assert_allclose(Ridge(pd.Series([1, 50])).fit(X, Y).coef_, expected)
    assert_allclose(
        Ridge(pd.Series({1: 50, 0: 1})).fit(X, Y.set_axis([0, 1], axis=1)).coef_, expected
    )
    with pytest.raises(ValueError, match="lacks 'b' and has 'c'"):
        Ridge(pd.Series({"c": 50, "a": 1})).fit(X, Y)


@every_estimator
def test_rows_that_were_dropped_apart_are_refused(kind):
    with pytest.raises(ValueError, match="shared labels at other rows"):
        kind().fit(X.drop(3), Y.drop(20))


@every_estimator
def test_times_are_not_counted_in_whichever_unit_they_have(kind):
    days = pd.DataFrame({"day": pd.date_range("2024", periods=30)})
    for given in ((days, Y), (days.to_numpy(), Y), (X, days.day - days.day[0])):
        with pytest.raises(TypeError, match="holds dates or durations"):
            kind().fit(*given)


def left_out(A, y, w, alpha, intercept):
    """Each row's error from the fit to the others, in exact arithmetic."""
    exact = np.vectorize(Fraction, otypes=[object])
    A, y, w = exact(np.c_[np.ones((len(A), int(intercept))), A]), exact(y), exact(w)
    M = np.c_[
        (A.T * w) @ A + np.diag(exact([0] * intercept + [alpha] * (A.shape[1] - intercept))),
        (A.T * w) @ y,
    ]
    errors = []
    for row, response, weight in zip(A, y, w, strict=True):
        rest = M - weight * np.outer(row, [*row, response])
        for j in range(len(rest)):
            pivot = rest[j] / rest[j, j]
            rest = rest - np.outer(rest[:, j], pivot)
            rest[j] = pivot
        errors.append(float(response - row @ rest[:, -1]))
    return np.array(errors)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("n", "p"), [(20, 3), (5, 6)])
def test_leave_one_out_keeps_its_digits_at_far_rows(n, p, form, seed):
    rng, intercept = np.random.default_rng(seed), seed % 3 > 0
    A = rng.normal(size=(n, p)) * (rng.random((n, p)) < 0.4)
    y = A @ rng.normal(size=p) + rng.normal(size=n)
    w = np.r_[1, 2, rng.integers(seed % 2, 4, n - 2)] * 1.0 if seed % 4 < 2 else np.ones(n)
    for j in range(1 + seed % 3):
        A[j, j], w[j] = 10.0 ** rng.integers(4, 10), 1
    alphas = [0.01, 1.0, 100.0]
    model = RidgeCV(alphas, fit_intercept=intercept, store_cv_results=True).fit(form(A), y, w)
    expected = np.array([w * left_out(A, y, w, alpha, intercept) ** 2 for alpha in alphas]).T
    # Errors have σ's digits, so beside a far row's a small one has fewer of its own.
    assert_allclose(
        model.cv_results_**0.5, expected**0.5, rtol=1e-7, atol=1e-11 * expected.max() ** 0.5
    )
    assert_allclose(model.best_score_, -expected.mean(axis=0).min(), rtol=1e-6)
