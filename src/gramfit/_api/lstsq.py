"""`lstsq`: NumPy's interface."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from gramfit._backends import backend_of
from gramfit._backends.containers import cells
from gramfit._backends.trees import compilable
from gramfit._core.records import Array, Detail, Status
from gramfit._core.solve import fitting, spectrum
from gramfit._inputs import complexes
from gramfit._inputs.arrays import as_floats, native
from gramfit._inputs.door import prepare
from gramfit._inputs.labels import require_aligned
from gramfit._results.faults import find_fault, warn


@compilable
def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Array, Array, Array, Array]:
    """A replacement for `numpy.linalg.lstsq`: `(x, residuals, rank, s)`.

    `a` is `(n, p)` and `b` is `(n,)` or `(n, k)`. The rank does not depend on the columns' units,
    unless `rcond` is given: then singular values up to `rcond * s[0]` count as zero. `residuals`
    is empty unless `n > p` at full rank; under jit it has shape `(k,)` whenever `n > p`.

    >>> x, residuals, rank, s = lstsq([[1, 0], [1, 1], [1, 2]], [1, 3, 5])
    >>> x.round(12).tolist(), int(rank)
    ([1.0, 2.0], 2)
    """
    inputs = prepare(*_checked(a, b), detail=Detail.FACTOR, minimum_norm=True)
    given, backend, options, _, one_response = inputs[:5]
    options, dtype = options._replace(minimum_norm=False), inputs.dtype
    xp = backend.xp
    is_complex = complexes.holds_complex(xp, given)
    problem = complexes.as_real(xp, given) if is_complex else given
    solution = backend.fit(problem, options)
    status = backend.to_host(solution.status) if backend.concrete(solution.status) else None
    if status is not None and (status == Status.NONFINITE).all():
        fault = find_fault(backend, given, with_y=False)
        if fault is not None:
            raise LinAlgError(str(fault._replace(argument="a")))
    clean = status is not None and not status.any()
    x = solution.coef if clean else fitting.minimum_norm(backend, solution, options, problem)
    with backend.scope():
        arrays, choices = (problem, solution, x), (options, None if rcond is None else float(rcond))
        x, rss, rank, s = backend.stage(spectrum.lstsq_results, arrays, choices)
        x, rss, s = (xp.astype(value, dtype, copy=False) for value in (x, rss, s))
        if is_complex:
            x, rank, s = complexes.complex_coef(xp, x), rank // 2, s[::2]
    n, p = given.X.shape
    full = not backend.concrete(rank) or int(rank) == p
    if status is not None:
        if full and (status == Status.ILL_CONDITIONED).any():
            warn("a is ill-conditioned: the accuracy promised cannot be vouched for")
        if (status == Status.NONFINITE).any():
            warn("b holds NaN or inf, so the matching columns of x are NaN")
    x, rss = x[:, 0] if one_response else x, rss if full and n > p else rss[:0]
    if isinstance(b, np.matrix):
        x, rss = np.asmatrix(x), np.asmatrix(rss)
    return x, rss, rank[()], s


def _checked(a: Any, b: Any) -> tuple[Array, Array]:
    """Convert, and refuse what NumPy refuses, with its exceptions."""
    for name, value in (("a", a), ("b", b)):
        if str(getattr(value, "dtype", "")).endswith("float16"):
            raise TypeError(f"{name} is {value.dtype}, which lstsq does not support; pass float32")
    require_aligned({"a": a, "b": b})
    a, b = cells(a), cells(b)
    backend = backend_of(a, b)
    like = native(backend, a, b)
    a, b = as_floats(backend, like, a, "a"), as_floats(backend, like, b, "b")
    given = f"a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}"
    if a.ndim != 2 or b.ndim not in (1, 2):
        raise LinAlgError(f"{given}; a must be two-dimensional, and b one- or two-dimensional")
    if a.shape[0] != b.shape[0]:
        raise LinAlgError(f"Incompatible dimensions: {given}")
    return a, b
