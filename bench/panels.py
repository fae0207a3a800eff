"""Contests on panels and time series: what follows a fit, windows by group, absorbed effects."""

from functools import partial
from typing import Any

import numpy as np

import gramfit as gf
from bench.backends import Backend
from bench.contests import Calls, Contest, contest, sample
from bench.problems import Sizes

CONTESTS: list[Contest] = []
_contest = partial(contest, CONTESTS, "panels")

DAYS = 252


@_contest("predict", "`predict`, 2,000,000 × 16; `X @ b + c`", 1)
def _predict(sizes: Sizes, backend: Backend) -> Calls:
    X, y = sample(sizes.rows(2_000_000, 16), 16)
    fit = gf.ols(X, y)
    c, b = fit.coef[0], fit.coef[1:]
    return {"gf": lambda: fit.predict(X), "peer": lambda: X @ b + c}


@_contest("clustered", "Clustered errors, 5,000,000 × 3 in 100,000 clusters; NumPy's `bincount`", 2)
def _clustered(sizes: Sizes, backend: Backend) -> Calls:
    n, count = sizes.rows(5_000_000, 50), sizes.rows(100_000, 2)
    (X, y), keys = sample(n, 3), np.random.default_rng(1).permutation(n) % count
    fit, D = gf.ols(X, y), np.column_stack([np.ones(n), X])
    bread, factor = np.linalg.inv(D.T @ D), count / (count - 1) * (n - 1) / (n - 4)

    def peer() -> Any:
        e = y - D @ fit.coef
        scores = np.column_stack([np.bincount(keys, column * e) for column in D.T])
        return np.sqrt(factor * np.diag(bread @ scores.T @ scores @ bread))

    return {"gf": lambda: fit.diagnose(X, y).robust(cluster=keys).stderr, "peer": peer}


@_contest("hc3", "HC3 errors, 2,000,000 × 16; the fit itself", 1 / 5, same_answer=False)
def _hc3(sizes: Sizes, backend: Backend) -> Calls:
    X, y = sample(sizes.rows(2_000_000, 16), 16)
    fit = gf.ols(X, y)
    return {"gf": lambda: fit.diagnose(X, y).robust("HC3").stderr, "peer": lambda: gf.ols(X, y)}


@_contest("betas", "252-row betas of 3,000 stocks over 1,260 days, in a long table; polars-ds", 5)
def _betas(sizes: Sizes, backend: Backend) -> Calls:
    import polars as pl
    import polars_ds

    stocks = sizes.rows(3000)
    X, y = sample(stocks * 5 * DAYS, 1)
    table = pl.DataFrame({"stock": np.arange(len(y)) % stocks, "x": X[:, 0], "y": y})
    fits = polars_ds.rolling_lin_reg("x", target="y", window_size=DAYS, add_bias=True)
    beta = fits.struct.field("coeffs").list.first().over("stock")
    return {
        "gf": lambda: gf.rolling(table["x"], table["y"], DAYS, by=table["stock"]).coef[:, 1],
        "peer": lambda: table.select(beta).to_series().to_numpy(),
    }


def _windows(kind: str, sizes: Sizes, backend: Backend) -> Calls:
    X, y = sample(sizes.rows(1_000_000, DAYS), 4)
    times = np.cumsum(np.random.default_rng(1).integers(3, size=len(y))).astype("datetime64[h]")
    options: Any = {"on": times} if kind == "time" else {"halflife": DAYS}
    window = f"{DAYS}h" if kind == "time" else None
    return {
        "gf": lambda: gf.rolling(X, y, window, **options),
        "peer": lambda: gf.rolling(X, y, DAYS),
    }


for _kind, _job in (("time", "Windows of time"), ("halflife", "`halflife`")):
    _meaning = f"{_job}, 1,000,000 × 4; windows of rows"
    _contest(f"windows-{_kind}", _meaning, 0.5, same_answer=False)(partial(_windows, _kind))


def _panel(n: int, firms: int, others: int) -> Any:
    import pandas as pd

    rng, (X, y) = np.random.default_rng(1), sample(n, 3)
    firm, other = rng.integers(firms, size=n), rng.integers(others, size=n)
    y = y + rng.normal(size=firms)[firm] + rng.normal(size=others)[other]
    return pd.DataFrame(
        {"y": y, "a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "firm": firm, "other": other}
    )


_FORMULA = "y ~ a + b + c | firm + other"


def _clustered_by_firm(table: Any) -> Any:
    return gf.lm(_FORMULA, table).robust(cluster="firm").stderr


def _absorbed(others: int, sizes: Sizes, backend: Backend) -> Calls:
    from pyfixest import feols

    table = _panel(sizes.rows(1_000_000, 100), sizes.rows(20_000), sizes.rows(others))
    return {
        "gf": lambda: _clustered_by_firm(table),
        "peer": lambda: (
            feols(_FORMULA, table, vcov={"CRV1": "firm"}, fixef_rm="none").se().to_numpy()
        ),
    }


for _others, _what, _bound in ((20, "years", 10), (100_000, "workers", 3)):
    _meaning = f"1,000,000 × 3 absorbing 20,000 firms and {_others:,} {_what}, clustered; pyfixest"
    _contest(f"absorb-{_what}", _meaning, _bound)(partial(_absorbed, _others))


@_contest(
    "absorb-tenfold",
    "Ten times the rows and firms; ten fits of the smaller panel",
    1 / 1.25,
    same_answer=False,
)
def _tenfold(sizes: Sizes, backend: Backend) -> Calls:
    n, firms = sizes.rows(1_000_000, 100), sizes.rows(20_000)
    small, large = _panel(n, firms, 20), _panel(10 * n, 10 * firms, 20)
    return {
        "gf": lambda: _clustered_by_firm(large),
        "peer": lambda: [_clustered_by_firm(small) for _ in range(10)],
    }
