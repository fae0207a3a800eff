"""`WaldTest`: linear hypotheses, each alone and all together, under any covariance."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gramfit._backends import NUMPY, backend_of
from gramfit._backends.containers import cells
from gramfit._backends.named import host
from gramfit._backends.public_types import ArrayLike, ResultArray
from gramfit._core.precision import split
from gramfit._core.records import Array, Limits, Solution, Status
from gramfit._core.seam import Backend
from gramfit._core.solve import tolerances
from gramfit._core.stats import inference, rowwise, tails, wald
from gramfit._core.stats.wald import Covariance
from gramfit._inputs.arrays import as_floats
from gramfit._inputs.labels import column_names, match_columns, value_order
from gramfit._inputs.narrow import as_data
from gramfit._results import hypotheses, rows
from gramfit._results.display import Summary
from gramfit._results.faults import warn
from gramfit._results.state import State
from gramfit._results.summary import coefficient_names, describe_test


@dataclass(frozen=True, eq=False, repr=False)
class WaldTest:
    """The test of `R @ coef = value`. With several responses, each shape gains a last axis.

    Attributes
    ----------
    estimate : (..., m) array
        `R @ coef`.
    stderr, tvalues, pvalues : (..., m) array
        Each row's own two-sided test of `estimate - value`.
    fvalue, f_pvalue : (...) array
        The joint test, on `df_model` and `df` degrees of freedom.
    df_model : int
        The number of independent rows of R.
    df : (...) array
        As in the fit's t tests, or its robust ones.

    Examples
    --------
    >>> from gramfit import ols
    >>> test = ols([0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1]).test([0, 1], 1.8)
    >>> float(test.fvalue.round(3)), test.df_model, int(test.df)
    (10.0, 1, 2)
    """

    estimate: ResultArray
    stderr: ResultArray
    tvalues: ResultArray
    pvalues: ResultArray
    fvalue: ResultArray
    f_pvalue: ResultArray
    df_model: int
    df: ResultArray
    _state: State
    _hypothesis: tuple[Array, Array]

    def __repr__(self) -> str:
        return self.summary()

    def summary(self) -> Summary:
        """A report to print, which a notebook shows as HTML."""
        names, (R, values) = coefficient_names(self._state), map(host, self._hypothesis)
        labels = [hypotheses.spelled(*both, names) for both in zip(R, values, strict=True)]
        return Summary.of(describe_test(self._state, self, labels))


def wald_test(
    state: State,
    R: ArrayLike | str,
    value: ArrayLike,
    robust: tuple[Solution, Covariance, Array] | None = None,
) -> WaldTest:
    """Classical, unless a covariance is given, between its solution and its degrees of freedom."""
    backend, (solution, covariance, df) = state.backend, robust or (state.within, None, None)
    R, value = _hypothesis(state, R, value)
    known = all(backend_of(a).concrete(a) for a in (R, value))
    kept = _independent(host(R), host(value)) if known else tuple(range(R.shape[0]))
    words = as_data(backend_of(state.solution.coef, R), state.solution.coef, R)
    inputs = solution, words, rows.floats(state, value, "value"), covariance, df
    with backend.scope():
        sound, estimate, errors, t, p, f, f_p, df = backend.stage(
            _tested, inputs, (kept, state.limits(state.bits))
        )
        _require_estimable(state, sound, R, value)
        each_row = [state.shown(values, 1) for values in (estimate, errors, t, p)]
        joint = state.shown(f), state.shown(f_p), len(kept), state.shown(df)
    if covariance is not None and backend.concrete(f):
        expected = host(sound)[..., None] & np.isfinite(host(covariance.scale))[..., None, :]
        if (lost := expected & np.isnan(host(errors)) & np.isfinite(host(estimate))).any():
            i, names = int(np.nonzero(lost)[-2][0]), coefficient_names(state)
            warn_of_rounding(repr(hypotheses.spelled(host(R)[i], host(value)[i], names)))
        tested = np.isfinite(host(t)).all(axis=-2)
        if (np.isnan(host(f)) & tested).any():
            warn(
                f"F is NaN: the robust covariance of these {len(kept)} restrictions is not "
                "positive definite, as happens with too few clusters; test fewer of them at once"
            )
    return WaldTest(*each_row, *joint, state, (R, value))  # type: ignore[call-arg]


def warn_of_rounding(what: str) -> None:
    warn(
        f"the robust error of {what} is NaN: its variance is lost in rounding, or negative. That "
        "happens when each cluster's scores add to zero, as when the model has a term for each, "
        "or when a group has almost no noise; cluster by something else, or fit that group alone"
    )


def _hypothesis(state: State, given: Any, value: Any) -> tuple[Array, Array]:
    """R `(m, q)` and its values `(m,)`, each in its own library."""
    q, shift = state.solution.coef.shape[-2], None
    if isinstance(given, list | tuple) and given and all(isinstance(line, str) for line in given):
        given = ", ".join(given)
    if isinstance(given, str):
        given, shift = hypotheses.parse(given, coefficient_names(state))
    labelled = value
    R, value = (_real(a, name) for a, name in ((given, "R"), (value, "value")))
    if R.ndim not in (1, 2) or R.shape[-1] != q or R.shape[0] == 0:
        first = ", the intercept first" * inference.has_intercept(state.solution)
        raise ValueError(
            f"R has shape {tuple(R.shape)}; pass (m, {q}), with a row for each restriction and a "
            f"column for each coefficient{first}"
        )
    xp, labels = backend_of(R).xp, column_names(given) if R.ndim == 2 else rows.index_names(given)
    R = xp.reshape(R, (-1, q))
    if order := match_columns(labels, coefficient_names(state) if labels else None, "R"):
        R = R[:, order]
    if tuple(value.shape) not in ((), (1,), (R.shape[0],)):
        raise ValueError(f"value has shape {tuple(value.shape)}, but R has {R.shape[0]} rows")
    if R.shape[0] > 1 and tuple(value.shape) == R.shape[:1] and cells(labelled) is not labelled:
        order = value_order(labelled, given, _picked(R, coefficient_names(state)))
        value = value if order is None else value[order]
    value = backend_of(value).xp.broadcast_to(value, R.shape[:1])
    return R, value if shift is None else value + as_floats(backend_of(value), value, shift, "R")


def _picked(R: Array, names: list[str]) -> list[str] | None:
    """The coefficient of each restriction, if each involves just one."""
    if not backend_of(R).concrete(R) or (np.count_nonzero(host(R), axis=1) != 1).any():
        return None
    return [names[j] for j in np.nonzero(host(R))[1]]


def _real(value: Any, name: str) -> Array:
    backend = backend_of(cells(value))
    array = as_floats(backend, None if backend is NUMPY else cells(value), value, name)
    if not backend.xp.isdtype(array.dtype, "real floating"):
        raise TypeError(f"{name} is complex; pass real numbers")
    if backend.concrete(array) and not np.isfinite(host(array)).all():
        raise ValueError(f"{name} holds NaN or inf; pass finite numbers")
    return array


def _independent(R: Any, values: Any) -> tuple[int, ...]:
    """The rows that the earlier ones do not imply, by Gram-Schmidt, twice over."""
    if not R.any(axis=1).all():
        raise ValueError(f"restriction {np.argmin(R.any(axis=1))} involves no coefficient")
    slack = tolerances.limits(*[np.finfo(R.dtype).bits] * 2, 64)
    tops = np.abs(R).max(axis=0).astype(float)
    R = R / np.where(tops > 0, tops, 1)
    both = np.column_stack([R, values]) / np.abs(R).max(axis=1, keepdims=True)
    basis, kept = both[:0], []
    for i, row in enumerate(both):
        terms = abs(row[-1]) + np.abs(basis[:, :-1] @ row[:-1]) @ np.abs(basis[:, -1])
        rest = row - (basis[:, :-1] @ row[:-1]) @ basis
        rest -= (basis[:, :-1] @ rest[:-1]) @ basis
        if (length := np.linalg.norm(rest[:-1])) > slack.alias_centred:
            basis = np.vstack([basis, rest / length])
            kept.append(i)
        elif abs(rest[-1]) > slack.statistics * (terms + np.abs(basis[:, -1]).max()):
            raise ValueError(f"restriction {i} contradicts those before it")
    return tuple(kept)


def _tested(backend: Backend, inputs: Any, options: tuple[tuple[int, ...], Limits]) -> Any:
    xp, (kept, limits) = backend.xp, options
    solution: Solution = inputs[0]
    R, value, covariance, df = inputs[1:]
    if covariance is None:
        covariance, df = Covariance(inference.sigma(xp, solution)), inference.df_resid(xp, solution)
    batch, dtype = tuple(solution.nobs.shape), solution.coef.dtype
    low = xp.imag(R) if split.is_split(xp, R) else None
    R, value = (
        xp.broadcast_to(split.rounded(xp, a, dtype), (*batch, *a.shape))
        for a in (R, value[:, None])
    )
    estimate, A = wald.combinations(xp, solution, R)
    if low is not None:
        rest = wald.combinations(xp, solution, xp.broadcast_to(low, R.shape))
        estimate, A = estimate + rest[0], A + rest[1]
    sound = rowwise.estimable_combinations(xp, solution, R, A, limits)
    estimate, errors = (
        inference.blank(xp, ~sound[..., None], a)
        for a in (estimate, wald.errors(xp, A, covariance))
    )
    gaps = inference.blank(xp, solution.total[..., None, :] == 0, estimate - value)
    t = gaps / errors
    chosen = xp.asarray(kept, device=backend.device(A))
    f = xp.full_like(covariance.scale, math.nan)
    if len(kept) <= A.shape[-1]:
        A, gaps = (xp.take(a, chosen, axis=-2) for a in (A, gaps))
        f = wald.joint(backend, A, gaps, covariance, limits) / len(kept)
    singular = (df < len(kept)) & (covariance.meat is not None)  # G clusters span G - 1 directions
    f = inference.blank(xp, singular | ~xp.all(sound, axis=-1, keepdims=True), f)
    p = tails.two_sided_p(backend, t, df[..., None, :])
    return sound, estimate, errors, t, p, f, tails.f_tail(backend, f, 0 * df + len(kept), df), df


def _require_estimable(state: State, sound: Array, R: Array, value: Array) -> None:
    if not state.backend.concrete(sound):
        return
    fitted = (host(state.solution.status) < Status.NONFINITE).any(axis=-1, keepdims=True)
    lost = ~host(sound) & fitted
    if not lost.any():
        return
    i = int(np.nonzero(lost)[-1][0])
    text = hypotheses.spelled(host(R)[i], host(value)[i], coefficient_names(state))
    if lost.ndim == 1:
        raise ValueError(
            f"{text!r} is not estimable: it depends on which columns were aliased; test a "
            "combination that the data determine, such as a difference between two levels"
        )
    count = lost.any(axis=-1).sum()
    warn(f"in {count:,} of {fitted.size:,} fits a restriction such as {text!r} is not estimable")
