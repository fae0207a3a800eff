"""A pickled estimator holds no training rows, and those of earlier releases still open.

Run with a release on the path, this writes that release's fixture: `python test_stored.py FILE`.
"""

import copy
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

pytest.importorskip("sklearn")

from scipy import sparse
from sklearn import linear_model

from gramfit.sklearn import LinearRegression, Ridge, RidgeCV

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

FIXTURE = Path(__file__).with_name("version1.pickle")  # at commit 4b3eae2
RELEASED = {
    "tall": (LinearRegression, 9, 3),
    "wide": (LinearRegression, 3, 120),
    "ridge": (Ridge, 9, 3),
    "chosen": (RidgeCV, 9, 3),
}


def rows(n, p):
    cells = np.cos(np.arange(1.0, n * (p + 1) + 1) ** 2).reshape(n, p + 1)
    return cells[:, 1:], cells[:, 0]


@pytest.mark.parametrize("kind", [LinearRegression, Ridge, RidgeCV])
@pytest.mark.parametrize("shape", [(4, 600), (4, 50), (30, 3), (300, 120)])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_pickle_holds_no_rows(kind, shape, form):
    X, y = rows(*shape)
    model = kind().fit(form(X), y)
    pickled = pickle.dumps(model)
    assert not any(cell.tobytes() in pickled for cell in (*X[:4, :5].ravel(), *y[:4]))
    assert_allclose(pickle.loads(pickled).predict(X), model.predict(X))


def test_partial_fit_says_when_a_pickle_has_left_its_rows_behind():
    X, y = rows(6, 150)
    model = LinearRegression().fit(X[:4], y[:4])
    with pytest.raises(ValueError, match=r"a pickle holds no rows.*first rows to partial_fit"):
        pickle.loads(pickle.dumps(model)).partial_fit(X[4:], y[4:])
    summed = pickle.loads(pickle.dumps(LinearRegression().partial_fit(X[:4], y[:4])))
    expected = linear_model.LinearRegression().fit(X, y).coef_
    for whole in (copy.deepcopy(model), summed, model):
        assert_allclose(whole.partial_fit(X[4:], y[4:]).coef_, expected, atol=1e-9)


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_estimator_opens_whole(name):
    (kind, n, p), stored = RELEASED[name], pickle.loads(FIXTURE.read_bytes())[name]
    X, y = rows(n + 2, p)
    theirs = getattr(linear_model, kind.__name__)
    assert_allclose(stored.predict(X), theirs().fit(X[:n], y[:n]).predict(X), atol=1e-9)
    if kind is LinearRegression:
        assert_allclose(stored.partial_fit(X[n:], y[n:]).coef_, theirs().fit(X, y).coef_, atol=1e-9)


if __name__ == "__main__":
    fitted = {name: kind().fit(*rows(n, p)) for name, (kind, n, p) in RELEASED.items()}
    Path(sys.argv[1]).write_bytes(pickle.dumps(fitted))
