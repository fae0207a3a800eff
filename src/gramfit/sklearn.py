"""A scikit-learn estimator. It needs the extra `sklearn`."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, Self

import numpy as np

try:
    from sklearn import get_config
    from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        'gramfit.sklearn needs scikit-learn; install it with: pip install "gramfit[sklearn]"'
    ) from error

from gramfit._api.gram import Gram
from gramfit._api.shortest import Shortest, checked_sums, fit_rows, fit_sums
from gramfit._backends import NUMPY, backend_of
from gramfit._core import stored
from gramfit._core.records import Array

__all__ = ["LinearRegression"]

# `fit` also forms the exact sums, which `partial_fit` can continue, while they cost about as
# little as checking the input does.
_KEPT_CELLS = 2**17
_KEPT_COLUMNS = 100


class LinearRegression(MultiOutputMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Least squares, in place of scikit-learn's `LinearRegression` and `Ridge`.

    `alpha` adds `alpha·‖coef_‖²`, never for the intercept. Aliased features get the coefficients of
    minimum norm. `copy_X`, `tol` and `n_jobs` are accepted and have no effect; `positive` must be
    False.

    With `p` features and `k` targets, a fit sets `coef_` and `coef_stderr_`, `(p,)` or `(k, p)`;
    `intercept_` and `intercept_stderr_`, scalars or `(k,)`; and `rank_`, that of the centred X.

    >>> model = LinearRegression().partial_fit([[0], [1]], [1.1, 2.9])
    >>> model = model.partial_fit([[2], [3]], [4.9, 7.1])
    >>> model.coef_.round(3).tolist(), model.coef_stderr_.round(3).tolist()
    ([2.0], [0.063])
    """

    coef_: Array

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        alpha: float = 0.0,
        copy_X: bool = True,
        tol: float = 1e-6,
        n_jobs: int | None = None,
        positive: bool = False,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.alpha = alpha
        self.copy_X = copy_X
        self.tol = tol
        self.n_jobs = n_jobs
        self.positive = positive

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit X `(n, p)` to y `(n,)` or `(n, k)`, forgetting any earlier rows."""
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        X, y, weights = self._checked(X, y, sample_weight, reset=True)
        Y = y[:, None] if y.ndim == 1 else y
        n, p = X.shape
        fit = fit_rows(X, Y, weights, self.alpha, self.fit_intercept)
        small = p <= _KEPT_COLUMNS and n * (p + Y.shape[1]) <= _KEPT_CELLS
        return self._adopt(fit, checked_sums(X, Y, weights) if small else None, X, y)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows. The result is the fit to all the rows so far, whatever the batches."""
        fitted = self.__sklearn_is_fitted__()
        X, y, weights = self._checked(X, y, sample_weight, reset=not fitted)
        if fitted:
            self._require_same_library(X, "partial_fit")
            if self._gram is None:
                raise ValueError(
                    "partial_fit cannot continue this fit, which kept no sums of so large an X; "
                    "give the first rows to partial_fit too"
                )
        gram = checked_sums(X, y[:, None] if y.ndim == 1 else y, weights)
        if fitted and self._gram is not None:
            gram = self._gram + gram
        return self._adopt(fit_sums(gram, self.alpha, self.fit_intercept), gram, X, y)

    def predict(self, X: Any) -> Array:
        """`(n,)` or `(n, k)` predictions for X `(n, p)`."""
        check_is_fitted(self)
        _refuse_unsupported(X=X)
        X = validate_data(self, X, reset=False, dtype=_floats(X))
        self._require_same_library(X, "predict")
        backend = backend_of(X)
        xp, coef = backend.xp, self.coef_
        with backend.scope():
            return xp.matmul(X, coef if coef.ndim == 1 else coef.T) + self.intercept_

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_gramfit_version": stored.VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored.check_version(state.pop("_gramfit_version", 0))
        super().__setstate__(state)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support = True
        return tags

    def _checked(self, X: Any, y: Any, weights: Any, *, reset: bool) -> tuple[Array, Array, Array]:
        """The arguments as arrays beside X. NaN shows in the sums, so nothing scans for it."""
        self._check_parameters()
        _refuse_unsupported(X=X, y=y, sample_weight=weights)
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        X = validate_data(self, X, reset=reset, dtype=_floats(X), ensure_all_finite=False)
        y = _beside(X, y, "y")
        if isinstance(weights, Real):
            weights = np.full(X.shape[0], weights)
        return X, y, None if weights is None else _beside(X, weights, "sample_weight")

    def _check_parameters(self) -> None:
        if not isinstance(self.fit_intercept, bool | np.bool_):
            raise ValueError(f"fit_intercept must be True or False, not {self.fit_intercept!r}")
        if not (isinstance(self.alpha, Real) and 0 <= self.alpha < math.inf):
            raise ValueError(f"alpha must be a finite number, zero or more, not {self.alpha!r}")
        if self.positive:
            raise ValueError("positive=True is not supported; use scikit-learn's LinearRegression")

    def _require_same_library(self, X: Array, method: str) -> None:
        given, fitted = ((backend_of(a).name, backend_of(a).device(a)) for a in (X, self.coef_))
        if given != fitted:
            raise ValueError(
                f"Inputs passed to {type(self).__name__}.{method}() must use the same namespace "
                f"and device as those passed to fit(): {fitted}, not {given}"
            )

    def _adopt(self, fit: Shortest, gram: Gram | None, X: Array, y: Array) -> Self:
        backend, first = backend_of(X), int(self.fit_intercept)
        xp = backend.xp
        # Batches promote, as they would if they were one array.
        dtype = xp.result_type(X.dtype, self.coef_.dtype) if hasattr(self, "coef_") else X.dtype

        def split(values: Array) -> tuple[Array, Any]:
            values = xp.astype(values, dtype)
            level, slopes = values[0, :], values[first:, :].T
            if y.ndim == 1:
                level, slopes = level[0], slopes[0, :]
            return slopes, level if first else 0.0

        with backend.scope():
            self.coef_, self.intercept_ = split(fit.coef)
            self.coef_stderr_, self.intercept_stderr_ = split(fit.stderr)
        self.rank_ = fit.rank - first
        self._gram = gram
        return self


def _refuse_unsupported(**arguments: Any) -> None:
    for name, value in arguments.items():
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array; drop or fill the masked entries")
        if hasattr(type(value), "tocsr"):
            raise TypeError(
                f"{name} is sparse, and dense data is required; pass {name}.toarray(), or "
                "sparse_output=False to the encoder that made it"
            )


def _floats(value: Any) -> list[Any]:
    """The dtypes that `check_array` may keep for `value`; it converts others to the first."""
    backend = backend_of(value) if get_config()["array_api_dispatch"] else NUMPY
    widest = np.float64 if backend is NUMPY else backend.widest_float(value)
    return [widest, backend.xp.float32]


def _beside(X: Array, value: Any, name: str) -> Array:
    """`value` as a checked array that the core can pair with X, moving it there if need be."""
    backend, own = backend_of(X), backend_of(value)
    if own is not NUMPY and (own is not backend or own.device(value) != backend.device(X)):
        value = own.to_host(value)
    return check_array(
        value, dtype=_floats(value), ensure_2d=False, ensure_all_finite=False, input_name=name
    )
