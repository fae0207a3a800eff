"""scikit-learn's linear estimators, fitted by gramfit. They need the extra `sklearn`."""

from importlib import import_module

try:
    import_module("sklearn.linear_model")
except ImportError as error:
    raise ImportError(
        'gramfit.sklearn needs scikit-learn; install it with: pip install "gramfit[sklearn]"'
    ) from error

from gramfit.sklearn.linear import LinearRegression
from gramfit.sklearn.ridge import Ridge
from gramfit.sklearn.ridge_cv import RidgeCV

__all__ = ["LinearRegression", "Ridge", "RidgeCV"]
