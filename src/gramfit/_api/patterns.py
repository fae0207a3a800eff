"""`missing="drop"` for many responses: those that lack the same rows go on sharing XᵀX.

They form a team, and teams of about one size are fitted as a batch. So the cost is that of XᵀY,
plus one XᵀX for each pattern of NaN rather than for each response.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from gramfit._backends.memory import require_room
from gramfit._core.merge import tally as tallies
from gramfit._core.merge.stream import tally_rows
from gramfit._core.merge.tally import Tally
from gramfit._core.records import Array, Options, Problem, Solution
from gramfit._core.seam import Backend, each
from gramfit._core.solve import tolerances
from gramfit._inputs.missing import drop_missing

T = TypeVar("T")

_DESIGN_CELLS = 2**23  # of X repeated for each team in a call, which some libraries copy
_BY_RESPONSE = ("coef", "status", "level", "residual", "total")


def fit_present(
    backend: Backend, problem: Problem, options: Options
) -> tuple[Solution, Problem, bool]:
    """The fit of `drop_missing`'s problem, the rows as fitted, and whether it is separate."""
    xp, (n, p) = backend.xp, problem.X.shape[-2:]
    held = (p + 1) * (n + 1 if tolerances.is_wide(n, p) else 2 * (p + 1))
    problem, separate, rosters = _dropped(backend, problem, held)
    if not rosters:
        return backend.fit(problem, options), problem, separate
    parts = [backend.fit(part, options) for part in _batches(backend, problem, rosters)]
    teams, seats = _places(rosters)

    def field(name: str, *arrays: Array) -> Array:
        if arrays[0] is None:
            return None
        if name not in _BY_RESPONSE:
            return _picked(backend, problem, list(arrays), teams)
        return _picked(backend, problem, [_seated(xp, a, -1) for a in arrays], seats)[..., None]

    return Solution._make(map(field, Solution._fields, *parts)), problem, True


def tally_present(
    backend: Backend, problem: Problem, options: Options
) -> tuple[Tally, Problem, bool]:
    """`fit_present`, for sums."""
    xp, axis = backend.xp, problem.X.ndim - 1
    problem, separate, rosters = _dropped(backend, problem, 6 * (problem.X.shape[-1] + 2) ** 2)
    if not rosters:
        return tally_rows(backend, problem, options), problem, separate
    parts = [
        tallies.separate(xp, tally_rows(backend, part, options))
        for part in _batches(backend, problem, rosters)
    ]
    _, seats = _places(rosters)

    def field(*arrays: Array) -> Array:
        return _picked(backend, problem, [_seated(xp, a, axis) for a in arrays], seats)

    return each(field, *parts), problem, True


def _dropped(backend: Backend, problem: Problem, held: int) -> tuple[Problem, bool, list[Array]]:
    """`drop_missing`'s answer; or, with `_rosters`, a problem whose NaN in Y are still to drop.

    `held` is how many numbers the caller keeps for each separate response.
    """
    *batch, _, p = problem.X.shape
    Y, k = problem.Y, problem.Y.shape[-1]
    if k <= 1 or not backend.concrete(absent := backend.xp.isnan(Y)):
        return *drop_missing(backend, problem), []
    teams = _teams(backend.to_host(absent))
    if len(teams) == 1:
        return drop_missing(backend, problem._replace(Y=Y[..., :1]))[0]._replace(Y=Y), False, []
    require_room(
        8 * held * math.prod(batch) * k,
        f"the separate fits of {k:,} responses to {p:,} columns",
        "pass fewer responses at a time, or drop the incomplete rows for all of them",
    )
    problem = drop_missing(backend, problem._replace(Y=Y[..., :0]))[0]._replace(Y=Y)
    return problem, True, _rosters(teams, _DESIGN_CELLS // max(1, math.prod(problem.X.shape)))


def _teams(absent: Array) -> list[list[int]]:
    """The responses, grouped by which rows they lack."""
    absent = absent.reshape(-1, absent.shape[-1])
    absent = absent[absent.any(axis=1)]
    teams: dict[bytes, list[int]] = {}
    for response, pattern in enumerate(np.packbits(absent, axis=0).T):
        teams.setdefault(pattern.tobytes(), []).append(response)
    return list(teams.values())


def _rosters(teams: list[list[int]], most: int) -> list[Array]:
    """Response numbers, `(calls, teams, seats)`, for each class of teams within 4× in size.

    Repeats fill the spare places, so that a compiler sees one shape for each class.
    """
    classes: dict[int, list[list[int]]] = {}
    for team in teams:
        classes.setdefault(len(team).bit_length() // 2, []).append(team)
    rosters = []
    for alike in classes.values():
        seats, calls = max(map(len, alike)), -(-len(alike) // max(1, most))
        filled = [team + team[:1] * (seats - len(team)) for team in alike]
        rosters.append(np.resize(filled, (calls, -(-len(alike) // calls), seats)))
    return rosters


def _batches(backend: Backend, problem: Problem, rosters: list[Array]) -> Iterator[Problem]:
    """One problem for each call, with its teams along a new axis 0."""
    xp, (X, Y, weights, ridge) = backend.xp, problem
    device = backend.device(X)
    if weights is None:
        weights = xp.ones(X.shape[:-1], dtype=xp.float32, device=device)
    for roster in rosters:
        taken = xp.take(Y, xp.asarray(roster.ravel(), device=device), axis=-1)
        taken = xp.reshape(taken, (*Y.shape[:-1], *roster.shape))
        for call in range(len(roster)):
            own = xp.moveaxis(taken[..., call, :, :], -2, 0)
            kept = xp.where(xp.isnan(own[..., 0]), xp.zeros_like(weights), weights)
            batch = own.shape[:-2]
            penalty = None if ridge is None else xp.broadcast_to(ridge, batch)
            yield Problem(xp.broadcast_to(X, (*batch, *X.shape[-2:])), own, kept, penalty)


def _places(rosters: list[Array]) -> tuple[Array, Array]:
    """Each response's team among all the teams, and its seat among all the seats."""
    _, seats = np.unique(np.concatenate([r.ravel() for r in rosters]), return_index=True)
    sizes = np.concatenate([np.full(r[..., 0].size, r.shape[-1]) for r in rosters])
    return np.searchsorted(np.cumsum(sizes), seats, side="right"), seats


def _seated(xp: Any, array: Array, axis: int) -> Array:
    """The teams of axis 0 and their responses, on `axis`, as one axis 0."""
    array = xp.moveaxis(array, axis, 1)
    return xp.reshape(array, (array.shape[0] * array.shape[1], *array.shape[2:]))


def _picked(backend: Backend, problem: Problem, arrays: list[Array], places: Array) -> Array:
    """Each response's entry of the arrays' axes 0, along a new last leading axis."""
    xp, index = backend.xp, backend.xp.asarray(places, device=backend.device(problem.X))
    return xp.moveaxis(xp.take(xp.concat(arrays, axis=0), index, axis=0), 0, problem.X.ndim - 2)
