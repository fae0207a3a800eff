"""`Ridge` and `RidgeCV`, against scikit-learn's and against refitting without each row."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import config_context, linear_model
from sklearn.model_selection import GroupKFold

import gramfit as gf
from gramfit.sklearn import Ridge, RidgeCV

ALPHAS = [0.01, 3.0, 30.0, 1000.0]
shapes = pytest.mark.parametrize("shape", [(40, 6), (12, 30)], ids=["tall", "wide"])
forms = pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix], ids=["dense", "sparse"])
intercepts = pytest.mark.parametrize("intercept", [True, False])


def sample(n, p, k=(3,)):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(n, p)) + 1) * (rng.random((n, p)) < 0.45)
    noise = rng.normal(size=(n, *k)) * np.logspace(-1, 1, k[0] if k else 1)
    return X, X @ rng.normal(size=(p, *k)) + noise + 2, rng.uniform(0.5, 2, n)


def assert_same(ours, theirs, *names, rtol=1e-8):
    for name in ("coef_", "intercept_", *names):
        assert np.shape(getattr(ours, name)) == np.shape(getattr(theirs, name)), name
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol, 1e-11, err_msg=name)


@shapes
@forms
@intercepts
@pytest.mark.parametrize(
    ("alpha", "k"), [(2, ()), (2, (1,)), (np.array([5, 0.1, 5]), (3,))], ids=str
)
def test_ridge_is_scikit_learn_s(shape, form, intercept, alpha, k):
    X, y, w = sample(*shape, k)
    ours = Ridge(alpha, fit_intercept=intercept).fit(form(X), y, w)
    theirs = linear_model.Ridge(alpha, fit_intercept=intercept).fit(X, y, w)
    assert_same(ours, theirs)
    assert_allclose(ours.predict(form(X)), theirs.predict(X), rtol=1e-9, strict=True)


def test_many_targets_each_with_its_own_alpha():
    X, Y, _ = sample(50, 4, (70,))
    alphas = np.random.default_rng(0).permutation(70) / 2
    assert_same(Ridge(alphas).fit(X, Y), linear_model.Ridge(alphas).fit(X, Y))


@forms
def test_a_positive_ridge(form):
    X, Y, w = sample(40, 6)
    choices = {"alpha": np.array([1, 2, 9.0]), "positive": True, "tol": 1e-12}
    theirs = linear_model.Ridge(**choices).fit(X, Y, w)
    assert_same(Ridge(**choices).fit(form(X), Y, w), theirs, rtol=1e-3)  # theirs is iterative


@shapes
@forms
@intercepts
@pytest.mark.parametrize("k", [(), (1,), (3,)], ids=str)
@pytest.mark.parametrize("scoring", [None, "neg_mean_absolute_error"])
def test_leave_one_out_is_scikit_learn_s(shape, form, intercept, k, scoring):
    X, y, w = sample(*shape, k)
    apart = k == (3,) and intercept
    choices = {"fit_intercept": intercept, "scoring": scoring, "alpha_per_target": apart}
    ours = RidgeCV(ALPHAS, store_cv_results=True, **choices).fit(form(X), y, w)
    theirs = linear_model.RidgeCV(ALPHAS, store_cv_results=True, **choices).fit(X, y, w)
    assert_same(ours, theirs, "alpha_", "best_score_", "cv_results_", rtol=1e-7)


@shapes
@forms
@pytest.mark.parametrize("kind", ["units", "offset", "dependent", "exact", "unweighted rows"])
def test_leave_one_out_is_refitting_without_each_row(shape, form, kind):
    X, y, w = sample(*shape, ())
    if kind == "units":
        X[:, :3] *= [1e-4, 1e3, 1e6]
    elif kind == "offset":
        X[:, 0] += 1e9
    elif kind == "dependent":
        X[:, 1], X[1] = X[:, 0], X[0]
    elif kind == "exact":
        y = X.sum(axis=1)
    else:
        w[:3] = 0
    alphas, others = [1e-5, 1.0], 1 - np.eye(len(y))
    found = RidgeCV(alphas, store_cv_results=True).fit(form(X), y, w).cv_results_
    for alpha, squares in zip(alphas, found.T, strict=True):
        left_out = gf.ols(X, y, weights=w * others, ridge=alpha).predict(X[:, None, :])[:, 0]
        errors = np.sqrt(w) * np.abs(y - left_out)
        assert_allclose(np.sqrt(squares), errors, rtol=1e-7, atol=1e-7 * errors.mean())


@pytest.mark.parametrize("scoring", [None, "neg_mean_squared_error"])
def test_folds_are_scikit_learn_s(scoring):
    X, Y, w = sample(40, 6)
    kinds = RidgeCV, linear_model.RidgeCV
    ours, theirs = (kind([0, 30], cv=3, scoring=scoring).fit(X, Y, w) for kind in kinds)
    assert_same(ours, theirs, "alpha_", "best_score_")
    with config_context(enable_metadata_routing=True):
        models = (kind([0, 30], cv=GroupKFold(2), scoring=scoring) for kind in kinds)
        ours, theirs = (model.fit(X, Y, groups=np.arange(40) % 5) for model in models)
    assert_same(ours, theirs, "alpha_", "best_score_")


@shapes
@forms
def test_bad_input_is_named(shape, form):
    X, Y, _ = sample(*shape)
    holed = Y.copy()
    holed[7, 2] = np.nan
    for model, arguments, message in [
        (Ridge([1, 2, 3]), (holed,), "y has NaN at row 7, column 2"),
        (RidgeCV(), (holed,), "y has NaN at row 7, column 2"),
        (RidgeCV(), (Y, -1), "weights has a negative value"),
        (RidgeCV(), (Y, 0), "every weight is zero"),
        (Ridge(), (Y, 0), "every weight is zero"),
        (Ridge([1, 2]), (Y,), "penalties do not correspond: 2 != 3"),
        (Ridge("1"), (Y,), "alpha must be finite"),
        (RidgeCV([0, 1]), (Y,), "alphas must be finite and above zero"),
        (RidgeCV(cv=2, alpha_per_target=True), (Y,), "incompatible"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(form(X), *arguments)


@pytest.mark.parametrize("kind", [Ridge, RidgeCV])
def test_labels_count_and_pickles_are_public(kind):
    X, y, _ = sample(40, 3, ())
    X, y = pd.DataFrame(np.float32(X), columns=list("abc")), pd.Series(y)
    model = pickle.loads(pickled := pickle.dumps(kind().fit(X, y)))
    assert b"gramfit._" not in pickled
    assert b"gramfit.sklearn." not in pickled
    assert model.predict(X).dtype == np.float32
    with pytest.raises(ValueError, match="same order"):
        model.predict(X[["c", "b", "a"]])
    for method in (model.score, model.fit):
        with pytest.raises(ValueError, match="index in another order"):
            method(X, y[::-1])
