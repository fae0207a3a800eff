"""`Gram`: sums that add across chunks, and the fits that need nothing else."""

from __future__ import annotations

import os
from numbers import Real
from typing import Any

import numpy as np

from gramfit._api import gram_file
from gramfit._api.dask_sums import sum_blocks
from gramfit._api.gram_state import GramState, add, refuse, sum_rows
from gramfit._backends import backend_of, is_dask
from gramfit._core.merge import sums as algebra
from gramfit._core.merge import triple_sums
from gramfit._core.merge.stream import solve_triple
from gramfit._core.records import Array, Detail, Options, Solution
from gramfit._core.seam import Backend, each
from gramfit._core.solve import tolerances
from gramfit._core.stored import reduced, restored
from gramfit._inputs import complexes
from gramfit._inputs.arrays import as_floats
from gramfit._inputs.columns import checked_columns, positions
from gramfit._inputs.door import check_intercept, check_missing, checked_ridge
from gramfit._results.faults import SHORTEST, announce
from gramfit._results.fit import Fit, Layout


class Gram:
    """The weighted cross products of `[1, X, y]`: all that a fit needs of the rows.

    Build one with `Gram.of` and add them with `+` or `sum`. The size of the chunks and their order
    do not change the fit, and memory does not grow with the rows. It is immutable and picklable.

    >>> gram = Gram.of([0, 1], [1.1, 2.9]) + Gram.of([2, 3], [4.9, 7.1])
    >>> int(gram.nobs), gram.xtx.tolist(), gram.ols().coef.round(3).tolist()
    (4, [[14.0]], [1.0, 2.0])
    """

    __module__ = "gramfit"
    __slots__ = ("_state",)
    _state: GramState

    def __init__(self, state: GramState, /, *rows: Any) -> None:
        if not isinstance(state, GramState):
            raise TypeError("build a Gram with Gram.of(X, y) or Gram.load(path)")
        object.__setattr__(self, "_state", state)

    @classmethod
    def of(cls, X: Any, y: Any, *, weights: Any = None, missing: str = "raise") -> Gram:
        """The sums of these rows, of which there may be none.

        X is `(..., n, p)`, y `(..., n)` or `(..., n, k)`, and `weights` `(..., n)`, as in `ols`.
        Dask arrays and data frames are computed now, in one read. `missing="drop"` skips rows
        with NaN.

        >>> Gram.of([[1, 2], [3, 4]], [1, 1], weights=[1, 2]).xty.tolist()
        [7.0, 10.0]
        """
        check_missing(missing)
        state, fault = (sum_blocks if is_dask(X, y, weights) else sum_rows)(X, y, weights, missing)
        refuse(fault)
        return cls(state)

    def __add__(self, other: Gram) -> Gram:
        if not isinstance(other, Gram):
            return NotImplemented
        return Gram(add(self._state, other._state))

    def __radd__(self, other: int) -> Gram:
        # `sum` starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("a Gram is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(self, self._state)

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        Gram.__init__(self, restored(pickled))

    def __repr__(self) -> str:
        return f"Gram({self._state.describe()}, nobs={self.nobs})"

    @property
    def nobs(self) -> Array:
        """The number of rows of positive weight, `(...)`."""
        return self._state.triple.sums.nobs + 0

    @property
    def xtx(self) -> Array:
        """XᵀWX, `(..., p, p)`, for X as given: not centred, and with no column of ones.

        If `missing="drop"` left the responses with different rows, it is `(..., p, p, k)`, and
        `nobs` is `(..., k)`.
        """
        xtx = self._plain()[..., : self._state.p]
        separate = self._state.layout is Layout.SEPARATE
        return self._backend.xp.moveaxis(xtx, -3, -1) if separate else xtx

    @property
    def xty(self) -> Array:
        """XᵀWy, `(..., p)` or `(..., p, k)`."""
        return self._by_response(self._plain()[..., self._state.p :])

    def ols(self, *, intercept: bool = True, ridge: Any = 0.0, columns: Any = None) -> Fit:
        """What `gramfit.ols` gives on the rows.

        `columns` picks columns of X, by number, slice or mask. An array of `ridge` values
        broadcasts against the leading axes, so that a list gives a path of fits.

        >>> gram = Gram.of([[0, 1], [1, 0], [2, 2], [3, 1]], [1, 3, 5, 7])
        >>> gram.ols(columns=[0], ridge=[0, 5]).coef.round(3).tolist()
        [[1.0, 2.0], [2.5, 1.0]]
        """
        options = self._options(intercept, Detail.STATISTICS)
        solution, names = self._fit(options, ridge, columns)
        announce(self._backend, solution, names=names)
        return Fit(solution, self._state.layout, self._state.result_bits)

    def solve(self, *, intercept: bool = False, ridge: Any = 0.0, columns: Any = None) -> Array:
        """What `gramfit.solve` gives on the rows: `(..., p)` or `(..., p, k)`.

        Aliased columns give the slopes of minimum norm. `intercept=True` puts an intercept first,
        outside both that norm and the penalty. `ridge` and `columns` are as in `ols`.

        >>> Gram.of([[1, 0], [1, 1], [1, 2]], [1, 3, 5]).solve().round(12).tolist()
        [1.0, 2.0]
        """
        backend, options = self._backend, self._options(intercept, Detail.COEF)
        solution, names = self._fit(options._replace(minimum_norm=True), ridge, columns)
        is_complex = self._state.is_complex
        shown = complexes.by_complex_column(solution) if is_complex else solution
        announce(backend, shown, names=names, aliasing=SHORTEST)
        coef = self._rounded(solution.coef)
        return self._by_response(complexes.complex_coef(backend.xp, coef) if is_complex else coef)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the sums to `path`, atomically and without pickle."""
        triple = each(self._backend.to_host, self._state.triple)
        gram_file.write(path, self._state._replace(triple=triple))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Gram:
        """Read what `save` wrote, as NumPy arrays. They add to a `Gram` of any library."""
        return cls(gram_file.read(path))

    @property
    def _backend(self) -> Backend:
        return backend_of(self._state.triple.guard)

    def _options(self, intercept: Any, detail: Detail) -> Options:
        check_intercept(intercept)
        state, work = self._state, self._state.triple.guard.dtype
        work_bits = self._backend.xp.finfo(work).bits
        limits = tolerances.limits(state.design_bits, state.result_bits, work_bits)
        return Options(bool(intercept), detail, limits, work)

    def _fit(self, options: Options, ridge: Any, columns: Any) -> tuple[Solution, Any]:
        """The solution, and the numbers in X of its columns."""
        backend, triple = self._backend, self._state.triple
        chosen = checked_columns(columns, self._state.p)
        if columns is not None:
            triple = triple_sums.select(backend.xp, triple, positions(backend, triple.sums, chosen))
        ridge = self._penalties(ridge)
        if ridge is not None:
            triple = triple_sums.broadcast(backend.xp, triple, ridge.shape)
        return solve_triple(backend, triple, ridge, options), chosen

    def _penalties(self, ridge: Any) -> Array | None:
        """One penalty for each fit, or None."""
        backend, like, batch = self._backend, self._state.triple.guard, self._state.batch
        if not (ridge is None or isinstance(ridge, Real | str | complex)):
            ridge = as_floats(backend, like, ridge, "ridge")
            try:
                batch = np.broadcast_shapes(tuple(ridge.shape), batch)
            except ValueError:
                raise ValueError(
                    f"ridge has shape {tuple(ridge.shape)}, which does not broadcast against the "
                    f"leading axes {batch}; give a path of values an axis of its own"
                ) from None
        ridge = checked_ridge(backend, ridge, like, batch, like.dtype)
        if ridge is None or self._state.layout is not Layout.SEPARATE:
            return ridge
        return backend.xp.broadcast_to(ridge[..., None], (*batch, self._state.k))

    def _plain(self) -> Array:
        backend, noise = self._backend, self._options(False, Detail.COEF).limits.exact_noise
        with backend.scope():
            return self._rounded(backend.stage(algebra.plain, self._state.triple.sums, noise))

    def _rounded(self, values: Array) -> Array:
        xp = self._backend.xp
        with self._backend.scope():
            return xp.astype(values, xp.float32) if self._state.result_bits == 32 else values

    def _by_response(self, values: Array) -> Array:
        """`(..., p, k)` values in the caller's layout."""
        if self._state.layout is Layout.SHARED:
            return values
        return values[..., 0] if self._state.layout is Layout.ONE else values[..., 0].mT


def solve_blocks(X: Any, y: Any, weights: Any, ridge: Any) -> Array:
    """`gramfit.solve` for Dask collections."""
    state, fault = sum_blocks(X, y, weights, "raise", ridge=ridge, allow_complex=True)
    refuse(fault, takes_missing=False)
    return Gram(state).solve(ridge=ridge)


def ols_blocks(X: Any, y: Any, weights: Any, ridge: Any, intercept: bool, missing: str) -> Fit:
    """`gramfit.ols` for Dask collections."""
    state, fault = sum_blocks(X, y, weights, missing, ridge=ridge, intercept=intercept)
    refuse(fault)
    return Gram(state).ols(intercept=intercept, ridge=ridge)
