"""One adapter for each of gramfit's entry points and each peer.

An adapter prepares whatever its solver wants (a column of ones, a data frame), untimed, and returns
the call to time. One that cannot import its library is skipped with that reason.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

import gramfit as gf
from bench.backends import BACKENDS
from bench.problems import WINDOW, Array, Problem
from bench.timing import Job

Adapter = Callable[[Problem, Any], Job]

DASK_CHUNK = 500_000  # rows; 64 MB at 16 columns, within the range that Dask recommends


@dataclass(frozen=True)
class Solver:
    adapter: Adapter
    backends: tuple[str, ...]


SOLVERS: dict[str, Solver] = {}


def _solver(name: str, on: tuple[str, ...] = ("numpy",)) -> Callable[[Adapter], Adapter]:
    def register(adapter: Adapter) -> Adapter:
        SOLVERS[name] = Solver(adapter, on)
        return adapter

    return register


_everywhere = partial(_solver, on=tuple(BACKENDS))


def _on_design(d: Problem, function: Callable[..., Any], **options: Any) -> Job:
    return Job(function, (d.design, d.y), reorder=d.ones_first, **options)


def _weighted(d: Problem, function: Callable[..., Any]) -> Job:
    return Job(function, (d.design, d.y, cast(Array, d.weights)), reorder=d.ones_first)


def _estimator(d: Problem, kind: Any, xp: Any, **options: Any) -> Job:
    def coef(model: Any) -> Any:
        return xp.hstack([xp.asarray(model.intercept_), model.coef_]) if d.ones else model.coef_

    return Job(lambda X, y: kind(fit_intercept=bool(d.ones), **options).fit(X, y), (d.X, d.y), coef)


def _columns(d: Problem) -> tuple[list[str], dict[str, Array]]:
    names = [f"x{j}" for j in range(d.X.shape[1])]
    return names, {"y": d.y, **{name: d.X[:, j].copy() for j, name in enumerate(names)}}


def _formula(d: Problem) -> tuple[str, Any]:
    import pandas as pd

    names, columns = _columns(d)
    return "y ~ " + " + ".join(names if d.ones else ["0", *names]), pd.DataFrame(columns)


def _chunked(d: Problem) -> tuple[Any, Any]:
    import dask.array as da

    rows = min(DASK_CHUNK, len(d.y) // 2)
    X = da.from_array(d.design, chunks=(rows, -1), name=False)
    y = da.from_array(d.y, chunks=rows, name=False)
    return X, y


def _bias_first(coef: Array) -> Array:
    return np.roll(coef, 1, axis=-1)


# gramfit


@_everywhere("gf.solve")
def _solve(d: Problem, xp: Any) -> Job:
    if d.weights is None:
        return _on_design(d, gf.solve)
    return _weighted(d, lambda X, y, w: gf.solve(X, y, weights=w))


@_everywhere("gf.lstsq")
def _lstsq(d: Problem, xp: Any) -> Job:
    return _on_design(d, gf.lstsq, coef=lambda result: result[0])


@_everywhere("gf.ols")
def _ols(d: Problem, xp: Any) -> Job:
    ols = gf.ols if d.ones else partial(gf.ols, intercept=False)
    X = d.X[:, 0] if d.X.shape[1:] == (1,) else d.X
    if d.weights is None:
        return Job(lambda X, y: ols(X, y).coef, (X, d.y))
    return Job(lambda X, y, w: ols(X, y, weights=w).coef, (X, d.y, d.weights))


@_everywhere("gf.ols-own-ones")
def _ols_own_ones(d: Problem, xp: Any) -> Job:
    return _on_design(d, lambda X, y: gf.ols(X, y, intercept=False).coef)


@_everywhere("gf.ols-t")
def _ols_with_t(d: Problem, xp: Any) -> Job:
    def fit_and_test(X: Any, y: Any) -> tuple[Any, Any]:
        fit = gf.ols(X, y)
        return fit.coef, fit.tvalues

    return Job(fit_and_test, (d.X, d.y), lambda result: result[0])


@_solver("gf.clustered")
def _clustered(d: Problem, xp: Any) -> Job:
    return Job(lambda X, y: gf.ols(X, y).diagnose(X, y).robust(cluster=d.keys).coef, (d.X, d.y))


@_everywhere("gf.grouped")
def _grouped(d: Problem, xp: Any) -> Job:
    keys: Any = d.keys
    return Job(lambda X, y: gf.grouped(X, y, keys).coef, (d.X, d.y))


@_everywhere("gf.rolling")
def _rolling(d: Problem, xp: Any) -> Job:
    return Job(lambda X, y: gf.rolling(X, y, WINDOW).coef, (d.X, d.y))


@_solver("gf.solve-dask")
def _solve_dask(d: Problem, xp: Any) -> Job:
    X, y = _chunked(d)
    return Job(lambda: np.asarray(gf.solve(X, y)))


@_solver("gf.lm")
def _lm(d: Problem, xp: Any) -> Job:
    formula, frame = _formula(d)
    return Job(lambda: gf.lm(formula, frame).coef)


@_solver("gf.sklearn")
def _gramfit_estimator(d: Problem, xp: Any) -> Job:
    from gramfit.sklearn import LinearRegression

    return _estimator(d, LinearRegression, xp)


# Peers


@_everywhere("one-liner")
def _one_liner(d: Problem, xp: Any) -> Job:
    solve = xp.linalg.solve
    if d.weights is not None:
        return _weighted(d, lambda X, y, w: solve(X.T @ (w[:, None] * X), X.T @ (w * y)))
    if d.X.ndim == 2:
        return _on_design(d, lambda X, y: solve(X.T @ X, X.T @ y))
    return _on_design(d, lambda X, y: solve(X.mT @ X, X.mT @ y[..., None])[..., 0])


@_everywhere("inverse")
def _inverse(d: Problem, xp: Any) -> Job:
    inv = xp.linalg.inv
    return _on_design(d, lambda X, y: inv(X.T @ X) @ X.T @ y)


@_everywhere("lstsq")
def _library_lstsq(d: Problem, xp: Any) -> Job:
    lstsq = xp.linalg.lstsq
    return _on_design(d, lambda X, y: lstsq(X, y, rcond=None)[0])


@_solver("scipy-gelsy")
def _gelsy(d: Problem, xp: Any) -> Job:
    from scipy.linalg import lstsq

    return _on_design(d, lambda X, y: lstsq(X, y, lapack_driver="gelsy")[0])


@_solver("sklearn")
def _sklearn(d: Problem, xp: Any) -> Job:
    from sklearn.linear_model import LinearRegression

    return _estimator(d, LinearRegression, xp)


@_solver("cuml", on=("cupy",))
def _cuml(d: Problem, xp: Any) -> Job:
    from cuml.linear_model import LinearRegression

    return _estimator(d, LinearRegression, xp, output_type="cupy")


@_solver("statsmodels")
def _statsmodels(d: Problem, xp: Any) -> Job:
    from statsmodels.regression.linear_model import OLS

    return _on_design(d, lambda X, y: OLS(y, X).fit().params)


@_solver("statsmodels-formula")
def _statsmodels_formula(d: Problem, xp: Any) -> Job:
    from statsmodels.formula.api import ols

    formula, frame = _formula(d)
    return Job(lambda: ols(formula, frame).fit().params)


@_solver("polars-ds-grouped")
def _polars_grouped(d: Problem, xp: Any) -> Job:
    import polars as pl
    import polars_ds

    names, columns = _columns(d)
    frame = pl.DataFrame({"key": d.keys, **columns})
    fit = polars_ds.lin_reg(*names, target="y", add_bias=True).alias("coef")
    return Job(
        lambda: frame.group_by("key").agg(fit),
        coef=lambda table: table.sort("key")["coef"].list.to_array(len(names) + 1).to_numpy(),
        reorder=_bias_first,
    )


@_solver("polars-ds-rolling")
def _polars_rolling(d: Problem, xp: Any) -> Job:
    import polars as pl
    import polars_ds

    names, columns = _columns(d)
    frame = pl.DataFrame(columns)
    fit = polars_ds.rolling_lin_reg(*names, target="y", window_size=WINDOW, add_bias=True)
    return Job(
        lambda: frame.select(fit).to_series(),
        coef=lambda fits: fits.struct["coeffs"].list.to_array(len(names) + 1).to_numpy(),
        reorder=_bias_first,
    )


@_solver("dask-lstsq")
def _dask_lstsq(d: Problem, xp: Any) -> Job:
    from dask.array.linalg import lstsq
    from threadpoolctl import ThreadpoolController

    (X, y), pools = _chunked(d), ThreadpoolController()

    def fit() -> Any:
        with pools.limit(limits=1):  # as Dask advises: its tasks already fill the cores
            return lstsq(X, y)[0].compute()

    return Job(fit)
