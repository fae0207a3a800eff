"""From the arguments of `robust` to a `MeatSpec`, and its small-sample rule."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from gramfit._backends.containers import opened
from gramfit._backends.numbering import Keys
from gramfit._core.records import Array
from gramfit._core.stats import inference
from gramfit._core.stats.meat import MeatSpec, Way
from gramfit._inputs.keys import as_keys
from gramfit._inputs.labels import column_names
from gramfit._inputs.time_text import in_time_order
from gramfit._results.state import State

Kind: TypeAlias = Literal["HC0", "HC1", "HC2", "HC3", "HAC"]

_GLANCE = 4096  # rows, which mostly suffice to show that a factor is not nested
_MOST_LISTED = 8  # a longer list is taken for labels
_POWERS = {"HC0": 0.0, "HC1": 0.0, "HC2": 0.5, "HC3": 1.0, "HAC": 0.0}


class Estimator(NamedTuple):
    kind: str
    title: str
    spec: MeatSpec
    counted: tuple[str, ...] = ()  # what a summary calls the sets of the first of `spec.ways`

    @property
    def clustered(self) -> bool:
        return self.spec.adjust is not None


def ways(cluster: Any, n: int) -> dict[str | int, Any]:
    """Each way's labels, under its name or else its number.

    A table, a dict and a list of columns, or of their names, give a way for each column.
    """
    if isinstance(cluster, Mapping):
        return dict(cluster)
    container, value = opened(cluster)
    columns: list[Any] = [cluster]
    if len(getattr(value, "shape", ())) == 2:
        columns = container.columns(value) if value.shape[0] == n else columns
    elif type(cluster) in (list, tuple) and 0 < len(cluster) < min(n, _MOST_LISTED):
        columns = list(cluster) if all(hasattr(way, "__len__") for way in cluster) else columns
    names = [own if isinstance(own, str) else (column_names(own) or [""])[0] for own in columns]
    if len(getattr(value, "shape", ())) == 2:
        names = list(column_names(value) or [""])
    named = all(names) and len(set(names)) == len(columns)
    return dict(zip(names, columns, strict=True) if named else enumerate(columns))


def checked_kind(kind: Any, *, clustered: bool, timed: bool, absorbed: bool) -> str:
    if timed and clustered:
        raise ValueError("pass cluster, or else lags and time, but not both")
    kinds = ("HAC",) if timed else ("HC0", "HC1") if clustered else tuple(_POWERS)
    if kind is None:
        return "HAC" if timed else "HC1" if clustered or absorbed else "HC3"
    if not isinstance(kind, str) or kind not in kinds:
        given = " with lags or time" if timed else " with clusters" if clustered else ""
        raise ValueError(f"kind must be one of {', '.join(kinds)}{given}, not {kind!r}")
    return kind


def by_rows(kind: str) -> Estimator:
    return Estimator(kind, kind, MeatSpec(power=_POWERS[kind]))


def by_clusters(
    kind: str, given: Mapping[str | int, Any], numbered: Callable[[Any, str], Keys], absorbed: bool
) -> Estimator:
    """`numbered(labels, argument)` factorises the labels of the rows."""
    if len(given) not in (1, 2):
        raise ValueError(f"clusters go one way or two, not {len(given)}")
    keys = [numbered(labels, "cluster") for labels in given.values()]
    terms = [Way(own.labels, own.distinct.shape[0]) for own in keys]
    if min(way.sets for way in terms) < 2:
        raise ValueError("clustered errors need at least two clusters")
    if len(terms) == 2:
        n = len(keys[0].labels)
        cells = as_keys(keys[0].labels * terms[1].sets + keys[1].labels, n)
        count = len(cells.distinct)
        terms.append(Way(sign=-1) if count == n else Way(cells.labels, count, -1))
    return clustered(kind, list(given), terms, absorbed)


def clustered(kind: str, names: Sequence[Any], sets: Sequence[Way], absorbed: bool) -> Estimator:
    """`names` has an entry for each way, which is text if the way has a name."""
    if all(isinstance(name, str) for name in names):
        by, counted = f" by {' and '.join(names)}", [f"clusters of {name}" for name in names]
    else:
        by, counted = " two ways" * (len(names) - 1), ["clusters"] * len(names)
    spec = MeatSpec(tuple(sets), adjust="least" if absorbed else "own")
    return Estimator(kind, f"clustered{by} ({kind})", spec, tuple(counted))


def over_time(lags: Any, time: Keys | None, rows: int, ordered: bool) -> Estimator:
    """`rows` is the number that count. Text is read as dates, unless it is `ordered`."""
    time = time if time is None or ordered else in_time_order(time)
    count = rows if time is None else time.distinct.shape[0]
    if lags is None:  # the rule of Newey and West (1994)
        lags = min(int(4 * (count / 100) ** (2 / 9)), max(count - 1, 0))
    if (
        isinstance(lags, bool)
        or not isinstance(lags, Integral)
        or not 0 <= int(lags) < max(count, 1)
    ):
        raise ValueError(f"lags must be a whole number from 0 to {count - 1}, not {lags!r}")
    name = "Driscoll-Kraay" if count < rows else "Newey-West"
    title = f"HAC ({name}, {lags} lag{'s' * (lags != 1)})"
    if time is None:
        return Estimator("HAC", title, MeatSpec(lags=int(lags)))
    return Estimator("HAC", title, MeatSpec((Way(time.labels, count),), lags=int(lags)), ("times",))


def small_sample(
    state: State, estimator: Estimator, counts: Sequence[Array], spared: Array | None
) -> tuple[Array, Array]:
    """`(..., k)`: the covariance's factor, NaN if there is no estimate; and the tests' df.

    `spared` is how many of the absorbed effects are not to be counted.
    """
    xp, dtype = state.backend.xp, state.solution.coef.dtype
    n, df = state.count[..., None], inference.df_resid(xp, state.within)
    spare = xp.astype(df if spared is None else df + spared, dtype)
    undefined, factor = df == 0, xp.ones_like(spare)
    if estimator.kind == "HC1":
        factor = (xp.astype(n, dtype) - int(estimator.clustered)) / xp.where(undefined, 1.0, spare)
    if estimator.counted:
        sets = xp.min(xp.stack(list(counts[: len(estimator.counted)])), axis=0)[..., None]
        shared = (sets < state.solution.nobs[..., None]) | estimator.clustered
        among = xp.astype(xp.where(sets > 0, sets - 1, 0), df.dtype)
        if state.discounts is not None:  # the clusters are worth no more than their rows
            among = xp.minimum(among, df)
        df = xp.where(shared, among, df)
    return inference.blank(xp, undefined | (df == 0), factor), df


def nested_effects(state: State, factors: Sequence[Any], sets: Sequence[Way], used: Any) -> Any:
    """`(..., 1)`: how many fixest's default rule leaves uncounted, as nested in the clusters.

    `used` `(..., n)` marks the rows that count.
    """
    assert state.absorbed is not None
    effects = np.broadcast_to(state.absorbed.rank, used.shape[:-1]).copy()
    for fit in np.ndindex(effects.shape):
        rows = slice(None) if used[fit].all() else used[fit]
        free = [
            np.count_nonzero(np.bincount(codes[rows])) - 1
            for codes in factors
            if not any(_nested(codes[rows], way.labels[rows]) for way in sets)  # type: ignore[index]
        ]
        if len(free) < len(factors):
            effects[fit] = 1 + sum(free)
    return (state.absorbed.rank - effects)[..., None]


def _nested(codes: Any, clusters: Any) -> bool:
    if len(codes) > _GLANCE and not _nested(codes[:_GLANCE], clusters[:_GLANCE]):
        return False
    if np.array_equal(codes, clusters):
        return True
    owner = np.empty(codes.max(initial=0) + 1, clusters.dtype)
    owner[codes] = clusters
    return bool((owner[codes] == clusters).all())
