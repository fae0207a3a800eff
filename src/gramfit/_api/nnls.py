"""`nnls`: coefficients that are zero or more."""

from __future__ import annotations

from typing import Any

from gramfit._api.gram import summed
from gramfit._backends import goes_by_sums
from gramfit._backends.compilable import compilable
from gramfit._backends.public_types import ArrayLike, ResultArray
from gramfit._core.records import Array, Detail
from gramfit._inputs.door import prepare
from gramfit._results.faults import announce
from gramfit._results.state import Layout
from gramfit._routes import gram_fit
from gramfit._routes.gram_state import refuse


@compilable
def nnls(
    X: ArrayLike, y: ArrayLike, *, weights: ArrayLike | None = None, ridge: ArrayLike = 0.0
) -> ResultArray:
    """The β that minimises `‖y - Xβ‖²` among those with no negative entry.

    Parameters
    ----------
    X, y, weights, ridge
        As in `solve`, but real. Each response has its own set of zeros.

    Returns
    -------
    (..., p) or (..., p, k) array
        Its zeros are exact, and the rest is the least-squares fit to those columns. If there are
        many best fits, it is one whose positive entries belong to independent columns.

    Warns
    -----
    FitWarning
        If optimality or the promised accuracy cannot be vouched for, or if some of many fits
        failed.

    Examples
    --------
    >>> nnls([[1, 0], [1, 1], [1, 2]], [5, 3, 1]).round(12).tolist()
    [3.0, 0.0]
    """
    if goes_by_sums(X, y, weights):
        return _from_sums(X, y, weights, ridge)
    problem, backend, options, bits, one_response, *_ = prepare(X, y, weights, ridge)
    solution = backend.fit(problem, options._replace(nonnegative=True))
    if not backend.all_ok(solution.status):
        announce(backend, solution, problem)
    coef = solution.coef if bits == 64 else backend.to_float32(solution.coef)
    return backend.squeezed(coef) if one_response else coef


def _from_sums(X: Any, y: Any, weights: Any, ridge: Any) -> Array:
    state, fault = summed(X, y, weights, "raise", (ridge, None))
    refuse(fault, takes_missing=False)
    options = gram_fit.options_for(state, False, Detail.COEF)
    solution = gram_fit.fit_nonnegative(state, options, ridge)
    announce(state.backend, solution)
    coef = solution.coef if state.result_bits == 64 else state.backend.to_float32(solution.coef)
    return coef[..., 0] if state.layout is Layout.ONE else coef
